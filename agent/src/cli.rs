//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use resource_manager::{BadPolicy, CpuSet, Name, Policy};

use crate::config::Mode;
use crate::kernel::cgroups::RootName;
use crate::units::parse_duration;

pub const DEFAULT_SOCKET: &str = "/run/holdover/holdover.sock";

const EXIT_STATUS: &str = "\
Exit status, for holdover's own failures:
  123  the agent cannot be reached     126  the command is not executable
  124  gave up waiting                 127  the command was not found
  125  rejected, or a bad request";

/// Keeps CPUs, devices and volumes held until the kernel confirms that their owner is gone.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
pub struct Cli {
    /// The agent's socket [default: /run/holdover/holdover.sock]
    #[arg(long, global = true, env = "HOLDOVER_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// How to print results
    #[arg(short, long, global = true, default_value = "text", ignore_case = true)]
    pub output: Output,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the node's agent in the foreground, as root
    #[command(after_help = "Example:\n  holdover agent --cpu-pool 2-15")]
    Agent(AgentArgs),
    /// Wait for resources, run a command on them, and exit with its status once they are released
    #[command(
        after_help = "Example:\n  holdover run --name train --cpus 4 --device gpu:1 --volume /scratch -- ./train"
    )]
    Run(RunArgs),
    /// Terminate a job, and return when it is released
    #[command(after_help = "Example:\n  holdover delete train --grace 10s")]
    Delete(DeleteArgs),
    /// Show the node and every unfinished job
    #[command(after_help = "Example:\n  holdover status -o json")]
    Status,
    /// Explain what a job waits for, or who has a resource
    #[command(
        after_help = "Examples:\n  holdover why train\n  holdover why default/web-0\n  holdover why /dev/nvme1n1\n  holdover why 2-3"
    )]
    Why {
        /// A job's name or id, a pod's NAMESPACE/NAME, a device class or id, a CPU list, or a path with a slash in it
        #[arg(value_name = "NAME|RESOURCE")]
        subject: String,
    },
    /// Check what this kernel allows, what that guarantees, and how to mend the rest
    #[command(after_help = "Example:\n  sudo holdover doctor")]
    Doctor,
    /// Remove all that a stopped agent has left on this node, as root
    #[command(
        after_help = "Give it the agent's own flags. With --node-name it clears the node's condition and taint too.\n\nExample:\n  holdover cleanup --config /etc/holdover/config.toml"
    )]
    Cleanup(CleanupArgs),
    /// Print recent events
    #[command(after_help = "Example:\n  holdover events --follow")]
    Events {
        /// Keep printing new ones
        #[arg(short, long)]
        follow: bool,
    },
}

/// Where an agent keeps things, and what it is called.
#[derive(Args)]
pub struct NodeArgs {
    /// A TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where holds are stored [default: /run/holdover/state]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The cgroup under which jobs run [default: holdover]
    #[arg(long, value_name = "NAME")]
    pub cgroup_root: Option<RootName>,
    /// This node's name in Kubernetes [default, for the agent: the host's name]
    #[arg(long, value_name = "NAME", value_parser = parse_node_name)]
    pub node_name: Option<String>,
    /// Where to serve /metrics, /healthz and /readyz [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_address: Option<SocketAddr>,
}

#[derive(Args)]
pub struct AgentArgs {
    #[command(flatten)]
    pub node: NodeArgs,
    /// The CPUs that jobs may have exclusively [default: all but the lowest core]
    #[arg(long, value_name = "LIST")]
    pub cpu_pool: Option<CpuSet>,
    /// Look after this node's pods too
    #[arg(long, value_name = "MODE", ignore_case = true)]
    pub kubernetes: Option<Mode>,
}

#[derive(Args)]
pub struct CleanupArgs {
    #[command(flatten)]
    pub node: NodeArgs,
    /// Keep running afterwards, and report ready, as a DaemonSet's container must
    #[arg(long)]
    pub stay: bool,
}

