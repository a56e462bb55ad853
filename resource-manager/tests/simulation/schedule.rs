//! One seed's random steps, and how they are cut down when they fail.

use std::panic::{catch_unwind, set_hook, take_hook};
use std::time::Duration;

use fastrand::Rng;
use resource_manager::Input;
use resource_manager::pods::Mode;

use crate::pod::{Ending, State};
use crate::world::{Feature, POOL, World};
use crate::{Counts, trace};

/// Runs a schedule, and panics if that fails.
pub type Model = fn(&Schedule) -> Counts;

#[derive(Clone)]
pub struct Schedule {
    pub seed: u64,
    /// Each step has a seed of its own, so that it does much the same when others are left out.
    pub steps: Vec<u64>,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        Self { seed, steps: (0..rng.u32(20..160)).map(|_| rng.u64(..)).collect() }
    }

    /// The trace of a schedule that fails, less every step that it fails without.
    pub fn explain(mut self, model: Model) -> String {
        let hook = take_hook();
        set_hook(Box::new(|_| {}));
        loop {
            let before = self.steps.len();
            for index in (0..before).rev() {
                let mut shorter = self.clone();
                shorter.steps.remove(index);
                if shorter.failure(model).is_some() {
                    self = shorter;
                }
            }
            if self.steps.len() == before {
                break;
            }
        }
        let lines = trace::capture(|| {
            let failure = self.failure(model).unwrap_or_default();
            trace!("FAILED: {failure}");
        });
        set_hook(hook);
        lines.join("\n")
    }

    fn failure(&self, model: Model) -> Option<String> {
        let panic = catch_unwind(|| model(self)).err()?;
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Some(text.or(panic.downcast_ref().copied()).unwrap_or_default().to_owned())
    }
}

/// One node, with every kind of resource.
pub fn run(schedule: &Schedule) -> Counts {
    let mut world = World::new(schedule.seed);
    world.add_own_pod();
    world.start_agent();
    world.connect();
    for seed in &schedule.steps {
        world.rng.seed(*seed);
        world.step += 1;
        world.pass(Duration::from_millis(1));
        world.take_step();
        world.check_safety();
    }
    world.rng.seed(schedule.seed);
    world.check_liveness();
    world.counts
}

impl World {
    fn take_step(&mut self) -> Option<()> {
        match self.rng.u8(..100) {
            0..10 => self.add_pod(),
            10..36 => {
                let is_late = self.strikes(Feature::ForgottenPods, 3);
                let pod = self.any_pod(|pod| {
                    // The kubelet may be in the middle of starting a pod, but restarts nothing in one that is ending.
                    let is_first = |name| {
                        pod.latest(name).is_none_or(|at| pod.containers[at].state == State::Created)
                    };
                    pod.next().is_some_and(|next| {
                        pod.ending.is_none() || (is_late && !pod.is_stopped && is_first(next.name))
                    })
                })?;
                if self.sync_pod(pod) && self.rng.bool() {
                    self.check_safety();
                    self.sync_pod(pod);
                }
            }
            36..42 => {
                use Ending::*;
                let ending = self.rng.choice([
                    ForceDeleted,
                    ForceDeleted,
                    ForceDeleted,
                    Deleted,
                    Completed,
                    Replaced,
                ])?;
                let pod = self.any_pod(|pod| {
                    let is_forced = pod.ending == Some(Deleted) && ending == ForceDeleted;
                    pod.has_sandbox && !pod.is_stopped && (pod.ending.is_none() || is_forced)
                })?;
                self.end_pod(pod, ending);
            }
            42..48 => {
                let pod = self.any_pod(|pod| pod.ending.is_some() && pod.has_sandbox)?;
                self.tear_down(pod, true);
            }
            48..52 => self.end_container()?,
            52..57 => {
                let (pod, index) = self.any_running()?;
                let always = self.strikes(Feature::Resizes, 3);
                self.reconcile(pod, index, always);
            }
            57..60 if self.has(Feature::Resizes) => {
                let pod = self.any_pod(|pod| pod.ending.is_none())?;
                self.resize(pod);
            }
            60..68 if self.has(Feature::Jobs) => self.take_job_step()?,
            68..73 => self.inject_fault()?,
            _ => self.inform_agent(),
        }
        Some(())
    }

