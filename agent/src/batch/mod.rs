//! Workloads outside Kubernetes: the jobs that `holdover run` launches, and those that Slurm or systemd runs.

pub mod external;
pub mod run;

use std::time::Duration;

/// How often to check a draining hold of whose end an event should tell.
const RECHECK_PERIOD: Duration = Duration::from_secs(2);