#[derive(Args)]
pub struct RunArgs {
    /// A name for the job, unique among yours [default: its id]
    #[arg(long)]
    pub name: Option<Name>,
    /// This many exclusive CPUs [default: the shared CPUs]
    #[arg(long, value_name = "COUNT", value_parser = parse_cpu_count, allow_negative_numbers = true)]
    pub cpus: Option<NonZeroU32>,
    /// These exclusive CPUs, such as 2-3,8
    #[arg(long, value_name = "LIST", conflicts_with = "cpus")]
    pub cpuset: Option<CpuSet>,
    /// How its CPUs are chosen, such as numa=single-numa-node,cores=whole; may be repeated. The keys are
    /// numa, nodes, cores, align, mems, pool and partition [default: the node's]
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = parse_policy)]
    pub policy: Vec<String>,
    /// This much memory, such as 8GiB (8G is 8 billion bytes): it waits until that is free, and can use no more
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_negative_numbers = true)]
    pub memory: Option<u64>,
    /// A device to have exclusively; may be repeated
    #[arg(long, value_name = "PATH|ID|CLASS[:COUNT]", value_parser = parse_device)]
    pub device: Vec<DeviceArg>,
    /// A directory to have exclusively, with all beneath it; may be repeated
    #[arg(long, value_name = "DIR")]
    pub volume: Vec<PathBuf>,
    /// The time between SIGTERM and the kill, at least 1s [default: the agent's, 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub grace: Option<Duration>,
    /// Give up after waiting this long [default: never]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub wait: Option<Duration>,
    /// Give up unless the job can start now
    #[arg(long, conflicts_with = "wait")]
    pub no_wait: bool,
    /// Terminate the job when it has run this long
    #[arg(long, value_name = "DUR", value_parser = parse_runtime, allow_negative_numbers = true)]
    pub max_runtime: Option<Duration>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl RunArgs {
    /// How long the job will wait; for ever if `None`.
    pub fn patience(&self) -> Option<Duration> {
        self.wait.or(self.no_wait.then_some(Duration::ZERO))
    }
}

#[derive(Args)]
pub struct DeleteArgs {
    /// The job's name or id
    pub name: String,
    /// The time between SIGTERM and the kill, at least 1s [default: the job's own]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub grace: Option<Duration>,
    /// Return at once and free the name. The job keeps its resources until it is gone
    #[arg(long)]
    pub force: bool,
}

#[derive(Clone)]
pub enum DeviceArg {
    Path(PathBuf),
    Class(String, NonZeroU32),
    /// A class or an id; only the agent can tell.
    Name(String),
}

fn parse_device(text: &str) -> Result<DeviceArg, String> {
    let text = text.trim();
    // A MIG slice's id has slashes, and a PCI address colons.
    if text.contains('/') && !text.to_lowercase().starts_with("mig-") {
        return Ok(DeviceArg::Path(text.into()));
    }
    let remedy = || "write a path, an id, or CLASS:COUNT with a count of 1 or more".to_owned();
    match text.split_once(':').filter(|(_, count)| !count.contains(':')) {
        None if !text.is_empty() => Ok(DeviceArg::Name(text.to_owned())),
        None | Some(("", _)) => Err(remedy()),
        Some((class, count)) => Ok(DeviceArg::Class(
            class.trim().to_lowercase(),
            count.trim().parse().map_err(|_| remedy())?,
        )),
    }
}

pub fn parse_node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let valid = (1..=253).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    valid.then_some(name).ok_or_else(|| {
        format!("{text:?} cannot name a node; give the name that kubectl get nodes shows")
    })
}

fn parse_cpu_count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim().parse().map_err(|_| {
        "give a whole number from 1; name CPUs with --cpuset, or leave both out for the shared CPUs"
    })
}

fn parse_policy(text: &str) -> Result<String, BadPolicy> {
    text.parse::<Policy>().map(|_| text.to_owned())
}

fn parse_memory(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|it| it.as_u64()).map_err(|_| "write a size such as 500MB or 8GiB")
}

fn parse_runtime(text: &str) -> Result<Duration, String> {
    let span = Some(parse_duration(text)?).filter(|span| !span.is_zero());
    span.ok_or_else(|| "no job can run for no time; leave it out for no limit".to_owned())
}

/// clap's several paragraphs as one line: the error, any tip, and where to read more.
pub fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let said = |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more");
    let parts = text.trim().trim_start_matches("error: ").split("\n\n").filter(said);
    let parts = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    format!("{} (see --help)", parts.collect::<Vec<_>>().join("; "))
}
