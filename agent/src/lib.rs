//! `holdover`: the node agent, and the commands that talk to it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `engine` | The one task that owns the ledger and carries out its effects |
//! | `jobs` | The bare-metal adapter: launchers and their cgroups |
//! | `acquired` | The adapter for workloads that Slurm or systemd runs |
//! | `pods` | The Kubernetes adapter |
//! | `nri`, `cluster` | Its two sources: the container runtime and the API server |
//! | `kernel` | Evidence and enforcement: cgroups, processes, devices, mounts |
//! | `survey` | Looks at the node for the ledger, and resets devices, off the decision path |
//! | `store`, `archive` | Holds, and the history, kept across restarts |
//! | `api`, `words`, `viewer` | The gRPC service, the sentences it explains with, and the paths it hides |
//! | `monitor` | Metrics and health, over HTTP |
//! | `daemon`, `config`, `runtime` | Start-up, threads and shutdown |
//! | `launcher`, `client`, `doctor`, `timeline` | `run`, and the other commands |

mod batch;
mod cli;
mod config;
mod daemon;
mod devices;
mod enforce;
mod engine;
mod explain;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod kubernetes;
mod linux;
mod pods;
mod server;
mod state;
mod util;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;
use holdover_api::DEFAULT_SOCKET;

use crate::cli::client::Client;
use crate::cli::{Cli, Command, client, doctor, launcher, timeline};
use crate::util::failure::{Exit, Failure};
use crate::util::threads::block_on;

/// Does what the command line says.
pub fn main() -> ExitCode {
    linux::accounts::load_no_modules();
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
        Command::Agent(args) => daemon::run(args, socket, output),
        Command::Cleanup(args) => cli::cleanup::run(args, socket, output),
        Command::Run(args) => match launcher::run(&client, &args)? {},
        Command::Delete(args) => block_on(client::delete(&client, args, output)),
        Command::Acquire(args) => block_on(client::acquire(&client, args, output)),
        Command::Release { name } => block_on(client::release(&client, name, output)),
        Command::Abandon { id, reason } => block_on(client::abandon(&client, id, reason, output)),
        Command::Doctor { bundle } => block_on(doctor::run(&client, bundle, output)),
        Command::Status { watch } => block_on(client::status(&client, watch, output)),
        Command::Why { subject, all } => block_on(client::why(&client, &subject, all, output)),
        Command::Wait(args) => block_on(client::wait(&client, args, output)),
        Command::Events { follow, all } => block_on(client::events(&client, follow, all, output)),
        Command::Timeline { since, file } => block_on(timeline::run(&client, since, file, output)),
        Command::Completions { shell } => cli::manual::completions(shell),
        Command::Manual { dir } => cli::manual::pages(&dir),
    }
}
