//! The simulated node, and the resources that it has.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use resource_manager::pods::{Fence, Mode, PodRecord};
use resource_manager::*;

use crate::Counts;
use crate::agent::Agent;
use crate::apiserver::ApiServer;
use crate::jobs::Job;
use crate::kernel::Kernel;
use crate::pod::Pod;

/// CPU 0 is reserved.
pub const POOL: &str = "1-7";
pub const DEVICES: u32 = 3;
pub const PORT: Port = Port { protocol: Protocol::Tcp, address: None, number: 80 };
/// By their access modes. The first has no claim.
pub const VOLUMES: [&str; 4] =
    ["/host", "pv/ReadWriteOnce", "pv/ReadWriteMany", "pv/ReadWriteOncePod"];

pub fn device(minor: u32) -> Device {
    let nodes = [DeviceNode { kind: DeviceKind::Char, major: 195, minor }].into();
    let (path, numa) = (format!("/dev/d{minor}"), Some(minor % 2));
    Device { path, nodes, within: None, names: Vec::new(), numa }
}

pub fn volume(path: &str) -> Volume {
    Volume::new(path, vec![Extent { filesystem: (8, 1), root: path.into() }])
}

pub fn gpu() -> ClassName {
    ClassName("gpu".into())
}

/// Of two NUMA nodes of two cores of two threads.
pub fn topology(online: &CpuSet) -> Topology {
    online.iter().map(|cpu| CpuInfo { cpu, core: cpu & !1, node: u32::from(cpu / 4) }).collect()
}

/// Something that only some schedules have. With all of them at once, the faults would excuse nearly everything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    Crashes,
    /// The runtime restarts, and fails to report some stops.
    RuntimeRestarts,
    LateReplies,
    /// The node's files do not answer, so a spec lacks its volumes.
    SlowReads,
    /// The watch breaks, and its version expires.
    WatchFailures,
    /// Tasks outlive their container, devices their tasks, and files their pod.
    Leaks,
    /// The kubelet creates containers in a deleted pod, or sends them to the shared CPUs.
    ForgottenPods,
    InitContainers,
    StaticPods,
    ExemptPods,
    Resizes,
    Jobs,
    /// CPUs come and go, memory is added, the config is reloaded, and an operator abandons holds.
    Operator,
    /// A cgroup refuses writes, or systemd resets it.
    CgroupFaults,
}

const FEATURES: [Feature; 14] = {
    use Feature::*;
    [
        Crashes,
        RuntimeRestarts,
        LateReplies,
        SlowReads,
        WatchFailures,
        Leaks,
        ForgottenPods,
        InitContainers,
        StaticPods,
        ExemptPods,
        Resizes,
        Jobs,
        Operator,
        CgroupFaults,
    ]
};

/// A device that is still open somewhere, though the tasks that opened it are gone.
pub struct Leak {
    pub device: Device,
    pub at: u32,
    pub pod: Option<usize>,
}

pub struct World {
    pub rng: Rng,
    pub step: u32,
    pub mode: Mode,
    pub fails_closed: bool,
    /// It answers the runtime while the agent is down. Without it, each crash takes both.
    pub has_supervisor: bool,
    /// The runtime is to be sent no updates of other containers.
    pub is_crio: bool,
    pub features: Vec<Feature>,
    /// The agent's config.
    pub config: Node,
    pub kernel: Rc<RefCell<Kernel>>,
    pub api: ApiServer,
    /// One for each sandbox that there has been. The first is the agent's own.
    pub pods: Vec<Pod>,
    pub jobs: Vec<Job>,
    pub leaks: Vec<Leak>,
    pub journal: BTreeMap<HoldId, (Hold, Option<PodRecord>)>,
    pub agent: Option<Agent>,
    pub fence: Fence,
    /// Something has taken memory that the agent could not refuse it.
    pub is_memory_excused: bool,
    /// CPUs have come or gone, and the agent has yet to notice.
    pub is_hotplug_pending: bool,
    pub has_lost_a_cpu: bool,
    pub counts: Counts,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mode = match rng.u8(..16) {
            0 => Mode::Observe,
            1..8 => Mode::Guard,
            _ => Mode::Manage,
        };
        let odds = rng.u8(2..5);
        let features = FEATURES.into_iter().filter(|_| rng.u8(..odds) == 0).collect();
        let config = Node {
            pool: POOL.parse().unwrap(),
            classes: [(gpu(), Class { max: Some(DEVICES as usize), per_user: Some(2) })].into(),
            stuck_after: Duration::from_secs(60),
            ..Node::default()
        };
        let fails_closed = rng.bool() && mode != Mode::Observe;
        let (has_supervisor, is_crio) = (rng.bool(), rng.u8(..4) == 0);
        trace!(
            "{mode:?}, fails closed: {fails_closed}, supervised: {has_supervisor}, CRI-O: {is_crio}, {features:?}"
        );
        Self {
            rng,
            step: 0,
            mode,
            fails_closed,
            has_supervisor,
            is_crio,
            features,
            config,
            kernel: Rc::new(RefCell::new(Kernel::new())),
            api: ApiServer::default(),
            pods: Vec::new(),
            jobs: Vec::new(),
            leaks: Vec::new(),
            journal: BTreeMap::new(),
            agent: None,
            fence: Fence::default(),
            is_memory_excused: mode == Mode::Observe,
            is_hotplug_pending: false,
            has_lost_a_cpu: false,
            counts: Counts::new(),
        }
    }

    pub fn kernel(&self) -> Ref<'_, Kernel> {
        self.kernel.borrow()
    }

    pub fn kernel_mut(&self) -> RefMut<'_, Kernel> {
        self.kernel.borrow_mut()
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Whether a fault that this schedule has strikes now.
    pub fn strikes(&mut self, feature: Feature, odds: u32) -> bool {
        self.one_in(odds) && self.has(feature)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn pass(&mut self, span: Duration) {
        let mut kernel = self.kernel_mut();
        kernel.now = kernel.now + span;
    }
}
