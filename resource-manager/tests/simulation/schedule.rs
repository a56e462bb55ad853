//! One seed's schedule: random steps, and then calm, in which everybody must be served.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::Duration;

use fastrand::Rng;
use resource_manager::*;

use crate::agent::{Agent, Step, Surroundings};
use crate::truth::{DEVICES, MEMORY, POOL, Uid, Workload, device, gpu};

const PIDS: u8 = 4;
/// A longer queue shows nothing new, and makes every step slow.
const MOST_PENDING: usize = 4;
const POLICIES: [&str; 5] =
    ["", "", "numa=single-numa-node", "numa=restricted", "nodes=even,scope=pod"];

struct Schedule {
    rng: Rng,
    world: Surroundings,
    agent: Option<Agent>,
    steps: u32,
    /// Pids whose cgroups have emptied. They come in any order.
    wakeups: Vec<u8>,
    /// The kernel has dropped some, and says so.
    overflowed: bool,
    /// Pods that have been added or deleted, in order. `None` once the watch has broken.
    watch: Option<VecDeque<(Uid, bool)>>,
    /// Surveys that have looked, and are yet to answer.
    scans: Vec<Scan>,
    /// Inputs that were true once, and so may come again at any time.
    echoes: Vec<Input>,
    crashes: u64,
}

/// Returns how many starts, waits for a holdover, and crashes there were.
pub fn run(seed: u64, verbose: bool) -> [u64; 3] {
    let world = Surroundings { verbose, ..Surroundings::default() };
    let (wakeups, scans, echoes) = Default::default();
    let rng = Rng::with_seed(seed);
    let mut it = Schedule {
        rng,
        world,
        agent: None,
        steps: 0,
        wakeups,
        overflowed: false,
        watch: None,
        scans,
        echoes,
        crashes: 0,
    };
    for _ in 0..it.rng.u32(20..200) {
        it.steps += 1;
        it.disturb();
        it.with_agent(Schedule::inform);
    }
    it.calm_down();
    let starts = it.world.truth.workloads.values().map(|it| u64::from(it.starts)).sum();
    [starts, it.world.waits, it.crashes]
}

impl Schedule {
    fn chance(&mut self, in_: u32) -> bool {
        self.rng.u32(..in_) == 0
    }

    fn any(&mut self, keep: impl Fn(&Workload) -> bool) -> Option<HoldId> {
        self.rng.choice(self.world.truth.ids(keep))
    }

    /// Starts the agent if it is down, lets it act, and checks that it holds all that is in use.
    fn with_agent(&mut self, act: impl FnOnce(&mut Self, &mut Agent) -> Step) {
        let agent = self.agent.take().map_or_else(|| Agent::start(&mut self.world), Ok);
        self.agent = agent.and_then(|mut agent| act(self, &mut agent).map(|()| agent)).ok();
        if self.agent.is_none() {
            (self.world.fuse, self.watch, self.crashes) = (None, None, self.crashes + 1);
            self.scans.clear();
            self.echoes.retain(|it| !matches!(it, Input::Scanned(_)));
            if self.world.verbose {
                println!("The agent crashes.");
            }
        }
        for (id, workload) in &self.world.truth.workloads {
            if workload.tasks.is_none() && workload.files.is_empty() {
                continue;
            }
            let files = Grant { memory: workload.files.clone(), ..Grant::default() };
            let stored =
                self.world.store.get(id).and_then(Hold::grant).cloned().unwrap_or_default();
            let lost = workload.tasks.as_ref().unwrap_or(&files).without(&stored);
            assert!(lost.is_empty(), "{id:?} is still on {lost:?}");
        }
    }

