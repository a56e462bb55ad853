//! How much memory each pod counts for, while it lives and after.

use super::{Container, ContainerSpec, Host, PodManager, Refusal, Warning};
use crate::{Hold, HoldId, Input, Ledger, Memory, Pages};

impl<H: Host> PodManager<H> {
    /// What a pod counts for with this container: its requests, or without its spec, what the runtime shows.
    pub(super) fn pod_memory(&self, id: HoldId, spec: &ContainerSpec) -> Memory {
        if let Some(pod) = self.api.spec(&spec.sandbox) {
            return pod.memory.clone();
        }
        let others = self.containers(id).iter().filter(|container| container.name != spec.name);
        others.fold(spec.memory.clone(), |sum, container| sum.plus(&container.memory))
    }

    /// Hugepages and the kubelet's reservations change without an event.
    pub(super) fn measure_memory(&mut self, ledger: &Ledger) {
        let capacity = self.host.allocatable_memory();
        if capacity != ledger.node().memory {
            self.inputs.push_back(Input::Capacity(capacity));
        }
    }

    /// Raises a container's memory limit from one amount to another, unless a holdover or a job has that memory.
    pub(super) fn grow_memory(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        before: u64,
        after: u64,
    ) -> Result<(), Refusal> {
        let Some(hold) =
            ledger.hold(id).filter(|hold| hold.is_live_pod() && self.is_gated(&spec.sandbox))
        else {
            return Ok(());
        };
        // The pod's spec may be behind. Where the limit was the request, it still is.
        let request = |container: &Container| match container.memory.of(Pages::Normal) {
            bytes if container.id == spec.id && bytes == before => (Pages::Normal, after),
            bytes => (Pages::Normal, bytes),
        };
        let declared = self.api.spec(&spec.sandbox).map_or(0, |pod| pod.memory.of(Pages::Normal));
        let wanted = Memory::from_iter(self.containers(id).iter().map(request))
            .at_least(&Memory::normal(declared));
        let obstacles = ledger.memory_conflicts(hold, &wanted);
        if !obstacles.is_empty() {
            let refusal = Refusal::Resize { container: spec.name.clone(), cpus: None, obstacles };
            self.warn(id, Warning::Resize(refusal.clone()));
            return Err(refusal);
        }
        if let Some(known) = self.container_mut(id, &spec.id)
            && known.memory.of(Pages::Normal) == before
        {
            known.memory = known.memory.at_least(&Memory::normal(after));
        }
        Ok(())
    }

    /// Follows a resize, or the spec of a pod that was adopted without it.
    pub(super) fn update_memory(&mut self, hold: &Hold) {
        if let Some(record) = self.record(hold.id)
            && !record.containers.is_empty()
            && let Some(spec) = self.api.spec(&record.sandbox)
            && hold.grant().is_some_and(|grant| grant.memory != spec.memory)
        {
            self.inputs.push_back(Input::SetMemory(hold.id, spec.memory.clone()));
        }
    }

    /// The memory of a pod with no task left. Its volumes in memory stay until the kubelet has removed them.
    pub(super) fn memory_in_files(&self, hold: &Hold) -> Memory {
        let cgroup = self.record(hold.id).and_then(|record| record.sandbox.cgroup.as_ref());
        let (Some(cgroup), Some(grant)) = (cgroup, hold.grant()) else { return Memory::default() };
        // A new sandbox of the same pod has the same files, and counts them itself.
        if self
            .records()
            .any(|(id, record)| id != hold.id && record.sandbox.cgroup.as_ref() == Some(cgroup))
        {
            return Memory::default();
        }
        // Doubt means that it still has all.
        grant
            .memory
            .iter()
            .map(|(pages, held)| (pages, self.host.memory_in_files(cgroup, pages).unwrap_or(held)))
            .collect()
    }
}
