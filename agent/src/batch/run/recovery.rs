//! Finds jobs again after a restart: from the journal, and from the xattrs on their cgroups.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use resource_manager::{
    Cause, CpuRequest, CpuSet, Grant, Hold, HoldId, Input, Ledger, Name, Phase, Request, UserId,
};
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use super::changes::write_xattr;
use super::{Event, Jobs, cleanup};
use crate::enforce::limits;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::process::{Process, ProcessId};
use crate::linux::{self, Result, is_gone, memory, now, partition};
use crate::state::{JobRecord, Owner, Record};

/// Why the last agent's workloads cannot be recovered.
#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error(transparent)]
    Kernel(#[from] linux::Error),
    #[error(transparent)]
    Thread(#[from] tokio::task::JoinError),
}

/// What the kernel still has of the last agent's jobs. Other threads read it while this agent starts.
pub struct Survivors {
    processes: JoinHandle<Reopened>,
    cgroups: JoinHandle<Result<BTreeMap<HoldId, Found>>>,
}

/// `None` for a process that has exited. One that could not be opened is left out.
type Reopened = HashMap<ProcessId, Option<Process>>;

type Stored = (Hold, JobRecord);

struct Found {
    cgroup: Cgroup,
    has_xattr: bool,
    /// The record in the xattr, if it can be read and is about this job.
    record: Option<Stored>,
    occupancy: Result<Occupancy>,
    cpus: Result<CpuSet>,
}

impl Survivors {
    /// `root` must be locked, so that no other agent changes what is read.
    pub async fn start_reading(root: Cgroup, stored: &[Record]) -> Self {
        let processes = stored.iter().flat_map(|record| match &record.owner {
            Owner::Job(job) => [job.launcher, job.main],
            _ => [None; 2],
        });
        let processes = tokio::spawn(Process::reopen_all(processes.flatten().collect()));
        let cgroups = spawn_blocking(move || Ok(root.jobs()?.into_iter().map(read).collect()));
        // The task that reopens the processes has to run before its thread starts.
        tokio::task::yield_now().await;
        Self { processes, cgroups }
    }
}

fn read((id, cgroup): (HoldId, Cgroup)) -> (HoldId, Found) {
    let xattr = cgroup.xattr();
    let record = match xattr.as_deref().and_then(Record::from_xattr) {
        Some(Record { hold, owner: Owner::Job(job) }) if hold.id == id => Some((hold, job)),
        _ => None,
    };
    let (occupancy, cpus) = (cgroup.occupancy(), cgroup.cpus());
    (id, Found { cgroup, has_xattr: xattr.is_some(), record, occupancy, cpus })
}

impl Jobs {
    /// Returns the holds for the ledger to open with. An error leaves every job as it was.
    pub async fn recover(
        &mut self,
        stored: Vec<Stored>,
        survivors: Survivors,
        pool: &CpuSet,
    ) -> Result<Vec<Hold>, RecoveryError> {
        let mut cgroups = survivors.cgroups.await??;
        let mut reopened = survivors.processes.await.unwrap_or_default();
        let mut records: BTreeMap<_, _> = stored.into_iter().map(|job| (job.0.id, job)).collect();
        for (&id, Found { cgroup, has_xattr, record, .. }) in &mut cgroups {
            let occupied = LazyCell::new(|| !cgroup.processes().is_ok_and(|pids| pids.is_empty()));
            let record = match (records.remove(&id), record.take()) {
                (Some(stored), Some(xattr)) if follows(&stored, &xattr, || *occupied) => stored,
                // The journal is behind, damaged or lost. A job that runs must stay protected all the same.
                (stored, Some(xattr)) if stored.is_some() || *occupied => {
                    self.changed.insert(id);
                    xattr
                }
                (Some((hold, job)), _) => {
                    // A crash came between the journal and the xattr.
                    if job.started && !*has_xattr {
                        write_xattr(cgroup, &hold, &job);
                    }
                    (hold, job)
                }
                _ if *occupied => {
                    self.changed.insert(id);
                    unknown(id, cgroup.cpus()?, pool)
                }
                _ => {
                    tokio::spawn(cleanup::remove(cgroup.clone(), None, None));
                    continue;
                }
            };
            records.insert(id, record);
        }
        let (mut holds, mut launchers) = (Vec::new(), self.root.launchers()?);
        for (id, (hold, record)) in records {
            let launcher = reopen(record.launcher, &mut reopened).await?;
            let main = reopen(record.main, &mut reopened).await?;
            if let Some(cgroup) = launchers.remove(&id) {
                tokio::spawn(cleanup::remove(cgroup, launcher.clone(), None));
            }
            // Its cgroup is removed only once it has finished, so the journal has missed that.
            let ended = main.is_none() && (record.main.is_some() || launcher.is_none());
            let found = cgroups.remove(&id);
            let cgroup =
                found.as_ref().map_or_else(|| self.root.job(id), |found| found.cgroup.clone());
            if ended && cgroup.is_gone() {
                // A crash can leave it made, or removed, in some hierarchies only.
                if found.is_some() {
                    tokio::spawn(cleanup::remove(cgroup, None, None));
                }
                continue;
            }
            if let Some(main) = &main {
                self.engine.notify_on_exit(main.clone(), (id, Event::MainExited));
            }
            let job = self.insert(id, hold.request.user, record, launcher);
            (job.main, job.cgroup) = (main, cgroup);
            if job.record.started
                && let Some(found) = found
            {
                self.follow_cgroup(&hold, found)?;
            }
            holds.push(hold);
        }
        for cgroup in launchers.into_values() {
            tokio::spawn(cleanup::remove(cgroup, None, None));
        }
        Ok(holds)
    }

    fn follow_cgroup(&mut self, hold: &Hold, found: Found) -> Result<()> {
        let Some(job) = self.jobs.get_mut(&hold.id) else { return Ok(()) };
        let occupancy = match found.occupancy {
            Err(error) if is_gone(&error.source) => return Ok(()),
            opened => opened?,
        };
        job.follow(self.watch.watch_later(hold.id, occupancy), &self.root);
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
        self.root.launchers().unwrap_or_default().values().for_each(Cgroup::remove_if_unused);
        limits::remove_unused(&self.root);
        if !memory::has_files(&self.root) {
            self.root.remove_if_unused();
        }
    }
}

/// Whether a stored record can be what has since become of the one on the job's cgroup.
fn follows((hold, job): &Stored, (old, old_job): &Stored, occupied: impl Fn() -> bool) -> bool {
    let has_same_grant = hold.is_abandoned() || hold.grant() == old.grant();
    job.started
        && (job.launcher, job.main, &hold.request) == (old_job.launcher, old_job.main, &old.request)
        && (hold.forgotten || !old.forgotten)
        && (hold.drain().is_some() || old.drain().is_none())
        && if hold.is_vacated() { !occupied() } else { has_same_grant }
}

/// A hold for a cgroup that has tasks and no record that can be read. Only its CPUs are known.
fn unknown(id: HoldId, cpus: CpuSet, pool: &CpuSet) -> Stored {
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
    let job = JobRecord { started: true, ..JobRecord::default() };
    (Hold { phase, ..Hold::new(id, 0, request, now()) }, job)
}

async fn reopen(id: Option<ProcessId>, known: &mut Reopened) -> Result<Option<Arc<Process>>> {
    let Some(id) = id else { return Ok(None) };
    let process = match known.remove(&id) {
        Some(process) => process,
        None => Process::reopen(id).await?,
    };
    Ok(process.map(Arc::new))
}
