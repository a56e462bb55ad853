//! In `manage` mode, keeps each exclusive container on its assignment's CPUs.
//!
//! A container's record changes only after the kernel has confirmed its move, and its old CPUs are
//! released only after that.

use super::{Container, ContainerSpec, Cpus, Host, PodManager, Resources, Warning};
use crate::enforcement::Cpuset;
use crate::{CpuAssignment, CpuSet, Hold, HoldId, Input, Ledger, Partition};

impl<H: Host> PodManager<H> {
    /// Moves the containers whose assignments have changed, and releases the CPUs that nothing needs.
    pub(super) fn reconcile_exclusive(&mut self, ledger: &Ledger) {
        for hold in pods_with_cpus(ledger) {
            if self.follow_hotplug(ledger, hold) || !hold.is_live_pod() {
                continue;
            }
            let is_misplaced = |container: &Container| {
                hold.cpus_for(&container.name)
                    .is_some_and(|cpus| container.cpus.own() != Some(cpus))
            };
            for container in self.container_ids(hold.id, is_misplaced) {
                self.apply_exclusive_cpuset(ledger, hold, &container);
            }
            let spare = &self.idle_cpus(hold) - &CpuAssignment::cpus_of(&hold.request.assignments);
            // What the kubelet has assigned is kept for a container that is about to be created.
            let refused = self.pods.get(&hold.id).into_iter().flat_map(|pod| pod.refused.values());
            let spare = refused.fold(spare, |spare, needs| &spare - &needs.cpus);
            if !spare.is_empty() {
                self.inputs.push_back(Input::ReleaseCpus(hold.id, spare));
            }
        }
    }

    /// An assignment that has lost CPUs asks for others, until its own return. Returns whether any changes.
    fn follow_hotplug(&mut self, ledger: &Ledger, hold: &Hold) -> bool {
        let (online, assignments) = (ledger.node().topology.online(), &hold.request.assignments);
        if hold.cpus().is_subset(online) && assignments.iter().all(CpuAssignment::is_allocated) {
            return false;
        }
        let before = self.containers(hold.id).to_vec();
        for container in &before {
            self.leave_offline_cpus(ledger, hold.id, &container.id);
        }
        self.amend_cpus(hold, |assignment| {
            let named = before.iter().filter(|container| container.name == assignment.name);
            let returned = named
                .filter_map(|container| container.cpus.own())
                .find(|own| own.len() == assignment.count && own.is_subset(online));
            assignment.cpus = match returned {
                Some(own) if !assignment.is_allocated() => own.clone(),
                _ => &assignment.cpus & online,
            };
        })
    }

    /// The kernel would put a container that has no CPU left on everybody else's.
    pub(super) fn leave_offline_cpus(&mut self, ledger: &Ledger, id: HoldId, container: &str) {
        let own = self.own_cpus(id, container);
        if !own.is_empty()
            && !own.intersects(ledger.node().topology.online())
            && self.move_to_shared(ledger, id, container)
            && let Some(known) = self.container_mut(id, container)
        {
            known.cpus = Cpus::managed_shared(own);
        }
    }

    /// Sets how many exclusive CPUs a container that is there asks for, and those that it is on.
    /// One that no longer asks for any is moved off them.
    pub(super) fn keep_or_share(&mut self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) {
        // Once the kubelet has forgotten a pod, it updates the containers as if they asked for nothing.
        spec.exclusive_cpus =
            self.kept_cpus(ledger, id, &spec.id).map(CpuSet::len).or(self.exclusive_cpus(spec));
        let own = self.own_cpus(id, &spec.id);
        let is_shared = own.is_empty()
            || (spec.exclusive_cpus.is_none() && self.move_to_shared(ledger, id, &spec.id));
        spec.cpus = if is_shared {
            Cpus::managed_shared(spec.cpus.recorded().clone())
        } else {
            Cpus::Own(own)
        };
    }

    /// Gives its assignment's CPUs to a container that cannot be refused, if they are ready.
    pub(super) fn take_assigned_cpus(&mut self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) {
        if let Some(cpus) = ledger.hold(id).and_then(|hold| hold.cpus_for(&spec.name))
            && self.shared_pods_on(ledger, cpus).iter().all(|other| *other == id)
            && let Some(known) = self.container_mut(id, &spec.id)
        {
            known.cpus = Cpus::Own(cpus.clone());
        }
    }

