//! A node: its kernel, its kubelet and runtime, and the engine's loop around the real pod policy.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use resource_manager::pods::*;
use resource_manager::{Effect, Extent, Hold, HoldId, Input, Ledger, Volume};

use super::apiserver::Request;
use super::{CLAIMS, Cluster};
use crate::kernel::{Kernel, NodeHost};
use crate::world::{POOL, topology};

pub struct Node {
    pub kernel: Rc<RefCell<Kernel>>,
    pub boot: u32,
    pub is_on: bool,
    /// From the API server.
    pub is_cut_off: bool,
    pub agent: Option<Agent>,
    journal: BTreeMap<HoldId, (Hold, PodRecord)>,
}

pub struct Agent {
    ledger: Ledger,
    pub pods: PodManager<NodeHost>,
    is_synchronized: bool,
    /// What its pod watch has yet to bring, in order.
    watch: VecDeque<ApiEvent>,
    claims: BTreeSet<ClaimName>,
    /// Lists and wake-ups, which arrive in any order.
    pub news: Vec<LeaseEvent>,
}

/// It has one container. Times are the cluster's steps.
#[derive(Default)]
pub struct Pod {
    pub uid: String,
    pub node: usize,
    pub claims: Vec<&'static str>,
    pub created_at: u32,
    pub is_terminating: bool,
    pub forgotten_at: Option<u32>,
    pub has_sandbox: bool,
    /// How many containers it has been asked for.
    tries: u32,
    /// The latest container that was admitted, and whether the runtime has started it, unless it has stopped.
    container: Option<(String, bool)>,
    /// Its containers whose cgroups may have tasks.
    cgroups: Vec<String>,
    /// Of this sandbox.
    pub asked_at: Option<u32>,
    pub admitted_at: Option<u32>,
    /// The gate has refused it, and has yet to have the kubelet retry it.
    pub awaits_retry: bool,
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
        effects.into_iter().for_each(|effect| pods.on_effect(ledger, effect));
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

impl Pod {
    fn cgroup(&self) -> String {
        format!("kubepods/{}", self.uid)
    }

    /// Whether it has tasks, or a container that can start without the gate.
    pub fn may_write(&self, nodes: &[Node]) -> bool {
        let kernel = nodes[self.node].kernel.borrow();
        matches!(self.container, Some((_, false)))
            || self.cgroups.iter().any(|path| kernel.populated(path).is_some())
    }

    pub fn is_running(&self) -> bool {
        matches!(self.container, Some((_, true)))
    }

    fn object(&self) -> ApiPod {
        let name = |claim: &&str| ClaimName { namespace: "default".into(), name: (*claim).into() };
        let spec = PodSpec {
            namespace: "default".into(),
            name: self.uid.clone(),
            claims: self.claims.iter().map(name).collect(),
            mounts: self
                .claims
                .iter()
                .map(|claim| ClaimMount {
                    container: "main".into(),
                    claim: name(claim),
                    sub_path: String::new(),
                })
                .collect(),
            ..PodSpec::default()
        };
        let deleting = self.is_terminating.then_some(std::time::Duration::from_secs(30));
        ApiPod { uid: self.uid.clone(), deleting, mirrors: None, spec }
    }

    fn sandbox(&self, boot: u32) -> Sandbox {
        let (uid, name, cgroup) = (self.uid.clone(), self.uid.clone(), Some(self.cgroup().into()));
        Sandbox {
            id: format!("{uid}@{boot}"),
            uid,
            namespace: "default".into(),
            name,
            is_static: false,
            has_pause: true,
            cgroup,
        }
    }

