//! The starts and stops of sandboxes and containers.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::refusal::Wait;
use super::store::Pod;
use super::{
    ApiRequest, CgroupError, CgroupState, Container, Gap, Host, PodManager, PodRecord, Sandbox,
};
use crate::{Cause, Hold, HoldId, Input, Ledger, Phase};

impl<H: Host> PodManager<H> {
    pub fn recover(&mut self, hold: &Hold, record: PodRecord) {
        // The kubelet may be between two of its slow retries, and is told when the pod can start.
        let was_waiting = !hold.outstanding().is_empty()
            || hold.needs_cpus()
            || matches!(hold.phase, Phase::Reserved(_));
        let mut pod = Pod::new(record);
        if was_waiting && pod.record.containers.iter().all(|container| !container.pending) {
            pod.wait = Some(Wait::new(self.host.now()));
        }
        self.pods.insert(hold.id, pod);
        if !self.check_later(hold) {
            for container in self.container_ids(hold.id, |container| !container.pending) {
                self.watch_container(hold.id, &container);
            }
        }
    }

    /// The kubelet gives a pod a new sandbox only when it is done with the old.
    pub(super) fn run_sandbox(&mut self, ledger: &Ledger, new: &Sandbox) {
        let mut earlier = BTreeSet::from_iter(self.pods.of_uid(&new.uid));
        if new.is_static {
            earlier.extend(self.pods.matching(|old| old.is_static && old.label() == new.label()));
        }
        earlier.retain(|id| self.record(*id).is_some_and(|old| old.sandbox.id != new.id));
        earlier.into_iter().for_each(|id| self.stop_pod(ledger, id));
        // The kubelet has mounted its claims, so they are bound by now.
        if let Some(spec) = self.api.spec(new).filter(|_| !self.api.has_bound_claims(new)) {
            self.requests.push(ApiRequest::ReadClaims(spec.claims.clone()));
        }
    }

    /// The agent may have been down when this sandbox took another's place.
    pub(super) fn ensure_sandbox(&mut self, ledger: &Ledger, sandbox: &Sandbox) {
        if self.pods.of_sandbox(&sandbox.id).next().is_none() {
            self.run_sandbox(ledger, sandbox);
        }
    }

    pub(super) fn stop_sandbox(&mut self, ledger: &Ledger, sandbox: &str) {
        for id in Vec::from_iter(self.pods.of_sandbox(sandbox)) {
            self.stop_pod(ledger, id);
        }
    }

    /// No container can start in this pod any more.
    pub(super) fn stop_pod(&mut self, ledger: &Ledger, id: HoldId) {
        for container in self.container_ids(id, |container| container.pending) {
            self.end_pending(id, &container);
        }
        self.inputs.push_back(Input::drain(id, Cause::Stopped));
        self.check_cgroups(ledger, id);
    }

    /// A container is about to run its first instruction.
    pub(super) fn start_container(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        container: &str,
        cgroup: Option<PathBuf>,
    ) {
        let Some(Container { name, pending, .. }) = self.container(id, container) else { return };
        let (name, pending) = (name.clone(), *pending);
        if let Some(pod) = self.pods.get_mut(id) {
            let used = pod.record.unused_volumes.extract_if(.., |_, container| *container == name);
            self.changed.extend((used.count() > 0).then_some(id));
        }
        if pending && let Some(known) = self.container_mut(id, container) {
            // Another plugin can change it.
            known.cgroup = cgroup;
            match self.watch_container(id, container) {
                CgroupState::Populated => self.end_pending(id, container),
                CgroupState::Empty => {}
                // As in a virtual machine. Only the runtime can say when it is gone.
                CgroupState::Gone => *self.stats.unguarded.entry(Gap::NoCgroup).or_default() += 1,
            }
        }
        self.apply_cpuset(ledger, id, container);
        self.inputs.push_back(Input::Started(id));
    }

    pub(super) fn stop_container(&mut self, ledger: &Ledger, container: &str) {
        if let Some(id) = self.pods.owner(container) {
            self.end_pending(id, container);
            self.check_cgroups(ledger, id);
        }
    }

    /// From now on, only its cgroup says whether a container is there.
    pub(super) fn end_pending(&mut self, id: HoldId, container: &str) {
        if let Some(known) = self.container_if(id, container, |known| known.pending) {
            known.pending = false;
        }
    }

    /// Watches a container's cgroup, if it has one, and says whether it has tasks. If that cannot be read, it counts as yes.
    pub(super) fn watch_container(&mut self, id: HoldId, container: &str) -> CgroupState {
        let cgroup = self.container(id, container).and_then(|known| known.cgroup.clone());
        let (Some(cgroup), Some(pod)) = (cgroup, self.pods.get_mut(id)) else {
            return CgroupState::Gone;
        };
        let watch = match pod.watches.get(container) {
            Some(watch) => watch,
            None => match self.host.watch(id, &cgroup) {
                Ok(watch) => pod.watches.entry(container.to_owned()).or_insert(watch),
                Err(CgroupError::Gone) => return CgroupState::Gone,
                Err(CgroupError::Failed(_)) => return CgroupState::Populated,
            },
        };
        if self.host.is_populated(watch) { CgroupState::Populated } else { CgroupState::Empty }
    }
}
