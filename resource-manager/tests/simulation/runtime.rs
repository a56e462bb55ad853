//! The container runtime: the life of sandboxes and containers.

use resource_manager::pods::{Call, ContainerSpec, Mode, Resources};
use resource_manager::{CpuSet, Memory};

use crate::kernel::Cgroup;
use crate::nri::Answer;
use crate::pod::{Container, Declared, State};
use crate::trace::brief;
use crate::world::{Feature, Leak, World};

impl World {
    /// Each container, by its pod's index and its own.
    pub fn containers(&self, keep: impl Fn(&Container) -> bool) -> Vec<(usize, usize)> {
        let all = self.pods.iter().enumerate().flat_map(|(at, pod)| {
            pod.containers.iter().enumerate().map(move |(index, container)| (at, index, container))
        });
        all.filter(|(.., container)| keep(container)).map(|(pod, index, _)| (pod, index)).collect()
    }

    pub fn find(&self, id: &str) -> Option<(usize, usize)> {
        self.containers(|container| container.id == id).pop()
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
            has_failed_update: false,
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
                self.meet_fence(pod, &container.declared.claims.devices);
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
        let answer = self.send(call, self.is_gated(pod).then_some(undo));
        self.pods[pod].containers[index].has_failed_update =
            matches!(answer, Answer::TimedOut | Answer::Refused);
        let (adjustment, is_checked) = match answer {
            Answer::TimedOut if cpus.is_empty() => return,
            Answer::Refused => return,
            Answer::TimedOut => {
                // Until the kubelet's retry, the agent may go by the new request or the runtime's record.
                let container = &mut self.pods[pod].containers[index];
                container.due = &container.due & &cpus;
                if !container.recorded.is_empty() {
                    container.due = &container.due & &container.recorded;
                }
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
}