    fn spec(&self, boot: u32, id: &str, started: bool) -> ContainerSpec {
        let volume = |claim: &&str| {
            Volume::new(
                format!("pv/{claim}"),
                vec![Extent { filesystem: (0, 50), root: claim.into() }],
            )
        };
        ContainerSpec {
            sandbox: self.sandbox(boot),
            id: id.to_owned(),
            name: "main".into(),
            started,
            cgroup: Some(format!("{}/{id}", self.cgroup()).into()),
            volumes: self.claims.iter().map(volume).collect(),
            ..ContainerSpec::default()
        }
    }
}

/// The agent.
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
    fn call(&mut self, node: usize, call: Call) -> Option<Response> {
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
        let call = Call::Synchronize(sandboxes, containers.chain([own]).collect());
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

/// Users, the kubelet and the runtime.
impl Cluster {
    pub fn pod(&self, uid: &str) -> &Pod {
        self.pods.iter().find(|pod| pod.uid == uid).unwrap()
    }

    fn show(&mut self, pod: usize, event: fn(ApiPod) -> ApiEvent) {
        let pod = &self.pods[pod];
        self.nodes[pod.node]
            .agent
            .iter_mut()
            .for_each(|agent| agent.watch.push_back(event(pod.object())));
    }

    pub fn add_pod(&mut self, node: usize) {
        let claims = self
            .rng
            .choice([&CLAIMS[..1], &CLAIMS[..1], &CLAIMS[1..], &CLAIMS[1..], &CLAIMS])
            .unwrap()
            .to_vec();
        let uid = format!("p{}", self.pods.len());
        trace!("{uid} is created on n{node} with {claims:?}");
        self.pods.push(Pod { uid, node, claims, created_at: self.step, ..Pod::default() });
        self.show(self.pods.len() - 1, ApiEvent::Applied);
    }

    pub fn delete(&mut self, pod: usize) {
        if !std::mem::replace(&mut self.pods[pod].is_terminating, true) {
            trace!("p{pod} is deleted");
            self.show(pod, ApiEvent::Applied);
        }
    }

    pub fn force_delete(&mut self, pod: usize) {
        if self.pods[pod].forgotten_at.is_none() {
            trace!("p{pod} is gone from the API server");
            (self.pods[pod].is_terminating, self.pods[pod].forgotten_at) = (true, Some(self.step));
            self.show(pod, ApiEvent::Deleted);
        }
    }

    /// The runtime takes a container for stopped. Its tasks may go on.
    pub fn stop_container(&mut self, index: usize) {
        if let Some((id, _)) = self.pods[index].container.take() {
            trace!("The runtime stops {id}");
            self.call(self.pods[index].node, Call::StopContainer(id));
        }
    }

    /// A pod's tasks end. If it is terminating, its sandbox goes too, and otherwise its container is restarted.
    pub fn exit(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let (node, mut kernel) = (pod.node, self.nodes[pod.node].kernel.borrow_mut());
        if pod.has_sandbox {
            trace!("The tasks of p{index} end");
        }
        pod.cgroups.drain(..).for_each(|path| kernel.end_tasks(&path, false));
        let is_over = pod.is_terminating && std::mem::take(&mut pod.has_sandbox);
        kernel.cgroups.retain(|path, _| {
            !(is_over && format!("{path}/").starts_with(&format!("{}/", pod.cgroup())))
        });
        drop(kernel);
        let sandbox = pod.sandbox(self.nodes[node].boot).id;
        self.stop_container(index);
        if is_over {
            self.call(node, Call::StopPodSandbox(sandbox));
            self.force_delete(index);
        }
    }

    pub fn sync_a_pod(&mut self) {
        let is_due = |pod: &Pod| {
            // The kubelet may be in the middle of starting a pod that is deleted.
            let is_wanted = !pod.is_terminating
                || (self.has_faults && pod.has_sandbox && pod.admitted_at.is_none());
            let may_start = self.nodes[pod.node].is_on && (!pod.awaits_retry || self.has_faults);
            may_start && !pod.is_running() && (is_wanted || pod.container.is_some())
        };
        let due: Vec<_> = (0..self.pods.len()).filter(|pod| is_due(&self.pods[*pod])).collect();
        let Some(index) = self.rng.choice(due) else { return };
        let pod = &mut self.pods[index];
        let (node, boot) = (pod.node, self.nodes[pod.node].boot);
        let (path, call) = match &mut pod.container {
            None if pod.has_sandbox => return self.create_container(index),
            None => {
                pod.has_sandbox = true;
                (pod.cgroup(), Call::RunPodSandbox(pod.sandbox(boot)))
            }
            Some((id, started)) => {
                *started = true;
                let (id, path) = (id.clone(), format!("kubepods/{}/{id}", pod.uid));
                pod.cgroups.push(path.clone());
                (path.clone(), Call::StartContainer { id, cgroup: Some(path.into()) })
            }
        };
        trace!("{path} starts");
        self.nodes[node].kernel.borrow_mut().cgroups.entry(path).or_default().has_tasks = true;
        self.call(node, call);
    }

    fn create_container(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        pod.tries += 1;
        let (node, id, is_first) =
            (pod.node, format!("c{index}.{}.", pod.tries), pod.asked_at.is_none());
        let spec = pod.spec(self.nodes[node].boot, &id, false);
        let was_waiting = std::mem::replace(&mut pod.awaits_retry, true);
        let can_wait = self.rng.bool();
        let response = self.call(node, Call::CreateContainer { spec, can_wait });
        let pod = &mut self.pods[index];
        pod.asked_at = pod.asked_at.or(response.as_ref().map(|_| self.step));
        match response {
            Some(Response::Admit(_)) => {
                trace!("{id} is admitted");
                (pod.container, pod.awaits_retry) = (Some((id, false)), false);
                self.check_admission(index, is_first);
            }
            Some(Response::Refuse(_, refusal)) => self.on_refusal(&id, &refusal),
            _ => pod.awaits_retry &= was_waiting && response.is_none(),
        }
    }

    pub fn power_off(&mut self, node: usize) {
        trace!("n{node} is powered off");
        self.kill_agent(node, true);
        let boot = self.nodes[node].boot + 1;
        self.nodes[node] = Node { boot, is_on: false, ..Node::new() };
        self.nodes[node].kernel.borrow_mut().now = self.now;
        self.api.requests.retain(|request| request.node != node);
        for pod in self.pods.iter_mut().filter(|pod| pod.node == node) {
            (pod.has_sandbox, pod.container, pod.cgroups, pod.asked_at, pod.admitted_at) =
                Default::default();
        }
    }

    pub fn power_on(&mut self, node: usize) {
        if !self.api.nodes[node].is_deleted && !std::mem::replace(&mut self.nodes[node].is_on, true)
        {
            trace!("n{node} boots");
            self.api.nodes[node].is_out_of_service = false;
        }
    }
}
