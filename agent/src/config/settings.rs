//! What the config decides for workloads, with its defaults filled in. A reload replaces it.

use std::time::Duration;

use resource_manager::{MAX_HOLDS, NodePolicy, Partitions};

use super::{Config, DEFAULT_GRACE, MemoryPool, Runtime};
use crate::linux::cgroups::Cgroup;
use crate::linux::{memory, partition};

const DEFAULT_JOBS_PER_USER: usize = MAX_HOLDS / 4;
/// A partition takes CPUs from the host itself, so that is the operator's to allow.
const DEFAULT_LOCKED: &str = "partition";

/// The operator's limits on how long jobs run.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Runtimes {
    pub default: Option<Runtime>,
    pub max: Option<Runtime>,
}

impl Runtimes {
    /// The shorter of each.
    pub fn and(self, other: Self) -> Self {
        let shorter = |a: Option<Runtime>, b| a.into_iter().chain(b).min();
        Self { default: shorter(self.default, other.default), max: shorter(self.max, other.max) }
    }

    /// The limit of a job that has asked for this one. Fails with the maximum if that is less.
    pub fn limit(self, asked: Option<Duration>) -> Result<Option<Duration>, Duration> {
        match (asked, self.max) {
            (Some(asked), Some(Runtime(max))) if asked > max => Err(max),
            _ => Ok(asked.or(self.default.into_iter().chain(self.max).min().map(|limit| limit.0))),
        }
    }
}

pub struct Settings {
    pub grace: Duration,
    pub runtimes: Runtimes,
    pub policy: NodePolicy,
    pub partitions: Partitions,
    pub memory_pool: MemoryPool,
    pub limits_memory: bool,
    pub jobs_per_user: usize,
    pub keep_device_rules: bool,
}

impl Settings {
    /// `root` is the agent's cgroup.
    pub fn new(config: &Config, root: &Cgroup) -> Self {
        let locked =
            config.locked_policy.as_ref().map(|keys| keys.iter().map(|key| key.0.0).collect());
        Self {
            grace: config.grace.as_ref().map_or(DEFAULT_GRACE, |grace| grace.0),
            runtimes: Runtimes { default: config.default_runtime, max: config.max_runtime },
            policy: NodePolicy {
                default: config.policy.0,
                locked: locked.unwrap_or(vec![DEFAULT_LOCKED]),
            },
            partitions: Partitions {
                default: config.partition.as_ref().map(|kind| kind.0).unwrap_or_default(),
                supported: partition::is_supported(root),
                isolation_is_safe: partition::isolation_is_safe(),
            },
            memory_pool: MemoryPool(config.memory_pool),
            limits_memory: memory::can_limit(root.hierarchy()),
            jobs_per_user: config.max_jobs_per_user.map_or(DEFAULT_JOBS_PER_USER, usize::from),
            keep_device_rules: config.keep_device_rules.unwrap_or(true),
        }
    }
}
