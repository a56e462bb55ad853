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

    /// Changes a container's memory limit. It is not raised while a holdover or a job has that memory.
    pub(super) fn resize_memory(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        (before, after): (u64, u64),
    ) -> Result<(), Refusal> {
        let Some(hold) = ledger.hold(id).filter(|hold| hold.is_live_pod()) else { return Ok(()) };
        // Where the limit was the request, it still is.
        let mut memory =
            self.container(id, &spec.id).map(|known| known.memory.clone()).unwrap_or_default();
        if memory.of(Pages::Normal) == before {
            memory = memory.minus(&Memory::normal(before)).plus(&Memory::normal(after));
        }
        let resized = ContainerSpec { memory, ..spec.clone() };
        if after > before {
            let shown = self.memory_in_containers(id, Some(&resized));
            let wanted = self.pod_memory(id, Some(&resized)).at_least(&shown);
            let obstacles =
                ledger.memory_conflicts(hold, &Memory::normal(wanted.of(Pages::Normal)));
            if !obstacles.is_empty() && self.is_gated(&spec.sandbox) {
                let refusal =
                    Refusal::Resize { container: spec.name.clone(), cpus: None, obstacles };
                self.warn(id, Warning::Resize(refusal.clone()));
                return Err(refusal);
            }
            self.occupy_memory(hold, wanted);
        }
        if let Some(known) = self.container_mut(id, &spec.id) {
            known.memory = resized.memory;
        }
        self.update_memory(hold);
        Ok(())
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
        let cgroup = sandbox.cgroup.as_ref().filter(|_| !self.records().any(counts_them));
        let Some(cgroup) = cgroup else { return Memory::default() };
        // If that cannot be read, it still has all.
        let left =
            |(pages, held)| (pages, self.host.memory_in_files(cgroup, pages).unwrap_or(held));
        grant.memory.iter().map(left).collect()
    }
}
