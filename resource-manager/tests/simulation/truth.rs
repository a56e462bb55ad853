//! What is really so on the node. It judges each start, and never asks the ledger.

use std::collections::BTreeMap;
use std::time::Duration;

use resource_manager::*;

pub const MEMORY: u64 = 100;
pub const DEVICES: u32 = 4;
pub const POOL: &str = "1-7";

pub fn device(minor: u32) -> Device {
    let nodes = [DeviceNode { kind: DeviceKind::Char, major: 195, minor }].into();
    Device {
        path: format!("/dev/d{minor}"),
        nodes,
        within: None,
        names: Vec::new(),
        numa: Some(minor % 2),
    }
}

pub fn gpu() -> ClassName {
    ClassName("gpu".into())
}

/// Two NUMA nodes of two cores of two threads.
pub fn node() -> Node {
    Node {
        topology: (0..8)
            .map(|cpu| CpuInfo { cpu, core: cpu & !1, node: u32::from(cpu / 4) })
            .collect(),
        pool: POOL.parse().unwrap(),
        memory: Memory::normal(MEMORY),
        classes: [(gpu(), Class { max: Some(DEVICES as usize), per_user: Some(3) })].into(),
        stuck_after: Duration::from_secs(60),
        ..Node::default()
    }
}

pub type Uid = u32;

/// One incarnation of a job or a pod. A pod runs one container at a time.
pub struct Workload {
    /// A pod's `assignments` are those of the containers that it has yet to finish.
    pub request: Request,
    pub pid: u8,
    /// A static pod that is put back has the UID of its old self. The API server has only its mirror.
    pub uid: Uid,
    pub is_static: bool,
    /// On the world's count of steps.
    pub created: u32,
    pub deleted: Option<u32>,
    pub force: bool,
    /// What its tasks are on, or for a container that is only created, will be.
    pub tasks: Option<Grant>,
    /// Where a shared job may run.
    pub cpuset: CpuSet,
    /// Memory that outlasts a pod's tasks.
    pub files: Memory,
    pub starts: u32,
    /// A job has had its SIGKILL.
    pub killed: bool,
    /// A job has been told that it will not run. A pod's sandbox has stopped.
    pub over: bool,
}

impl Workload {
    pub fn is_pod(&self) -> bool {
        self.request.allocator != Allocator::Queue
    }

    /// Whether it is yet to start, or as a pod, may start another container.
    pub fn is_pending(&self) -> bool {
        self.tasks.is_none()
            && !self.over
            && self.deleted.is_none()
            && (self.is_pod() || self.starts == 0)
    }

    fn memory(&self) -> u64 {
        self.tasks.as_ref().map_or(&self.files, |tasks| &tasks.memory).of(Pages::Normal)
    }
}

#[derive(Default)]
pub struct Truth {
    pub workloads: BTreeMap<HoldId, Workload>,
    /// Devices that are still open somewhere though their users are dead.
    pub leaks: Vec<Device>,
}

impl Truth {
    pub fn get(&mut self, id: HoldId) -> &mut Workload {
        self.workloads.get_mut(&id).unwrap()
    }

    pub fn ids(&self, keep: impl Fn(&Workload) -> bool) -> Vec<HoldId> {
        self.workloads.iter().filter(|(_, it)| keep(it)).map(|(id, _)| *id).collect()
    }

    /// A workload's first instruction. Panics if it is on anything of another's.
    pub fn start(&mut self, id: HoldId, on: Grant) {
        let ours = &self.workloads[&id];
        assert!(ours.is_pod() || ours.starts == 0, "{id:?} ran twice");
        assert!(
            ours.starts > 0 || !on.devices.iter().any(|it| self.leaks.contains(it)),
            "{id:?} got a device that is open"
        );
        let mut memory = on.memory.of(Pages::Normal);
        for (other, theirs) in self.workloads.iter().filter(|(other, _)| **other != id) {
            memory += theirs.memory();
            let Some(tasks) = &theirs.tasks else { continue };
            let cpus = on.cpus.intersects(&(&tasks.cpus | &theirs.cpuset))
                || ours.cpuset.intersects(&tasks.cpus);
            let device = on.devices.iter().any(|it| tasks.devices.contains(it));
            let port = on.ports.iter().any(|it| tasks.ports.contains(it));
            // Pods share a volume on purpose if both were wanted at one time.
            let together = |a: &Workload, b: &Workload| {
                a.is_pod() && a.uid != b.uid && a.deleted.is_none_or(|at| at > b.created)
            };
            let volume = on
                .volumes
                .iter()
                .any(|it| tasks.volumes.iter().any(|theirs| theirs.conflicts_with(it)))
                && !(together(ours, theirs) && together(theirs, ours));
            assert!(
                !(cpus || device || port || volume),
                "{id:?} started on {on:?}, and {other:?} is on {tasks:?}"
            );
        }
        assert!(memory <= MEMORY, "with {id:?}, the node has {memory} of memory in use");
        let ours = self.get(id);
        (ours.tasks, ours.starts) = (Some(on), ours.starts + 1);
    }

    /// The ledger has let go of a hold's device. Panics if it is still open, and no live pod has it.
    pub fn free(&self, id: HoldId, device: &Device) {
        let has = |it: &Workload| it.request.exact_devices().any(|it| it == device);
        let shared = self.ids(|it| it.is_pod() && has(it)).iter().any(|other| *other != id);
        assert!(
            shared || !self.leaks.contains(device),
            "{id:?} let go of {device:?}, which is open"
        );
    }

    /// What the kubelet counts as taken: it forgets a pod as soon as that is force-deleted, and knows no job.
    pub fn kubelets_view(&self) -> Grant {
        let mut taken = Grant::default();
        let known = |it: &&Workload| it.is_pod() && !it.over && !it.force;
        for theirs in self.workloads.values().filter(known).map(|it| it.request.exact()) {
            let memory = taken.memory.plus(&theirs.memory);
            taken.add(&theirs);
            taken.memory = memory;
        }
        taken
    }

    pub fn scan(&self, order: &ScanRequest) -> Scan {
        let inventory = BTreeMap::from([(gpu(), (0..DEVICES).map(device).collect())]);
        let device_state = |device: Device| {
            let has =
                |it: &Workload| it.tasks.as_ref().is_some_and(|it| it.devices.contains(&device));
            let holds = self
                .ids(has)
                .into_iter()
                .map(Some)
                .chain(self.leaks.contains(&device).then_some(None));
            let users: Vec<_> = holds
                .map(|hold| DeviceUser {
                    pid: 1,
                    comm: "user".into(),
                    hold,
                    ..DeviceUser::default()
                })
                .collect();
            (device, if users.is_empty() { DeviceState::Clear } else { DeviceState::Used(users) })
        };
        let states = order.devices(&inventory).into_iter().map(device_state).collect();
        Scan { id: order.id, inventory, states, unmet: Vec::new() }
    }
}