    /// Something happens that takes no agent.
    fn disturb(&mut self) {
        match self.rng.u8(..16) {
            0..=3 if self.world.truth.ids(Workload::is_pending).len() < MOST_PENDING => {
                self.create()
            }
            4 | 5 => self
                .any(|it| it.deleted.is_none() && !it.over && !it.is_static)
                .into_iter()
                .for_each(|id| self.delete(id)),
            6 | 7 => {
                self.any(|it| it.tasks.is_some()).into_iter().for_each(|id| self.exit(id, true))
            }
            8 => drop(self.world.truth.leaks.pop()),
            9 => self
                .any(|it| it.over && !it.files.is_empty())
                .into_iter()
                .for_each(|id| self.world.truth.get(id).files = Memory::default()),
            10 => self.world.now = self.world.now + Duration::from_secs(self.rng.u64(..50)),
            11 if self.chance(2) => self.world.fuse = Some(self.rng.u32(..12)),
            12 if self.chance(4) => self.watch = None,
            13 if self.is_caught_up() => {
                self.any(|it| it.is_static && !it.over).into_iter().for_each(|id| self.put_back(id))
            }
            _ => {}
        }
    }

    fn create(&mut self) {
        let (pool, rng): (CpuSet, _) = (POOL.parse().unwrap(), &mut self.rng);
        let name = rng.u8(..12).to_string().parse().unwrap();
        let mut request =
            Request::new(name, UserId(rng.u32(..2)), Duration::from_secs(rng.u64(..30)));
        let mut claims = Grant::default();
        let root = rng.choice(["/a", "/a/b", "/c"]).filter(|_| rng.u8(..3) == 0);
        let volume =
            |root: &str| Volume::new(root, vec![Extent { filesystem: (8, 1), root: root.into() }]);
        claims.volumes.extend(root.map(volume));
        claims.memory = Memory::normal(rng.choice([0, 0, 20, 50, 70]).unwrap());
        claims.devices.extend((rng.u8(..3) == 0).then(|| device(rng.u32(..DEVICES))));
        let (count, kind) = (rng.usize(..4), rng.u8(..3));
        request.policy = rng.choice(POLICIES).unwrap().parse().unwrap();
        if kind == 0 {
            request.set_exact(claims);
            request.cpus = NonZeroUsize::new(count).map_or(CpuRequest::Shared, CpuRequest::Count);
            let class = NonZeroUsize::new(rng.usize(..6).saturating_sub(3));
            request.devices.extend(class.map(|count| DeviceRequest::Class { class: gpu(), count }));
            request.wait_timeout = (rng.u8(..5) == 0).then(|| Duration::from_secs(rng.u64(..60)));
        } else {
            let taken = self.world.truth.kubelets_view();
            let port = Port { protocol: Protocol::Tcp, address: None, number: 80 };
            claims.ports.extend((rng.u8(..4) == 0 && taken.ports.is_empty()).then_some(port));
            claims.devices.retain(|it| !taken.devices.contains(it));
            claims.memory = claims.memory.at_most(&Memory::normal(MEMORY).minus(&taken.memory));
            if kind == 1 {
                claims.cpus = (&pool - &taken.cpus).iter().take(count).collect();
            } else {
                let assignment = |(name, count): (&str, _)| CpuAssignment {
                    name: name.into(),
                    count,
                    is_init: name == "init",
                    ..CpuAssignment::default()
                };
                let assignments = [("init", rng.usize(..4)), ("main", count.max(1))];
                request.assignments =
                    assignments.into_iter().filter(|it| it.1 > 0).map(assignment).collect();
            }
            request.set_exact(claims);
            (request.allocator, request.user) = (Allocator::Kubelet, UserId(9));
        }
        let is_static = kind > 0 && self.is_caught_up() && self.chance(2);
        self.add(request, self.steps, is_static);
    }

    /// A static pod never waits for the watch, so it is promised nothing about a deletion that is on its way.
    fn is_caught_up(&self) -> bool {
        self.watch.as_ref().is_some_and(|news| news.iter().all(|(_, deleted)| !deleted))
    }

    /// A static pod's manifest is removed and put back. Nobody hears of its old sandbox's end.
    fn put_back(&mut self, id: HoldId) {
        let old = self.world.truth.get(id);
        old.over = true;
        let (request, uid) = (old.request.clone(), old.uid);
        self.watch.iter_mut().for_each(|watch| watch.push_back((uid, true)));
        self.add(request, uid, true);
    }

