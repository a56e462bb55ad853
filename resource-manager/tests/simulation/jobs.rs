//! Jobs of `holdover run`, and a model of the agent's part that starts and signals them.

use std::num::NonZeroUsize;
use std::time::Duration;

use resource_manager::*;

use crate::trace::brief;
use crate::world::{DEVICES, Feature, Leak, VOLUMES, World, device, gpu, volume};

const MAX_UNFINISHED: usize = 4;
const POLICIES: [&str; 5] = ["", "", "numa=single-numa-node", "numa=restricted", "nodes=even"];

pub struct Job {
    pub id: HoldId,
    pub request: Request,
    pub asked_at: u32,
    /// What its tasks are on, while it has any.
    pub grant: Option<Grant>,
    /// Where they may run.
    pub cpus: CpuSet,
    /// The ledger has told this agent to start it.
    pub may_start: bool,
    pub has_started: bool,
    pub exit_code: i32,
    /// Ctrl-Z has stopped it while it waited.
    pub is_suspended: bool,
    pub is_deleted: bool,
    pub is_killed: bool,
    pub is_abandoned: bool,
    /// Its launcher has been told that it is over.
    pub is_finished: bool,
}

impl Job {
    pub fn is_waiting(&self) -> bool {
        !self.has_started && !self.is_finished && !self.is_deleted
    }
}

impl World {
    pub fn any_job(&mut self, keep: impl Fn(&Job) -> bool) -> Option<usize> {
        let all: Vec<_> = (0..self.jobs.len()).filter(|index| keep(&self.jobs[*index])).collect();
        self.rng.choice(all)
    }

    pub fn add_job(&mut self) {
        if self.agent.is_none()
            || self.jobs.iter().filter(|job| !job.is_finished).count() >= MAX_UNFINISHED
        {
            return;
        }
        let (id, rng) = (self.kernel.borrow_mut().new_id(), &mut self.rng);
        let name = format!("j{}", rng.u8(..8)).parse().unwrap();
        let mut request =
            Request::new(name, UserId(rng.u32(1..3)), Duration::from_secs(rng.u64(..30)));
        request.cpus =
            NonZeroUsize::new(rng.usize(..4)).map_or(CpuRequest::Shared, CpuRequest::Count);
        request.policy = rng.choice(POLICIES).unwrap().parse().unwrap();
        request.memory = Memory::normal(rng.choice([0, 0, 20, 50]).unwrap());
        request.volumes.extend(VOLUMES.get(rng.usize(..10)).copied().map(volume));
        request.devices.extend(match rng.usize(..8) {
            0 | 1 => Some(DeviceRequest::Exact(device(rng.u32(..DEVICES)))),
            count @ (2 | 3) => NonZeroUsize::new(count - 1)
                .map(|count| DeviceRequest::Class { class: gpu(), count }),
            _ => None,
        });
        request.wait_timeout = (rng.u8(..5) == 0).then(|| Duration::from_secs(rng.u64(..60)));
        request.max_runtime = rng.bool().then(|| Duration::from_secs(rng.u64(1..200)));
        let earlier = self.jobs.iter().rfind(|job| !job.is_finished).filter(|_| rng.u8(..5) == 0);
        request.after.extend(earlier.map(|job| job.id));
        trace!("The job {id:?} asks for {:?} and {}", request.cpus, brief(&request.exact()));
        self.jobs.push(Job {
            id,
            request: request.clone(),
            asked_at: self.step,
            grant: None,
            cpus: CpuSet::default(),
            may_start: false,
            has_started: false,
            exit_code: self.rng.i32(0..2),
            is_suspended: self.rng.u8(..8) == 0,
            is_deleted: false,
            is_killed: false,
            is_abandoned: false,
            is_finished: false,
        });
        self.apply(Input::Submit(id, request));
    }

    pub fn delete_job(&mut self, index: usize) {
        let (id, force) = (self.jobs[index].id, self.rng.bool());
        trace!("The job {id:?} is deleted");
        self.jobs[index].is_deleted = true;
        self.apply(Input::Delete { ids: vec![id], grace: None, force });
    }

    /// One CPU, one device, both or neither are out of service from now on.
    pub fn cordon(&mut self) {
        let cpu = self.rng.bool().then(|| (self.rng.u16(1..8), String::new()));
        let device = self
            .rng
            .bool()
            .then(|| (device(self.rng.u32(..DEVICES)).id().to_owned(), String::new()));
        self.config.cordons =
            Cordons { cpus: cpu.into_iter().collect(), devices: device.into_iter().collect() };
        trace!("The cordons are {:?}", self.config.cordons);
        self.apply(Input::Cordon(self.config.cordons.clone()));
    }

    pub fn reorder_jobs(&mut self) {
        let (user, lasted) = (UserId(self.rng.u32(1..3)), Duration::from_secs(self.rng.u64(..600)));
        let input = match self.any_job(Job::is_waiting).filter(|_| self.rng.bool()) {
            Some(job) => Input::Prioritize(vec![self.jobs[job].id], self.rng.i32(-1..=1)),
            None => Input::PastUse(vec![PastUse {
                passed: None,
                user,
                shares: Shares(vec![(ResourceKind::Cpus, 1.0)]),
                lasted,
                ago: Duration::ZERO,
            }]),
        };
        trace!("The queue is reordered: {input:?}");
        self.apply(input);
    }

