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
//! | `api`, `words` | The gRPC service, and the sentences it explains with |
//! | `monitor` | Metrics and health, over HTTP |
//! | `daemon`, `config` | Start-up and shutdown |
//! | `launcher`, `client`, `doctor` | `run`, and the other commands |

mod api;
mod cli;
mod client;
mod cluster;
mod config;
mod daemon;
mod doctor;
mod engine;
mod failure;
mod jobs;
mod kernel;
mod launcher;
mod monitor;
mod nri;
mod plugin;
mod pods;
mod store;
mod survey;
mod text;
mod units;
mod words;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

use crate::cli::{Cli, Command, DEFAULT_SOCKET};
use crate::client::Client;
use crate::failure::{Exit, Failure};

fn main() -> ExitCode {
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

/// Runs `work` on this thread alone, and does not wait for what it left blocked in other threads.
fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .thread_keep_alive(std::time::Duration::from_millis(500))
        .build()
        .map_err(|error| Failure::refused(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
