//! The container runtime, and NRI between it and the agent: absent, late, or answered in time.

use std::time::Duration;

use resource_manager::pods::{
    Call, ContainerSpec, Cpus, Gap, LastKnown, Mode, Refusal, Reply, Resources, Response,
};
use resource_manager::{CpuSet, Memory, Obstacle};

use crate::kernel::Cgroup;
use crate::pod::{Container, Declared, State};
use crate::trace::brief;
use crate::world::{Feature, Leak, World};

/// Some schedule must have each.
pub const OUTCOMES: [&str; 8] =
    ["admitted", "harmless", "refused", "ungated", "updated", "reply lost", "unread", "crash"];

/// How a call went, for the runtime.
enum Answer {
    Admitted(Reply),
    Refused,
    /// It is refused because the agent is late, whatever that then decides.
    TimedOut,
    /// It goes on without the agent's say.
    Ungated,
    /// The same, by the supervisor's, with this adjustment.
    Passed(Option<Resources>),
}

impl World {
    pub fn is_connected(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.is_connected)
    }

    pub fn disconnect(&mut self) {
        if self.is_connected() {
            trace!("The runtime restarts");
            self.agent().is_connected = false;
        }
    }

    /// The agent works its backlog off, and then connects.
    pub fn connect(&mut self) {
        if self.is_connected() || !self.drain_backlog() {
            return;
        }
        trace!("The runtime synchronises");
        let is_slow = self.strikes(Feature::SlowReads, 2);
        let pods = self.pods.iter().filter(|pod| pod.has_sandbox);
        let sandboxes = pods.map(|pod| pod.sandbox.id.clone()).collect();
        let listed = self.containers(|container| container.state != State::Stopped);
        let specs = listed.into_iter().map(|(pod, index)| self.read(pod, index, is_slow)).collect();
        self.agent().is_connected = true;
        let takes_updates = !self.is_crio;
        self.handle(Call::Synchronize { sandboxes, containers: specs, takes_updates });
    }

    /// Each container, by its pod's index and its own.
    pub fn containers(&self, keep: impl Fn(&Container) -> bool) -> Vec<(usize, usize)> {
        let all = self.pods.iter().enumerate().flat_map(|(at, pod)| {
            pod.containers.iter().enumerate().map(move |(index, container)| (at, index, container))
        });
        all.filter(|(.., container)| keep(container)).map(|(pod, index, _)| (pod, index)).collect()
    }

    fn find(&self, id: &str) -> Option<(usize, usize)> {
        self.containers(|container| container.id == id).pop()
    }

    fn read(&mut self, pod: usize, index: usize, is_slow: bool) -> ContainerSpec {
        let container = &self.pods[pod].containers[index];
        let spec = self.spec(pod, container, &container.declared, &container.recorded);
        self.slowed(spec, is_slow)
    }

    /// What the NRI plugin makes of a container with these resources.
    fn spec(
        &self,
        pod: usize,
        container: &Container,
        declared: &Declared,
        cpus: &CpuSet,
    ) -> ContainerSpec {
        let is_own = declared.count == Some(cpus.len()) && *cpus != self.shared_pool();
        ContainerSpec {
            sandbox: self.pods[pod].sandbox.clone(),
            id: container.id.clone(),
            name: declared.name.into(),
            started: container.state != State::Created,
            cgroup: Some(container.cgroup.clone().into()),
            cpus: if is_own { Cpus::Own(cpus.clone()) } else { Cpus::shared(cpus.clone()) },
            exclusive_cpus: declared.count,
            devices: declared.claims.devices.clone(),
            volumes: declared.claims.volumes.clone(),
            ports: declared.claims.ports.clone(),
            memory: Memory::normal(declared.memory),
            grace: Duration::from_secs(30),
            annotations: self.pods[pod].annotations.clone(),
            ..ContainerSpec::default()
        }
    }

    fn slowed(&mut self, mut spec: ContainerSpec, is_slow: bool) -> ContainerSpec {
        if is_slow && !spec.volumes.is_empty() {
            trace!("    the volumes of {} cannot be read in time", spec.id);
            self.count("unread");
            spec.volumes.clear();
            spec.gaps.insert(Gap::Unread);
            if let Some(agent) = &mut self.agent {
                agent.unread.insert(spec.id.clone());
            }
        }
        spec
    }

    pub fn reread(&mut self) {
        // The plugin begins to read again only once the agent has had the first spec.
        let agent = self.agent.as_mut().filter(|agent| agent.backlog.is_empty());
        let Some(id) = agent.and_then(|agent| agent.unread.pop_first()) else { return };
        let Some((pod, index)) = self.find(&id) else { return };
        trace!("The spec of {id} is read again");
        let is_slow = self.strikes(Feature::SlowReads, 3);
        let spec = self.read(pod, index, is_slow);
        self.handle(Call::Reread(spec));
    }

    /// The agent decides on a call. `None` if it dies before it has.
    fn handle(&mut self, call: Call) -> Option<Response> {
        self.agent.as_ref()?;
        let response = call.clone().handle(self);
        if let Response::Admit(reply) = &response {
            for (pod, index) in
                self.containers(|container| reply.updates.iter().any(|(id, _)| *id == container.id))
            {
                self.pods[pod].containers[index].has_lost_reply = true;
            }
        }
        if !self.has_survived() {
            return None;
        }
        match (response, call) {
            (Response::Pending, Call::CreateContainer { spec, .. }) => {
                self.scan();
                let can_wait = !self.strikes(Feature::SlowReads, 4);
                self.handle(Call::CreateContainer { spec, can_wait })
            }
            (Response::Unknown, Call::StartContainer { id, .. }) => {
                let ((pod, index), is_slow) =
                    (self.find(&id)?, self.strikes(Feature::SlowReads, 3));
                let spec = self.read(pod, index, is_slow);
                self.handle(Call::Adopt(spec))
            }
            (response, Call::StopPodSandbox(id)) => {
                let pod = self.pods.iter_mut().find(|pod| pod.sandbox.id == id)?;
                pod.shown_at.get_or_insert(self.step);
                Some(response)
            }
            (response, _) => Some(response),
        }
    }

    /// The agent decides on a call whose reply nobody waits for any more. Returns whether it admitted it.
    fn handle_late(&mut self, call: Call) -> bool {
        let subject = match &call {
            Call::CreateContainer { spec, .. } | Call::UpdateContainer { spec, .. } => {
                Some(spec.id.clone())
            }
            _ => None,
        };
        let Some(Response::Admit(Reply { adjustment, updates })) = self.handle(call) else {
            return false;
        };
        let ids: Vec<_> =
            updates.into_iter().map(|(id, _)| id).chain(adjustment.and(subject)).collect();
        if !ids.is_empty() {
            trace!("    the reply for {ids:?} is lost");
            self.count("reply lost");
        }
        self.handle(Call::ReplyLost(ids)).is_some()
    }

    /// Returns whether the agent is still there.
    pub fn drain_backlog(&mut self) -> bool {
        while let Some(call) = self.agent.as_mut().and_then(|agent| agent.backlog.pop_front()) {
            trace!("  The agent takes a late call");
            self.handle_late(call);
        }
        self.agent.is_some()
    }

    /// What the supervisor answers or, if that is gone too, what the runtime does.
    fn without_agent(&mut self, call: &Call, is_gated: bool) -> Answer {
        let (Call::CreateContainer { spec, .. } | Call::UpdateContainer { spec, .. }) = call else {
            return Answer::Ungated;
        };
        let is_create = matches!(call, Call::CreateContainer { .. });
        if !self.has_supervisor {
            return if is_create && self.fails_closed { Answer::Refused } else { Answer::Ungated };
        }
        let stored = self.journal.values().map(|(hold, record)| (hold, record.as_ref()));
        let known = LastKnown::new(self.mode, self.kernel().online.clone(), stored, true);
        match (is_create, is_gated) {
            (true, true) if known.is_harmless(spec) => self.count("harmless"),
            (_, true) => return Answer::Refused,
            (true, false) => {}
            (false, false) => return Answer::Ungated,
        }
        Answer::Passed(known.adjustment(spec))
    }

    /// A call that is refused if it is late comes with the call that undoes it.
    fn send(&mut self, call: Call, undo: Option<Call>) -> Answer {
        let is_create = matches!(call, Call::CreateContainer { .. });
        if !self.is_connected() {
            return self.without_agent(&call, undo.is_some());
        }
        let odds = if self.agent().backlog.is_empty() { 5 } else { 2 };
        if self.strikes(Feature::LateReplies, odds) {
            trace!("    the agent is late");
            let Some(undo) = undo else {
                self.agent().backlog.push_back(call);
                return Answer::Ungated;
            };
            if !self.one_in(4) && self.drain_backlog() && self.handle_late(call) {
                self.handle(undo);
            }
            return Answer::TimedOut;
        }
        self.drain_backlog();
        match self.handle(call.clone()) {
            None => self.without_agent(&call, undo.is_some()),
            Some(Response::Refuse(id, refusal)) => {
                trace!("    refused: {refusal:?}");
                let sandbox = self.agent().pods.record(id).map(|record| record.sandbox.id.clone());
                let pod =
                    self.pods.iter().position(|pod| Some(&pod.sandbox.id) == sandbox.as_ref());
                if let Some(pod) = pod.filter(|_| is_create) {
                    let is_held = |obstacle: &Obstacle| matches!(obstacle, Obstacle::Hold { .. });
                    // It can have been told to retry already.
                    let still_waits = self.agent().pods.refusal(id).is_some();
                    self.pods[pod].awaits_retry = still_waits
                        && matches!(&refusal, Refusal::Obstacles(all) if all.iter().any(is_held));
                }
                assert!(undo.is_some(), "a call that cannot be refused was: {refusal:?}");
                Answer::Refused
            }
            Some(Response::Admit(reply)) => {
                assert!(reply.updates.is_empty() || !self.is_crio, "CRI-O may hang");
                for (id, resources) in &reply.updates {
                    if let Some((pod, index)) = self.find(id) {
                        self.set_cpus(pod, index, Some(resources));
                    }
                }
                Answer::Admitted(reply)
            }
            Some(other) => panic!("the runtime is answered {other:?}"),
        }
    }

    /// Returns whether the agent has had it in time.
    pub fn notify(&mut self, call: Call) -> bool {
        matches!(self.send(call, None), Answer::Admitted(_))
    }

    pub fn is_gated(&self, pod: usize) -> bool {
        self.mode != Mode::Observe && !self.pods[pod].is_exempt()
    }

    /// Records a container's new resources, if it has any, and writes its cgroup.
    pub fn set_cpus(&mut self, pod: usize, index: usize, resources: Option<&Resources>) {
        let container = &mut self.pods[pod].containers[index];
        if container.state == State::Stopped {
            return;
        }
        if let Some(Resources { cpus, exclusive, .. }) = resources {
            assert!(self.mode != Mode::Observe, "an observer has changed {}", container.id);
            trace!("    the runtime records CPUs {cpus} for {}", container.id);
            container.is_exclusive = *exclusive
                || (self.mode == Mode::Guard
                    && container.is_exclusive
                    && container.recorded == *cpus);
            (container.recorded, container.has_lost_reply) = (cpus.clone(), false);
        }
        let mut kernel = self.kernel.borrow_mut();
        if let Some(cgroup) = kernel.cgroups.get_mut(&container.cgroup)
            && !cgroup.is_broken
            && !container.recorded.is_empty()
        {
            cgroup.cpus = container.recorded.clone();
            cgroup.owned =
                if container.is_exclusive { cgroup.cpus.clone() } else { CpuSet::default() };
        }
    }

    pub fn run_sandbox(&mut self, pod: usize) {
        let Some(sandbox) = self.pods.get_mut(pod).filter(|pod| !pod.has_sandbox) else { return };
        sandbox.has_sandbox = true;
        let (cgroup, sandbox) = (sandbox.cgroup(), sandbox.sandbox.clone());
        let mut kernel = self.kernel_mut();
        kernel.cgroups.entry(format!("{cgroup}/{}", sandbox.id)).or_default().has_tasks = true;
        kernel.cgroups.entry(cgroup).or_default();
        drop(kernel);
        self.notify(Call::RunPodSandbox(sandbox));
    }

    pub fn stop_sandbox(&mut self, pod: usize) {
        let is_lost = self.strikes(Feature::RuntimeRestarts, 3);
        let stopped = &mut self.pods[pod];
        let (id, cgroup) = (stopped.sandbox.id.clone(), stopped.cgroup());
        trace!("The sandbox {id} stops{}", if is_lost { ", unreported" } else { "" });
        stopped.is_stopped = true;
        for container in &mut stopped.containers {
            container.state = State::Stopped;
        }
        self.kernel_mut().cgroups.remove(&format!("{cgroup}/{id}"));
        if is_lost || !self.notify(Call::StopPodSandbox(id)) {
            self.is_memory_excused |= self.pods[pod].deleted_at.is_none();
        }
    }

    /// Returns whether it was created.
    pub fn create_container(&mut self, pod: usize, declared: Declared, cpus: CpuSet) -> bool {
        let id = format!(
            "{}.{}{}",
            self.pods[pod].sandbox.id,
            declared.name,
            self.kernel_mut().new_id().0
        );
        trace!(
            "{id} is to be created with {}, cpuset {cpus:?}, count {:?}, memory {}",
            brief(&declared.claims),
            declared.count,
            declared.memory
        );
        let mut container = Container {
            cgroup: format!("{}/{id}", self.pods[pod].cgroup()),
            id: id.clone(),
            state: State::Created,
            is_exclusive: !declared.claims.cpus.is_empty() && declared.claims.cpus == cpus,
            declared,
            requested: cpus.clone(),
            due: if cpus.is_empty() { (0..8).collect() } else { cpus.clone() },
            recorded: cpus,
            is_unchecked: false,
            is_ungated: !self.is_gated(pod),
            has_lost_reply: false,
            has_drifted: false,
        };
        let (spec, is_slow) = (
            self.spec(pod, &container, &container.declared, &container.recorded),
            self.strikes(Feature::SlowReads, 6),
        );
        let spec = self.slowed(spec, is_slow);
        let undo = self.is_gated(pod).then_some(Call::RemoveContainer(id));
        self.pods[pod].asked_at.get_or_insert(self.step);
        let adjustment = match self.send(Call::CreateContainer { spec, can_wait: true }, undo) {
            Answer::TimedOut => {
                self.pods[pod].awaits_retry = false;
                return false;
            }
            Answer::Refused if pod > 0 => {
                self.count("refused");
                return false;
            }
            Answer::Admitted(reply) => {
                self.count("admitted");
                reply.adjustment
            }
            Answer::Passed(adjustment) => {
                trace!("    the supervisor lets it through");
                let cpus = adjustment.as_ref().map_or(&container.recorded, |new| &new.cpus);
                self.check_passed(pod, &container, cpus);
                // The agent takes the runtime's record for what the kubelet has asked for.
                if self.mode == Mode::Guard && adjustment.is_some() {
                    container.due = &container.due & cpus;
                }
                container.is_ungated = true;
                adjustment
            }
            _ => {
                trace!("    it goes ahead without the gate");
                self.count("ungated");
                container.is_ungated = true;
                None
            }
        };
        self.pods[pod].awaits_retry = false;
        container.is_unchecked = container.is_ungated;
        self.is_memory_excused |= container.is_ungated && self.pods[pod].memory() > 0;
        self.pods[pod].containers.push(container);
        let index = self.pods[pod].containers.len() - 1;
        self.set_cpus(pod, index, adjustment.as_ref());
        self.check_admission(pod, index);
        true
    }

    /// The agent is asked once the cgroup is there, and before the first instruction.
    pub fn start_container(&mut self, pod: usize, index: usize) {
        let container = &mut self.pods[pod].containers[index];
        trace!("{} starts", container.id);
        container.state = State::Running;
        let (id, cgroup) = (container.id.clone(), container.cgroup.clone());
        self.kernel_mut().cgroups.insert(cgroup.clone(), Cgroup::default());
        self.kernel_mut().cgroups.get_mut(&cgroup).unwrap().has_tasks = true;
        self.set_cpus(pod, index, None);
        let is_checked = self.notify(Call::StartContainer { id, cgroup: Some(cgroup.into()) });
        self.pods[pod].containers[index].is_unchecked |= !is_checked;
    }

    /// With no `cpus`, the runtime writes those on its record.
    pub fn update_container(&mut self, pod: usize, index: usize, declared: Declared, cpus: CpuSet) {
        let container = &self.pods[pod].containers[index];
        let id = container.id.clone();
        trace!(
            "{id} is to be updated to cpuset {cpus:?}, count {:?}, memory {}",
            declared.count, declared.memory
        );
        let (before, after) = (container.declared.memory, declared.memory);
        let spec = ContainerSpec {
            memory: Memory::normal(before),
            ..self.spec(pod, container, &declared, &cpus)
        };
        let undo = Call::RevertUpdate(self.read(pod, index, false));
        let call = Call::UpdateContainer { spec, memory_limit: (before, after) };
        let (adjustment, is_checked) = match self.send(call, self.is_gated(pod).then_some(undo)) {
            Answer::TimedOut if cpus.is_empty() => return,
            Answer::Refused => return,
            Answer::TimedOut => {
                // The agent may go by the new request, as the kubelet soon will.
                let container = &mut self.pods[pod].containers[index];
                container.due = &container.due & &cpus;
                if declared.claims.cpus.is_empty()
                    && let Some(cgroup) =
                        self.kernel.borrow_mut().cgroups.get_mut(&container.cgroup)
                {
                    cgroup.owned = CpuSet::default();
                }
                return;
            }
            Answer::Admitted(reply) => (reply.adjustment, true),
            Answer::Ungated | Answer::Passed(_) => (None, false),
        };
        self.count("updated");
        let is_ungated = !is_checked || !self.is_gated(pod);
        self.is_memory_excused |= is_ungated && after > before;
        let container = &mut self.pods[pod].containers[index];
        let is_assigned = !cpus.is_empty() && declared.claims.cpus == cpus;
        container.is_ungated |= is_ungated && is_assigned;
        container.is_unchecked |= is_ungated;
        // The agent can keep a forgotten pod on the CPUs that it has.
        if !cpus.is_empty() && adjustment.as_ref().is_none_or(|new| new.cpus != container.recorded)
        {
            (container.recorded, container.is_exclusive) = (cpus.clone(), is_assigned);
        }
        if !cpus.is_empty() && (is_assigned || !container.is_exclusive) {
            container.due = cpus.clone();
        }
        (container.declared, container.requested) = (declared, cpus);
        self.set_cpus(pod, index, adjustment.as_ref());
        let is_checked = self.notify(Call::PostUpdateContainer(id));
        self.pods[pod].containers[index].is_unchecked |= !is_checked;
    }

    /// A container's last task exits.
    pub fn end_tasks(&mut self, pod: usize, index: usize) {
        let is_shown = self.pods[pod].shown_at.is_some();
        let [is_event_lost, leaks] =
            [4, 3].map(|odds| self.strikes(Feature::Leaks, odds) && is_shown);
        self.pods[pod].has_lost_an_exit |= is_event_lost && self.pods[pod].is_stopped;
        let container = &self.pods[pod].containers[index];
        trace!(
            "The tasks of {} are gone{}",
            container.id,
            if is_event_lost { ", with no event" } else { "" }
        );
        self.kernel_mut().end_tasks(&container.cgroup, is_event_lost);
        if container.state == State::Stopped {
            self.kernel_mut().cgroups.remove(&container.cgroup);
        }
        if leaks {
            for device in container.declared.claims.devices.clone() {
                trace!("    {} stays open", device.path);
                self.leaks.push(Leak { device, at: self.step, pod: Some(pod) });
            }
        }
    }

    /// The runtime takes a container for stopped, whether or not it has tasks.
    pub fn stop_container(&mut self, pod: usize, index: usize) {
        let container = &mut self.pods[pod].containers[index];
        trace!("The runtime stops {}", container.id);
        container.state = State::Stopped;
        let (id, cgroup) = (container.id.clone(), container.cgroup.clone());
        self.kernel_mut().cgroups.retain(|path, known| *path != cgroup || known.has_tasks);
        self.notify(Call::StopContainer(id));
    }

    /// Notes what the agent has caught up on, and which pods are on something that it has yet to see.
    pub fn catch_up(&mut self) {
        let is_caught_up = self.is_connected() && self.agent().backlog.is_empty();
        let kernel = self.kernel.borrow();
        for pod in &mut self.pods {
            for container in pod.containers.iter_mut().filter(|container| container.is_unchecked) {
                let is_listed = container.state != State::Stopped;
                if container.is_ungated
                    && (is_listed || kernel.populated(&container.cgroup).is_some())
                {
                    pod.ungated_at = Some(self.step);
                }
                if is_caught_up && is_listed {
                    (container.is_unchecked, container.is_ungated) = (false, false);
                }
            }
        }
    }
}