    fn add(&mut self, request: Request, uid: Uid, is_static: bool) {
        let (id, is_pod) = (HoldId(self.steps.into()), request.allocator != Allocator::Queue);
        self.watch.iter_mut().filter(|_| is_pod).for_each(|watch| watch.push_back((uid, false)));
        let (cpuset, files) = Default::default();
        let (pid, created) = (self.rng.u8(..PIDS), self.steps);
        let workload = Workload {
            request,
            pid,
            uid,
            is_static,
            created,
            deleted: None,
            force: false,
            tasks: None,
            cpuset,
            files,
            starts: 0,
            killed: false,
            over: false,
        };
        self.world.truth.workloads.insert(id, workload);
    }

    fn delete(&mut self, id: HoldId) {
        let (force, workload) = (!self.chance(3), self.world.truth.get(id));
        (workload.deleted, workload.force) = (Some(self.steps), force);
        self.watch
            .iter_mut()
            .filter(|_| workload.is_pod())
            .for_each(|watch| watch.push_back((workload.uid, true)));
    }

    /// A workload's last task ends. A pod goes on to its next container, restarts this one, or stops.
    fn exit(&mut self, id: HoldId, messy: bool) {
        let [leaks, files, restarts, lost] = [4, 3, 3, 5].map(|odds| messy && self.chance(odds));
        let workload = self.world.truth.get(id);
        let (tasks, pid) = (workload.tasks.take().unwrap(), workload.pid);
        if workload.is_pod()
            && workload.deleted.is_none()
            && !workload.over
            && (restarts || workload.request.assignments.len() > 1)
        {
            workload.request.assignments.retain(|assignment| !assignment.is_init);
            return;
        }
        if workload.is_pod() {
            workload.files =
                if files { tasks.memory.at_most(&Memory::normal(30)) } else { Memory::default() };
            self.stop_sandbox(id);
        }
        self.world.truth.leaks.extend(tasks.devices.into_iter().filter(|_| leaks));
        self.overflowed |= lost;
        self.wakeups.extend((!lost).then_some(pid));
    }

    /// The runtime tells an agent that is there before the kubelet counts the pod as finished.
    fn stop_sandbox(&mut self, id: HoldId) {
        self.world.truth.get(id).over = true;
        self.echoes.push(Input::drain(id, Cause::Stopped));
        if self.agent.is_some() {
            self.with_agent(|this, agent| {
                agent.tell(&mut this.world, Input::drain(id, Cause::Stopped))
            });
        }
    }

    /// One piece of news reaches the agent.
    fn inform(&mut self, agent: &mut Agent) -> Step {
        match self.rng.u8(..12) {
            0..=4 => {
                // The kubelet can create a container after its pod's deletion.
                let late = self.chance(4);
                let asks = |it: &Workload| {
                    it.is_pending() || (late && it.is_pod() && it.tasks.is_none() && !it.over)
                };
                self.any(asks).map_or(Ok(()), |id| self.query(agent, id))
            }
            5 => self
                .any(|it| it.deleted.is_some() && !it.over && !it.is_pod())
                .map_or(Ok(()), |id| self.delete_job(agent, id)),
            6 => self.wake(agent),
            7 | 8 => self.follow_watch(agent),
            9 | 10 => self.scan(agent),
            _ => match self.rng.choice(&self.echoes).cloned().filter(|_| !self.chance(3)) {
                Some(echo) => agent.tell(&mut self.world, echo),
                None => self.timers(agent),
            },
        }
    }

    fn query(&mut self, agent: &mut Agent, id: HoldId) -> Step {
        let workload = self.world.truth.get(id);
        if workload.is_pod() {
            return agent.gate(&mut self.world, id);
        }
        let request = workload.request.clone();
        agent.tell(&mut self.world, Input::Submit(id, request))
    }

    fn delete_job(&mut self, agent: &mut Agent, id: HoldId) -> Step {
        let force = self.world.truth.get(id).force;
        let input = Input::Drain { id, cause: Cause::Deleted, grace: None, force };
        self.echoes.push(input.clone());
        agent.tell(&mut self.world, input)
    }

