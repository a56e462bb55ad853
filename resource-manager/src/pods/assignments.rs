//! In `manage` mode, what a pod asks the ledger for: an assignment for each exclusive container.

use super::{ContainerSpec, Host, Mode, PodContainer, PodManager, Warning};
use crate::{CpuAssignment, CpuSet, Device, Hold, HoldId, Input, Ledger, Numa, Policy};

impl<H: Host> PodManager<H> {
    /// How many CPUs a container is to have to itself, if any.
    pub(super) fn exclusive_cpus(&self, spec: &ContainerSpec) -> Option<usize> {
        let count = spec.exclusive_cpus?;
        let Some(pod) = self.api.spec(&spec.sandbox) else { return Some(count) };
        match pod.containers.iter().find(|container| container.name == spec.name) {
            // The runtime's figure stops there.
            Some(container) if count == ContainerSpec::MAX_CPUS => container.cpus,
            Some(_) if pod.has_pod_resources => None,
            _ => Some(count),
        }
    }

    /// The CPUs that the kubelet or an earlier agent gave a container, if they are as many as it asks for.
    pub(super) fn pinned_cpus(&self, ledger: &Ledger, spec: &ContainerSpec) -> Option<CpuSet> {
        let count = spec.exclusive_cpus?;
        let current = spec.cgroup.as_ref().and_then(|cgroup| self.host.cpus(cgroup).ok());
        let cpus = current.unwrap_or_else(|| spec.cpus.recorded().clone());
        let pools = &ledger.node().pool | &ledger.node().isolated_pool;
        (cpus.len() == count && cpus.is_subset(&pools)).then_some(cpus)
    }

    /// Asks for a new container's CPUs, and with a pod's first container for those of all the others too.
    pub(super) fn request_cpus(&mut self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) {
        let Some(policy) = self.policy_for(ledger, id, spec) else { return };
        let Some(mut assignments) = self.assignments_with(ledger, id, spec, true) else { return };
        if let Some(own) = assignments.iter_mut().find(|assignment| assignment.name == spec.name) {
            // Devices that do not come from a device plugin show only when their own container is created.
            let near = &Device::nodes_of(&spec.devices) | &spec.mems;
            let has_new_devices = !near.is_subset(&own.near);
            own.near.extend(near);
            let is_far = policy.numa != Numa::None
                && !ledger.node().topology.nodes_of(&own.cpus).is_subset(&own.near);
            // Nothing runs on its CPUs, so it need not keep them.
            if (has_new_devices && is_far) || !own.is_allocated() {
                own.cpus = CpuSet::default();
            }
        }
        self.inputs.push_back(Input::RequestCpus(id, policy, assignments));
    }

    /// Asks for the CPUs of a container that is there already. It keeps those that it is on.
    pub(super) fn keep_cpus(&mut self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) {
        let Some(policy) = self.policy_for(ledger, id, spec) else { return };
        let Some(mut assignments) = self.assignments_with(ledger, id, spec, false) else { return };
        if let Some(cpus) = spec.cpus.own()
            && let Some(own) =
                assignments.iter_mut().find(|assignment| assignment.name == spec.name)
            && own.cpus.is_empty()
        {
            own.cpus.clone_from(cpus);
        }
        self.inputs.push_back(Input::RequestCpus(id, policy, assignments));
    }

    /// With a wrong annotation, a pod that cannot be refused keeps the policy that it has.
    fn policy_for(&mut self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) -> Option<Policy> {
        match self.policy(ledger, spec) {
            Ok(policy) => return Some(policy),
            Err(error) => self.warn(id, Warning::BadAnnotation(error)),
        }
        match ledger.hold(id) {
            Some(hold) if !hold.request.assignments.is_empty() => Some(hold.request.policy),
            // A shared container must not get the others their CPUs under a policy that nobody asked for.
            _ => spec.exclusive_cpus.map(|_| ledger.node().policy.default),
        }
    }

