//! Keeps shared containers off the CPUs that others hold, those that the kubelet has forgotten too.
//!
//! The cgroup is written and read back here, because the runtime does not say when an update fails.
//! The runtime's record is corrected in a reply, so that the runtime does not undo the move.

use super::{CgroupError, Container, Cpus, Host, Mode, PodManager, Resources, Warning};
use crate::enforcement::{Cpuset, narrowed, or_all};
use crate::{CpuSet, HoldId, Ledger};

impl<H: Host> PodManager<H> {
    /// Moves every shared container, if the held CPUs have changed.
    pub(super) fn reconcile_shared_pool(&mut self, ledger: &Ledger) {
        let held = match self.mode {
            // It moves nobody off anything, but gives back what an agent in `guard` mode took.
            Mode::Observe => CpuSet::default(),
            Mode::Guard => ledger.held_cpus(),
            Mode::Manage => ledger.node().topology.online() - &ledger.shared_cpus(),
        };
        if self.held.as_ref() != Some(&held) {
            self.held = Some(held);
            self.pods.mark_all_unsynced();
            for (id, container) in self.all_ids(|_| true) {
                self.apply_shared_cpuset(ledger, id, &container);
            }
        }
    }

    pub fn on_hotplug(&mut self) {
        self.held = None;
    }

    pub(super) fn all_ids(&self, keep: impl Fn(&Container) -> bool) -> Vec<(HoldId, String)> {
        let of_pod = |id| self.container_ids(id, &keep).into_iter().map(move |name| (id, name));
        self.pods.keys().copied().flat_map(of_pod).collect()
    }

    /// The runtime has written a container's cgroup, perhaps with CPUs that have been taken since.
    pub(super) fn apply_cpuset(&mut self, ledger: &Ledger, id: HoldId, container: &str) {
        self.apply_shared_cpuset(ledger, id, container);
        if self.mode == Mode::Manage
            && let Some(hold) = ledger.hold(id)
        {
            self.leave_offline_cpus(ledger, id, container);
            self.apply_exclusive_cpuset(ledger, hold, container);
        }
    }

    /// Leaves alone a container that is in nobody's way and has lost nothing.
    fn apply_shared_cpuset(&mut self, ledger: &Ledger, id: HoldId, container: &str) {
        let (Some(Container { cgroup: Some(cgroup), cpus, .. }), Some(held)) =
            (self.container(id, container), &self.held)
        else {
            return;
        };
        let &Cpus::Shared { ref requested, narrowed: was_narrowed, .. } = cpus else { return };
        if held.is_empty() && !was_narrowed {
            return;
        }
        let target = narrowed(ledger, requested, held);
        // If every CPU is held, it stays where it is.
        if target.is_none() && or_all(ledger, requested).intersects(held) {
            return;
        }
        // A cpuset that names every online CPU does not grow when another comes back.
        let is_narrowed =
            target.is_some() || (was_narrowed && requested.is_empty() && self.mode == Mode::Manage);
        let target = target.unwrap_or_else(|| or_all(ledger, requested));
        let written = self.host.cpus(cgroup).and_then(|current| {
            let is_wrong = current != target && (was_narrowed || current.intersects(held));
            if is_wrong { self.host.set_cpuset(cgroup, &Cpuset::Shared(target)) } else { Ok(()) }
        });
        // A container that has no cgroup yet is moved when it starts.
        if self.succeeded(id, written)
            && is_narrowed != was_narrowed
            && let Some(Container { cpus: Cpus::Shared { narrowed, .. }, .. }) =
                self.container_mut(id, container)
        {
            *narrowed = is_narrowed;
        }
    }

    /// Warns the pod of a failed write, unless its cgroup is just not there.
    pub(super) fn succeeded(&mut self, id: HoldId, written: Result<(), CgroupError>) -> bool {
        if let Err(CgroupError::Failed(error)) = &written {
            self.warn(id, Warning::Cgroup(error.clone()));
        }
        written.is_ok()
    }

