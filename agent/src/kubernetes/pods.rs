//! Pods as a kind of workload, and the commands that the runtime and the API server send them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use holdover_ebpf::DeviceFence;
use resource_manager::pods::{self, ApiEvent, Call, LeaseEvent, Mode, PodManager, Response};
use resource_manager::{CpuSet, Effect, Grant, Hold, HoldId, Input, Ledger, Moment, Obstacle};
use tokio::sync::watch;

use super::apiserver::Outbox;
use super::fence::KernelFence;
use super::{Health, NodeHost};
use crate::devices::ScanContext;
use crate::engine::{Command, Details, Engine, Hotplugged, Workload};
use crate::explain;
use crate::linux::cgroups::Cgroup;
use crate::state::Owner;
use crate::util::lock;

pub struct Pods {
    pub manager: PodManager<NodeHost>,
    pub health: Arc<Health>,
    host: NodeHost,
    fence: Option<KernelFence>,
    pub outbox: Arc<Outbox>,
    /// Marks each step of the engine, for a call that waits for a scan.
    steps: watch::Sender<()>,
}

impl Pods {
    pub fn new(
        mode: Mode,
        host: NodeHost,
        fence: Option<DeviceFence>,
        health: Arc<Health>,
        outbox: Arc<Outbox>,
    ) -> Self {
        let (manager, steps) = (PodManager::new(host.clone(), mode), watch::Sender::new(()));
        Self { manager, health, host, fence: fence.map(KernelFence::new), outbox, steps }
    }
}

impl pods::Engine for Engine {
    type Host = NodeHost;

    fn step<T>(&mut self, act: impl FnOnce(&mut PodManager<NodeHost>, &Ledger) -> T) -> T {
        Engine::step(self, |pods: &mut Pods, ledger| act(&mut pods.manager, ledger))
    }

    fn job_in_the_way(&mut self, pod: HoldId, cpus: CpuSet) -> Option<Obstacle> {
        self.in_the_way(pod, &Grant { cpus, ..Grant::default() })
    }
}

/// The engine's answer to a [`Call`].
pub struct Decided {
    pub response: Response,
    /// A refusal, in words.
    pub reason: String,
    /// Changes at the engine's next step.
    pub next_step: watch::Receiver<()>,
}

impl Command for Call {
    type Reply = Option<Decided>;
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        if matches!(self, Self::Synchronize { .. }) {
            // A pod can have come and gone while the gate was down.
            engine.scans().resets().mark_all_dirty();
        }
        let response = self.handle(engine);
        let reason = match &response {
            Response::Refuse(id, refusal) => explain::refusal(engine.ledger(), *id, refusal),
            _ => String::new(),
        };
        Some(Decided { response, reason, next_step: engine.get::<Pods>()?.steps.subscribe() })
    }
}

impl Command for ApiEvent {
    type Reply = ();
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) {
        engine.step(|pods: &mut Pods, ledger| pods.manager.on_api_event(ledger, self));
    }
}

impl Command for LeaseEvent {
    type Reply = ();
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) {
        engine.step(|pods: &mut Pods, _| pods.manager.on_lease_event(self));
    }
}

/// Replies with the runtime's id of each container that a hold has.
pub struct ContainerIds;

impl Command for ContainerIds {
    type Reply = Vec<String>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        let records = engine.get::<Pods>().into_iter().flat_map(|pods| pods.manager.records());
        records.flat_map(|(_, record)| &record.containers).map(|known| known.id.clone()).collect()
    }
}

/// Replies whether the gate is up, or the agent has no pods.
pub struct IsReady;

impl Command for IsReady {
    type Reply = bool;

    fn execute(self, engine: &mut Engine) -> bool {
        engine.get::<Pods>().is_none_or(|pods| lock(&pods.health.gate).is_some())
    }
}

impl Workload for Pods {
    fn has(&self, id: HoldId) -> bool {
        self.manager.record(id).is_some()
    }

    fn save(&self, hold: &Hold) -> Option<Owner> {
        self.manager.record(hold.id).cloned().map(Owner::Pod)
    }

