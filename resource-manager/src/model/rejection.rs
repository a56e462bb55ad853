//! Why a request can never be granted, and the limits on requests.

use crate::{ClassName, CpuSet, Name, Pages, Policy};

/// The most unfinished holds on a node.
pub const MAX_HOLDS: usize = 4096;
pub const MAX_DEVICES: usize = 64;
pub const MAX_VOLUMES: usize = 32;

/// Why a request was refused for good. Each message has the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error(
        "the name {0} is taken by another of your jobs; choose another name, or delete that job"
    )]
    NameTaken(Name),
    #[error("the CPU list is empty; name at least one CPU")]
    NoCpus,
    #[error("{wanted} exclusive CPUs can never fit: the pool has {} ({pool:?}); ask for fewer, or widen the agent's --cpu-pool", pool.len())]
    TooManyCpus { wanted: usize, pool: CpuSet },
    #[error("{wanted} isolated CPUs can never fit: the node offers {}; ask for fewer, or for pool=ordinary", pool.len())]
    TooManyIsolated { wanted: usize, pool: CpuSet },
    #[error("{wanted} exclusive CPUs can never fit with {policy}, even on an idle node (its pool is {pool:?}){}; ask for something else, or change the policy", if *beside { ", beside these devices" } else { "" })]
    NoFit { wanted: usize, policy: Policy, pool: CpuSet, beside: bool },
    #[error("{} MiB of memory can never fit: jobs may have {} MiB in all; ask for less", wanted.div_ceil(1 << 20), total >> 20)]
    TooMuchMemory { pages: Pages, wanted: u64, total: u64 },
    #[error(
        "{wanted} devices of class {class} can never fit: one user may have {cap}; ask for fewer"
    )]
    OverCap { class: ClassName, wanted: usize, cap: usize },
    #[error(
        "no NUMA node has all of these devices and CPUs, so they can never fit with numa=single-numa-node; ask for fewer, or for numa=restricted"
    )]
    NoNumaNode,
    #[error("CPU {0} is isolated; ask for it with the policy pool=isolated")]
    Isolated(CpuSet),
    #[error("CPU {cpus} is offline or does not exist; choose from the pool {pool:?}")]
    Offline { cpus: CpuSet, pool: CpuSet },
    #[error(
        "CPU {cpus} is left to the system and shared jobs; choose from the pool {pool:?}, or widen the agent's --cpu-pool"
    )]
    OutsidePool { cpus: CpuSet, pool: CpuSet },
    #[error(
        "there is no device class {class} (this node has: {known}); give a device's path, or add the class to the agent's config"
    )]
    UnknownClass { class: ClassName, known: String },
    #[error("{wanted} devices of class {class} can never fit: it has at most {max}; ask for fewer")]
    TooManyOfClass { class: ClassName, wanted: usize, max: usize },
    #[error("{0} and {1} are the same device; name it once")]
    DeviceTwice(String, String),
    #[error(
        "a job can have at most {MAX_DEVICES} devices and {MAX_VOLUMES} volumes; ask for fewer"
    )]
    TooLarge,
    #[error(
        "the node has its limit of {MAX_HOLDS} unfinished jobs; try again when some have finished"
    )]
    Full,
}
