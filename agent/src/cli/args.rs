//! The commands and their flags. Doc comments here are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use clap_complete::ArgValueCandidates;

use super::complete;
use super::flags::*;
use crate::daemon::{AgentArgs, NodeArgs};
use crate::util::Output;
use crate::util::units::parse_duration;

const EXIT_STATUS: &str = "\
Example:
  holdover run --cpus 2 --volume /scratch -- ./job

Exit status, for holdover's own failures:
  123  the agent cannot be reached     126  the command is not executable
  124  gave up waiting                 127  the command was not found
  125  rejected, or a bad request";

/// Keeps CPUs, devices and volumes held until the kernel confirms that their owner is gone.
#[derive(Parser)]
#[command(name = "holdover", version, after_help = EXIT_STATUS)]
pub struct Cli {
    /// The agent's socket [default: /run/holdover/holdover.sock]
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    #[arg(env = "HOLDOVER_SOCKET", hide_env_values = true)]
    pub socket: Option<PathBuf>,
    /// How to print results
    #[arg(short, long, global = true, value_name = "FORMAT", display_order = 100)]
    #[arg(default_value = "text", ignore_case = true)]
    pub output: Output,
    #[command(subcommand)]
    pub command: Command,
}

// Deferred, so that a job's start does not build every other command's flags.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run the node's agent in the foreground, as root
    #[command(after_help = "Example:\n  holdover agent --cpu-pool 2-15")]
    Agent(AgentArgs),
    /// Wait for resources, run a command on them, and exit with its status once they are released
    #[command(
        after_help = "Examples:\n  holdover run --name train --cpus 4 --gpus 1 --volume /scratch -- ./train\n  holdover run --detach --after train --gpus 1 -- ./evaluate"
    )]
    Run(RunArgs),
    /// Print the output of a detached job of yours
    #[command(after_help = "Example:\n  holdover logs train --follow")]
    Logs {
        /// The job's name or id
        #[arg(add = ArgValueCandidates::new(complete::jobs_ever))]
        job: String,
        /// Go on until the job has finished
        #[arg(short, long)]
        follow: bool,
    },
    /// Terminate jobs or take them out of the queue, and return when they are released
    #[command(
        after_help = "Examples:\n  holdover delete train --grace 10s\n  holdover delete --waiting --match 'sweep-*'"
    )]
    Delete(DeleteArgs),
    /// Move waiting jobs in the queue, as root
    #[command(
        after_help = "Examples:\n  holdover priority top 15dbde7011938741\n  holdover priority -5 --user 1000"
    )]
    Priority(PriorityArgs),
    /// Take devices or CPUs out of service until uncordon, as root. A job that has one finishes
    #[command(after_help = "Example:\n  holdover cordon gpu2 --reason 'ECC errors'")]
    Cordon {
        /// Members of classes, by path or name, or CPUs such as cpu:2-3
        #[arg(required = true, value_name = "DEVICE|cpu:LIST", add = ArgValueCandidates::new(complete::devices))]
        resources: Vec<String>,
        /// Why. Every user is shown it
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: String,
    },
    /// Put devices or CPUs back in service, as root
    #[command(after_help = "Example:\n  holdover uncordon gpu2")]
    Uncordon {
        /// As for cordon
        #[arg(required = true, value_name = "DEVICE|cpu:LIST", add = ArgValueCandidates::new(complete::devices))]
        resources: Vec<String>,
    },
    /// Reserve resources for a workload that Slurm or systemd runs, or bind them to its cgroup, as root
    #[command(
        after_help = "It waits for the resources, and prints them as shell variables. Repeating it changes nothing.\n\nExamples:\n  holdover acquire job-7 --device /dev/nvidia0 --wait 5m\n  holdover acquire job-7 --cgroup-of 4242"
    )]
    Acquire(AcquireArgs),
    /// Give up an acquired hold, and return at once. It keeps its resources until its cgroup is empty
    #[command(after_help = "Example:\n  holdover release job-7")]
    Release {
        /// The hold's name or id
        name: String,
    },
    /// Show the node's CPUs, devices and volumes, who has them, and who waits
    #[command(
        after_help = "Examples:\n  holdover status --watch\n  holdover status --finished\n  holdover status -o json"
    )]
    Status(StatusArgs),
    /// Show the device-hours, CPU-hours and waits of each user's jobs in each week
    #[command(
        after_help = "Examples:\n  holdover usage --weeks 4\n  holdover usage --csv > usage.csv"
    )]
    Usage(UsageArgs),
    /// Explain what a job waits for, or who has a resource
    #[command(
        after_help = "Examples:\n  holdover why train\n  holdover why default/web-0\n  holdover why /dev/nvme1n1\n  holdover why 2-3"
    )]
    Why {
        /// A job's name or id, a pod's NAMESPACE/NAME, a device class or id, a CPU list, or a path with a slash in it
        #[arg(value_name = "NAME|RESOURCE", add = ArgValueCandidates::new(complete::subjects))]
        subject: String,
        /// Leave nothing out to fit the screen
        #[arg(short, long)]
        all: bool,
    },
    /// Return when jobs have been released, or resources are free. It reserves nothing
    #[command(
        after_help = "Examples:\n  holdover wait train --timeout 10m\n  holdover wait --check train\n  holdover wait /dev/nvidia0"
    )]
    Wait(WaitArgs),
    /// Print a web page of who had, and waited for, each resource
    #[command(after_help = "Example:\n  holdover timeline --since 2h > timeline.html")]
    Timeline {
        /// How far back [default: as far as the history goes]
        #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
        since: Option<Duration>,
        /// Write it to this file instead
        #[arg(long)]
        file: Option<PathBuf>,
    },
    /// Check what this kernel allows, what that guarantees, and how to fix the rest
    #[command(
        after_help = "Examples:\n  sudo holdover doctor\n  sudo holdover doctor --bundle report.tar.gz"
    )]
    Doctor {
        /// Also write a new archive for a bug report. It has names and paths, and no command line or environment
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "holdover-bundle.tar.gz")]
        bundle: Option<PathBuf>,
    },
    /// Try a config file without starting an agent
    #[command(after_help = "Example:\n  holdover config check /etc/holdover/config.toml")]
    Config(ConfigArgs),
    /// Free the resources of a draining hold that will never clear, without the kernel's confirmation, as root
    #[command(
        after_help = "A process of it that wakes can still finish a write to what is then another's. Who did it, and why, is recorded.\n\nExample:\n  holdover abandon 15dbde7011938741 --reason 'the NFS server is gone for good'"
    )]
    Abandon {
        /// The hold's id
        id: String,
        /// Why, for the record
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: String,
    },
    /// Remove all that a stopped agent has left on this node, as root
    #[command(
        after_help = "Give it the agent's own flags. With --node-name it clears the node's condition, taints and Leases too.\n\nExample:\n  holdover cleanup --config /etc/holdover/config.toml"
    )]
    Cleanup(CleanupArgs),
    /// Print recent events
    #[command(after_help = "Example:\n  holdover events --follow")]
    Events {
        /// Keep printing new ones
        #[arg(short, long)]
        follow: bool,
        /// Begin with all that the history has, from before the agent's start too
        #[arg(short, long)]
        all: bool,
    },
    /// Print a script that completes these commands, and the names of jobs and devices, in a shell
    #[command(
        after_help = "Example:\n  holdover completions bash > ~/.local/share/bash-completion/completions/holdover"
    )]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true, after_help = "Example:\n  holdover manual /usr/local/share/man/man1")]
    Manual {
        /// The directory
        dir: PathBuf,
    },
    /// Ask about this container's supervisor, as the chart has the kubelet do
    #[command(hide = true, after_help = "Example:\n  holdover probe ready")]
    Probe(ProbeArgs),
}

