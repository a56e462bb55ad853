//! Finds jobs again after a restart: from the store, and from the notes on their cgroups.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use resource_manager::{
    Cause, CpuRequest, CpuSet, Grant, Hold, HoldId, Input, Ledger, Name, Phase, Request, UserId,
};
use tracing::warn;

use super::survivors::{Found, RecoveryError, Reopened, Survivors};
use super::{Event, Jobs, cleanup};
use crate::enforce::limits;
use crate::linux::process::{Process, ProcessId};
use crate::linux::{is_gone, memory, now, partition};
use crate::state::{JobRecord, Owner, Record};

impl Jobs {
    /// Returns the holds for the ledger to open with. An error leaves every job as it was.
    pub async fn recover(
        &mut self,
        stored: Vec<(Hold, JobRecord)>,
        survivors: Survivors,
        pool: &CpuSet,
    ) -> Result<Vec<Hold>, RecoveryError> {
        let (mut cgroups, mut reopened) = survivors.finish().await?;
        let mut records: BTreeMap<_, _> = stored.into_iter().map(|it| (it.0.id, it)).collect();
        for (&id, found) in &mut cgroups {
            let cgroup = found.cgroup.clone();
            let occupied =
                LazyCell::new(|| cgroup.processes().map_or(true, |pids| !pids.is_empty()));
            let noted = found.noted.take();
            let record = match (records.remove(&id), noted) {
                (Some(stored), Some(noted)) if follows(&stored, &noted, || *occupied) => stored,
                // The store is behind, damaged or lost. A job that runs must stay protected all the same.
                (stored, Some(noted)) if stored.is_some() || *occupied => noted,
                (Some((hold, job)), _) => {
                    // A crash came between the store and the note.
                    if job.started && !found.has_note {
                        let record = Record { hold: hold.clone(), owner: Owner::Job(job.clone()) };
                        cgroup.set_xattr(&record.into_xattr()).unwrap_or_else(|it| warn!("{it}"));
                    }
                    (hold, job)
                }
                _ if *occupied => unknown(id, cgroup.cpus()?, pool),
                _ => {
                    tokio::spawn(cleanup::remove(cgroup.clone(), None, None));
                    continue;
                }
            };
            records.insert(id, record);
        }
        let mut holds = Vec::new();
        for (id, (hold, record)) in records {
            let launcher = reopen(record.launcher, &mut reopened).await?;
            let main = reopen(record.main, &mut reopened).await?;
            // Its cgroup is removed only once it has finished, so the store has missed that.
            let ended = main.is_none() && (record.main.is_some() || launcher.is_none());
            let cgroup =
                cgroups.get(&id).map_or_else(|| self.root.job(id), |found| found.cgroup.clone());
            if ended && cgroup.is_gone() {
                // A crash can leave it made, or removed, in some hierarchies only.
                if cgroups.contains_key(&id) {
                    tokio::spawn(cleanup::remove(cgroup, None, None));
                }
                continue;
            }
            if let Some(main) = &main {
                self.on_exit(id, main.clone(), Event::MainExited);
            }
            let job = self.insert(id, hold.request.user, record, launcher);
            (job.main, job.cgroup) = (main, cgroup);
            if let Some(found) = cgroups.remove(&id).filter(|_| job.record.started) {
                self.follow_cgroup(&hold, found)?;
            }
            holds.push(hold);
        }
        Ok(holds)
    }

    fn follow_cgroup(&mut self, hold: &Hold, found: Found) -> Result<(), RecoveryError> {
        let id = hold.id;
        let Some(job) = self.jobs.get_mut(&id) else { return Ok(()) };
        let occupancy = match found.occupancy {
            Err(error) if is_gone(&error.source) => return Ok(()),
            opened => opened?,
        };
        job.watched = Some(self.watch.watch(id, occupancy));
        job.probed_as = self.root.child_towards(job.cgroup.path());
        if !hold.is_vacated() {
            job.pinned = Some(found.cpus?);
        }
        Ok(())
    }

    /// Catches up on what a recovered job did while the agent was down.
    pub(super) fn resume_job(&mut self, ledger: &Ledger, hold: &Hold) {
        let id = hold.id;
        let Some(job) = self.jobs.get(&id) else { return };
        if job.record.launcher.is_none() {
            self.check(ledger, id);
        } else if job.record.main.is_some() && job.main.is_none() {
            self.inputs.push_back(Input::drain(id, Cause::Exited));
        } else if !job.launcher_lives {
            self.inputs.push_back(Input::drain(id, Cause::Orphaned));
        }
        if hold.is_abandoned() {
            self.repin(ledger, id);
        }
        self.changed.insert(id);
        self.publish(ledger, id);
    }

    /// Removes the empty cgroups of finished jobs, and the root if that leaves it bare.
    /// One that still has files in memory stays, for the next agent to count them.
    pub(super) fn remove_unused_cgroups(&self, ledger: &Ledger) {
        for (id, cgroup) in self.root.jobs().unwrap_or_default() {
            if ledger.hold(id).is_none() && partition::undo(&cgroup).is_ok() {
                cgroup.remove_if_unused();
            }
        }
        limits::remove_unused(&self.root);
        if !memory::has_files(&self.root) {
            self.root.remove_if_unused();
        }
    }
}

/// Whether a stored record can be what has since become of the one on the job's cgroup.
fn follows(
    (hold, job): &(Hold, JobRecord),
    (noted, noted_job): &(Hold, JobRecord),
    occupied: impl Fn() -> bool,
) -> bool {
    job.started
        && (job.launcher, job.main, &hold.request)
            == (noted_job.launcher, noted_job.main, &noted.request)
        && (hold.forgotten || !noted.forgotten)
        && (hold.drain().is_some() || noted.drain().is_none())
        && if hold.is_vacated() {
            !occupied()
        } else {
            hold.is_abandoned() || hold.grant() == noted.grant()
        }
}

/// A hold for a cgroup that has tasks and no record that can be read. Only its CPUs are known.
fn unknown(id: HoldId, cpus: CpuSet, pool: &CpuSet) -> (Hold, JobRecord) {
    warn!(
        "job {id} has tasks and no record; its CPUs are held, but its devices and volumes are unknown"
    );
    let own = Some(cpus).filter(|cpus| cpus.is_subset(pool) && !cpus.is_empty());
    let name = Name::lossy(&format!("unknown-{id}"));
    let request = Request {
        cpus: own.clone().map_or(CpuRequest::Shared, CpuRequest::Exact),
        ..Request::new(name, UserId(0), crate::config::DEFAULT_GRACE)
    };
    let phase = Phase::Running(Grant { cpus: own.unwrap_or_default(), ..Grant::default() });
    let hold =
        Hold { id, seq: 0, request, forgotten: false, submitted: now(), since: now(), phase };
    let job = JobRecord { started: true, ..JobRecord::default() };
    (hold, job)
}

async fn reopen(
    id: Option<ProcessId>,
    reopened: &mut Reopened,
) -> Result<Option<Arc<Process>>, RecoveryError> {
    let Some(id) = id else { return Ok(None) };
    let process = match reopened.remove(&id) {
        Some(process) => process,
        None => Process::reopen(id).await?,
    };
    Ok(process.map(Arc::new))
}
