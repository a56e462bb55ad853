//! The engine's loop around the real ledger and pod policy. It can die between any two of its writes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use resource_manager::pods::{
    ApiEvent, ApiRequest, Call, ClaimName, Engine, Mode, PodManager, Reflector,
};
use resource_manager::*;

use crate::kernel::NodeHost;
use crate::trace::brief;
use crate::world::{DEVICES, World, device, gpu, topology};

/// One step of the agent's takes far fewer inputs than this.
const MAX_INPUTS: usize = 1000;

pub struct Agent {
    pub ledger: Ledger,
    pub pods: PodManager<NodeHost>,
    pub inputs: VecDeque<Input>,
    /// The scan that has been asked for, and one that has run and has yet to report.
    scan_request: Option<ScanRequest>,
    scan: Option<Scan>,
    /// The runtime has synchronised with it.
    pub is_connected: bool,
    /// The calls that were answered without it.
    pub backlog: VecDeque<Call>,
    /// The ids of the containers whose volumes are to be read again.
    pub unread: BTreeSet<String>,
    pub reflector: Reflector,
    /// A list on its way, with its version and the step at which it was taken.
    pub listing: Option<(ApiEvent, usize, u32)>,
    pub claims: BTreeSet<ClaimName>,
}

macro_rules! inputs {
    ($($name:ident)*) => {
        pub const INPUTS: &[&str] = &[$(concat!("Input::", stringify!($name))),*];

        fn name(input: &Input) -> &'static str {
            match input {
                $(Input::$name { .. } => concat!("Input::", stringify!($name))),*
            }
        }
    };
}

inputs! {
    Submit Assign Occupy RequestCpus SetMemory SetSharing Confirm ReleaseCpus Suspend Requeue Started Drain
    Abandon Vacated VacatedExcept Scanned Rescan Topology Capacity Leftover Configure Tick
    Delete Exited Prioritize Cordon PastUse
}

impl Engine for World {
    type Host = NodeHost;

    fn step<T>(&mut self, act: impl FnOnce(&mut PodManager<NodeHost>, &Ledger) -> T) -> T {
        let agent = self.agent();
        let result = act(&mut agent.pods, &agent.ledger);
        self.settle();
        result
    }

    fn job_in_the_way(&mut self, _: HoldId, cpus: CpuSet) -> Option<Obstacle> {
        let mut shared = self
            .jobs
            .iter()
            .filter(|job| job.grant.as_ref().is_some_and(|own| own.cpus.is_empty()));
        let job = shared.find(|job| job.cpus.intersects(&cpus) && !job.is_abandoned)?;
        Some(Obstacle::NotMoved(job.id, cpus))
    }
}

impl World {
    pub fn agent(&mut self) -> &mut Agent {
        self.agent.as_mut().unwrap()
    }

    pub fn start_agent(&mut self) {
        if self.agent.is_some() {
            return;
        }
        trace!("The agent starts");
        let mut pods = PodManager::new(NodeHost(self.kernel.clone()), self.mode);
        for (hold, record) in self.journal.values() {
            if let Some(record) = record {
                pods.recover(hold, record.clone());
            }
        }
        let holds = self.journal.values().map(|(hold, _)| hold.clone()).collect();
        let now = self.kernel().now;
        let (ledger, effects) = Ledger::open(self.node(), holds, now);
        self.agent = Some(Agent {
            ledger,
            pods,
            inputs: VecDeque::new(),
            scan_request: None,
            scan: None,
            is_connected: false,
            backlog: VecDeque::new(),
            unread: BTreeSet::new(),
            reflector: Reflector::default(),
            listing: None,
            claims: BTreeSet::new(),
        });
        self.carry_out(effects);
        self.recover_jobs();
        self.apply(Input::Tick);
        self.is_hotplug_pending &= self.agent.is_none();
    }

    /// The config, with what the kernel shows.
    pub fn node(&self) -> Node {
        let kernel = self.kernel();
        let memory = Memory::normal(kernel.memory);
        Node { topology: topology(&kernel.online), memory, ..self.config.clone() }
    }

