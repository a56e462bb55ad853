//! The kernel's word that a container has no task left, and what that frees.

use std::time::Duration;

use resource_manager::{CpuSet, Hold, HoldId, Input, Ledger, Moment};

use super::{Pod, Pods, Sandbox};
use crate::linux::cgroups::{Cgroup, Tasks};
use crate::linux::now;

/// How often to look at a pod that no event may tell of: a deleted one, and one with nothing running.
const SWEEP: Duration = Duration::from_secs(2);

impl Pods {
    /// Drops the containers that are gone. A draining pod's CPUs go with each, and the rest with the last.
    pub fn look(&mut self, ledger: &Ledger, id: HoldId) {
        let started =
            self.record(id).into_iter().flat_map(|it| &it.containers).filter(|it| !it.promised);
        for container in started.map(|it| it.id.clone()).collect::<Vec<_>>() {
            if matches!(self.follow_cgroup(id, &container), None | Some(Tasks::None))
                && self.undo_partition(id, &container)
                && let Some(pod) = self.pods.get_mut(&id)
            {
                pod.record.containers.retain(|it| it.id != container);
                pod.unrecorded.remove(&container);
                pod.occupancy
                    .remove(&container)
                    .into_iter()
                    .for_each(|it| self.watch.forget(id, it.id));
                self.changed.insert(id);
            }
        }
        let draining = ledger.hold(id).filter(|hold| hold.drain().is_some() && awaits_kernel(hold));
        let (Some(hold), Some(pod)) = (draining, self.pods.get(&id)) else { return };
        match idle(hold, pod) {
            _ if pod.record.containers.is_empty() => {
                self.inputs.push_back(Input::VacatedExcept(id, self.lingering(hold)))
            }
            cpus if !cpus.is_empty() => self.inputs.push_back(Input::ReleaseCpus(id, cpus)),
            _ => {}
        }
    }

    /// The kubelet has given `cpus` to the pod `to`. That proves that it keeps them for no other.
    pub(super) fn reassigned(&mut self, ledger: &Ledger, to: HoldId, cpus: &CpuSet) {
        let former: Vec<_> = self.holding(ledger, to, cpus).map(|(hold, _)| hold.id).collect();
        former.into_iter().for_each(|id| self.look(ledger, id));
        self.give_up_idle(ledger, to, cpus);
    }

    /// Takes from every pod but `to` those of `cpus` that none of its containers is on.
    pub(super) fn give_up_idle(&mut self, ledger: &Ledger, to: HoldId, cpus: &CpuSet) {
        let idle =
            self.holding(ledger, to, cpus).map(|(hold, pod)| (hold.id, &idle(hold, pod) & cpus));
        let idle: Vec<_> = idle.filter(|(_, cpus)| !cpus.is_empty()).collect();
        self.inputs.extend(idle.into_iter().map(|(id, cpus)| Input::ReleaseCpus(id, cpus)));
    }

    fn holding<'a>(
        &'a self,
        ledger: &'a Ledger,
        but: HoldId,
        cpus: &'a CpuSet,
    ) -> impl Iterator<Item = (&'a Hold, &'a Pod)> {
        let others = ledger
            .resource_holders()
            .take_while(|_| !cpus.is_empty())
            .filter(move |it| it.id != but);
        let holders =
            others.filter(|hold| hold.grant().is_some_and(|grant| grant.cpus.intersects(cpus)));
        holders.filter_map(|hold| Some((hold, self.pods.get(&hold.id)?)))
    }

    /// When [`Self::tick`] is due.
    pub fn next_tick(&self) -> Option<Moment> {
        self.sweep.into_iter().chain(self.audit).min()
    }

    pub fn tick(&mut self, ledger: &Ledger) {
        if self.audit.take_if(|at| *at <= now()).is_some() {
            self.read_back(ledger);
        }
        if self.sweep.is_some_and(|at| at <= now()) {
            self.sweep(ledger);
        }
    }

    fn doubtful<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = HoldId> {
        let doubtful = |id: HoldId, pod: &Pod| {
            ledger.hold(id).is_some_and(|hold| {
                awaits_kernel(hold) && (hold.drain().is_some() || pod.occupancy.is_empty())
            })
        };
        self.pods.restless().filter(move |(id, pod)| doubtful(*id, pod)).map(|(id, _)| id)
    }

    pub(super) fn plan_sweep(&mut self, ledger: &Ledger) {
        let needed = self.doubtful(ledger).next().is_some();
        self.sweep = needed.then(|| self.sweep.unwrap_or(now() + SWEEP));
    }

    /// containerd does not report the stop of a sandbox that it had before its own restart.
    pub fn sweep(&mut self, ledger: &Ledger) {
        self.sweep = None;
        for id in self.doubtful(ledger).collect::<Vec<_>>() {
            match self.record(id).is_some_and(|record| self.has_stopped(&record.sandbox)) {
                true => self.end(ledger, id),
                false => self.look(ledger, id),
            }
        }
    }

    /// Whether the kubelet has removed its cgroup, or the sandbox's own process has left that.
    pub(super) fn has_stopped(&self, sandbox: &Sandbox) -> bool {
        let Some(path) = sandbox.cgroup.clone() else { return false };
        let cgroup = Cgroup::at(self.hierarchy.clone(), path);
        let is_empty = || matches!(cgroup.occupancy().and_then(|it| it.tasks()), Ok(Tasks::None));
        cgroup.is_gone() || (sandbox.has_pause && is_empty())
    }
}

/// Whether its cgroups have yet to show its tasks gone, or its memory.
fn awaits_kernel(hold: &Hold) -> bool {
    !hold.is_vacated() || hold.grant().is_some_and(|grant| !grant.memory.is_empty())
}

/// The CPUs that a pod holds for no container that is, or may be, there.
pub(super) fn idle(hold: &Hold, pod: &Pod) -> CpuSet {
    let held = hold.cpus();
    pod.record.containers.iter().filter_map(|it| it.cpus.own()).fold(held, |idle, own| &idle - own)
}
