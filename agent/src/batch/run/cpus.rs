//! Keeps each job on the CPUs that the ledger gives it.

use resource_manager::enforcement::Cpuset;
use resource_manager::{CpuSet, HoldId, Ledger, Obstacle};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::Jobs;
use crate::enforce::cpuset;
use crate::linux::partition;
use crate::util::text;

impl Jobs {
    /// A job that the kernel still lets run on `cpus`, after one more try to move it.
    pub(super) fn job_on(&mut self, ledger: &Ledger, cpus: &CpuSet) -> Option<Obstacle> {
        if cpus.is_empty() {
            return None;
        }
        let is_there = |jobs: &Self, id| jobs.pinned(id).is_some_and(|own| own.intersects(cpus));
        for id in ledger.granted().map(|hold| hold.id) {
            if is_there(self, id) {
                self.repin(ledger, id);
                if is_there(self, id) {
                    return Some(Obstacle::NotMoved(id, cpus.clone()));
                }
            }
        }
        None
    }

    fn pinned(&self, id: HoldId) -> Option<&CpuSet> {
        self.jobs.get(&id)?.pinned.as_ref()
    }

    pub(super) fn is_on(&self, id: HoldId, cpus: &CpuSet) -> bool {
        self.jobs.get(&id).is_some_and(|job| !job.misplaced && job.pinned.as_ref() == Some(cpus))
    }

    /// Moves a started job to where it now belongs. One that has not started is pinned when it does.
    pub(super) fn repin(&mut self, ledger: &Ledger, id: HoldId) {
        let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get_mut(&id)) else { return };
        let Some(before) = &job.pinned else { return };
        let target = Cpuset::of_job(ledger, hold);
        let undone = if hold.is_sharing() { Ok(()) } else { partition::undo(&job.cgroup) };
        let written = undone.and_then(|()| cpuset::apply(&job.cgroup, &target));
        let was_misplaced = std::mem::replace(&mut job.misplaced, written.is_err());
        job.pinned = Some(match written {
            Ok(()) => target.cpus().clone(),
            Err(error) => {
                if !was_misplaced {
                    warn!("{error}");
                }
                job.cgroup.cpus().unwrap_or_else(|_| before | ledger.node().topology.online())
            }
        });
    }

    /// Call after CPUs have come or gone. The ledger itself moves the shared jobs.
    pub(super) fn follow_cpus(&mut self, ledger: &Ledger) {
        let online = ledger.node().topology.online();
        for hold in ledger.granted().filter(|hold| !hold.is_sharing()) {
            let Some(job) = self.jobs.get(&hold.id) else { continue };
            if job.pinned.as_ref().is_none_or(|pinned| *pinned == &hold.cpus() & online) {
                continue;
            }
            match &hold.cpus() - online {
                lost if lost.is_empty() => info!("job {} has its CPUs back", hold.id),
                lost => warn!("job {} has lost {} to hotplug", hold.id, text::cpus(&lost)),
            }
            let cgroup = job.cgroup.clone();
            self.repin(ledger, hold.id);
            spawn_blocking(move || cgroup.regather().inspect_err(|error| warn!("{error}")));
        }
    }
}
