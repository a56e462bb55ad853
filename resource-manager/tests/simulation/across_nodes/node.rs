//! A node: its kernel, and the engine's loop around the real pod policy.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use resource_manager::pods::*;
use resource_manager::{Effect, Hold, HoldId, Input, Ledger};

use super::Cluster;
use super::apiserver::Request;
use super::kubelet::Pod;
use crate::kernel::{Kernel, NodeHost};
use crate::world::{POOL, topology};

pub struct Node {
    pub kernel: Rc<RefCell<Kernel>>,
    pub boot: u32,
    pub is_on: bool,
    /// From the API server.
    pub is_cut_off: bool,
    pub agent: Option<Agent>,
    pub journal: BTreeMap<HoldId, (Hold, PodRecord)>,
}

pub struct Agent {
    ledger: Ledger,
    pub pods: PodManager<NodeHost>,
    is_synchronized: bool,
    /// What its pod watch has yet to bring, in order.
    pub watch: VecDeque<ApiEvent>,
    claims: BTreeSet<ClaimName>,
    /// Lists and wake-ups, which arrive in any order.
    pub news: Vec<LeaseEvent>,
}

impl Node {
    pub fn new() -> Self {
        let kernel = Rc::new(RefCell::new(Kernel::new()));
        Self {
            kernel,
            boot: 0,
            is_on: true,
            is_cut_off: false,
            agent: None,
            journal: BTreeMap::new(),
        }
    }

    fn is_dying(&self) -> bool {
        self.kernel.borrow().has_agent_died
    }

    fn save(&mut self, id: HoldId) {
        let Agent { ledger, pods, .. } = self.agent.as_ref().unwrap();
        if self.kernel.borrow_mut().allows_write() {
            self.journal.remove(&id);
            self.journal.extend(
                ledger.hold(id).cloned().zip(pods.record(id).cloned()).map(|saved| (id, saved)),
            );
        }
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in effects
            .iter()
            .filter(|effect| matches!(effect, Effect::Changed(..) | Effect::Finished(..)))
        {
            self.save(effect.hold().unwrap());
        }
        let Agent { ledger, pods, .. } = self.agent.as_mut().unwrap();
        let mut scan = None;
        for effect in effects {
            match effect {
                // No file here outlives its pod's tasks.
                Effect::Scan(request) => scan = Some(request.id),
                _ => pods.on_effect(ledger, effect),
            }
        }
        if let Some(id) = scan {
            self.apply(Input::Scanned(resource_manager::Scan { id, ..Default::default() }));
        }
    }

    fn apply(&mut self, input: Input) {
        let now = self.kernel.borrow().now;
        let effects = self.agent.as_mut().unwrap().ledger.apply_fast(now, input);
        self.carry_out(effects);
    }
}

impl Engine for Node {
    type Host = NodeHost;

    fn step<T>(&mut self, act: impl FnOnce(&mut PodManager<NodeHost>, &Ledger) -> T) -> T {
        let Agent { ledger, pods, .. } = self.agent.as_mut().unwrap();
        let result = act(pods, ledger);
        loop {
            let Agent { ledger, pods, .. } = self.agent.as_mut().unwrap();
            let input = pods.take_input().or_else(|| {
                pods.reconcile(ledger);
                pods.take_input()
            });
            pods.take_changed().into_iter().for_each(|id| self.save(id));
            match input {
                Some(input) => self.apply(input),
                None => return result,
            }
        }
    }

    fn job_in_the_way(
        &mut self,
        _: HoldId,
        _: resource_manager::CpuSet,
    ) -> Option<resource_manager::Obstacle> {
        None
    }
}

impl Cluster {
    /// Lets an agent act, if it is there, and sends its requests if it survives that.
    fn with_agent<T>(&mut self, index: usize, act: impl FnOnce(&mut Node) -> T) -> Option<T> {
        let node = &mut self.nodes[index];
        node.agent.as_ref()?;
        let result = act(node);
        if node.is_dying() {
            self.kill_agent(index, false);
            return None;
        }
        let agent = node.agent.as_mut()?;
        for request in agent.pods.take_requests() {
            match request {
                ApiRequest::Lease(asked) => self.api.requests.push(Request::new(index, asked)),
                ApiRequest::ReadClaims(names) => agent.claims.extend(names),
                ApiRequest::Relist => {
                    agent.watch =
                        [list(&self.pods, index, self.now + std::time::Duration::from_nanos(1))]
                            .into()
                }
                ApiRequest::Retry(sandbox) => self
                    .pods
                    .iter_mut()
                    .filter(|pod| pod.uid == sandbox.uid)
                    .for_each(|pod| pod.awaits_retry = false),
                _ => {}
            }
        }
        Some(result)
    }

    pub fn tell(&mut self, node: usize, event: LeaseEvent) {
        self.with_agent(node, |node| node.step(|pods, _| pods.on_lease_event(event)));
    }

    /// `None` if the gate is down.
    pub fn call(&mut self, node: usize, call: Call) -> Option<Response> {
        self.nodes[node].agent.as_ref().filter(|agent| agent.is_synchronized)?;
        self.with_agent(node, |node| call.handle(node))
    }

