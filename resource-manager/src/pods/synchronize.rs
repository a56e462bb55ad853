//! `Synchronize`: takes on the containers that are there already. None of them can be refused.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    CgroupState, ContainerSpec, Cpus, Engine, Gap, Host, Mode, PodManager, PodRecord, Reply,
    Response,
};
use crate::enforcement::{Cpuset, or_all};
use crate::{HoldId, Ledger};

pub fn synchronize(
    engine: &mut impl Engine,
    sandboxes: &BTreeSet<String>,
    containers: Vec<ContainerSpec>,
    takes_updates: bool,
) {
    engine.step(|pods, ledger| {
        pods.runtime_takes_updates = takes_updates;
        pods.measure_memory(ledger);
        pods.stop_unlisted(ledger, sandboxes, &containers);
        // The agent may have died between storing a container and storing its volumes.
        for spec in containers.iter().filter(|spec| spec.gaps.contains(&Gap::Unread)) {
            if let Some(known) =
                pods.pods.owner(&spec.id).and_then(|id| pods.container_mut(id, &spec.id))
            {
                known.unread |= known.pending;
            }
        }
    });
    adopt_all(engine, containers);
    engine.step(|pods, ledger| {
        pods.leases.sandboxes = Some(sandboxes.clone());
        pods.relist_if_unconfirmed(ledger);
    });
}

/// Takes on containers without the runtime's whole list, so the kernel has to say which pods have ended.
pub fn discover(engine: &mut impl Engine, containers: Vec<ContainerSpec>) {
    engine.step(|pods, ledger| {
        pods.poll_cgroups(ledger);
        for spec in &containers {
            pods.ensure_sandbox(ledger, &spec.sandbox);
        }
    });
    adopt_all(engine, containers);
    engine.step(|pods, ledger| pods.relist_if_unconfirmed(ledger));
}

fn adopt_all(engine: &mut impl Engine, mut containers: Vec<ContainerSpec>) {
    // Those that can stay where they are come before any that is to be given CPUs.
    engine.step(|pods, ledger| {
        containers.sort_by_cached_key(|spec| pods.pinned_cpus(ledger, spec).is_none());
    });
    for spec in containers {
        adopt(engine, spec);
    }
}

/// Takes on one container, about which the gate may never have been asked.
pub fn adopt(engine: &mut impl Engine, mut spec: ContainerSpec) {
    let id = engine.step(|pods, ledger| pods.begin_adopted(ledger, &mut spec));
    engine.step(|pods, ledger| {
        if !spec.gaps.contains(&Gap::Unread) {
            pods.mark_read(id, &spec.id);
        }
        if spec.started {
            pods.start_container(ledger, id, &spec.id, spec.cgroup);
        }
    });
}

/// Occupies the volumes that could not be read when a container was taken on. It may have been resized since.
pub fn reread(engine: &mut impl Engine, mut spec: ContainerSpec) -> Response {
    if let Some(id) = engine.step(|pods, _| pods.pods.owner(&spec.id)) {
        if spec.gaps.contains(&Gap::Unread) {
            return Response::Pending;
        }
        spec.cpus = Cpus::default();
        engine.step(|pods, ledger| {
            spec.memory =
                pods.container(id, &spec.id).map(|known| known.memory.clone()).unwrap_or_default();
            pods.occupy_spec(ledger, id, &mut spec)
        });
        // Only once the volumes are stored as held.
        engine.step(|pods, _| pods.mark_read(id, &spec.id));
    }
    Response::Admit(Reply::default())
}

impl<H: Host> PodManager<H> {
    fn begin_adopted(&mut self, ledger: &Ledger, spec: &mut ContainerSpec) -> HoldId {
        let id = self.hold_for(ledger, &spec.sandbox);
        let is_managed =
            self.mode == Mode::Manage && (spec.cpus.recorded().is_empty() || !spec.static_policy);
        if is_managed {
            self.adopt_managed_cpus(ledger, id, spec);
        } else {
            self.adopt_kubelet_cpus(ledger, id, spec);
        }
        self.occupy_spec(ledger, id, spec);
        if is_managed {
            self.keep_cpus(ledger, id, spec);
        } else {
            self.drop_assignment(ledger, id, &spec.name);
        }
        // Register the container first: a deleted pod's hold is released as soon as it has none.
        self.register(id, spec);
        self.apply_api_state_to_new(ledger, id);
        id
    }

    /// A container stays on the exclusive CPUs that it has, if they can be its own.
    fn adopt_managed_cpus(&mut self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) {
        let listed = spec.cpus.recorded().clone();
        self.keep_or_share(ledger, id, spec);
        if spec.cpus.own().is_none()
            && let Some(pinned) = self.pinned_cpus(ledger, spec)
        {
            let is_free = match ledger.hold(id).and_then(|hold| hold.cpus_for(&spec.name)) {
                Some(assigned) => *assigned == pinned,
                None => !pinned.intersects(&ledger.held_cpus()),
            };
            if is_free {
                spec.cpus = Cpus::Own(pinned);
            }
        }
        if spec.cpus.own().is_some_and(|own| *own != listed)
            && let Some(pod) = self.pods.get_mut(id)
        {
            pod.stale.insert(spec.id.clone());
        }
    }

