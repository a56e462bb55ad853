//! The Kubernetes adapter: pods whose resources the kubelet assigns, each with one hold. In `manage`
//! mode the ledger chooses their exclusive CPUs.
//!
//! Intent comes from the runtime, through `nri`, and from the API server, through `cluster`.
//! Evidence is each container's cgroup. The adapter signals nothing: that is the kubelet's job.
//!
//! | File | Job |
//! | --- | --- |
//! | `gate.rs` | Whether a container may be created |
//! | `waits.rs` | What a pod is told while it waits |
//! | `plan.rs`, `exclusive.rs` | In `manage` mode: which CPUs a pod asks for, and keeping it on them |
//! | `load.rs` | How much memory a pod counts for |
//! | `lifecycle.rs` | The runtime's other news |
//! | `fate.rs` | The API server's news: which pods are unwanted |
//! | `drain.rs` | The kernel's word that a container is gone |
//! | `shared.rs` | Keeps shared containers off held CPUs |
//! | `volumes.rs` | How a pod shares each volume |
//! | `roster.rs` | The pods, and which of them need a look |
//! | `report.rs` | What is told to the cluster, to `status` and to surveys |

mod drain;
mod exclusive;
mod fate;
mod gate;
mod lifecycle;
mod load;
mod plan;
mod record;
mod report;
mod roster;
mod shared;
mod volumes;
mod waits;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use resource_manager::{Change, CpuSet, Effect, Grant, HoldId, Input, Ledger, Moment, Obstacle};
use tokio::sync::watch;

pub use self::fate::{Listing, Member, News, Spec};
pub use self::gate::{Occasion, Verdict};
pub use self::record::{
    ANNOTATION_PREFIX, Container, Cpus, Gap, Listed, ListedContainer, PodRecord, Sandbox, Sighting,
};
pub use self::shared::{Moves, Pin};
pub use self::volumes::{Claim, ClaimName, SHARING};
use crate::config::{Kubernetes, MemoryPool, Mode, Rules};
use crate::kubernetes::apiserver::Outbox;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::container::ContainerCgroup;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::partition::Partitions;
use crate::linux::task_watch::TaskWatch;

/// How it stands with the connection to the runtime.
pub enum Gate {
    Down(String),
    Up { runtime: String, fails_closed: bool, open_because: Option<String> },
}

/// What the config and the kernel allow of pods.
#[derive(Clone)]
pub struct Site {
    pub rules: Rules,
    pub partitions: Partitions,
    pub memory_pool: MemoryPool,
    /// How many CPUs the pools have.
    pub exclusive_cpus: usize,
}

struct Pod {
    record: PodRecord,
    /// The cgroups of its containers that have been seen with tasks, by container.
    occupancy: HashMap<String, Occupancy>,
    /// What each refused container last asked for, by its name: every try has a new id.
    asks: BTreeMap<String, Grant>,
    /// There from a refusal until the kubelet has been told to try again.
    wait: Option<waits::Wait>,
    /// What it has been warned of, latest first.
    warned: VecDeque<String>,
    /// Its containers that have been given CPUs of which the runtime knows nothing yet.
    unrecorded: BTreeSet<String>,
    /// The persistent volume that each of its block devices is, by the device's path.
    blocks: BTreeMap<String, String>,
}

pub struct Pods {
    mode: Mode,
    node_name: String,
    config: Arc<Kubernetes>,
    site: Site,
    hierarchy: Hierarchy,
    watch: TaskWatch,
    outbox: Outbox,
    pub gate: Gate,
    pods: roster::Roster,
    api: fate::Api,
    inputs: VecDeque<Input>,
    changed: BTreeSet<HoldId>,
    /// The CPUs that shared containers were last moved off.
    held: Option<CpuSet>,
    /// When to look at the pods that no event will tell of.
    sweep: Option<Moment>,
    /// When to read back the containers' cgroups, while any has CPUs of its own.
    audit: Option<Moment>,
    /// Marks each step of the engine, for a call that waits for a survey.
    steps: watch::Sender<()>,
    tally: report::Tally,
    /// In `manage` mode, the last container came with a cpuset that somebody else had chosen.
    outranked: bool,
    /// Why each resource that is not offered to the kubelet is not.
    unoffered: BTreeMap<String, String>,
}