#[derive(Args)]
pub struct ConfigArgs {
    /// What to do
    pub action: ConfigAction,
    /// The file
    #[arg(default_value = "/etc/holdover/config.toml")]
    pub file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ConfigAction {
    /// Fail if an agent on this node would refuse it, and warn of what would not work
    Check,
}

#[derive(Args)]
pub struct ProbeArgs {
    /// What to ask
    pub probe: Probe,
    #[command(flatten)]
    pub node: NodeArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Probe {
    /// Wait a while for it to have a working agent, or to stand by for another, and else fail
    Ready,
    /// Wait a while for another to take over. In an uninstall, remove the device fence
    Replaced,
}

#[derive(Args)]
pub struct CleanupArgs {
    #[command(flatten)]
    pub node: NodeArgs,
    /// Keep running afterwards, and report ready, as a DaemonSet's container must
    #[arg(long)]
    pub stay: bool,
    /// Only remove what agents have written to the API server, for every node. It can run anywhere
    #[arg(long, conflicts_with_all = ["stay", "node_name"])]
    pub all_nodes: bool,
    /// Leave the agents' Leases, as for agents that go on observing
    #[arg(long, requires = "all_nodes")]
    pub keep_leases: bool,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let top = Cli::command();
        for command in top.get_subcommands().chain([&top]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples = help.lines().filter_map(|line| {
                line.split_once("  holdover ").or(line.split_once("  sudo holdover "))
            });
            let mut count = 0;
            for (_, example) in examples {
                let unquoted = example
                    .split_once('\'')
                    .map_or(example.to_owned(), |(before, _)| format!("{before}text"));
                let words = unquoted.split(' ').take_while(|word| *word != ">");
                assert!(
                    Cli::try_parse_from(["holdover"].into_iter().chain(words)).is_ok(),
                    "{example}"
                );
                count += 1;
            }
            assert!(count > 0, "{} has no example", command.get_name());
        }
    }

    /// With the flags, which are deferred.
    fn built() -> clap::Command {
        let mut top = Cli::command();
        top.build();
        top
    }

    /// A doc comment on a struct of flags would replace it.
    #[test]
    fn a_commands_help_begins_with_its_line_in_the_list() {
        let built = built();
        for listed in Cli::command().get_subcommands() {
            let name = listed.get_name();
            assert_eq!(built.find_subcommand(name).unwrap().get_about(), listed.get_about());
        }
    }

    #[test]
    fn the_manual_has_every_command_flag_and_call() {
        let page = include_str!("../../../docs/commands.md");
        let (top, mut flags) = (built(), 0);
        for command in top
            .get_subcommands()
            .filter(|command| !command.is_hide_set() && command.get_name() != "help")
        {
            let start = format!("`holdover {} ", command.get_name());
            let synopsis = page.split(&start).nth(1).unwrap_or_else(|| panic!("no {start}"));
            let synopsis = synopsis.split('`').next().unwrap();
            let own =
                command.get_arguments().filter(|arg| !arg.is_global_set() && !arg.is_hide_set());
            for flag in own.filter_map(|arg| arg.get_long()).filter(|flag| *flag != "help") {
                flags += 1;
                assert!(synopsis.contains(&format!("--{flag}")), "{start}lacks --{flag}");
            }
        }
        assert!(flags > 0);
        let api = include_str!("../../api/proto/holdover/v1/holdover.proto").lines();
        for call in api.filter_map(|line| line.strip_prefix("  rpc ")?.split('(').next()) {
            assert!(page.contains(&format!("`{call}`")), "no {call}");
        }
    }
}
