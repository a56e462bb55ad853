//! The cpuset, the NUMA nodes and the device rules that each cgroup should have, for every kind of workload.
//! The agent's `enforce` module writes them.

use std::collections::{BTreeMap, BTreeSet};

use crate::placement::{Mems, Partition};
use crate::{CpuSet, DeviceNode, Hold, HoldId, Inventory, Ledger, Memory, NumaSet};

/// Where a cgroup's tasks may run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cpuset {
    /// On exactly these CPUs, which are its own.
    Exclusive(CpuSet, Partition),
    /// On no others than these.
    Shared(CpuSet),
}

impl Cpuset {
    /// For `cpus` that a hold has to itself.
    pub fn exclusive(ledger: &Ledger, hold: &Hold, cpus: CpuSet) -> Self {
        Self::Exclusive(cpus, partition(ledger, hold))
    }

    /// For a job that has been granted.
    pub fn of_job(ledger: &Ledger, hold: &Hold) -> Self {
        let own = &hold.cpus() & ledger.node().topology.online();
        if !own.is_empty() {
            Self::exclusive(ledger, hold, own)
        } else if hold.is_sharing() {
            Self::Shared(ledger.shared_cpus())
        } else {
            // The kernel would put a job whose CPUs are all offline on everybody else's.
            Self::idle(ledger)
        }
    }

    /// For a job that waits or has lost its CPUs: outside the pool if possible, where it is in nobody's way.
    pub fn idle(ledger: &Ledger) -> Self {
        let node = ledger.node();
        let online = node.topology.online();
        let reserved = &(&(online - &node.isolated) - &node.pool) - &ledger.held_cpus();
        let choices = [reserved, ledger.shared_cpus(), online.clone()];
        Self::Shared(choices.into_iter().find(|cpus| !cpus.is_empty()).unwrap_or_default())
    }

    pub fn cpus(&self) -> &CpuSet {
        let (Self::Exclusive(cpus, _) | Self::Shared(cpus)) = self;
        cpus
    }
}

/// The kind of partition that a hold's exclusive CPUs are in.
pub fn partition(ledger: &Ledger, hold: &Hold) -> Partition {
    ledger.node().partitions.resolve(hold.request.policy.partition).0
}

/// The CPUs for a shared container that the kubelet gave `requested`, if it has to leave some that are `held`.
pub(crate) fn narrowed(ledger: &Ledger, requested: &CpuSet, held: &CpuSet) -> Option<CpuSet> {
    let requested = or_all(ledger, requested);
    if !requested.intersects(held) {
        return None;
    }
    let choices = [&(&requested & ledger.node().topology.online()) - held, ledger.shared_cpus()];
    choices.into_iter().find(|cpus| !cpus.is_empty())
}

/// To the runtime, an empty cpuset means every CPU.
pub(crate) fn or_all(ledger: &Ledger, cpus: &CpuSet) -> CpuSet {
    if cpus.is_empty() { ledger.node().topology.online() } else { cpus }.clone()
}

/// The NUMA nodes to bind a hold's memory to when it runs on `cpus`. With none, it may use all.
/// `size` gives a NUMA node's memory.
pub fn mems(ledger: &Ledger, hold: &Hold, cpus: &CpuSet, size: impl Fn(u32) -> Memory) -> NumaSet {
    let (topology, policy) = (&ledger.node().topology, hold.request.policy);
    if !policy.has_local_memory() {
        return NumaSet::new();
    }
    let nodes = topology.nodes_of(cpus).into_iter().map(|node| (node, size(node)));
    let (nodes, totals): (NumaSet, Vec<_>) = nodes.filter(|(_, total)| !total.is_empty()).unzip();
    // Bound to nodes that are too small, it would be killed within the memory that it was granted.
    let grants = ledger.granted().filter_map(Hold::grant);
    let there = grants.filter(|grant| !topology.nodes_of(&grant.cpus).is_disjoint(&nodes));
    let wanted: Memory = there.flat_map(|grant| grant.memory.iter()).collect();
    let fits = wanted.minus(&totals.iter().flat_map(Memory::iter).collect()).is_empty();
    if fits || policy.mems == Mems::Local { nodes } else { NumaSet::new() }
}

/// Each guarded device node, and the one job that may open it, if any.
pub type DeviceOwners = BTreeMap<DeviceNode, Option<HoldId>>;

/// Closes each granted device to all jobs but its owner, and the rest of every class to all.
/// `partitions` are those that held disks have now.
pub fn device_owners(
    ledger: &Ledger,
    inventory: &Inventory,
    partitions: &BTreeMap<DeviceNode, BTreeSet<DeviceNode>>,
) -> DeviceOwners {
    let members = inventory.values().flatten().flat_map(|device| &device.nodes);
    let mut owners: DeviceOwners = members.map(|node| (*node, None)).collect();
    let mut holds: Vec<_> = ledger.resource_holders().filter(|hold| !hold.is_pod()).collect();
    // After a stale journal, a job that has ended can seem to have a running job's device.
    holds.sort_by_key(|hold| !hold.is_vacated());
    for hold in holds {
        for device in hold.devices() {
            let added = device.nodes.iter().filter_map(|node| partitions.get(node)).flatten();
            owners.extend(device.nodes.iter().chain(added).map(|node| (*node, Some(hold.id))));
            // A partition can be written through its disk.
            owners.extend(device.within.map(|disk| (disk, None)));
        }
    }
    owners
}
