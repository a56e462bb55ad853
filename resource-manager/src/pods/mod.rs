//! The pod policy: each pod sandbox has one hold, which grows with each container that is admitted.
//!
//! Intent comes from the runtime ([`Call`]) and from the API server ([`ApiEvent`]). Evidence is each
//! container's cgroup, read through a [`Host`]. Nothing here signals a pod: that is the kubelet's job.
//! Start at `nri.rs`, which hands each call to `create.rs`, `update.rs` or `synchronize.rs`.

mod absence;
mod across_nodes;
mod annotations;
mod api_cache;
mod assignments;
mod create;
mod dra;
mod drain;
mod exclusive;
mod fence;
mod host;
mod lease;
mod lifecycle;
mod memory;
mod nri;
mod overlap;
mod record;
mod reflector;
mod refusal;
mod request;
mod resync;
mod shared_pool;
mod stats;
mod steering;
mod store;
mod synchronize;
mod update;
mod volumes;
mod writer;

use std::collections::{BTreeSet, VecDeque};

pub use self::absence::LastKnown;
use self::across_nodes::Leases;
pub use self::annotations::{ANNOTATION_PREFIX, BadAnnotation, SHARING};
use self::api_cache::ApiCache;
pub use self::api_cache::{
    ApiEvent, ApiPod, Claim, ClaimMount, ClaimName, PodContainer, PodSpec, Reach,
};
pub use self::dra::{Allocation, DraDevice};
pub use self::fence::Fence;
pub use self::host::{ApiRequest, CgroupError, CgroupState, Engine, Host};
pub use self::lease::{LeaseAnswer, LeaseEvent, LeaseRequest};
pub use self::nri::{Call, Reply, Resources, Response};
pub use self::record::{Container, ContainerSpec, Cpus, Gap, PodRecord, Sandbox};
pub use self::reflector::{Reflector, WatchFailure};
pub use self::refusal::{Refusal, Waiter, Warning};
pub use self::stats::Stats;
pub use self::steering::Steering;
use self::store::PodStore;
pub use self::writer::{OtherWriter, Writer, WriterMount, WriterState};
use crate::{Change, CpuSet, Effect, HoldId, Input, Ledger, Moment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It changes nothing, and counts the overlaps that `Guard` would stop.
    Observe,
    /// It makes a pod wait while another is still on what the kubelet gave it.
    Guard,
    /// The same, and it chooses exclusive CPUs in place of the kubelet.
    Manage,
}

impl Mode {
    /// Its name in flags, in the chart and in `status`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Observe => "observe",
            Self::Guard => "guard",
            Self::Manage => "manage",
        }
    }
}

/// The node's pods. It reads the ledger, and leaves inputs for it with [`Self::take_input`].
pub struct PodManager<H: Host> {
    host: H,
    mode: Mode,
    pods: PodStore<H::Watch>,
    api: ApiCache,
    leases: Leases,
    inputs: VecDeque<Input>,
    requests: Vec<ApiRequest>,
    changed: BTreeSet<HoldId>,
    /// The CPUs that shared containers were last moved off.
    held: Option<CpuSet>,
    /// The pods of [`Self::check_later`], and when to go on with them.
    unchecked: BTreeSet<HoldId>,
    next_check: Option<Moment>,
    /// When to check the pods of which no event will tell.
    next_poll: Option<Moment>,
    /// When to read back the containers' cpusets.
    next_resync: Option<Moment>,
    /// If not, its records keep older cpusets, and only the cgroups are right.
    runtime_takes_updates: bool,
    stats: Stats,
    /// In `manage` mode, the last container came with a cpuset that the kubelet or another plugin had chosen.
    has_other_cpu_manager: bool,
}

