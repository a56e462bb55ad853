//! What the config decides for workloads, with its defaults filled in. A reload replaces it.

use std::time::Duration;

use resource_manager::{MAX_HOLDS, NodePolicy, Partitions};

use super::{Config, DEFAULT_GRACE, MemoryPool};
use crate::linux::cgroups::Cgroup;
use crate::linux::{memory, partition};

const DEFAULT_JOBS_PER_USER: usize = MAX_HOLDS / 4;
/// A partition takes CPUs from the host itself, so that is the operator's to allow.
const DEFAULT_LOCKED: &str = "partition";

pub struct Settings {
    pub grace: Duration,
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
