//! How much memory each pod counts for, while it lives and after.

use resource_manager::{Hold, HoldId, Input, Ledger, Memory, Pages};

use super::{Container, Pods, Sighting};
use crate::explain;
use crate::kubernetes::apiserver::Reason;
use crate::linux::cgroups::Cgroup;
use crate::linux::memory;

impl Pods {
    /// What a pod counts for with this container: its requests, or without its spec, what the runtime shows.
    pub(super) fn memory_with(&self, id: HoldId, sighting: &Sighting) -> Memory {
        let Some(record) = self.record(id) else { return Memory::default() };
        match self.api.spec(&record.sandbox) {
            Some(spec) => spec.memory.clone(),
            None => {
                let others = record.containers.iter().filter(|it| it.name != sighting.name);
                others.fold(sighting.weight.clone(), |sum, it| sum.plus(&it.weight))
            }
        }
    }

    /// Hugepages and the kubelet's reservations change without an event.
    pub fn measure_memory(&mut self, ledger: &Ledger) {
        let capacity = self.site.memory_pool.of(memory::for_pods(&self.hierarchy));
        self.inputs.extend((capacity != ledger.node().memory).then_some(Input::Capacity(capacity)));
    }

    /// Why a container's memory limit may not be raised yet, from one amount to another.
    pub fn crowded(
        &mut self,
        ledger: &Ledger,
        container: &str,
        (before, after): (u64, u64),
    ) -> Option<String> {
        let hold = ledger.hold(self.owner(container)?).filter(|it| it.is_live_pod())?;
        let record = self.record(hold.id).filter(|it| self.overrules(&it.sandbox))?;
        // The spec may be behind. Where the limit was the request, it still is.
        let weight = |it: &Container| match it.weight.of(Pages::Normal) {
            bytes if it.id == container && bytes == before => (Pages::Normal, after),
            bytes => (Pages::Normal, bytes),
        };
        let requested =
            self.api.spec(&record.sandbox).map_or(0, |spec| spec.memory.of(Pages::Normal));
        let wanted = Memory::from_iter(record.containers.iter().map(weight))
            .at_least(&Memory::normal(requested));
        let obstacles = ledger.memory_conflicts(hold, &wanted);
        let viewer = self.viewer(hold.id);
        let known = self.container_mut(hold.id, container)?;
        if obstacles.is_empty() {
            if known.weight.of(Pages::Normal) == before {
                known.weight = known.weight.at_least(&Memory::normal(after));
            }
            return None;
        }
        let reason = format!(
            "{} cannot have more memory yet: {}",
            known.name,
            explain::sentence(ledger, &viewer, hold, &obstacles)
        );
        self.warn(hold.id, Reason::ResizeWaiting, reason.clone());
        Some(reason)
    }

    /// Follows a resize, or the spec of a pod that was adopted without it.
    pub(super) fn reweigh(&mut self, hold: &Hold) {
        let running = self.record(hold.id).filter(|it| !it.containers.is_empty());
        if let Some(spec) = running.and_then(|it| self.api.spec(&it.sandbox))
            && hold.grant().is_some_and(|grant| grant.memory != spec.memory)
        {
            self.inputs.push_back(Input::SetMemory(hold.id, spec.memory.clone()));
        }
    }

    /// The memory of a pod with no task left. Its volumes in memory stay until the kubelet has removed them.
    pub(super) fn lingering(&self, hold: &Hold) -> Memory {
        let cgroup = self.record(hold.id).and_then(|it| it.sandbox.cgroup.as_ref());
        let (Some(cgroup), Some(grant)) = (cgroup, hold.grant()) else { return Memory::default() };
        // A new sandbox of the same pod has the same files, and counts them itself.
        if self
            .pods
            .iter()
            .any(|(id, pod)| *id != hold.id && pod.record.sandbox.cgroup.as_ref() == Some(cgroup))
        {
            return Memory::default();
        }
        let cgroup = Cgroup::at(self.hierarchy.clone(), cgroup.clone());
        // Doubt means that it still has all.
        let files = grant
            .memory
            .iter()
            .map(|(pages, held)| (pages, memory::in_files(&cgroup, pages).unwrap_or(held)));
        files.filter(|(pages, bytes)| *pages != Pages::Normal || *bytes >= memory::TRIFLE).collect()
    }
}