    fn any_running(&mut self) -> Option<(usize, usize)> {
        self.rng.choice(self.containers(|container| container.state == State::Running))
    }

    /// A container's tasks end, or the runtime stops it. The kubelet restarts it if its pod is wanted.
    fn end_container(&mut self) -> Option<()> {
        let all = self
            .containers(|container| container.state == State::Running || self.has_tasks(container));
        let (pod, index) = self.rng.choice(all).filter(|(pod, _)| *pod > 0)?;
        let container = &self.pods[pod].containers[index];
        let (is_running, has_tasks) =
            (container.state == State::Running, self.has_tasks(container));
        if has_tasks && !(is_running && self.strikes(Feature::Leaks, 3)) {
            self.end_tasks(pod, index);
        }
        if is_running && !self.one_in(4) {
            self.stop_container(pod, index);
        }
        Some(())
    }

    fn take_job_step(&mut self) -> Option<()> {
        match self.rng.u8(..8) {
            0 | 1 => self.add_job(),
            2 => self.any_job(|job| !job.is_finished).map(|job| self.delete_job(job))?,
            3 => self.any_job(|job| job.grant.is_some()).map(|job| self.end_job(job))?,
            _ => {
                let job = self.any_job(|job| job.is_waiting())?;
                self.jobs[job].is_suspended &= self.rng.bool();
                self.preflight(job);
            }
        }
        Some(())
    }

    fn inject_fault(&mut self) -> Option<()> {
        match *self.rng.choice(&self.features)? {
            Feature::Crashes => {
                let writes = self.rng.u32(..8);
                self.kernel_mut().writes_left = Some(writes);
            }
            Feature::RuntimeRestarts => self.disconnect(),
            Feature::WatchFailures => self.api.compact(),
            Feature::Leaks => drop(self.leaks.pop()),
            Feature::Operator => self.operate(),
            Feature::CgroupFaults => {
                let (pod, index) = self.any_running().filter(|(pod, _)| *pod > 0)?;
                let container = &mut self.pods[pod].containers[index];
                if self.mode == Mode::Manage && container.declared.count.is_some() {
                    trace!("systemd resets the cgroup of {}", container.id);
                    container.has_drifted = true;
                    self.set_cpus(pod, index, None);
                } else if container.declared.count.is_none() && !container.is_unchecked {
                    trace!("The cgroup of {} refuses writes", container.id);
                    self.kernel.borrow_mut().cgroups.get_mut(&container.cgroup)?.is_broken = true;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn operate(&mut self) {
        match self.rng.u8(..8) {
            0 => self.abandon(),
            6 => self.cordon(),
            7 => self.reorder_jobs(),
            1 => self.kernel_mut().memory = 120,
            2 => {
                self.config.pool = self.rng.choice([POOL, "1-5"]).unwrap().parse().unwrap();
                trace!("The pool is reloaded as {}", self.config.pool);
                self.notice_hotplug();
                self.apply(Input::Configure(self.node().into()));
            }
            // The static policy does not follow hotplug.
            _ if self.mode == Mode::Manage => {
                let offline = self.rng.u16(1..12);
                trace!("All CPUs are online but {offline}");
                self.kernel_mut().online = (0..8).filter(|cpu| *cpu != offline).collect();
                self.is_hotplug_pending = true;
                self.has_lost_a_cpu |= offline < 8;
            }
            _ => {}
        }
    }

    /// One piece of news reaches the agent, or time passes.
    fn inform_agent(&mut self) {
        if self.agent.is_none() {
            return self.start_agent();
        }
        self.notice_hotplug();
        match self.rng.u8(..16) {
            0..8 if !self.is_connected() => self.connect(),
            0..5 => (0..self.rng.u8(1..6)).for_each(|_| self.follow_watch()),
            5..8 => self.read_claim(),
            8 | 9 => self.wake(),
            10 | 11 => self.scan(),
            12 => self.reread(),
            13 => drop(self.drain_backlog()),
            _ => {
                let span = Duration::from_secs(self.rng.u64(..20));
                self.pass(span);
                self.fire_timers();
            }
        }
    }
}
