//! NRI between the runtime and the agent: absent, late, or answered in time.

use std::time::Duration;

use resource_manager::pods::{
    Call, ContainerSpec, Cpus, Gap, LastKnown, Refusal, Reply, Resources, Response,
};
use resource_manager::{CpuSet, Memory, Obstacle};

use crate::pod::{Container, Declared, State};
use crate::world::{Feature, World};

/// Some schedule must have each.
pub const OUTCOMES: [&str; 8] =
    ["admitted", "harmless", "refused", "ungated", "updated", "reply lost", "unread", "crash"];

/// How a call went, for the runtime.
pub enum Answer {
    Admitted(Reply),
    Refused,
    /// It is refused because the agent is late or has died on it, whatever that has decided.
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
        if self.strikes(Feature::RuntimeRestarts, 2) && !self.adopt_unknown() {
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

    /// What the agent does through CRI while the list is late. Returns whether it is still there.
    pub fn adopt_unknown(&mut self) -> bool {
        let known = self.agent().pods.records().flat_map(|(_, record)| &record.containers);
        let known = Vec::from_iter(known.map(|known| known.id.clone()));
        let found = self.containers(|one| one.state == State::Running && !known.contains(&one.id));
        if !found.is_empty() {
            trace!("The agent finds containers through CRI");
            let specs =
                found.into_iter().map(|(pod, index)| self.read(pod, index, false)).collect();
            self.handle(Call::Discover(specs));
        }
        self.agent.is_some()
    }

    pub fn read(&mut self, pod: usize, index: usize, is_slow: bool) -> ContainerSpec {
        let container = &self.pods[pod].containers[index];
        let spec = self.spec(pod, container, &container.declared, &container.recorded);
        self.slowed(spec, is_slow)
    }

    /// What the NRI plugin makes of a container with these resources.
    pub fn spec(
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

    pub fn slowed(&mut self, mut spec: ContainerSpec, is_slow: bool) -> ContainerSpec {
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
    pub fn send(&mut self, call: Call, undo: Option<Call>) -> Answer {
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
            None => match self.without_agent(&call, undo.is_some()) {
                Answer::Refused if !is_create => Answer::TimedOut,
                answer => answer,
            },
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