impl<H: Host> PodManager<H> {
    pub fn new(host: H, mode: Mode) -> Self {
        Self {
            host,
            mode,
            pods: PodStore::new(),
            api: ApiCache::default(),
            leases: Leases::default(),
            inputs: VecDeque::new(),
            requests: Vec::new(),
            changed: BTreeSet::new(),
            held: None,
            unchecked: BTreeSet::new(),
            next_check: None,
            next_poll: None,
            next_resync: None,
            runtime_takes_updates: false,
            stats: Stats::default(),
            has_other_cpu_manager: false,
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn record(&self, id: HoldId) -> Option<&PodRecord> {
        self.pods.get(&id).map(|pod| &pod.record)
    }

    pub fn records(&self) -> impl ExactSizeIterator<Item = (HoldId, &PodRecord)> {
        self.pods.iter().map(|(id, pod)| (*id, &pod.record))
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Whether, in `manage` mode, something else chooses containers' CPUs.
    pub fn has_other_cpu_manager(&self) -> bool {
        self.has_other_cpu_manager
    }

    pub fn take_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    pub fn take_requests(&mut self) -> Vec<ApiRequest> {
        std::mem::take(&mut self.requests)
    }

    /// The pods whose records must be stored again, though their holds may not have changed.
    pub fn take_changed(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.changed)
    }

    /// Acts on an effect that is about one of these pods.
    pub fn on_effect(&mut self, ledger: &Ledger, effect: Effect) {
        match effect {
            Effect::Terminate(id) | Effect::Kill(id) => self.check_cgroups(ledger, id),
            Effect::Changed(id, change) => {
                self.pods.touch(id);
                if change == Change::Abandoned {
                    for container in self.container_ids(id, |_| true) {
                        self.undo_partition(id, &container);
                    }
                }
            }
            Effect::Overlap(id, obstacles) => {
                if let Some(first) = obstacles.first() {
                    self.warn(id, Warning::Overlap(first.clone()));
                }
                self.stats.overlap(self.host.now(), id, Refusal::Obstacles(obstacles));
            }
            Effect::Finished(hold, _) => {
                self.pods.remove(hold.id);
                self.unchecked.remove(&hold.id);
            }
            _ => {}
        }
    }

    /// Brings the pods in line with the ledger. Call it when no input is left; it may leave more.
    pub fn reconcile(&mut self, ledger: &Ledger) {
        self.reconcile_leases(ledger);
        self.reconcile_waits(ledger);
        self.reconcile_shared_pool(ledger);
        self.end_cpu_overlaps(ledger);
        if self.mode == Mode::Manage {
            self.reconcile_exclusive(ledger);
        }
        self.schedule_resync(ledger);
        self.schedule_poll(ledger);
        self.end_overlaps(ledger);
        let is_live = |id| ledger.hold(id).is_some_and(|hold| hold.drain().is_none());
        self.pods.deactivate(|id, pod| {
            let runs = !pod.watches.is_empty() || self.unchecked.contains(&id);
            pod.wait.is_none() && runs && is_live(id)
        });
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let all = [self.next_check, self.next_poll, self.next_resync, self.leases.next_request];
        all.into_iter().flatten().min()
    }

    pub fn tick(&mut self, ledger: &Ledger) {
        let now = self.host.now();
        if self.next_resync.take_if(|at| *at <= now).is_some() {
            self.resync_cpusets(ledger);
        }
        if self.next_check.is_some_and(|at| at <= now) {
            self.check_some(ledger);
        }
        if self.next_poll.is_some_and(|at| at <= now) {
            self.poll_cgroups(ledger);
        }
    }

    /// Whether this pod can be made to wait.
    fn is_gated(&self, sandbox: &Sandbox) -> bool {
        self.mode != Mode::Observe && !self.host.is_exempt(sandbox)
    }

    fn spec_of(&self, id: HoldId) -> Option<&PodSpec> {
        self.api.spec(&self.record(id)?.sandbox)
    }

    fn containers(&self, id: HoldId) -> &[Container] {
        self.record(id).map_or(&[], |record| &record.containers)
    }

    fn container_ids(&self, id: HoldId, keep: impl Fn(&Container) -> bool) -> Vec<String> {
        let kept = self.containers(id).iter().filter(|container| keep(container));
        kept.map(|container| container.id.clone()).collect()
    }

    fn container(&self, id: HoldId, container: &str) -> Option<&Container> {
        self.containers(id).iter().find(|known| known.id == container)
    }

    /// The same as [`Self::container_mut`], if the container needs the change. If not, nothing is stored.
    fn container_if(
        &mut self,
        id: HoldId,
        container: &str,
        needs_change: impl FnOnce(&Container) -> bool,
    ) -> Option<&mut Container> {
        self.container(id, container).filter(|known| needs_change(known))?;
        self.container_mut(id, container)
    }

    /// A container whose record is about to change.
    fn container_mut(&mut self, id: HoldId, container: &str) -> Option<&mut Container> {
        self.changed.insert(id);
        self.pods.get_mut(id)?.record.containers.iter_mut().find(|known| known.id == container)
    }
}