    /// Makes the kernel show a started container on its assignment's CPUs, alone and unthrottled.
    pub(super) fn apply_exclusive_cpuset(&mut self, ledger: &Ledger, hold: &Hold, container: &str) {
        let id = hold.id;
        let Some(known) = self.container(id, container).filter(|known| !known.pending) else {
            return;
        };
        let Container { cgroup: Some(cgroup), name, cpus, partitioned, .. } = known.clone() else {
            return;
        };
        let online = ledger.node().topology.online();
        let Some(assigned) = hold.cpus_for(&name).filter(|cpus| cpus.is_subset(online)) else {
            return;
        };
        let moves = cpus.own() != Some(assigned);
        if moves && self.shared_pods_on(ledger, assigned).iter().any(|other| *other != id) {
            return;
        }
        let (partition, fallback) = ledger.node().partitions.resolve(hold.request.policy.partition);
        let is_there = |host: &H| host.cpus(&cgroup).as_ref() == Ok(assigned);
        let mut written = Ok(());
        if !is_there(&self.host) {
            written = self.host.undo_partition(&cgroup, &CpuSet::default());
        }
        let cpuset = Cpuset::Exclusive(assigned.clone(), partition);
        written = written.and_then(|()| self.host.set_cpuset(&cgroup, &cpuset));
        // A container whose partition could not be made is on its CPUs all the same.
        if !self.succeeded(id, written) && !is_there(&self.host) {
            return;
        }
        let lifted = self.host.lift_quota(&cgroup);
        self.succeeded(id, lifted);
        self.lift_pod_quota(hold);

        let is_partition = partition != Partition::Member;
        if (moves || (is_partition && !partitioned))
            && let Some(known) = self.container_mut(id, container)
        {
            known.cpus = Cpus::Own(assigned.clone());
            known.partitioned |= is_partition;
        }
        if moves {
            self.pods.mark_stale(container.to_owned());
        }
        if cpus.own().is_none() && hold.request.policy.has_local_memory() {
            self.warn(id, Warning::MemoryNotBound(name));
        }
        if let Some(fallback) = fallback {
            self.warn(id, Warning::Partition(fallback));
        }
    }

    /// Returns whether a container that has no task left has no partition either.
    pub(super) fn undo_partition(&mut self, id: HoldId, container: &str) -> bool {
        let Some(Container { partitioned: true, cgroup: Some(cgroup), .. }) =
            self.container(id, container)
        else {
            return true;
        };
        let undone = self.host.undo_partition(cgroup, &self.own_cpus(id, container));
        self.succeeded(id, undone)
    }

    /// The pod's own quota would throttle its containers too. The kubelet writes it again at a resize.
    pub(super) fn lift_pod_quota(&mut self, hold: &Hold) {
        if !hold.request.assignments.is_empty()
            && let Some(cgroup) =
                self.record(hold.id).and_then(|record| record.sandbox.cgroup.as_ref())
        {
            let lifted = self.host.lift_quota(cgroup);
            self.succeeded(hold.id, lifted);
        }
    }

    /// Moves a container from its exclusive CPUs to the shared ones. Returns whether it has moved.
    pub(super) fn move_to_shared(&mut self, ledger: &Ledger, id: HoldId, container: &str) -> bool {
        let Some(Container { cgroup: Some(cgroup), .. }) = self.container(id, container) else {
            return false;
        };
        let undone = self.host.undo_partition(cgroup, &CpuSet::default());
        let moved = undone
            .and_then(|()| self.host.set_cpuset(cgroup, &Cpuset::Shared(ledger.shared_cpus())));
        self.succeeded(id, moved)
    }

    /// What the runtime is to record for a container that has CPUs of its own.
    pub(super) fn exclusive_resources(&mut self, id: HoldId, container: &str) -> Option<Resources> {
        let cpus = self.container(id, container)?.cpus.own()?.clone();
        self.pods.get_mut(id)?.stale.remove(container);
        Some(Resources { exclusive: true, ..Resources::cpus(cpus) })
    }

    /// The CPUs that a pod's container has to itself.
    pub(super) fn own_cpus(&self, id: HoldId, container: &str) -> CpuSet {
        let own = self.container(id, container).and_then(|known| known.cpus.own());
        own.cloned().unwrap_or_default()
    }
}

pub(super) fn pods_with_cpus(ledger: &Ledger) -> impl Iterator<Item = &Hold> {
    let has_cpus = |hold: &Hold| hold.grant().is_some_and(|grant| !grant.cpus.is_empty());
    ledger.resource_holders().filter(move |hold| hold.is_pod() && has_cpus(hold))
}
