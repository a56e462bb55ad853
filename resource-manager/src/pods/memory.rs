//! How much memory each pod counts for, while it lives and after.

use std::collections::BTreeMap;

use super::{ContainerSpec, Host, PodManager, PodRecord, Refusal, Warning};
use crate::{Grant, Hold, HoldId, Input, Ledger, Memory, Pages};

impl<H: Host> PodManager<H> {
    /// What a pod counts for, with a `new` container: its requests, or without its spec, what the runtime shows.
    pub(super) fn pod_memory(&self, id: HoldId, new: Option<&ContainerSpec>) -> Memory {
        let shown = self.memory_in_containers(id, new);
        match self.spec_of(id) {
            // The watch may have yet to show a resize.
            Some(pod) if pod.has_exact_limits => pod.memory.at_least(&shown),
            Some(pod) => pod.memory.clone(),
            None => shown,
        }
    }

    /// Of those that have one name, the latest counts.
    pub(super) fn memory_in_containers(&self, id: HoldId, new: Option<&ContainerSpec>) -> Memory {
        let known =
            self.containers(id).iter().map(|container| (&container.name, &container.memory));
        let latest: BTreeMap<_, _> =
            known.chain(new.map(|spec| (&spec.name, &spec.memory))).collect();
        latest.into_values().flat_map(Memory::iter).collect()
    }

    /// Hugepages and the kubelet's reservations change without an event.
    pub(super) fn measure_memory(&mut self, ledger: &Ledger) {
        let capacity = self.host.allocatable_memory();
        if capacity != ledger.node().memory {
            self.inputs.push_back(Input::Capacity(capacity));
        }
    }

    /// Raises a container's memory limit, unless a holdover or a job has that memory.
    pub(super) fn grow_memory(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        from: u64,
        to: u64,
    ) -> Result<(), Refusal> {
        let Some(hold) = ledger.hold(id).filter(|hold| hold.is_live_pod() && to > from) else {
            return Ok(());
        };
        let resized =
            ContainerSpec { memory: self.resized(id, &spec.id, from, to), ..spec.clone() };
        let shown = self.memory_in_containers(id, Some(&resized));
        let wanted = self.pod_memory(id, Some(&resized)).at_least(&shown);
        let obstacles = ledger.memory_conflicts(hold, &Memory::normal(wanted.of(Pages::Normal)));
        if !obstacles.is_empty() && self.is_gated(&spec.sandbox) {
            let refusal = Refusal::Resize { container: spec.name.clone(), cpus: None, obstacles };
            self.warn(id, Warning::Resize(refusal.clone()));
            return Err(refusal);
        }
        self.occupy_memory(hold, wanted);
        self.set_limit(ledger, id, &spec.id, from, to);
        Ok(())
    }

    pub(super) fn set_limit(&mut self, ledger: &Ledger, id: HoldId, of: &str, from: u64, to: u64) {
        let memory = self.resized(id, of, from, to);
        if let Some(hold) = ledger.hold(id).filter(|hold| hold.is_live_pod() && from != to)
            && let Some(known) = self.container_mut(id, of)
        {
            known.memory = memory;
            self.update_memory(hold);
        }
    }

    /// A container's request after a change of its limit. Where the limit was the request, it still is.
    fn resized(&self, id: HoldId, container: &str, from: u64, to: u64) -> Memory {
        let memory =
            self.container(id, container).map(|known| known.memory.clone()).unwrap_or_default();
        if memory.of(Pages::Normal) != from {
            return memory;
        }
        memory.minus(&Memory::normal(from)).plus(&Memory::normal(to))
    }

    /// Follows a resize, or the spec of a pod that was adopted without it.
    pub(super) fn update_memory(&mut self, hold: &Hold) {
        let memory = self.pod_memory(hold.id, None);
        if let Some(PodRecord { sandbox, .. }) = self.record(hold.id)
            && hold.is_live_pod()
            && self.api.spec(sandbox).is_some()
            && hold.request.memory != memory
        {
            let is_gated = self.is_gated(sandbox);
            self.inputs.push_back(Input::SetMemory(hold.id, memory.clone()));
            if !is_gated {
                self.occupy_memory(hold, memory);
            }
        }
    }

    fn occupy_memory(&mut self, hold: &Hold, memory: Memory) {
        let mut request = hold.request.clone();
        request.set_exact(Grant { memory, ..Grant::default() });
        self.inputs.push_back(Input::Occupy(hold.id, request));
    }

    /// The memory of a pod with no task left. Its volumes in memory stay until the kubelet has removed them.
    pub(super) fn memory_in_files(&self, ledger: &Ledger, hold: &Hold) -> Memory {
        let (Some(PodRecord { sandbox, .. }), Some(grant)) = (self.record(hold.id), hold.grant())
        else {
            return Memory::default();
        };
        // A new sandbox of the same pod has the same files, and counts them itself. Of one sandbox's holds, one does.
        let counts_them = |(id, other): (HoldId, &PodRecord)| {
            let is_first = id < hold.id && ledger.hold(id).is_some_and(Hold::is_vacated);
            other.sandbox.cgroup == sandbox.cgroup && (other.sandbox.id != sandbox.id || is_first)
        };
        let mut of_pod =
            self.pods.of_uid(&sandbox.uid).filter_map(|id| Some((id, self.record(id)?)));
        let cgroup = sandbox.cgroup.as_ref().filter(|_| !of_pod.any(counts_them));
        let Some(cgroup) = cgroup else { return Memory::default() };
        // If that cannot be read, it still has all.
        let left =
            |(pages, held)| (pages, self.host.memory_in_files(cgroup, pages).unwrap_or(held));
        grant.memory.iter().map(left).collect()
    }
}
