//! What the node offers, and its settings.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{ClassName, Cordons, CpuSet, Memory, NodePolicy, Partitions, Policy, Pool, Topology};

/// The node's CPUs and the operator's policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub topology: Topology,
    /// The CPUs that may be granted exclusively while they are online.
    pub pool: CpuSet,
    /// CPUs that the kernel was told to isolate. No shared workload runs on them.
    pub isolated: CpuSet,
    /// Those of them that may be granted to a workload that asks for such.
    pub isolated_pool: CpuSet,
    /// Shared workloads keep off the CPUs outside the pool, for as long as it has a free one.
    pub strict_reservation: bool,
    pub policy: NodePolicy,
    /// Whether exclusive CPUs are taken from the host's own tasks too.
    pub partitions: Partitions,
    /// The memory that holds may have between them.
    pub memory: Memory,
    /// Scans find their members.
    pub classes: BTreeMap<ClassName, Class>,
    /// Whether the node has conditions, such as free disk, to check before every grant.
    pub has_conditions: bool,
    /// How long a killed hold may keep tasks before it counts as stuck.
    pub stuck_after: Duration,
    pub cordons: Cordons,
}

/// What is known of a device class without a scan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// The most members it can ever have, if that is known.
    pub max: Option<usize>,
    /// The most that one user's jobs may have at a time.
    pub per_user: Option<usize>,
}

impl Node {
    /// The CPUs that may be granted exclusively now.
    pub fn online_pool(&self) -> CpuSet {
        &self.pool & self.topology.online()
    }

    /// The CPUs that may be granted now under a policy.
    pub fn pool_for(&self, policy: Policy) -> CpuSet {
        self.whole_pool(policy) & self.topology.online()
    }

    pub(crate) fn whole_pool(&self, policy: Policy) -> &CpuSet {
        if policy.pool == Pool::Isolated { &self.isolated_pool } else { &self.pool }
    }

    /// The classes that have a cap for each user, with that cap.
    pub(crate) fn caps(&self) -> impl Iterator<Item = (&ClassName, usize)> {
        self.classes.iter().filter_map(|(name, class)| Some((name, class.per_user?)))
    }
}