impl Pods {
    pub fn new(
        mode: Mode,
        node_name: String,
        config: Arc<Kubernetes>,
        site: Site,
        hierarchy: Hierarchy,
        watch: TaskWatch,
        outbox: Outbox,
    ) -> Self {
        Self {
            mode,
            node_name,
            config,
            site,
            hierarchy,
            watch,
            outbox,
            gate: Gate::Down("it has yet to connect".to_owned()),
            pods: Default::default(),
            api: fate::Api::default(),
            inputs: VecDeque::new(),
            changed: BTreeSet::new(),
            held: None,
            sweep: None,
            audit: None,
            steps: watch::Sender::new(()),
            tally: report::Tally::default(),
            outranked: false,
            unoffered: BTreeMap::new(),
        }
    }

    pub fn configure(&mut self, site: Site) {
        self.site = site;
    }

    pub fn has(&self, id: HoldId) -> bool {
        self.pods.contains_key(&id)
    }

    pub fn len(&self) -> usize {
        self.pods.len()
    }

    pub fn record(&self, id: HoldId) -> Option<&PodRecord> {
        self.pods.get(&id).map(|pod| &pod.record)
    }

    /// The cgroups of a pod's containers.
    pub fn cgroups(&self, id: HoldId) -> Vec<Cgroup> {
        let containers = self.record(id).into_iter().flat_map(|it| &it.containers);
        containers
            .filter_map(|container| self.cgroup(container))
            .map(|cgroup| Cgroup::clone(&cgroup))
            .collect()
    }

    pub fn take_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    /// The pods whose records changed with no change to their holds.
    pub fn take_changed(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.changed)
    }

    pub fn carry_out(&mut self, ledger: &Ledger, effect: Effect) {
        if let Effect::Changed(id, _) = &effect {
            self.pods.get_mut(id);
        }
        match effect {
            Effect::Terminate(id) | Effect::Kill(id) => self.look(ledger, id),
            Effect::Changed(id, Change::Abandoned) => {
                let containers = self.record(id).into_iter().flat_map(|it| &it.containers);
                for container in containers.map(|it| it.id.clone()).collect::<Vec<_>>() {
                    self.undo_partition(id, &container);
                }
            }
            Effect::Overlap(id, obstacles) => {
                self.tally.overlap(id, obstacles.iter().filter_map(Obstacle::holder))
            }
            Effect::Finished(hold, _) => {
                self.watch.unwatch(hold.id);
                self.pods.remove(&hold.id);
            }
            _ => {}
        }
    }

    /// Acts on where the ledger has come to. It may leave more inputs.
    pub fn follow(&mut self, ledger: &Ledger) {
        self.follow_waits(ledger);
        self.seat_shared(ledger);
        if self.mode == Mode::Manage {
            self.follow_parts(ledger);
        }
        self.plan_sweep(ledger);
        self.report(ledger);
        let is_wanted = |id| ledger.hold(id).is_some_and(|hold| hold.drain().is_none());
        self.pods.calm(|id, pod| pod.wait.is_none() && !pod.occupancy.is_empty() && is_wanted(id));
        self.steps.send_replace(());
    }

    fn guards(&self) -> bool {
        self.mode != Mode::Observe
    }

    fn cgroup(&self, container: &Container) -> Option<ContainerCgroup> {
        Some(ContainerCgroup::at(self.hierarchy.clone(), container.cgroup.clone()?))
    }

    /// The hold of the pod that has this container.
    pub fn owner(&self, container: &str) -> Option<HoldId> {
        let has = |pod: &Pod| pod.record.containers.iter().any(|it| it.id == container);
        let all = self.pods.iter().map(|(id, pod)| (*id, pod));
        // The runtime mostly speaks of what has just changed.
        self.pods.restless().chain(all).find(|(_, pod)| has(pod)).map(|(id, _)| id)
    }

    fn container(&self, id: HoldId, container: &str) -> Option<&Container> {
        self.record(id)?.containers.iter().find(|it| it.id == container)
    }

    /// A container whose record is about to change.
    fn container_mut(&mut self, id: HoldId, container: &str) -> Option<&mut Container> {
        self.changed.insert(id);
        self.pods.get_mut(&id)?.record.containers.iter_mut().find(|it| it.id == container)
    }
}

impl Pod {
    fn new(record: PodRecord) -> Self {
        Self {
            record,
            occupancy: HashMap::new(),
            asks: BTreeMap::new(),
            wait: None,
            warned: VecDeque::new(),
            unrecorded: BTreeSet::new(),
            blocks: BTreeMap::new(),
        }
    }
}