    pub fn start_agent(&mut self, index: usize) {
        trace!("The agent of n{index} starts");
        let node = &mut self.nodes[index];
        let mut pods = PodManager::new(NodeHost(node.kernel.clone()), Mode::Guard);
        node.journal.values().for_each(|(hold, record)| pods.recover(hold, record.clone()));
        let config = resource_manager::Node {
            pool: POOL.parse().unwrap(),
            topology: topology(&node.kernel.borrow().online),
            ..Default::default()
        };
        let (ledger, effects) = Ledger::open(
            config,
            node.journal.values().map(|(hold, _)| hold.clone()).collect(),
            self.now,
        );
        let (watch, (claims, news)) =
            ([list(&self.pods, index, self.now)].into(), Default::default());
        node.agent = Some(Agent { ledger, pods, is_synchronized: false, watch, claims, news });
        self.with_agent(index, |node| node.carry_out(effects));
        self.list_leases(index);
    }

    pub fn synchronize(&mut self, node: usize) {
        trace!("The runtime of n{node} lists its containers");
        let boot = self.nodes[node].boot;
        let here = || self.pods.iter().filter(|pod| pod.node == node && pod.has_sandbox);
        let containers = here().filter_map(|pod| {
            pod.container.as_ref().map(|(id, started)| pod.spec(boot, id, *started))
        });
        let own = Pod { uid: format!("agent-{node}"), ..Pod::default() };
        let own = ContainerSpec {
            sandbox: Sandbox { cgroup: None, ..own.sandbox(boot) },
            id: own.uid,
            ..ContainerSpec::default()
        };
        let sandboxes =
            here().map(|pod| pod.sandbox(boot).id).chain([own.sandbox.id.clone()]).collect();
        let call = Call::Synchronize {
            sandboxes,
            containers: containers.chain([own]).collect(),
            takes_updates: true,
        };
        self.nodes[node].agent.iter_mut().for_each(|agent| agent.is_synchronized = true);
        self.call(node, call);
    }

    pub fn kill_agent(&mut self, index: usize, loses_state: bool) {
        trace!(
            "The agent of n{index} dies{}",
            if loses_state { ", and its state is lost" } else { "" }
        );
        let node = &mut self.nodes[index];
        let mut kernel = node.kernel.borrow_mut();
        (node.agent, kernel.has_agent_died, kernel.writes_left) = (None, false, None);
        drop(kernel);
        node.journal.retain(|_, _| !loses_state);
        self.api
            .requests
            .iter_mut()
            .filter(|it| it.node == index)
            .for_each(|it| it.is_given_up = true);
        self.pods
            .iter_mut()
            .filter(|pod| pod.node == index)
            .for_each(|pod| pod.awaits_retry = false);
        if loses_state
            && self.pods.iter().any(|pod| pod.node == index && pod.may_write(&self.nodes))
        {
            self.count("state lost under a writer");
        }
    }

    /// One piece of news reaches an agent.
    pub fn inform_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(agent) = &mut node.agent else {
            return if node.is_on && self.rng.bool() {
                self.start_agent(index)
            };
        };
        let wakeup = node.kernel.borrow_mut().wakeups.pop();
        if let Some(id) = wakeup {
            self.with_agent(index, |node| node.step(|pods, ledger| pods.check_cgroups(ledger, id)));
        } else if !agent.is_synchronized && self.rng.u8(..4) == 0 {
            self.synchronize(index);
        } else if !node.is_cut_off {
            self.api.nodes[index].boot = node.boot;
            let read = |name: ClaimName| {
                let (volume, access_modes) = (Some(name.name.clone()), vec![name.name.clone()]);
                ApiEvent::Claim(
                    name,
                    Claim { volume, access_modes, reach: Some(Reach::AnyNode), ..Claim::default() },
                )
            };
            if let Some(at) = self.rng.choice(0..agent.news.len()).filter(|_| self.rng.bool()) {
                let event = agent.news.swap_remove(at);
                self.tell(index, event);
            } else if let Some(event) =
                agent.watch.pop_front().or_else(|| agent.claims.pop_first().map(read))
            {
                self.with_agent(index, |node| {
                    node.step(|pods, ledger| pods.on_api_event(ledger, event))
                });
            } else if self.has_faults && self.rng.u8(..32) == 0 {
                self.list_leases(index);
            }
        }
    }

    pub fn fire_timers(&mut self, index: usize) {
        let Some(Agent { ledger, pods, .. }) = &self.nodes[index].agent else { return };
        if [ledger.next_deadline(), pods.next_deadline()]
            .into_iter()
            .flatten()
            .any(|at| at <= self.now)
        {
            self.with_agent(index, |node| {
                node.apply(Input::Tick);
                node.step(PodManager::tick);
            });
        }
    }
}

/// The agent's own pod is among them, so that it knows its node.
fn list(pods: &[Pod], node: usize, at: resource_manager::Moment) -> ApiEvent {
    let own = Pod { uid: format!("agent-{node}"), ..Pod::default() };
    let here = pods.iter().filter(|pod| pod.node == node && pod.forgotten_at.is_none());
    ApiEvent::Listed(at, here.chain([&own]).map(Pod::object).collect())
}
