//! What is freed when the kernel shows that a container has no task left.

use std::time::Duration;

use super::{CgroupError, CgroupState, Host, PodManager, Sandbox};
use crate::{CpuSet, Hold, HoldId, Input, Ledger};

/// How often to check a pod of which no event may tell: a draining one, and one that runs nothing.
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// How long [`PodManager::check_later`] leaves to the calls that have waited for the agent.
const CHECK_DELAY: Duration = Duration::from_secs(1);
/// So many of those checks take about a millisecond.
const CHECKS_IN_A_STEP: usize = 32;

impl<H: Host> PodManager<H> {
    /// Drops a pod's containers that are gone. A draining pod's CPUs go with each, and the rest with the last.
    pub fn check_cgroups(&mut self, ledger: &Ledger, id: HoldId) {
        if self.unchecked.remove(&id) {
            // It may turn out to run nothing.
            self.pods.touch(id);
        }
        for container in self.container_ids(id, |container| !container.pending) {
            if self.watch_container(id, &container) != CgroupState::Populated
                && self.undo_partition(id, &container)
                && let Some(pod) = self.pods.get_mut(id)
            {
                pod.record.containers.retain(|known| known.id != container);
                pod.stale.remove(&container);
                pod.watches.remove(&container);
                self.changed.insert(id);
            }
        }
        let Some(hold) = ledger.hold(id).filter(|hold| needs_evidence(hold)) else { return };
        if hold.drain().is_none() {
            return self.update_memory(hold);
        }
        let idle = self.idle_cpus(hold);
        if self.record(id).is_some_and(|record| record.containers.is_empty()) {
            self.inputs.push_back(Input::VacatedExcept(id, self.memory_in_files(ledger, hold)));
        } else if hold.is_pod() && !idle.is_empty() {
            self.inputs.push_back(Input::ReleaseCpus(id, idle));
        }
    }

    /// Puts off the check of a live pod that has started a container and holds only memory, so that no decision
    /// waits for all of those. Returns whether it is such a pod. Its drain has it checked at once.
    pub(super) fn check_later(&mut self, hold: &Hold) -> bool {
        let runs = self.containers(hold.id).iter().any(|container| !container.pending);
        let can_wait = runs && !hold.holds_resources();
        if can_wait {
            self.unchecked.insert(hold.id);
            self.next_check.get_or_insert(self.host.now() + CHECK_DELAY);
        }
        can_wait
    }

    /// Does some of the checks that were put off.
    pub(super) fn check_some(&mut self, ledger: &Ledger) {
        for id in Vec::from_iter(self.unchecked.iter().copied().take(CHECKS_IN_A_STEP)) {
            self.check_cgroups(ledger, id);
        }
        self.next_check = (!self.unchecked.is_empty()).then(|| self.host.now());
    }

    /// The kubelet has given `cpus` to the pod `to`. That proves that it keeps them for no other.
    pub(super) fn on_kubelet_assigned(&mut self, ledger: &Ledger, to: HoldId, cpus: &CpuSet) {
        for hold in other_pods_with(ledger, to, cpus) {
            self.check_cgroups(ledger, hold.id);
        }
        self.release_idle_cpus(ledger, to, cpus);
    }

    /// Takes from every pod but `to` those of `cpus` that none of its containers is on.
    pub(super) fn release_idle_cpus(&mut self, ledger: &Ledger, to: HoldId, cpus: &CpuSet) {
        for hold in other_pods_with(ledger, to, cpus) {
            let idle = &self.idle_cpus(hold) & cpus;
            if !idle.is_empty() {
                self.inputs.push_back(Input::ReleaseCpus(hold.id, idle));
            }
        }
    }

    /// The CPUs that a pod holds for no container that is, or may be, there.
    pub(super) fn idle_cpus(&self, hold: &Hold) -> CpuSet {
        let exclusive =
            || self.containers(hold.id).iter().filter(|known| known.cpus.own().is_some());
        let mut idle = exclusive().fold(hold.cpus(), |idle, known| &idle - known.cpus.recorded());
        // The runtime applies an update only after the reply, and not at all if that is late.
        for cgroup in exclusive().filter_map(|known| known.cgroup.as_ref()) {
            match (!idle.is_empty()).then(|| self.host.cpus(cgroup)) {
                Some(Ok(current)) => idle = &idle - &current,
                Some(Err(CgroupError::Failed(_))) => return CpuSet::default(),
                Some(Err(CgroupError::Gone)) | None => {}
            }
        }
        idle
    }

    fn to_poll<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = HoldId> {
        self.pods.active().filter_map(|(id, pod)| {
            let hold = ledger.hold(id)?;
            (needs_evidence(hold) && (hold.drain().is_some() || pod.watches.is_empty()))
                .then_some(id)
        })
    }

    pub(super) fn schedule_poll(&mut self, ledger: &Ledger) {
        let is_needed = self.to_poll(ledger).next().is_some();
        self.next_poll = is_needed.then(|| self.next_poll.unwrap_or(self.host.now() + POLL_PERIOD));
    }

    /// containerd does not report the stop of a sandbox that it had before its own restart.
    pub(super) fn poll_cgroups(&mut self, ledger: &Ledger) {
        self.next_poll = None;
        for id in self.to_poll(ledger).collect::<Vec<_>>() {
            if self.record(id).is_some_and(|record| self.has_stopped(&record.sandbox)) {
                self.stop_pod(ledger, id);
            } else {
                self.check_cgroups(ledger, id);
            }
        }
    }

    /// Whether the kubelet has removed a sandbox's cgroup, or the pause process has left it.
    pub(super) fn has_stopped(&self, sandbox: &Sandbox) -> bool {
        sandbox.cgroup.as_ref().is_some_and(|cgroup| match self.host.state(cgroup) {
            CgroupState::Gone => true,
            CgroupState::Empty => sandbox.has_pause,
            CgroupState::Populated => false,
        })
    }
}

fn other_pods_with<'a>(ledger: &'a Ledger, but: HoldId, cpus: &CpuSet) -> Vec<&'a Hold> {
    if cpus.is_empty() {
        return Vec::new();
    }
    let has_any = |hold: &&Hold| hold.grant().is_some_and(|grant| grant.cpus.intersects(cpus));
    let others = ledger.resource_holders().filter(|hold| hold.is_pod() && hold.id != but);
    others.filter(has_any).collect()
}

/// Whether a hold's cgroups have yet to show its tasks gone, or its memory.
fn needs_evidence(hold: &Hold) -> bool {
    !hold.is_vacated() || hold.grant().is_some_and(|grant| !grant.memory.is_empty())
}
