//! `kubectl holdover`: this binary under its plugin name. It asks only the API server, with the caller's rights.

mod abandon;
mod cluster;
mod fleet;
mod render;
mod report;
mod why;

use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};

use self::cluster::Cluster;
use self::fleet::Fleet;
use super::stdout::{json, screen, write_out};
use super::{Output, Result};

const NAME: &str = "kubectl-holdover";

pub fn is_invoked() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(NAME))
}

/// Shows the pods that Kubernetes has forgotten and the kernel has not, and who waits for them.
#[derive(Parser)]
#[command(name = NAME, bin_name = "kubectl holdover", version)]
pub struct Plugin {
    #[command(flatten)]
    connection: Connection,
    /// How to print results
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_display_order = 100)]
struct Connection {
    /// The namespace of the pod or claim [default: the context's]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The namespace that the agents run in
    #[arg(long, global = true, value_name = "NAMESPACE", default_value = "holdover")]
    #[arg(env = "HOLDOVER_NAMESPACE")]
    agent_namespace: String,
    /// The kubeconfig [default: as for kubectl]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true)]
    context: Option<String>,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// List the holdovers, the waiting pods, and the nodes where the gate is down
    #[command(after_help = "Example:\n  kubectl holdover status")]
    Status,
    /// Explain what a pod waits for, who writes to a claim, or what lingers on a node
    #[command(
        after_help = "Examples:\n  kubectl holdover why db-0\n  kubectl holdover why pvc/data\n  kubectl holdover why node/worker-7"
    )]
    Why {
        /// pod/NAME, pvc/NAME or node/NAME. A bare name is tried as each in turn
        #[arg(value_name = "POD|PVC|NODE")]
        subject: String,
    },
    /// Free all that a deleted pod holds, without the kernel's confirmation
    #[command(
        after_help = "If the pod is still running, it can write to what is then another's. Who did it, and why, is recorded.\n\nExample:\n  kubectl holdover abandon default/db-0 --reason 'the machine is unplugged'"
    )]
    Abandon {
        /// The pod as NAME or NAMESPACE/NAME, or the id that status shows
        #[arg(value_name = "POD|ID")]
        holdover: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: String,
    },
    /// Sum up the overlaps that the agents have seen, and those that they have stopped
    #[command(after_help = "Example:\n  kubectl holdover report")]
    Report,
}

impl Plugin {
    pub async fn run(self) -> Result {
        let (cluster, screen) = (Cluster::connect(self.connection).await?, screen());
        let (json, lines) = match self.command {
            Command::Status => {
                let fleet = Fleet::read(&cluster).await?.redact(&cluster).await?;
                (json(&fleet), render::status(&screen, &fleet))
            }
            Command::Why { subject } => {
                let answer = why::ask(&cluster, &subject).await?;
                (json(&answer), render::why(&screen, &answer))
            }
            Command::Abandon { holdover, reason } => {
                let done = abandon::run(&cluster, &holdover, &reason).await?;
                (json(&done), render::abandoned(&screen, &done))
            }
            Command::Report => {
                let summary = report::read(&cluster).await?;
                (json(&summary), render::report(&screen, &summary))
            }
        };
        write_out(if self.output == Output::Json { json? + "\n" } else { screen.text(&lines) })
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_manual_has_every_command_and_flag() {
        let (page, top) = (include_str!("../../../../docs/kubectl.md"), Plugin::command());
        for command in top.get_subcommands() {
            assert!(
                page.contains(&format!("`kubectl holdover {}", command.get_name())),
                "{command}"
            );
        }
        for flag in top.get_subcommands().chain([&top]).flat_map(|it| it.get_arguments()) {
            assert!(
                flag.get_long().is_none_or(|long| page.contains(&format!("--{long}"))),
                "{flag}"
            );
        }
    }
}
