//! All that the pod policy needs of its surroundings. The agent and the simulation each provide it.

use std::path::Path;

use super::{ClaimName, LeaseRequest, PodManager, Refusal, Sandbox, Warning};
use crate::enforcement::Cpuset;
use crate::{CpuSet, HoldId, Ledger, Memory, Moment, Obstacle, Pages};

/// The kernel. A cgroup is given by its path from the top of the hierarchy. No method may block.
pub trait Host {
    /// One incarnation of a cgroup, which is watched until this is dropped.
    type Watch;

    fn now(&self) -> Moment;
    /// A random id that no hold has had.
    fn new_id(&self) -> HoldId;
    /// Whether the operator has said that this pod never waits.
    fn is_exempt(&self, sandbox: &Sandbox) -> bool;
    /// Whether the operator has said that the volume with this path is not guarded.
    fn is_ignored(&self, volume: &str) -> bool;

    /// Has [`PodManager::check_cgroups`] called for `id` when the cgroup may have become empty.
    fn watch(&self, id: HoldId, cgroup: &Path) -> Result<Self::Watch, CgroupError>;
    /// Whether a watched cgroup has tasks. If that cannot be read, it counts as yes.
    fn is_populated(&self, watch: &Self::Watch) -> bool;
    /// The same for a cgroup that is not watched.
    fn state(&self, cgroup: &Path) -> CgroupState;
    /// Whether that is [`CgroupState::Gone`]. It is much quicker.
    fn is_gone(&self, cgroup: &Path) -> bool;
    /// The names of the cgroups that have tasks, in the cgroup of the pod with this UID, unless that is gone.
    /// It searches, so it is slow.
    fn populated_cgroups(&self, uid: &str) -> Result<Vec<String>, CgroupError>;

    /// The CPUs that a container's tasks may use.
    fn cpus(&self, cgroup: &Path) -> Result<CpuSet, CgroupError>;
    /// Writes a container's cpuset, and reads it back.
    fn set_cpuset(&self, cgroup: &Path, cpuset: &Cpuset) -> Result<(), CgroupError>;
    /// Ends a container's partition. If its cgroup has been removed, `cpus` are those that it had.
    fn undo_partition(&self, cgroup: &Path, cpus: &CpuSet) -> Result<(), CgroupError>;
    fn lift_quota(&self, cgroup: &Path) -> Result<(), CgroupError>;

    /// The bytes of a cgroup's files in memory, unless they cannot be read.
    fn memory_in_files(&self, cgroup: &Path, pages: Pages) -> Option<u64>;
    /// The memory that holds may have between them.
    fn allocatable_memory(&self) -> Memory;
    fn numa_memory(&self, node: u32) -> Memory;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupState {
    Gone,
    Empty,
    /// It has some, or cannot be read.
    Populated,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CgroupError {
    Gone,
    /// The kernel's error.
    Failed(String),
}

/// The owner of the ledger. A call of the runtime's takes several of its steps.
pub trait Engine {
    type Host: Host;

    /// Runs `act`, and then applies every input, and stores and carries out every effect, until none is left.
    fn step<T>(&mut self, act: impl FnOnce(&mut PodManager<Self::Host>, &Ledger) -> T) -> T;
    /// A job that is still on these CPUs of a pod's, after one more try to move it.
    fn job_in_the_way(&mut self, pod: HoldId, cpus: CpuSet) -> Option<Obstacle>;
}

/// Something to ask of the API server. The engine never waits for it.
#[derive(Clone, Debug)]
pub enum ApiRequest {
    /// Tell a pod why it waits.
    Refused(HoldId, Sandbox, Refusal),
    /// Tell a pod of something that does not keep it from running.
    Warn(HoldId, Sandbox, Warning),
    /// Have the kubelet try a pod again now.
    Retry(Sandbox),
    Relist,
    /// Read these claims, and answer with [`ApiEvent::Claim`](super::ApiEvent::Claim).
    ReadClaims(Vec<ClaimName>),
    /// Read these ResourceClaims, and answer with [`ApiEvent::Allocation`](super::ApiEvent::Allocation).
    ReadAllocations(Vec<ClaimName>),
    Lease(LeaseRequest),
}
