//! What clients ask of jobs: a launcher submits one, and its child enters it.

use resource_manager::enforcement::Cpuset;
use resource_manager::{Hold, HoldId, Input, Ledger, Pages, Rejection, Request, UserId};

use super::place::place;
use super::{Event, Jobs, Placed};
use crate::enforce::limits;
use crate::engine::{Command, Engine, Progress, Updates};
use crate::linux::partition;
use crate::linux::paths::Caller;
use crate::linux::process::Membership;
use crate::state::JobRecord;
use crate::state::accounting::JobState;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Rejected(Rejection),
    #[error(
        "you have the limit of {0} jobs, running or waiting; try again when some have finished, or have the agent's max_jobs_per_user raised"
    )]
    TooMany(usize),
    #[error("the agent no longer knows this job, so it will not start; run it again")]
    Forgotten,
    #[error("only the child of a job's launcher can enter it; use holdover run")]
    NotLaunchersChild,
    #[error("you have no job {0}; see holdover status")]
    NoSuchJob(String),
    #[error("you have no job {0}; to reach another of that name, give its id: {1}")]
    OnlyNamesakes(String, String),
    #[error("{0} is a pod, and only the kubelet stops those; use kubectl")]
    Pod(String),
    #[error(
        "{0} is Slurm's or systemd's to stop; do that, or give its hold up with holdover release"
    )]
    External(String),
    #[error("job {0} is another user's; ask them, or root")]
    NotYours(String),
    #[error(
        "job {0} has not succeeded, so nothing can run after it; see holdover status --finished"
    )]
    HasFailed(String),
    #[error("{0} is no job of holdover run, so its success cannot be known; use holdover wait")]
    NoOutcome(String),
    #[error("this is already inside job {0}; run the command directly, or from outside it")]
    Nested(HoldId),
    #[error("a launcher can be detached only before its child has entered the job")]
    Entered,
}

/// Queues a launcher's job. Replies with its id, which is `id` unless the launcher has asked before.
pub struct Submit {
    pub id: HoldId,
    pub launcher: Caller,
    pub request: Request,
    pub command: Vec<String>,
    /// Names or ids.
    pub after: Vec<String>,
    /// The job for whose launcher its cgroup was made.
    pub inside: Option<HoldId>,
    /// Root has no such limit.
    pub jobs_per_user: usize,
}

impl Command for Submit {
    type Reply = Result<HoldId, JobError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.refresh_topology();
        let id = engine.step(|jobs: &mut Jobs, ledger| jobs.submit(ledger, self))?;
        match engine.describe(id).progress.map(|progress| progress.borrow().clone()) {
            Some(Progress::Rejected(rejection)) => Err(JobError::Rejected(rejection)),
            _ => Ok(id),
        }
    }
}

/// Makes the caller a job's main process, or recognises it as that.
pub struct Enter {
    pub id: HoldId,
    pub caller: Caller,
    pub keeps_device_rules: bool,
}

impl Command for Enter {
    type Reply = Result<Updates, JobError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        let progress = engine.step(|jobs: &mut Jobs, ledger| jobs.enter(ledger, &self))?;
        engine.add_caller(self.id, self.caller);
        Ok(progress)
    }
}

/// The hold with this id, else the user's with this name. A force-deleted hold has no name.
pub fn find_job<'a>(ledger: &'a Ledger, user: UserId, job: &str) -> Option<&'a Hold> {
    let is_own = |hold: &&Hold| hold.current_name() == Some(job) && hold.request.user == user;
    let by_id = job.parse().ok().and_then(|id| ledger.hold(id));
    by_id.or_else(|| ledger.unsorted().find(is_own))
}

