//! `holdover`: the node agent, and the commands that talk to it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `engine` | The one task that owns the ledger and carries out its effects |
//! | `jobs` | The bare-metal adapter: launchers and their cgroups |
//! | `pods` | The Kubernetes adapter |
//! | `nri`, `cluster` | Its two sources: the container runtime and the API server |
//! | `kernel` | Evidence and enforcement: cgroups, processes, devices, mounts |
//! | `survey` | Looks at the node for the ledger, and resets devices, off the decision path |
//! | `store` | Holds, kept across restarts |
//! | `api`, `words`, `viewer` | The gRPC service, the sentences it explains with, and the paths it hides |
//! | `monitor` | Metrics and health, over HTTP |
//! | `daemon`, `config`, `runtime` | Start-up, threads and shutdown |
//! | `launcher`, `client`, `doctor` | `run`, and the other commands |

mod accounts;
mod api;
mod cli;
mod client;
mod cluster;
mod config;
mod daemon;
mod doctor;
mod engine;
mod failure;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod jobs;
mod kernel;
mod launcher;
mod monitor;
mod nri;
mod plugin;
mod pods;
mod runtime;
mod store;
mod survey;
mod text;
mod units;
mod viewer;
mod words;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

use crate::cli::{Cli, Command, DEFAULT_SOCKET};
use crate::client::Client;
use crate::failure::{Exit, Failure};
use crate::runtime::block_on;

/// Does what the command line says.
pub fn main() -> ExitCode {
    accounts::load_no_modules();
    let outcome = match Cli::try_parse() {
        Ok(cli) => dispatch(cli),
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            return ExitCode::from(Exit::Refused as u8);
        }
        Err(error) if error.use_stderr() => Err(Failure::refused(cli::one_line(&error))),
        Err(help) => help.exit(),
    };
    ExitCode::from(outcome.map_or_else(|failure| failure.report(), |()| 0))
}

fn dispatch(Cli { socket, output, command }: Cli) -> Result<(), Failure> {
    let client = Client::new(socket.clone().unwrap_or_else(|| DEFAULT_SOCKET.into()));
    match command {
        Command::Agent(args) => daemon::run(args, socket),
        Command::Cleanup(args) => daemon::cleanup::run(args, socket),
        Command::Run(args) => match launcher::run(&client, &args)? {},
        Command::Delete(args) => block_on(client::delete(&client, args, output)),
        Command::Doctor => block_on(doctor::run(&client, output)),
        Command::Status => block_on(client::status(&client, output)),
        Command::Why { subject } => block_on(client::why(&client, subject, output)),
        Command::Events { follow } => block_on(client::events(&client, follow, output)),
    }
}
