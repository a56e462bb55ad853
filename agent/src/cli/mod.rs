//! The command line: flags, exit codes and one function for each command.

mod acquire;
mod args;
mod cleanup;
mod commands;
mod complete;
mod doctor;
mod flags;
mod grant;
mod kubectl;
mod launcher;
mod logs;
mod manual;
mod probe;
mod request;
mod status;
mod stdout;
mod timeline;
mod usage;
mod values;
mod wait;
mod waiting;
mod why;

use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use clap_complete::CompleteEnv;
use holdover_api::{Client, DEFAULT_SOCKET};

use self::args::*;
use self::flags::*;
use self::stdout::print;
use crate::util::Output;
use crate::util::failure::{Exit, Failure, Result};
use crate::util::text::{printable_json, say};
use crate::util::threads::block_on;

pub fn main() -> ExitCode {
    crate::linux::accounts::disable_nss_modules();
    CompleteEnv::with_factory(Cli::command).var(complete::VARIABLE).complete();
    let parsed = match kubectl::is_invoked() {
        true => kubectl::Plugin::try_parse().map(|plugin| block_on(plugin.run())),
        false => Cli::try_parse().map(dispatch),
    };
    let outcome = match parsed {
        Ok(outcome) => outcome,
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            return ExitCode::from(Exit::Refused.code());
        }
        Err(error) if error.use_stderr() => Err(Failure::refused(one_line(&error))),
        Err(help) => help.exit(),
    };
    let Err(Failure { exit, message }) = outcome else { return ExitCode::SUCCESS };
    if asks_for_json() {
        let error = serde_json::json!({ "error": message, "exit_status": exit.code() });
        let _ = std::io::stderr()
            .write_all(format!("{}\n", printable_json(&error.to_string())).as_bytes());
    } else {
        say(message);
    }
    ExitCode::from(exit.code())
}

/// Even if the rest of the command line is wrong.
fn asks_for_json() -> bool {
    let command = if kubectl::is_invoked() { kubectl::Plugin::command() } else { Cli::command() };
    let matches = command.ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches!(matches.try_get_one("output"), Ok(Some(Output::Json))))
}

fn check_config(
    ConfigArgs { action: ConfigAction::Check, file }: ConfigArgs,
    output: Output,
) -> Result {
    let warnings = crate::daemon::check_config(&file)?;
    let lines = warnings.iter().map(|warning| format!("warning: {warning}"));
    let lines = lines.chain([format!("{} is valid", file.display())]);
    print(output, &serde_json::json!({ "warnings": warnings }), |_| lines.collect())
}

fn dispatch(Cli { socket, output, command }: Cli) -> Result {
    let client = &Client::new(socket.clone().unwrap_or(DEFAULT_SOCKET.into()));
    match command {
        Command::Agent(args) => crate::daemon::run(args, socket, output),
        Command::Cleanup(args) => block_on(cleanup::run(args, socket, output)),
        Command::Probe(args) => block_on(probe::run(args)),
        Command::Run(args) => launcher::run(client, &args, output),
        Command::Logs { job, follow } => block_on(logs::run(client, &job, follow)),
        Command::Priority(args) => block_on(commands::priority(client, args, output)),
        Command::Cordon { resources, reason } => {
            block_on(commands::cordon(client, resources, Some(reason), output))
        }
        Command::Uncordon { resources } => {
            block_on(commands::cordon(client, resources, None, output))
        }
        Command::Usage(args) => block_on(usage::run(client, args, output)),
        Command::Config(args) => check_config(args, output),
        Command::Delete(args) => block_on(commands::delete(client, args, output)),
        Command::Acquire(args) => block_on(acquire::run(client, args, output)),
        Command::Release { name } => block_on(commands::release(client, name, output)),
        Command::Abandon { id, reason } => block_on(commands::abandon(client, id, reason, output)),
        Command::Doctor { bundle } => block_on(doctor::run(client, bundle, output)),
        Command::Status(args) => block_on(status::run(client, args, output)),
        Command::Why { subject, all } => block_on(why::run(client, &subject, all, output)),
        Command::Wait(args) => block_on(wait::run(client, args, output)),
        Command::Events { follow, all } => block_on(commands::events(client, follow, all, output)),
        Command::Timeline { since, file } => block_on(timeline::run(client, since, file, output)),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { dir } => manual::pages(&dir),
    }
}

/// clap's several paragraphs as one line: the error, any tip, and where to read more.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let parts = text.trim().trim_start_matches("error: ").split("\n\n");
    let parts = parts.filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let parts = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    format!("{} (see --help)", parts.collect::<Vec<_>>().join("; "))
}
