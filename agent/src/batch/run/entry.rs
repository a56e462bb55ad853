//! A job's way in: its launcher submits it, and its main process is put in its cgroup.

use std::io;
use std::sync::Arc;

use resource_manager::{Cause, CpuSet, HoldId, Input, Ledger, Pages, Request};
use tokio::sync::watch;
use tracing::warn;

use super::{Event, JobRecord, Jobs, Progress, cpus};
use crate::devices::Inventory;
use crate::enforce::inherit::{self, DevicesV1};
use crate::enforce::limits;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::paths::Credentials;
use crate::linux::process::{Membership, Process, ProcessId};
use crate::linux::{self, During};

/// The process at the other end of a connection.
#[derive(Clone)]
pub struct Caller {
    pub process: Arc<Process>,
    pub id: ProcessId,
    pub parent: u32,
    pub credentials: Arc<Credentials>,
}

/// A cgroup that has its job's main process.
pub struct Placed {
    cgroup: Cgroup,
    occupancy: Occupancy,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the agent no longer knows this job, so it will not start; run it again")]
    Unknown,
    #[error("only the child of a job's launcher can enter it; use holdover run")]
    Stranger,
    #[error(
        "you have the limit of {0} jobs, running or waiting; try again when some have finished, or have the agent's max_jobs_per_user raised"
    )]
    TooMany(usize),
}

impl Jobs {
    /// Returns the id of the launcher's job, which is `id` unless it has asked before.
    /// A user other than root may have `most`.
    pub fn submit(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        launcher: Caller,
        request: Request,
        command: Vec<String>,
        most: usize,
    ) -> Result<HoldId, Refusal> {
        if let Some((&earlier, _)) =
            self.jobs.iter().find(|(_, job)| job.record.launcher == Some(launcher.id))
        {
            return Ok(earlier);
        }
        let user = launcher.credentials.user;
        if !user.is_root() && self.jobs.values().filter(|job| job.user == user).count() >= most {
            return Err(Refusal::TooMany(most));
        }
        let record = JobRecord {
            launcher: Some(launcher.id),
            main: None,
            started: false,
            terminated: false,
            untidy: false,
            command,
        };
        self.adopt(id, user, record, Some(launcher.process));
        if !request.memory.is_empty() {
            self.measure_leftover(ledger, None);
        }
        self.inputs.push_back(Input::Submit(id, request));
        Ok(id)
    }

    /// Makes `caller` the job's main process, or recognises it as that.
    pub fn enter(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        caller: Caller,
        keeps_device_rules: bool,
    ) -> Result<watch::Receiver<Progress>, Refusal> {
        let job = self.jobs.get_mut(&id).ok_or(Refusal::Unknown)?;
        let launcher = job.record.launcher.ok_or(Refusal::Unknown)?;
        let hold = ledger.hold(id);
        let rightful = match job.record.main {
            Some(main) => main == caller.id,
            None => caller.parent == launcher.pid && job.launcher_lives,
        };
        if !rightful || job.user != caller.credentials.user {
            return Err(Refusal::Stranger);
        }
        let progress = job.progress.subscribe();
        if hold.is_none() || job.record.started || job.placing.is_some() {
            return Ok(progress);
        }

        // It waits off the pool, so that it never wakes on another job's CPU.
        let parking = cpus::parking(ledger);
        let memory = hold.map_or(0, |hold| hold.request.memory.of(Pages::Normal));
        let (root, mut cgroup) = (self.root.clone(), job.cgroup.clone());
        let (main, events) = (caller.process.clone(), self.events.0.clone());
        job.placing = Some(tokio::task::spawn_blocking(move || {
            let placed = Membership::of(main.pid()).and_then(|caller| {
                // After a restart it may be there, and its main process in it.
                if cgroup.is_gone() {
                    cgroup = limits::create_job(&root, id, &caller, memory > 0)?;
                }
                let occupancy =
                    place(&cgroup, &main, &caller, &parking, memory, keeps_device_rules)?;
                Ok(Box::new(Placed { cgroup: cgroup.clone(), occupancy }))
            });
            let _ = events.send(Event::Placed(id, placed));
            cgroup
        }));
        job.record.main = Some(caller.id);
        self.changed.insert(id);
        if job.main.replace(caller.process.clone()).is_none() {
            self.on_exit(caller.process, Event::MainExited(id));
        }
        Ok(progress)
    }

    pub(super) fn placed(
        &mut self,
        ledger: &Ledger,
        inventory: &Inventory,
        id: HoldId,
        placed: linux::Result<Box<Placed>>,
    ) {
        let Some(job) = self.jobs.get_mut(&id).filter(|_| ledger.hold(id).is_some()) else {
            return;
        };
        match placed {
            Ok(placed) => {
                let Placed { cgroup, occupancy } = *placed;
                self.watch.watch(id, &occupancy);
                job.probed_as = self.root.child_towards(cgroup.path());
                (job.cgroup, job.occupancy) = (cgroup, Some(occupancy));
                self.start(ledger, inventory, id);
            }
            Err(_) if job.main.as_ref().is_some_and(|main| main.has_exited()) => {}
            Err(error) => self.fail(id, error.to_string()),
        }
    }

    pub fn fail(&mut self, id: HoldId, cause: String) {
        warn!("job {id} cannot start: {cause}");
        self.jobs.entry(id).and_modify(|job| job.failure = Some(cause));
        self.inputs.push_back(Input::drain(id, Cause::Failed));
    }
}

/// cgroups take only a pid, so the pidfd must show the process alive both before and after.
fn place(
    cgroup: &Cgroup,
    main: &Process,
    caller: &Membership,
    parking: &CpuSet,
    memory: u64,
    keeps_device_rules: bool,
) -> linux::Result<Occupancy> {
    let alive = || match main.has_exited() {
        true => Err(io::Error::from_raw_os_error(libc::ESRCH))
            .during("move a process to", cgroup.unified()),
        false => Ok(()),
    };
    cgroup.create()?;
    // A crash just before its start leaves it a partition, which would not leave its CPUs.
    linux::partition::undo(cgroup)?;
    cgroup.confine(parking)?;
    let devices =
        if keeps_device_rules { inherit::device_rules(cgroup, caller)? } else { DevicesV1::Join };
    alive()?;
    if memory > 0 {
        linux::memory::limit(cgroup, memory, main.pid())?;
    }
    cgroup.add(main.pid(), devices)?;
    alive()?;
    cgroup.occupancy()
}
