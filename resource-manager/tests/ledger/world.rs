//! A modelled node: the truth that the ledger only hears of.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::time::Duration;

use resource_manager::*;

pub const GRACE: Duration = Duration::from_secs(10);
pub const STUCK_AFTER: Duration = Duration::from_secs(60);
/// Devices below this number belong to the class `gpu`.
pub const GPUS: u32 = 3;
pub const MEMORY: u64 = 100;

pub fn device(minor: u32) -> Device {
    let nodes = [DeviceNode { kind: DeviceKind::Char, major: 195, minor }].into();
    Device { path: format!("/dev/d{minor}"), nodes, within: None, names: Vec::new(), numa: None }
}

pub fn volume(path: &str) -> Volume {
    Volume::new(path, vec![Extent { filesystem: (8, 1), root: path.into() }])
}

pub fn gpu() -> ClassName {
    ClassName("gpu".into())
}

pub fn gpus(count: usize) -> DeviceRequest {
    DeviceRequest::Class { class: gpu(), count: NonZeroUsize::new(count).unwrap() }
}

pub fn count(count: usize) -> CpuRequest {
    CpuRequest::Count(NonZeroUsize::new(count).unwrap())
}

pub fn exact(cpus: &str) -> CpuRequest {
    CpuRequest::Exact(cpus.parse().unwrap())
}

pub fn request(name: &str, cpus: CpuRequest) -> Request {
    Request { cpus, ..Request::new(name.parse().unwrap(), UserId(0), GRACE) }
}

pub fn with_gpus(name: &str, count: usize) -> Request {
    Request { devices: vec![gpus(count)], ..request(name, CpuRequest::Shared) }
}

/// Eight CPUs: two NUMA nodes of two cores of two threads.
pub fn node(pool: &str) -> Node {
    Node {
        topology: (0..8)
            .map(|cpu| CpuInfo { cpu, core: cpu & !1, node: u32::from(cpu / 4) })
            .collect(),
        pool: pool.parse().unwrap(),
        memory: Memory::normal(MEMORY),
        classes: [(gpu(), Class { max: Some(GPUS as usize), per_user: None })].into(),
        stuck_after: STUCK_AFTER,
        ..Node::default()
    }
}

/// What a started workload really uses.
pub struct Tasks {
    pub cpus: CpuSet,
    pub grant: Grant,
}

pub struct World {
    pub ledger: Ledger,
    pub now: Moment,
    /// Workloads with live tasks.
    pub alive: BTreeMap<HoldId, Tasks>,
    /// Devices open in a process outside every hold, and the dead workload that leaked each, if any.
    pub open: BTreeMap<Device, Option<HoldId>>,
    /// Volumes that a process outside every hold writes to.
    pub written: BTreeSet<String>,
    pub unplugged: BTreeSet<Device>,
    /// The NUMA node of each member of `gpu`, as far as it goes.
    pub attached: Vec<u32>,
    pub disk_full: bool,
    pub outcomes: BTreeMap<HoldId, Outcome>,
    pub effects: Vec<Effect>,
    /// A scan that has run but not yet answered.
    pub scan: Option<Scan>,
    /// Granted, and not yet started.
    pub starting: BTreeSet<HoldId>,
    next_id: u64,
}

impl World {
    pub fn new(node: Node) -> Self {
        let mut world = Self {
            ledger: Ledger::open(node, Vec::new(), Moment(0)).0,
            now: Moment(0),
            alive: BTreeMap::new(),
            open: BTreeMap::new(),
            written: BTreeSet::new(),
            unplugged: BTreeSet::new(),
            attached: Vec::new(),
            disk_full: false,
            outcomes: BTreeMap::new(),
            effects: Vec::new(),
            scan: None,
            starting: BTreeSet::new(),
            next_id: 0,
        };
        world.restart();
        world
    }

    /// Crashes the agent, and opens a new ledger from the stored form of the holds.
    pub fn restart(&mut self) {
        let stored = serde_json::to_string(&self.ledger.holds()).unwrap();
        let stored = serde_json::from_str(&stored).unwrap();
        let (ledger, effects) = Ledger::open(self.ledger.node().clone(), stored, self.now);
        (self.ledger, self.scan) = (ledger, None);
        self.starting.clear();
        self.carry_out(effects);
    }

    pub fn apply(&mut self, input: Input) {
        let effects = self.ledger.apply(self.now, input);
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in &effects {
            match effect {
                Effect::Start(id) => drop(self.starting.insert(*id)),
                Effect::Repin(id, cpus) => {
                    assert!(!cpus.is_empty(), "{id:?} was given no CPU");
                    self.alive.entry(*id).and_modify(|tasks| tasks.cpus = cpus.clone());
                }
                Effect::Scan(request) => {
                    let earlier = self.scan.replace(self.run_scan(request));
                    assert!(earlier.is_none(), "two scans at once");
                }
                Effect::Finished(hold, outcome) => {
                    assert!(
                        self.outcomes.insert(hold.id, outcome.clone()).is_none(),
                        "finished twice"
                    );
                }
                _ => {}
            }
        }
        self.effects.extend(effects);
    }