impl Jobs {
    fn submit(&mut self, ledger: &Ledger, submit: Submit) -> Result<HoldId, JobError> {
        let Submit { id, launcher, mut request, command, after, inside, jobs_per_user } = submit;
        let earlier = self.jobs.iter().find(|(_, job)| job.record.launcher == Some(launcher.id));
        if let Some((&id, _)) = earlier {
            return Ok(id);
        }
        if let Some(other) = inside {
            return Err(JobError::Nested(other));
        }
        let user = launcher.credentials.user;
        for word in after {
            request.after.extend(self.unless_succeeded(ledger, user, word)?);
        }
        let own = self.jobs.values().filter(|job| job.user == user);
        if !user.is_root() && own.count() >= jobs_per_user {
            return Err(JobError::TooMany(jobs_per_user));
        }
        let record = JobRecord { launcher: Some(launcher.id), command, ..JobRecord::default() };
        self.insert(id, user, record, Some(launcher.process));
        if !request.memory.is_empty() {
            self.measure_leftover(ledger, None);
        }
        self.inputs.push_back(Input::Submit(id, request));
        Ok(id)
    }

    /// The id of a job that has yet to succeed.
    fn unless_succeeded(
        &self,
        ledger: &Ledger,
        user: UserId,
        word: String,
    ) -> Result<Option<HoldId>, JobError> {
        let stored = || self.accounting.read(|book| book.find(user, &word).cloned());
        match find_job(ledger, user, &word) {
            Some(hold) if self.jobs.contains_key(&hold.id) => Ok(Some(hold.id)),
            Some(_) => Err(JobError::NoOutcome(word)),
            None => match stored() {
                // It is force-deleted, and still drains.
                Some(job) if job.state == JobState::Unfinished => Ok(Some(job.id)),
                Some(job) if job.has_succeeded() => Ok(None),
                Some(_) => Err(JobError::HasFailed(word)),
                None => Err(JobError::NoSuchJob(word)),
            },
        }
    }

    fn enter(&mut self, ledger: &Ledger, enter: &Enter) -> Result<Updates, JobError> {
        let &Enter { id, ref caller, keeps_device_rules } = enter;
        let job = self.jobs.get_mut(&id).ok_or(JobError::Forgotten)?;
        let launcher = job.record.launcher.ok_or(JobError::Forgotten)?;
        let is_child = match job.record.main {
            Some(main) => main == caller.id,
            None => caller.parent == launcher.pid && job.launcher_lives,
        };
        if !is_child || job.user != caller.credentials.user {
            return Err(JobError::NotLaunchersChild);
        }
        let progress = job.reporter.subscribe();
        let Some(hold) = ledger.hold(id) else { return Ok(progress) };
        if job.record.started || job.placing.is_some() {
            return Ok(progress);
        }

        // It waits off the pool, so that it never wakes on another job's CPU.
        let idle = Cpuset::idle(ledger);
        let memory = hold.request.memory.of(Pages::Normal);
        let (root, engine) = (self.root.clone(), self.engine.clone());
        let (mut cgroup, main) = (job.cgroup.clone(), caller.process.clone());
        job.placing = Some(tokio::task::spawn_blocking(move || {
            let placed = Membership::of(main.pid()).and_then(|caller| {
                if cgroup.is_gone() {
                    cgroup = limits::create_job(&root, id, &caller, memory > 0)?;
                } else {
                    // A crash can leave it half made, or a partition, which would not leave its CPUs.
                    cgroup.create().and_then(|()| partition::undo(&cgroup))?;
                }
                let occupancy = place(&cgroup, &main, &caller, &idle, memory, keeps_device_rules)?;
                Ok(Box::new((cgroup.clone(), occupancy)))
            });
            engine.notify((id, Event::Placed(placed)));
            cgroup
        }));
        job.record.main = Some(caller.id);
        self.changed.insert(id);
        if job.main.replace(caller.process.clone()).is_none() {
            self.engine.notify_on_exit(caller.process.clone(), (id, Event::MainExited));
        }
        Ok(progress)
    }

    pub(super) fn placed(&mut self, ledger: &Ledger, id: HoldId, placed: Placed) {
        let (Some(job), Some(_)) = (self.jobs.get_mut(&id), ledger.hold(id)) else { return };
        match placed.map(|placed| *placed) {
            Ok((cgroup, occupancy)) => {
                job.cgroup = cgroup;
                job.follow(self.watch.watch(id, occupancy), &self.root);
                self.start(ledger, id);
            }
            Err(_) if job.main.as_ref().is_some_and(|main| main.has_exited()) => {}
            Err(error) => self.fail(id, &error),
        }
    }
}
