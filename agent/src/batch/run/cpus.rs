//! Keeps each job on the CPUs that the ledger gives it.

use holdover_api::v1;
use resource_manager::{CpuSet, Hold, HoldId, Ledger};
use tracing::warn;

use super::{Job, Jobs};
use crate::linux::cgroups::Cgroup;
use crate::linux::partition::{self, Partitions};
use crate::util::text;
use crate::{explain, linux};

/// Where what has no CPUs of its own can be without being in anybody's way.
pub(super) fn parking(ledger: &Ledger) -> CpuSet {
    let (node, online) = (ledger.node(), ledger.node().topology.online());
    let reserved = &(&(online - &node.isolated) - &node.pool) - &ledger.held_cpus();
    let choices = [reserved, ledger.shared_cpus(), online.clone()];
    choices.into_iter().find(|cpus| !cpus.is_empty()).unwrap_or_default()
}

/// Puts a granted job's cgroup where it belongs, and returns where that is.
pub(super) fn seat(
    ledger: &Ledger,
    hold: &Hold,
    cgroup: &Cgroup,
    partitions: Partitions,
) -> linux::Result<CpuSet> {
    let own = hold.grant().map(|it| &it.cpus & ledger.node().topology.online()).unwrap_or_default();
    if own.is_empty() {
        // The kernel would put a job whose CPUs are all offline on everybody else's.
        let cpus = if hold.is_sharing() { ledger.shared_cpus() } else { parking(ledger) };
        return cgroup.confine(&cpus).map(|()| cpus);
    }
    cgroup.pin(&own)?;
    partition::make(cgroup, &own, partitions.resolve(hold.request.policy.partition).0).map(|()| own)
}

/// Only before its start, when there is next to nothing for the kernel to move.
pub(super) fn localise(
    ledger: &Ledger,
    hold: &Hold,
    cgroup: &Cgroup,
    cpus: &CpuSet,
) -> linux::Result<()> {
    let nodes = linux::memory::home(ledger, hold, cpus);
    if nodes.is_empty() { Ok(()) } else { cgroup.set_mems(&nodes) }
}

impl Jobs {
    /// The jobs that have been put on CPUs, and may still have tasks.
    pub(super) fn seated<'a>(
        &'a self,
        ledger: &'a Ledger,
    ) -> impl Iterator<Item = (HoldId, &'a Job)> {
        let granted = ledger.granted().filter_map(|hold| Some((hold.id, self.jobs.get(&hold.id)?)));
        granted.filter(|(_, job)| job.pinned.is_some())
    }

    /// A job that the kernel still lets run on `cpus`, after one more try to move it.
    pub fn lodger(&mut self, ledger: &Ledger, cpus: &CpuSet) -> Option<v1::Obstacle> {
        if cpus.is_empty() {
            return None;
        }
        let on_them =
            |pinned: &Option<CpuSet>| pinned.as_ref().is_some_and(|it| it.intersects(cpus));
        let lodgers = self.seated(ledger).filter(|(_, job)| on_them(&job.pinned)).map(|it| it.0);
        let id = lodgers.collect::<Vec<_>>().into_iter().find(|id| {
            self.reseat(ledger, *id);
            self.jobs.get(id).is_some_and(|job| on_them(&job.pinned))
        })?;
        let who = explain::hold(ledger.hold(id)?);
        let reason =
            format!("{who} could not be moved off {}; see the agent's log", text::cpus(cpus));
        Some(v1::Obstacle::held_by(id, reason))
    }

    pub(super) fn is_on(&self, id: HoldId, cpus: &CpuSet) -> bool {
        self.jobs.get(&id).is_some_and(|job| !job.misplaced && job.pinned.as_ref() == Some(cpus))
    }

    /// Moves a started job to where it now belongs. One that has not started is seated when it does.
    pub(super) fn reseat(&mut self, ledger: &Ledger, id: HoldId) {
        let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get_mut(&id)) else { return };
        let Some(before) = &job.pinned else { return };
        let undone = if hold.is_sharing() { Ok(()) } else { partition::undo(&job.cgroup) };
        let seated = undone.and_then(|()| seat(ledger, hold, &job.cgroup, self.partitioning));
        let failed_before = std::mem::replace(&mut job.misplaced, seated.is_err());
        job.pinned = Some(seated.unwrap_or_else(|error| {
            if !failed_before {
                warn!("{error}");
            }
            job.cgroup.cpus().unwrap_or_else(|_| before | ledger.node().topology.online())
        }));
    }

    /// Call after CPUs have come or gone. The ledger itself moves the shared jobs.
    pub fn follow_cpus(&mut self, ledger: &Ledger) {
        let online = ledger.node().topology.online();
        for hold in ledger.holds().into_iter().filter(|hold| !hold.is_sharing()) {
            let (Some(grant), Some(job)) = (hold.grant(), self.jobs.get(&hold.id)) else {
                continue;
            };
            if job.pinned.as_ref().is_none_or(|pinned| *pinned == &grant.cpus & online) {
                continue;
            }
            match &grant.cpus - online {
                away if away.is_empty() => tracing::info!("job {} has its CPUs back", hold.id),
                away => warn!("job {} has lost {} to hotplug", hold.id, text::cpus(&away)),
            }
            let cgroup = job.cgroup.clone();
            self.reseat(ledger, hold.id);
            tokio::task::spawn_blocking(move || {
                cgroup.regather().inspect_err(|error| warn!("{error}"))
            });
        }
    }
}