    fn run_scan(&self, request: &ScanRequest) -> Scan {
        let member = |n| Device { numa: self.attached.get(n as usize).copied(), ..device(n) };
        let members = (0..GPUS).map(member).filter(|device| !self.unplugged.contains(device));
        let mut inventory = BTreeMap::from([(gpu(), Vec::from_iter(members))]);
        // Any other class overlaps it, with its first two members.
        for class in self.ledger.node().classes.keys() {
            inventory.entry(class.clone()).or_insert((0..2).map(member).collect());
        }
        let device_state = |device: Device| {
            let device_state = if self.open.contains_key(&device) {
                DeviceState::Used(vec![DeviceUser {
                    pid: 1,
                    comm: "daemon".into(),
                    ..DeviceUser::default()
                }])
            } else if self.unplugged.contains(&device) {
                DeviceState::Missing
            } else {
                DeviceState::Clear
            };
            (device, device_state)
        };
        let states = request.devices(&inventory).into_iter().map(device_state).collect();
        let unmet = request.conditions && self.disk_full && self.ledger.node().has_conditions;
        let unmet = unmet.then(|| Condition::DiskPercent("/".into(), 5)).into_iter().collect();
        let written =
            request.volumes.iter().filter(|kept| self.written.contains(&kept.volume.path));
        let writer = FileWriter { pid: 1, comm: "daemon".into(), unseen: false };
        let in_use = VolumeUse::Written(vec![writer]);
        let volumes = written.map(|kept| ((kept.hold, kept.volume.path.clone()), in_use.clone()));
        Scan { id: request.id, inventory, states, volumes: volumes.collect(), unmet }
    }

    pub fn new_id(&mut self) -> HoldId {
        self.next_id += 1;
        HoldId(self.next_id)
    }

    pub fn submit(&mut self, request: Request) -> HoldId {
        let id = self.new_id();
        self.apply(Input::Submit(id, request));
        id
    }

    /// Starts the workload if it is still reserved.
    pub fn start(&mut self, id: HoldId) {
        self.starting.remove(&id);
        if let Some(hold @ Hold { phase: Phase::Reserved(grant), .. }) = self.ledger.hold(id) {
            let tasks = Tasks { cpus: self.ledger.cpus_of(hold).unwrap(), grant: grant.clone() };
            self.alive.insert(id, tasks);
        }
        self.apply(Input::Started(id));
    }

    pub fn answer_scan(&mut self) {
        if let Some(scan) = self.scan.take() {
            self.apply(Input::Scanned(scan));
        }
    }

    /// Answers scans and starts workloads until there is nothing more to do.
    pub fn settle(&mut self) {
        for _ in 0..1000 {
            match self.starting.first() {
                Some(&id) => self.start(id),
                None if self.scan.is_some() => self.answer_scan(),
                None => return,
            }
        }
        panic!("the ledger keeps asking for more");
    }

    pub fn pass(&mut self, span: Duration) {
        self.now = self.now + span;
        if self.ledger.next_deadline().is_some_and(|deadline| deadline <= self.now) {
            self.apply(Input::Tick);
        }
    }

    /// The workload's tasks end, and the ledger hears of it.
    pub fn exit(&mut self, id: HoldId) {
        self.alive.remove(&id);
        self.apply(Input::drain(id, Cause::Exited));
        self.apply(Input::Vacated(id));
    }

    /// Runs the queue until `end`, each job for as long as `lasts` says. Calls `after_exit` with each that has ended.
    pub fn run_until(
        &mut self,
        end: Moment,
        lasts: impl Fn(&Hold) -> Duration,
        mut after_exit: impl FnMut(&mut Self, Hold),
    ) {
        loop {
            self.settle();
            self.effects.clear();
            let running = self.ledger.granted().map(|hold| (hold.since + lasts(hold), hold));
            let next = running.min_by_key(|(at, hold)| (*at, hold.id)).filter(|(at, _)| *at <= end);
            let Some((at, hold)) = next.map(|(at, hold)| (at, hold.clone())) else { break };
            self.now = self.now.max(at);
            self.exit(hold.id);
            self.settle();
            after_exit(self, hold);
        }
        self.now = end;
    }

    pub fn force_delete(&mut self, id: HoldId) {
        self.apply(Input::Drain { id, cause: Cause::Deleted, grace: None, force: true });
    }
}