    fn describe(&self, ledger: &Ledger, id: HoldId) -> Option<Details> {
        let record = self.manager.record(id)?;
        let paths = record.containers.iter().filter_map(|container| container.cgroup.as_ref());
        Some(Details {
            cgroups: paths.map(|path| self.host.cgroup(path)).collect(),
            sandbox: Some(record.sandbox.clone()),
            refusal: self.manager.refusal(id).map(|refusal| explain::refusal(ledger, id, refusal)),
            ..Details::default()
        })
    }

    fn cgroup(&self, id: HoldId) -> Option<Cgroup> {
        Some(self.host.cgroup(self.manager.record(id)?.sandbox.cgroup.as_ref()?))
    }

    fn add_to_scan(&self, ledger: &Ledger, context: &mut ScanContext) {
        context.passive = self.manager.mode() == Mode::Observe || lock(&self.health.gate).is_none();
        for (id, record) in self.manager.records() {
            let Some(hold) = ledger.hold(id) else { continue };
            context.add_devices(hold);
            context.pods.insert(id);
            let cgroups = record.containers.iter().filter_map(|container| container.cgroup.clone());
            context.containers.extend(cgroups.map(|cgroup| (cgroup, id)));
            if hold.is_live_pod() {
                context.live_pods.insert(id);
                if self.manager.is_monitor(id) {
                    context.exempt.insert(id);
                }
            }
        }
    }

    fn take_input(&mut self) -> Option<Input> {
        self.manager.take_input()
    }

    fn take_changed(&mut self) -> BTreeSet<HoldId> {
        self.manager.take_changed()
    }

    fn on_effect(&mut self, ledger: &Ledger, effect: Effect) {
        self.manager.on_effect(ledger, effect);
    }

    fn check_cgroups(&mut self, ledger: &Ledger, id: HoldId) {
        self.manager.check_cgroups(ledger, id);
    }

    fn next_deadline(&self) -> Option<Moment> {
        self.manager.next_deadline()
    }

    fn tick(&mut self, ledger: &Ledger) {
        self.manager.tick(ledger);
    }

    fn reconcile(&mut self, ledger: &Ledger) {
        self.manager.reconcile(ledger);
        for request in self.manager.take_requests() {
            self.outbox.send(ledger, request);
        }
        if let Some(fence) = &mut self.fence
            && let Some(written) = fence.set(&self.host, self.manager.fence(ledger))
        {
            self.health.record("the device fence is out of date", &written);
        }
        self.outbox.follow(&self.manager, ledger);
        self.steps.send_replace(());
    }

    fn on_hotplug(&mut self, _: &Ledger, what: Hotplugged) {
        if matches!(what, Hotplugged::CpusChanging) {
            self.manager.on_hotplug();
        }
    }

    fn caveats(&self, ledger: &Ledger) -> Vec<String> {
        let mut caveats = self.health.caveats();
        if self.manager.is_node_unknown() {
            caveats.push(format!("the API server has none of this node's pods on {}, so no deletion is noticed: check --node-name", self.outbox.node_name));
        }
        if self.manager.has_other_cpu_manager() {
            caveats.push("containers come with their CPUs chosen, so they are only guarded: set the kubelet's cpuManagerPolicy to none, and let no other NRI plugin set cpusets".to_owned());
        }
        let offered = self.health.allocatable_cpus.load(Ordering::Relaxed);
        let pool = (&ledger.node().pool | &ledger.node().isolated_pool).len();
        if self.manager.mode() == Mode::Manage && offered > pool {
            caveats.push(format!("the node offers {offered} CPUs to the scheduler and the pool has {pool}, so a pod may wait for good: have the kubelet reserve the rest"));
        }
        caveats
    }

    /// For a pod, the gate has checked the other pods itself.
    fn in_the_way(&mut self, ledger: &Ledger, id: HoldId, grant: &Grant) -> Option<Obstacle> {
        if self.has(id) { None } else { self.manager.in_the_way(ledger, id, grant) }
    }
}
