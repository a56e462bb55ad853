//! The flags of the commands that are about jobs. Doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use clap_complete::ArgValueCandidates;
use holdover_api::v1::Selection;
use holdover_api::v1::prioritize_request::To;
use resource_manager::{CpuSet, Name};

use super::complete;
use super::values::*;
use crate::util::units::parse_duration;

// What `run` and `acquire` ask for.
#[derive(Args)]
pub struct ResourceArgs {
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
    /// This many NVIDIA GPUs: the same as --device gpu:COUNT
    #[arg(long, value_name = "COUNT", value_parser = parse_count, allow_negative_numbers = true)]
    pub gpus: Option<NonZeroU32>,
    /// A device to have exclusively; may be repeated
    #[arg(long, value_name = "PATH|ID|CLASS[:COUNT]", value_parser = parse_device, add = ArgValueCandidates::new(complete::classes_and_devices))]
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

#[derive(Args)]
pub struct RunArgs {
    /// A name for the job, unique among yours [default: its id]
    #[arg(long)]
    pub name: Option<Name>,
    #[command(flatten)]
    pub resources: ResourceArgs,
    /// This much memory, such as 8GiB (8G is 8 billion bytes): it waits until that is free, and can use no more
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, allow_negative_numbers = true)]
    pub memory: Option<u64>,
    /// The time between SIGTERM and the kill, at least 1s [default: the agent's, 30s]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub grace: Option<Duration>,
    /// Print the job's id and return. It goes on after you log out, and holdover logs shows its output
    #[arg(short, long)]
    pub detach: bool,
    /// Start only once this job has succeeded, and never if it does not; may be repeated
    #[arg(long, value_name = "JOB", add = ArgValueCandidates::new(complete::jobs_ever))]
    pub after: Vec<String>,
    /// Terminate the job when it has run this long. A short job can then start sooner [default: the node's]
    #[arg(long, value_name = "DUR", value_parser = parse_runtime, allow_negative_numbers = true)]
    pub max_runtime: Option<Duration>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND", value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct DeleteArgs {
    #[command(flatten)]
    pub selection: SelectionArgs,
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
    pub resources: ResourceArgs,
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
    #[arg(value_name = "NAME|RESOURCE", add = ArgValueCandidates::new(complete::subjects))]
    pub subjects: Vec<String>,
    /// They are jobs. Fail, with its status, if one has not succeeded
    #[arg(long, requires = "subjects")]
    pub check: bool,
    /// Wait until the node has no hold at all
    #[arg(long, conflicts_with = "subjects")]
    pub all: bool,
    /// Give up after this long [default: never]
    #[arg(long, visible_alias = "wait", value_name = "DUR", value_parser = parse_duration, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
    /// Check once, without waiting
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true).multiple(true))]
pub struct SelectionArgs {
    /// Jobs' names or ids
    #[arg(value_name = "NAME", group = "which", add = ArgValueCandidates::new(complete::jobs))]
    pub jobs: Vec<String>,
    /// Those whose name matches this glob, such as 'sweep-*'
    #[arg(long = "match", value_name = "GLOB", group = "which")]
    pub pattern: Option<String>,
    /// Those that have not started
    #[arg(long, group = "which")]
    pub waiting: bool,
    /// This user's, as root [default: your own]
    #[arg(long, group = "which", value_parser = parse_user)]
    pub user: Option<u32>,
    /// Every user's, as root
    #[arg(long, group = "which", conflicts_with_all = ["jobs", "user"])]
    pub all_users: bool,
    /// All of your own
    #[arg(long, group = "which", conflicts_with = "jobs")]
    pub all: bool,
}

impl From<SelectionArgs> for Selection {
    fn from(SelectionArgs { jobs, pattern, waiting, user, all_users, .. }: SelectionArgs) -> Self {
        Self { all: jobs.is_empty(), jobs, pattern, waiting, uid: user, all_users }
    }
}

#[derive(Args)]
pub struct PriorityArgs {
    /// Jobs with a higher number go first, and each comes with 0. top and bottom are beyond every other waiter's
    #[arg(value_name = "top|bottom|NUMBER", value_parser = parse_priority, allow_negative_numbers = true)]
    pub to: To,
    #[command(flatten)]
    pub selection: SelectionArgs,
}

#[derive(Args)]
pub struct StatusArgs {
    /// Keep it up to date, until you interrupt it
    #[arg(short, long, conflicts_with = "finished")]
    pub watch: bool,
    /// List only this user's jobs
    #[arg(short, long, value_parser = parse_user)]
    pub user: Option<u32>,
    /// List the jobs that have finished instead
    #[arg(short, long)]
    pub finished: bool,
    /// Leave nothing out to fit the screen
    #[arg(short, long)]
    pub all: bool,
}

#[derive(Args)]
pub struct UsageArgs {
    /// Only so many weeks, this one included [default: all that are kept]
    #[arg(long, value_name = "COUNT", value_parser = parse_count, allow_negative_numbers = true)]
    pub weeks: Option<NonZeroU32>,
    /// Only this user's
    #[arg(short, long, value_parser = parse_user)]
    pub user: Option<u32>,
    /// Print it as CSV
    #[arg(long)]
    pub csv: bool,
}