    /// Whether the agent is still there after what it has just done.
    pub fn has_survived(&mut self) -> bool {
        if std::mem::take(&mut self.kernel_mut().has_agent_died) {
            trace!("The agent dies");
            self.count("crash");
            self.kernel_mut().writes_left = None;
            self.agent = None;
            for job in &mut self.jobs {
                job.may_start = false;
            }
            for pod in &mut self.pods {
                pod.awaits_retry = false;
                // The next agent cannot tell the runtime's record from a new request of the kubelet's.
                for container in pod
                    .containers
                    .iter_mut()
                    .filter(|container| container.has_lost_reply && self.mode == Mode::Guard)
                {
                    container.due = &container.due & &container.recorded;
                }
            }
        }
        self.agent.is_some()
    }

    pub fn with_pods(&mut self, act: impl FnOnce(&mut PodManager<NodeHost>, &Ledger)) {
        if self.agent.is_some() {
            self.step(act);
            self.has_survived();
        }
    }

    pub fn apply(&mut self, input: Input) {
        if let Some(agent) = &mut self.agent {
            agent.inputs.push_back(input);
            self.with_pods(|_, _| {});
        }
    }

    fn settle(&mut self) {
        for _ in 0..MAX_INPUTS {
            let Agent { ledger, pods, inputs, .. } = self.agent();
            let mut input = inputs.pop_front().or_else(|| pods.take_input());
            if input.is_none() {
                pods.reconcile(ledger);
                input = pods.take_input();
            }
            for id in pods.take_changed() {
                self.save(id);
            }
            let is_alive = !self.kernel().has_agent_died;
            if is_alive && input.is_none() {
                let Agent { ledger, pods, .. } = self.agent();
                let fence = pods.fence(ledger);
                self.check_stored();
                self.set_fence(fence);
            }
            let Some(input) = input.filter(|_| is_alive) else { return self.send_requests() };
            self.count(name(&input));
            let now = self.kernel().now;
            let effects = self.agent().ledger.apply_fast(now, input);
            self.carry_out(effects);
        }
        panic!("the agent never comes to rest");
    }

    /// A step leaves nothing in a pod's record that a crash would lose.
    fn check_stored(&self) {
        let Agent { ledger, pods, .. } = self.agent.as_ref().unwrap();
        for (id, record) in pods.records().filter(|(id, _)| ledger.hold(*id).is_some()) {
            assert_eq!(self.journal[&id].1.as_ref(), Some(record), "a change is not stored");
        }
    }

    fn save(&mut self, id: HoldId) {
        let agent = self.agent.as_ref().unwrap();
        if let Some(hold) = agent.ledger.hold(id)
            && self.kernel_mut().allows_write()
        {
            self.journal.insert(id, (hold.clone(), agent.pods.record(id).cloned()));
        }
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in &effects {
            if matches!(effect, Effect::Changed(_, Change::Draining(_))) {
                self.count("drained");
            }
            match effect {
                Effect::Changed(id, _) => self.save(*id),
                Effect::Finished(hold, _) if self.kernel_mut().allows_write() => {
                    drop(self.journal.remove(&hold.id))
                }
                _ => {}
            }
        }
        for effect in effects {
            if self.kernel().has_agent_died {
                return;
            }
            self.trace_effect(&effect);
            self.check_effect(&effect);
            self.excuse_stale_memory();
            let Agent { ledger, pods, scan_request, .. } = self.agent();
            match effect {
                Effect::Scan(request) => {
                    assert!(scan_request.replace(request).is_none(), "two scans at once")
                }
                _ if effect.hold().is_some_and(|id| pods.record(id).is_some()) => {
                    pods.on_effect(ledger, effect)
                }
                _ => self.on_job_effect(effect),
            }
        }
    }

    fn trace_effect(&mut self, effect: &Effect) {
        let Agent { ledger, pods, .. } = self.agent();
        let who = |id: HoldId| {
            pods.record(id)
                .map_or(format!("{id:?}"), |record| format!("{} {id:?}", record.sandbox.id))
        };
        match effect {
            Effect::Changed(id, Change::Extended(new)) => {
                trace!("    {} gets {}", who(*id), brief(new))
            }
            Effect::Changed(id, Change::Freed(old)) => {
                trace!("    {} frees {}", who(*id), brief(old))
            }
            Effect::Changed(id, Change::Reserved) => {
                let grant = || ledger.hold(*id).and_then(Hold::grant).cloned().unwrap_or_default();
                trace!("    {} gets {}", who(*id), brief(&grant()));
            }
            Effect::Changed(id, Change::Draining(cause)) => {
                trace!("    {} drains: {cause:?}", who(*id))
            }
            Effect::Finished(hold, outcome) => trace!("    {} ends: {outcome:?}", who(hold.id)),
            _ => {}
        }
    }