    pub fn end_job(&mut self, index: usize) {
        let (id, grant) = (self.jobs[index].id, self.jobs[index].grant.take().unwrap());
        trace!("The tasks of the job {id:?} are gone");
        if self.strikes(Feature::Leaks, 3) {
            self.leaks.extend(grant.devices.into_iter().map(|device| Leak {
                device,
                at: self.step,
                pod: None,
            }));
            self.apply(Input::Leftover(grant.memory.at_most(&Memory::normal(10))));
        }
        self.kernel_mut().wakeups.push(id);
    }

    /// The last checks of a waiter. One that is granted and has nothing in its way is started.
    pub fn preflight(&mut self, index: usize) {
        let Job { id, is_suspended, may_start, .. } = self.jobs[index];
        let Some(agent) = &mut self.agent else { return };
        let Some(hold) = agent.ledger.hold(id) else { return };
        let input = match &hold.phase {
            Phase::Waiting | Phase::Reserved(_) if is_suspended => {
                Input::Suspend(id, Suspension::Stopped)
            }
            Phase::Waiting if agent.ledger.suspended().any(|other| other == id) => {
                Input::Requeue(id, hold.request.volumes.clone())
            }
            Phase::Reserved(grant) if may_start => {
                match agent.pods.in_the_way(&agent.ledger, id, grant) {
                    None => Input::Started(id),
                    Some(_) => Input::Tick,
                }
            }
            _ => return,
        };
        self.apply(input);
    }

    /// A launcher whose record is lost exits. The others' jobs are checked.
    pub fn recover_jobs(&mut self) {
        for index in 0..self.jobs.len() {
            let id = self.jobs[index].id;
            self.jobs[index].is_finished |= !self.journal.contains_key(&id);
            // The kernel is asked what runs, so a job that was not let run goes through its checks again.
            if !self.jobs[index].has_started {
                self.on_job_effect(Effect::Changed(id, Change::Running));
            }
            self.check_job(id);
        }
    }

    /// An event is only a wake-up. This asks the kernel.
    pub fn check_job(&mut self, id: HoldId) {
        let agent = self.agent.as_mut().unwrap();
        let job = self.jobs.iter().find(|job| job.id == id && job.grant.is_none());
        if let Some((job, hold)) = job.zip(agent.ledger.hold(id)) {
            if hold.drain().is_some() {
                let status = job.has_started.then_some(ExitStatus::Code(job.exit_code));
                agent.inputs.extend(status.map(|status| Input::Exited(id, status)));
                agent.inputs.push_back(Input::Vacated(id));
            } else if job.has_started {
                agent.inputs.push_back(Input::drain(id, Cause::Exited));
            }
        }
    }

    pub fn on_job_effect(&mut self, effect: Effect) {
        let Some(index) = self.jobs.iter().position(|job| Some(job.id) == effect.hold()) else {
            return;
        };
        if !self.kernel_mut().allows_write() {
            return;
        }
        let (ledger, job) = (&self.agent.as_ref().unwrap().ledger, &mut self.jobs[index]);
        match effect {
            Effect::Changed(id, Change::Running) => {
                let Some(hold @ Hold { phase: Phase::Running(grant), .. }) = ledger.hold(id) else {
                    return;
                };
                assert!(!job.has_started, "the job {id:?} runs twice");
                trace!("    the job {id:?} starts");
                (job.has_started, job.grant) = (true, Some(grant.clone()));
                job.cpus = ledger.cpus_of(hold).unwrap();
                self.check_job_start(index);
                for earlier in
                    self.jobs.iter().filter(|job| self.jobs[index].request.after.contains(&job.id))
                {
                    let has_succeeded =
                        earlier.has_started && earlier.grant.is_none() && earlier.exit_code == 0;
                    assert!(
                        has_succeeded,
                        "the job {id:?} runs before {:?} has succeeded",
                        earlier.id
                    );
                }
            }
            Effect::Start(_) => job.may_start = true,
            Effect::Repin(_, cpus) => job.cpus = cpus,
            Effect::Terminate(id) => self.check_job(id),
            Effect::Kill(id) => {
                job.is_killed = true;
                self.check_job(id);
            }
            Effect::Finished(hold, outcome) => {
                let has_cause = match outcome {
                    Outcome::Rejected(_) => true,
                    Outcome::Cancelled(Cause::GaveUp) => hold.request.wait_timeout.is_some(),
                    Outcome::Cancelled(Cause::Dependency) => !hold.request.after.is_empty(),
                    _ => !job.is_waiting(),
                };
                assert!(has_cause, "the job {:?} was dropped: {outcome:?}", hold.id);
                job.is_finished = true;
            }
            _ => {}
        }
    }
}