    /// The runtime lists what the agent made of the kubelet's request, and that is no new request.
    fn adopt_kubelet_cpus(&self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) {
        spec.exclusive_cpus = None;
        let listed = spec.cpus.recorded().clone();
        let unheld = ledger.node().topology.online() - &ledger.held_cpus();
        let is_empty = |cgroup| self.host.state(cgroup) == CgroupState::Empty;
        let has_exited = || spec.started && spec.cgroup.as_deref().is_some_and(is_empty);
        if self.kept_cpus(ledger, id, &spec.id) == Some(&listed) {
            spec.cpus = Cpus::Own(listed);
        } else if let Some(known) = self.container(id, &spec.id)
            && let Cpus::Shared { requested, recorded, narrowed } = &known.cpus
        {
            // After a lost reply the runtime has an older cpuset, and the container may have been moved off that.
            let is_stale = self.pods.get(&id).is_some_and(|pod| pod.stale.contains(&spec.id));
            let is_narrower =
                spec.cpus.own().is_none() && listed.is_subset(&or_all(ledger, requested));
            let is_new_request =
                listed != *recorded && spec.started && !(is_narrower && (*narrowed || is_stale));
            let is_in_force = is_new_request && self.try_put_on_own_cpus(ledger, id, spec);
            if !is_in_force {
                spec.cpus = Cpus::Shared {
                    requested: requested.clone(),
                    recorded: listed,
                    narrowed: false,
                };
            }
        } else if spec.cpus.own().is_some() && (unheld.is_subset(&listed) || has_exited()) {
            // The kubelet always leaves a CPU shared, so that is a shared pool of the request's size.
            spec.cpus = Cpus::shared(listed);
        }
    }

    /// The agent may have moved a container that it took for shared, and the runtime lists as exclusive.
    /// Returns false if it stays where it was moved, as a holdover's does.
    fn try_put_on_own_cpus(&self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) -> bool {
        let (Some(own), Some(cgroup)) = (spec.cpus.own(), &spec.cgroup) else { return true };
        let was_moved =
            self.mode != Mode::Observe && self.host.cpus(cgroup).is_ok_and(|now| now != *own);
        let is_live = || ledger.hold(id).is_some_and(|hold| hold.drain().is_none());
        !was_moved
            || (is_live() && self.host.set_cpuset(cgroup, &Cpuset::Shared(own.clone())).is_ok())
    }

    fn occupy_spec(&mut self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) {
        self.complete_spec(id, spec);
        self.note_admitted(id, spec, false);
        self.note_fenced(ledger, id, &spec.devices);
        if let Some(known) = self.container_if(id, &spec.id, |known| known.memory != spec.memory) {
            known.memory.clone_from(&spec.memory);
        }
        // The pod's later containers have yet to pass the gate with their memory.
        if self.container(id, &spec.id).is_some() {
            spec.pod_memory = spec.pod_memory.at_most(&self.memory_in_containers(id, Some(spec)));
        }
        let (request, _) = self.request_for(ledger, id, spec);
        self.occupy(ledger, id, request);
    }

    fn mark_read(&mut self, id: HoldId, container: &str) {
        if let Some(known) = self.container_if(id, container, |known| known.unread) {
            known.unread = false;
        }
    }

    /// Lets go of what the runtime no longer lists.
    fn stop_unlisted(&mut self, ledger: &Ledger, ids: &BTreeSet<String>, listed: &[ContainerSpec]) {
        let containers: HashSet<_> = listed.iter().map(|spec| &spec.id).collect();
        let current: HashMap<_, _> =
            listed.iter().map(|spec| (&spec.sandbox.uid, &spec.sandbox.id)).collect();
        for id in self.pods.matching(|_| true) {
            let Some(PodRecord { sandbox, containers: known, .. }) = self.record(id) else {
                continue;
            };
            let unlisted = self.container_ids(id, |container| !containers.contains(&container.id));
            // A sandbox that has stopped is listed too, so only its successor shows that it has.
            let is_replaced =
                current.get(&sandbox.uid).is_some_and(|current| **current != sandbox.id)
                    && unlisted.len() == known.len();
            let goes_on = ids.contains(&sandbox.id) && !is_replaced;
            for container in &unlisted {
                self.end_pending(id, container);
            }
            if !goes_on {
                self.stop_pod(ledger, id);
            } else if !(unlisted.is_empty()
                && ledger.hold(id).is_some_and(|hold| self.check_later(hold)))
            {
                self.check_cgroups(ledger, id);
            }
        }
    }
}