    /// A pid says little: several holds may have had it.
    fn wake(&mut self, agent: &mut Agent) -> Step {
        let pid = self.rng.choice(0..self.wakeups.len()).map(|at| self.wakeups.swap_remove(at));
        let again = pid.filter(|_| self.chance(4));
        self.wakeups.extend(again);
        let all = std::mem::take(&mut self.overflowed);
        for id in self.world.truth.ids(|it| all || Some(it.pid) == pid) {
            agent.look(&mut self.world, id);
            // An empty cgroup is no news of a hold that is wanted, and none of one that has finished.
            if agent.ledger.hold(id).is_none_or(|hold| hold.drain().is_none())
                && self.world.truth.get(id).is_pending()
            {
                agent.tell(&mut self.world, Input::Vacated(id))?;
            }
        }
        agent.settle(&mut self.world)
    }

    fn follow_watch(&mut self, agent: &mut Agent) -> Step {
        let doubled = self.chance(5);
        let pods = match &mut self.watch {
            Some(watch) if doubled => Vec::from_iter(watch.front().copied()),
            Some(watch) => Vec::from_iter(watch.pop_front()),
            None => {
                self.watch = Some(VecDeque::new());
                let pods = self.world.truth.workloads.values().filter(|it| it.is_pod());
                pods.map(|it| (it.uid, it.deleted.is_some())).collect()
            }
        };
        agent.hear(&mut self.world, &pods)
    }

    fn scan(&mut self, agent: &mut Agent) -> Step {
        self.scans.extend(agent.order.take().map(|order| self.world.truth.scan(&order)));
        let Some(at) = self.rng.choice(0..self.scans.len()).filter(|_| !self.chance(4)) else {
            return Ok(());
        };
        let answer = Input::Scanned(self.scans.swap_remove(at));
        self.echoes.push(answer.clone());
        agent.tell(&mut self.world, answer)
    }

    /// Only what the ledger says is due.
    fn timers(&mut self, agent: &mut Agent) -> Step {
        if agent.ledger.next_deadline().is_some_and(|at| at <= self.world.now) {
            agent.tell(&mut self.world, Input::Tick)?;
        }
        if agent.ledger.needs_rescan() {
            agent.tell(&mut self.world, Input::Rescan)?;
        }
        for id in self.world.truth.ids(|it| it.is_pod() && it.over) {
            agent.look(&mut self.world, id);
        }
        agent.settle(&mut self.world)
    }

    /// Nothing fails any more. Every workload ends in its turn, but a deleted job only by SIGKILL.
    fn calm_down(&mut self) {
        self.world.fuse = None;
        for _ in 0..400 {
            self.world.truth.leaks.clear();
            self.world.truth.workloads.values_mut().for_each(|it| it.files = Memory::default());
            self.world.now = self.world.now + Duration::from_secs(5);
            let ends = |it: &Workload| {
                it.tasks.is_some() && (it.is_pod() || it.deleted.is_none() || it.killed)
            };
            self.world.truth.ids(ends).into_iter().for_each(|id| self.exit(id, false));
            let unwanted = |it: &Workload| it.deleted.is_some() && !it.over;
            self.world
                .truth
                .ids(|it| it.is_pod() && unwanted(it))
                .into_iter()
                .for_each(|id| self.stop_sandbox(id));
            self.with_agent(|this, agent| {
                this.world
                    .truth
                    .ids(unwanted)
                    .into_iter()
                    .try_for_each(|id| this.delete_job(agent, id))?;
                this.world
                    .truth
                    .ids(Workload::is_pending)
                    .into_iter()
                    .try_for_each(|id| this.query(agent, id))?;
                (0..3).try_for_each(|_| {
                    this.wake(agent).and(this.follow_watch(agent)).and(this.scan(agent))
                })?;
                this.timers(agent)
            });
            if self.world.store.is_empty()
                && self.world.truth.ids(|it| it.is_pending() || it.tasks.is_some()).is_empty()
            {
                return;
            }
        }
        let ledger = &self.agent.as_ref().unwrap().ledger;
        let left: Vec<_> =
            ledger.holds().into_iter().map(|it| (it, ledger.obstacles(it.id))).collect();
        panic!("the node is calm, and these never finish: {left:?}");
    }
}
