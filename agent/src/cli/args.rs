//! The flags of the commands that have many.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use resource_manager::{CpuSet, Name};

use super::values::*;
use crate::daemon::NodeArgs;
use crate::util::units::parse_duration;

#[derive(Args)]
pub struct CleanupArgs {
    #[command(flatten)]
    pub node: NodeArgs,
    /// Keep running afterwards, and report ready, as a DaemonSet's container must
    #[arg(long)]
    pub stay: bool,
    /// Only remove the condition and the taint, from every node of the cluster. It can run anywhere
    #[arg(long, conflicts_with_all = ["stay", "node_name"])]
    pub all_nodes: bool,
}

// What `run` and `acquire` ask for.
#[derive(Args)]
pub struct Wants {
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
    /// A device to have exclusively; may be repeated
    #[arg(long, value_name = "PATH|ID|CLASS[:COUNT]", value_parser = parse_device)]
    pub device: Vec<DeviceArg>,
    /// A directory to have exclusively, with all beneath it; may be repeated
    #[arg(long, value_name = "DIR")]
    pub volume: Vec<PathBuf>,
    /// Give up after waiting this long [default: never]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub wait: Option<Duration>,
    /// Give up unless the job can start now
    #[arg(long, conflicts_with = "wait")]
    pub no_wait: bool,
}

impl Wants {
    /// How long the job will wait; for ever if `None`.
    pub fn wait_timeout(&self) -> Option<Duration> {
        self.wait.or(self.no_wait.then_some(Duration::ZERO))
    }
}

#[derive(Args)]
pub struct RunArgs {
    /// A name for the job, unique among yours [default: its id]
    #[arg(long)]
    pub name: Option<Name>,
    #[command(flatten)]
    pub wants: Wants,
    /// This much memory, such as 8GiB (8G is 8 billion bytes): it waits until that is free, and can use no more
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_negative_numbers = true)]
    pub memory: Option<u64>,
    /// The time between SIGTERM and the kill, at least 1s [default: the agent's, 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub grace: Option<Duration>,
    /// Terminate the job when it has run this long
    #[arg(long, value_name = "DUR", value_parser = parse_runtime, allow_negative_numbers = true)]
    pub max_runtime: Option<Duration>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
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

#[derive(Args)]
pub struct AcquireArgs {
    /// A name for the hold, or the id of one that is acquired
    pub name: Name,
    #[command(flatten)]
    pub wants: Wants,
    /// Bind the hold, once it is granted, to the Slurm job, systemd unit or cgroup that this process is in
    #[arg(long, value_name = "PID|self", value_parser = parse_pid, allow_negative_numbers = true)]
    pub cgroup_of: Option<u32>,
    /// How long its manager may take to end it after a release; stuck_after counts from then [default: the agent's, 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub grace: Option<Duration>,
}

#[derive(Args)]
pub struct WaitArgs {
    /// Jobs, pods or resources, as for why [default: every hold that is draining]
    #[arg(value_name = "NAME|RESOURCE")]
    pub subjects: Vec<String>,
    /// Wait until the node has no hold at all
    #[arg(long, conflicts_with = "subjects")]
    pub all: bool,
    /// Give up after this long [default: never]
    #[arg(long, visible_alias = "wait", value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
    /// Only look
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
}
