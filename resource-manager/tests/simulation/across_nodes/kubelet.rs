//! The pods, and what users, the kubelet and the runtime do with them.

use resource_manager::pods::*;
use resource_manager::{Extent, Volume};

use super::node::Node;
use super::{CLAIMS, Cluster};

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
    pub tries: u32,
    /// The latest container that was admitted, and whether the runtime has started it, unless it has stopped.
    pub container: Option<(String, bool)>,
    /// Its containers whose cgroups may have tasks.
    pub cgroups: Vec<String>,
    /// Of this sandbox.
    pub asked_at: Option<u32>,
    pub admitted_at: Option<u32>,
    /// The gate has refused it, and has yet to have the kubelet retry it.
    pub awaits_retry: bool,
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

    pub fn object(&self) -> ApiPod {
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

    pub fn sandbox(&self, boot: u32) -> Sandbox {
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

    pub fn spec(&self, boot: u32, id: &str, started: bool) -> ContainerSpec {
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