    fn send_requests(&mut self) {
        let agent = self.agent.as_mut().unwrap();
        for request in agent.pods.take_requests() {
            match request {
                ApiRequest::Relist => {
                    agent.reflector.reset();
                    agent.listing = None;
                }
                ApiRequest::ReadClaims(names) => agent.claims.extend(names),
                ApiRequest::Retry(sandbox) => {
                    let pod = self.pods.iter_mut().find(|pod| pod.sandbox.id == sandbox.id);
                    pod.unwrap().awaits_retry = false;
                }
                ApiRequest::Lease(request) => panic!("no volume here needs {request:?}"),
                ApiRequest::Refused(..) | ApiRequest::Warn(..) | ApiRequest::ReadAllocations(_) => {
                }
            }
        }
    }

    /// One cgroup's event reaches the agent.
    pub fn wake(&mut self) {
        let mut kernel = self.kernel.borrow_mut();
        let Some(index) = self.rng.choice(0..kernel.wakeups.len()) else { return };
        let id = kernel.wakeups.swap_remove(index);
        drop(kernel);
        if self.agent.as_ref().is_some_and(|agent| agent.pods.record(id).is_some()) {
            self.with_pods(|pods, ledger| pods.check_cgroups(ledger, id));
        } else if self.agent.is_some() {
            self.check_job(id);
            self.with_pods(|_, _| {});
        }
    }

    /// Does only what the ledger and the pod policy say is due.
    pub fn fire_timers(&mut self) {
        let now = self.kernel().now;
        let is_due = |at: Option<Moment>| at.is_some_and(|at| at <= now);
        if self.agent.as_ref().is_some_and(|agent| is_due(agent.ledger.next_deadline())) {
            self.apply(Input::Tick);
        }
        if self.agent.as_ref().is_some_and(|agent| is_due(agent.pods.next_deadline())) {
            self.with_pods(PodManager::tick);
        }
        if self.agent.as_ref().is_some_and(|agent| agent.ledger.needs_rescan()) {
            self.apply(Input::Rescan);
        }
    }

    pub fn notice_hotplug(&mut self) {
        if self.is_hotplug_pending && self.agent.is_some() {
            trace!("The agent notices the hotplug");
            self.agent().pods.on_hotplug();
            self.apply(Input::Topology(self.node().topology));
            self.is_hotplug_pending = self.agent.is_none();
        }
    }

    /// Runs the scan that has been asked for, or reports the one that has run.
    pub fn scan(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        if let Some(scan) = agent.scan.take() {
            return self.apply(Input::Scanned(scan));
        }
        let Some(request) = agent.scan_request.take() else { return };
        let inventory = BTreeMap::from([(gpu(), (0..DEVICES).map(device).collect())]);
        let states = request.devices(&inventory).into_iter().map(|device| {
            let state = self.device_state(&device);
            (device, state)
        });
        let states = states.collect();
        self.agent().scan = Some(Scan { id: request.id, inventory, states, ..Scan::default() });
    }

    fn device_state(&self, device: &Device) -> DeviceState {
        let (kernel, agent) = (self.kernel(), self.agent.as_ref().unwrap());
        let mut holds = Vec::new();
        for container in self.pods.iter().flat_map(|pod| &pod.containers) {
            if container.declared.claims.devices.contains(device)
                && kernel.populated(&container.cgroup).is_some()
            {
                let mut records = agent.pods.records();
                let owner = records.find(|(_, record)| {
                    record.containers.iter().any(|known| known.id == container.id)
                });
                holds.push(owner.map(|(id, _)| id));
            }
        }
        let jobs = self
            .jobs
            .iter()
            .filter(|job| job.grant.as_ref().is_some_and(|own| own.devices.contains(device)));
        holds.extend(jobs.map(|job| Some(job.id)));
        holds.extend(self.leaks.iter().filter(|leak| leak.device == *device).map(|_| None));
        let users: Vec<_> =
            holds.into_iter().map(|hold| DeviceUser { hold, ..DeviceUser::default() }).collect();
        if users.is_empty() { DeviceState::Clear } else { DeviceState::Used(users) }
    }
}