    /// The pod's assignments once it has this container, in the order of their starts. `None` if that changes nothing.
    fn assignments_with(
        &self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        is_new: bool,
    ) -> Option<Vec<CpuAssignment>> {
        let old = ledger.hold(id).map_or(&[][..], |hold| &hold.request.assignments);
        let is_present =
            |name: &str| self.containers(id).iter().any(|container| container.name == name);
        let has_this =
            |all: &[PodContainer]| all.iter().any(|container| container.name == spec.name);
        let declared = self.api.spec(&spec.sandbox).filter(|pod| has_this(&pod.containers));
        let undeclared =
            |name: &str, is_init| PodContainer { name: name.into(), is_init, cpus: None };
        let mut containers = match declared {
            Some(pod) => pod.containers.clone(),
            None => old.iter().map(|known| undeclared(&known.name, known.is_init)).collect(),
        };
        if !has_this(&containers) {
            // An ephemeral container, for one, says nothing about the others.
            spec.exclusive_cpus?;
            // Only the pod's spec tells an init container that has ended from a container that has crashed.
            containers.retain(|container| !is_new || is_present(&container.name));
            containers.push(undeclared(&spec.name, false));
        }
        let is_first = is_new && old.is_empty() && self.containers(id).is_empty();
        let position = containers.iter().position(|container| container.name == spec.name)?;
        let assignment = |(index, PodContainer { name, is_init, cpus }): (usize, PodContainer)| {
            let near = spec.device_nodes.get(&name).cloned().unwrap_or_default();
            let new =
                |count| CpuAssignment { name: name.clone(), count, near, ..Default::default() };
            let is_absent = declared.is_some() && !is_present(&name);
            let assignment = match old.iter().find(|assignment| assignment.name == name).cloned() {
                known if index == position => {
                    CpuAssignment { count: spec.exclusive_cpus?, ..known.unwrap_or(new(0)) }
                }
                _ if is_init && index < position => return None,
                // A container that is not running has been resized meanwhile.
                Some(known) if is_absent && cpus != Some(known.count) => new(cpus?),
                Some(known) => known,
                None if is_first => new(cpus?),
                None => return None,
            };
            Some(CpuAssignment { is_init, ..assignment })
        };
        let assignments: Vec<_> =
            containers.into_iter().enumerate().filter_map(assignment).collect();
        (!assignments.is_empty() || !old.is_empty()).then_some(assignments)
    }

    /// Changes a pod's assignments. One that is left with a count of 0 goes. Returns whether any changes.
    pub(super) fn amend_cpus(&mut self, hold: &Hold, change: impl Fn(&mut CpuAssignment)) -> bool {
        let mut assignments = hold.request.assignments.clone();
        assignments.iter_mut().for_each(change);
        assignments.retain(|assignment| assignment.count > 0);
        let changes = assignments != hold.request.assignments && hold.is_live_pod();
        if changes {
            self.inputs.push_back(Input::RequestCpus(hold.id, hold.request.policy, assignments));
        }
        changes
    }

    /// The kubelet has chosen this container's CPUs. Outside `manage` mode, it chooses those of all the others too.
    pub(super) fn drop_assignment(&mut self, ledger: &Ledger, id: HoldId, container: &str) {
        let Some(hold) = ledger.hold(id) else { return };
        let manages = self.mode == Mode::Manage;
        self.amend_cpus(hold, |assignment| {
            if !manages || assignment.name == container {
                assignment.count = 0;
            }
        });
    }

    /// Drops the assignments of init containers that a late pod spec shows to have ended.
    pub(super) fn drop_finished_init_containers(&mut self, hold: &Hold) {
        let Some(spec) = self.spec_of(hold.id) else { return };
        let is_present = |declared: &PodContainer| {
            self.containers(hold.id).iter().any(|container| container.name == declared.name)
        };
        let before = &spec.containers[..spec.containers.iter().rposition(is_present).unwrap_or(0)];
        let finished = before.iter().filter(|container| container.is_init);
        let finished: Vec<_> = finished.map(|container| container.name.clone()).collect();
        self.amend_cpus(hold, |assignment| {
            if finished.contains(&assignment.name) {
                assignment.count = 0;
            }
        });
    }
}
