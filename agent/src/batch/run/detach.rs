//! Moves a launcher out of its caller's login, whose end would kill it.
//!
//! Its cgroup is beside its job's, so it has the same limits. It always keeps its caller's device rules.

use resource_manager::enforcement::Cpuset;
use resource_manager::{HoldId, Ledger, Pages};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::place::place;
use super::{Event, JobError, Jobs, cleanup};
use crate::enforce::limits;
use crate::engine::{Command, Engine};
use crate::linux;
use crate::linux::cgroups::Cgroup;
use crate::linux::paths::Caller;
use crate::linux::process::Membership;

pub(super) type Moved = oneshot::Sender<linux::Result<()>>;

/// For a job that has just been submitted. Replies with where the outcome will come.
pub struct Detach {
    pub id: HoldId,
    pub launcher: Caller,
}

impl Command for Detach {
    type Reply = Result<oneshot::Receiver<linux::Result<()>>, JobError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.step(|jobs: &mut Jobs, ledger| jobs.detach(ledger, self))
    }
}

impl Jobs {
    fn detach(
        &mut self,
        ledger: &Ledger,
        Detach { id, launcher }: Detach,
    ) -> <Detach as Command>::Reply {
        let (job, (moved, outcome)) =
            (self.jobs.get_mut(&id).ok_or(JobError::Forgotten)?, oneshot::channel());
        // It may have given up, or been deleted, already. Its main process is told so.
        let Some(hold) = ledger.hold(id) else {
            let _ = moved.send(Ok(()));
            return Ok(outcome);
        };
        if job.placing.is_some() || job.record.main.is_some() {
            return Err(JobError::Entered);
        }
        job.record.detached = true;
        self.changed.insert(id);
        let (idle, has_memory) = (Cpuset::idle(ledger), hold.request.memory.of(Pages::Normal) > 0);
        let (root, engine, mut cgroup) =
            (self.root.clone(), self.engine.clone(), job.cgroup.clone());
        job.placing = Some(spawn_blocking(move || {
            let placed = Membership::of(launcher.process.pid()).and_then(|caller| {
                if cgroup.is_gone() {
                    cgroup = limits::create_job(&root, id, &caller, has_memory)?;
                }
                let own = cgroup.launcher(id);
                own.create()?;
                place(&own, &launcher.process, &caller, &idle, 0, true).map(drop)
            });
            tokio::spawn(cleanup::remove(cgroup.launcher(id), Some(launcher.process), None));
            engine.notify((id, Event::Detached(Box::new((cgroup.clone(), placed, moved)))));
            cgroup
        }));
        Ok(outcome)
    }

    pub(super) fn detached(
        &mut self,
        id: HoldId,
        (cgroup, placed, moved): (Cgroup, linux::Result<()>, Moved),
    ) {
        if let Some(job) = self.jobs.get_mut(&id) {
            (job.cgroup, job.placing) = (cgroup, None);
        }
        let _ = moved.send(placed);
    }
}