    /// The pods whose shared containers the kernel still lets run on `cpus`, after one more try to move them.
    /// Exclusive containers are left out: the ledger checks those.
    pub(super) fn shared_pods_on(&mut self, ledger: &Ledger, cpus: &CpuSet) -> Vec<HoldId> {
        if cpus.is_empty() {
            return Vec::new();
        }
        let mut pods = Vec::new();
        for (id, container) in self.all_ids(|container| self.shares(container, cpus)) {
            self.apply_shared_cpuset(ledger, id, &container);
            if self.container(id, &container).is_some_and(|container| self.shares(container, cpus))
            {
                pods.push(id);
            }
        }
        pods
    }

    /// If that cannot be read, it counts as yes.
    fn shares(&self, container: &Container, cpus: &CpuSet) -> bool {
        let (Cpus::Shared { .. }, Some(cgroup)) = (&container.cpus, &container.cgroup) else {
            return false;
        };
        match self.host.cpus(cgroup) {
            Ok(current) => current.intersects(cpus),
            Err(error) => error != CgroupError::Gone,
        }
    }

    /// The CPUs for a shared container that is being created or updated, if not those that it asks for.
    pub(super) fn narrowed_resources(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        container: &str,
    ) -> Option<Resources> {
        let held = self.held.clone()?;
        let Cpus::Shared { requested, recorded, narrowed: is_narrowed } =
            &mut self.container_mut(id, container)?.cpus
        else {
            return None;
        };
        *recorded = narrowed(ledger, requested, &held)?;
        *is_narrowed = true;
        Some(Resources::cpus(recorded.clone()))
    }

    /// The same in `manage` mode, where it always gets the shared CPUs.
    pub(super) fn shared_resources(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        container: &str,
    ) -> Option<Resources> {
        let Cpus::Shared { recorded, .. } = &mut self.container_mut(id, container)?.cpus else {
            return None;
        };
        *recorded = ledger.shared_cpus();
        Some(Resources::cpus(recorded.clone()))
    }

    /// Corrections to the runtime's records that the kubelet will not make, for all containers except `but`.
    pub(super) fn take_updates(&mut self, ledger: &Ledger, but: &str) -> Vec<(String, Resources)> {
        let mut updates = Vec::new();
        let (Some(held), true) = (&self.held, self.runtime_takes_updates) else { return updates };
        let manages = self.mode == Mode::Manage;
        self.pods.sync_each(|id, pod| {
            let is_deleted = ledger.hold(id).is_some_and(|hold| hold.drain().is_some());
            for container in pod.record.containers.iter_mut().filter(|known| known.id != but) {
                let is_stale = pod.stale.remove(&container.id);
                match &mut container.cpus {
                    Cpus::Own(cpus) if is_stale => {
                        let own = Resources { exclusive: manages, ..Resources::cpus(cpus.clone()) };
                        updates.push((container.id.clone(), own));
                    }
                    Cpus::Own(_) => {}
                    Cpus::Shared { requested, recorded, .. } => {
                        let target = narrowed(ledger, requested, held)
                            .unwrap_or_else(|| or_all(ledger, requested));
                        if target.intersects(held) {
                            // Every CPU is held, so it stays where it is.
                            continue;
                        }
                        let on_record = or_all(ledger, recorded);
                        // Each update holds up the reply, and the static policy narrows a live, started container itself.
                        let is_ours =
                            is_deleted || container.pending || (manages && requested.is_empty());
                        if is_stale
                            || (target != on_record && (is_ours || !target.is_subset(&on_record)))
                        {
                            recorded.clone_from(&target);
                            updates.push((container.id.clone(), Resources::cpus(target)));
                            self.changed.insert(id);
                        }
                    }
                }
            }
            pod.record.containers.iter().all(|container| container.id != but)
        });
        updates
    }
}
