//! `CreateContainer`, the gate: this is where a container is admitted or refused.
//!
//! It is the one call whose failure the kubelet retries without failing the pod.

use super::request::Requested;
use super::{
    ContainerSpec, Cpus, Engine, Gap, Host, Mode, PodManager, Refusal, Reply, Response, Warning,
};
use crate::{Grant, Hold, HoldId, Ledger, Obstacle, enforcement};

pub fn create(engine: &mut impl Engine, mut spec: ContainerSpec, can_wait: bool) -> Response {
    // A pod that has finished must not pass for one that shares a device, or that has memory.
    engine.step(|pods, ledger| pods.poll_cgroups(ledger));
    let requested = engine.step(|pods, ledger| pods.begin_create(ledger, &mut spec, can_wait));
    let id = requested.id;
    if requested.is_gated {
        let cpus =
            engine.step(|_, ledger| ledger.hold(id).map(|hold| hold.cpus()).unwrap_or_default());
        let job = engine.job_in_the_way(id, cpus);
        let checked =
            engine.step(|pods, ledger| pods.check_create(ledger, &requested, &mut spec, job));
        match checked {
            Ok(()) => {}
            Err(refusal) if can_wait && refusal.is_undecided() => return Response::Pending,
            Err(refusal) => return engine.step(|pods, ledger| pods.refuse(ledger, id, refusal)),
        }
    }
    Response::Admit(engine.step(|pods, ledger| pods.admit_create(ledger, &requested, &spec)))
}

impl<H: Host> PodManager<H> {
    /// Tells the ledger what the container needs.
    fn begin_create(
        &mut self,
        ledger: &Ledger,
        spec: &mut ContainerSpec,
        can_wait: bool,
    ) -> Requested {
        self.ensure_sandbox(ledger, &spec.sandbox);
        let id = self.hold_for(ledger, &spec.sandbox);
        let is_managed = self.mode == Mode::Manage && spec.cpus.recorded().is_empty();
        self.has_other_cpu_manager = self.mode == Mode::Manage && !is_managed;
        spec.exclusive_cpus = if is_managed { self.exclusive_cpus(spec) } else { None };
        self.complete_spec(id, spec);
        if !spec.pod_memory.is_empty() {
            self.measure_memory(ledger);
        }
        self.on_kubelet_assigned(ledger, id, spec.cpus.recorded());

        let needs_anything = !spec.needs().is_empty()
            || spec.exclusive_cpus.is_some()
            || spec.gaps.contains(&Gap::Unread)
            || self.may_need_lease(spec);
        let is_gated = needs_anything && self.is_gated(&spec.sandbox);
        let mut refusal = spec.gaps.contains(&Gap::Unread).then_some(Refusal::Unread);
        if is_gated && let Err(cause) = self.check_volumes(ledger, id, spec, can_wait) {
            spec.volumes.clear();
            refusal = Some(cause);
        }
        let (request, mut bad_annotation) = self.request_for(ledger, id, spec);
        if is_gated {
            self.assign(id, spec, request);
        } else {
            self.occupy(ledger, id, request);
        }

        // A wrong annotation holds back only a container whose CPUs are yet to be chosen.
        let has_cpus = ledger.hold(id).is_some_and(|hold| hold.cpus_for(&spec.name).is_some());
        if !is_managed {
            self.drop_assignment(ledger, id, &spec.name);
        } else if is_gated
            && spec.exclusive_cpus.is_some()
            && !has_cpus
            && let Err(error) = self.policy(ledger, spec)
        {
            bad_annotation = Some(error);
        } else {
            self.request_cpus(ledger, id, spec);
        }

        // Register the container first: a deleted pod's hold is released as soon as it has none.
        if !is_gated {
            self.register_new(id, spec, false);
        }
        self.apply_api_state_to_new(ledger, id);
        let refusal = bad_annotation.map(Refusal::BadAnnotation).or(refusal);
        Requested { id, is_gated, is_managed, refusal }
    }

    /// The other nodes come first, so that a pod which waits for them keeps no volume from a pod of this node.
    fn check_volumes(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        can_wait: bool,
    ) -> Result<(), Refusal> {
        self.check_other_nodes(id, spec, can_wait)?;
        self.volume_user(ledger, id, spec)
            .map_or(Ok(()), |user| Err(Refusal::Obstacles(vec![user])))
    }

    /// Who may be on a volume that the pod has yet to use, though the ledger has granted it or would.
    fn volume_user(&mut self, ledger: &Ledger, id: HoldId, of: &ContainerSpec) -> Option<Obstacle> {
        let granted = ledger.hold(id).and_then(Hold::grant).cloned().unwrap_or_default();
        let (outstanding, mut new) = (of.needs().without(&granted).volumes, of.volumes.clone());
        let unused = &mut self.pods.get_mut(id)?.record.unused_volumes;
        new.retain(|volume| outstanding.contains(volume) || unused.contains_key(&volume.path));
        if new.is_empty() {
            return None;
        }
        unused.extend(new.into_iter().map(|volume| (volume.path, of.name.clone())));
        self.changed.insert(id);
        self.unread_pod(ledger, id).or_else(|| self.volume_conflict(ledger, id))
    }

    /// Another that is on something which the pod has been granted, and may not use yet.
    pub fn granted_conflict(&self, ledger: &Ledger, id: HoldId) -> Option<Obstacle> {
        self.volume_conflict(ledger, id).or_else(|| self.device_conflict(ledger, id))
    }

    /// A volume that was granted while the pod waited can since have been taken without the gate, or left to a holdover.
    fn volume_conflict(&self, ledger: &Ledger, id: HoldId) -> Option<Obstacle> {
        let (hold, unused) = (ledger.hold(id)?, &self.record(id)?.unused_volumes);
        let mut volumes = hold.grant()?.volumes.clone();
        volumes.retain(|volume| unused.contains_key(&volume.path));
        ledger.conflicts(hold, &Grant { volumes, ..Grant::default() }).pop()
    }

    /// Whether the pod has all that the container needs, with nobody else on it. Gives the container its CPUs.
    fn check_create(
        &mut self,
        ledger: &Ledger,
        requested: &Requested,
        spec: &mut ContainerSpec,
        job: Option<Obstacle>,
    ) -> Result<(), Refusal> {
        let id = requested.id;
        let hold = ledger.hold(id).filter(|hold| !hold.is_vacated()).ok_or(Refusal::Terminating)?;
        let assigned =
            hold.cpus_for(&spec.name).filter(|cpus| Some(cpus.len()) == spec.exclusive_cpus);
        if let Some(cpus) = assigned {
            spec.cpus = Cpus::Own(cpus.clone());
        }
        let needs = spec.needs();
        let is_granted = hold.has(&needs) && assigned.is_some() == spec.exclusive_cpus.is_some();
        if !is_granted && hold.drain().is_some() {
            return Err(Refusal::Terminating);
        }
        if let Some(refusal) = &requested.refusal {
            return Err(refusal.clone());
        }
        if !is_granted {
            return Err(Refusal::Obstacles(ledger.obstacles(id).to_vec()));
        }
        let holdover = needs.devices.first().and_then(|_| self.device_conflict(ledger, id));
        match self.pod_on(ledger, id, &needs.cpus).or(job).or(holdover) {
            Some(obstacle) => Err(Refusal::Obstacles(vec![obstacle])),
            None => Ok(()),
        }
    }

    fn admit_create(&mut self, ledger: &Ledger, asked: &Requested, spec: &ContainerSpec) -> Reply {
        let id = asked.id;
        if asked.is_gated {
            self.register_new(id, spec, true);
        } else if asked.is_managed {
            self.take_assigned_cpus(ledger, id, spec);
        } else {
            self.report_overlap(ledger, id, spec);
        }
        let mut adjustment =
            if asked.is_managed { self.exclusive_resources(id, &spec.id) } else { None };
        // Memory that another plugin has bound stays so.
        if let (Some(resources), Some(hold)) = (&mut adjustment, ledger.hold(id))
            && spec.mems.is_empty()
        {
            resources.mems = enforcement::mems(ledger, hold, &resources.cpus, |node| {
                self.host.numa_memory(node)
            });
        }
        let adjustment = adjustment.or_else(|| self.narrowed_resources(ledger, id, &spec.id));
        Reply { adjustment, updates: self.take_updates(ledger, &spec.id) }
    }

    /// The kubelet never starts an earlier try, and CRI-O does not say when another plugin has failed one.
    fn register_new(&mut self, id: HoldId, spec: &ContainerSpec, was_gated: bool) {
        self.note_admitted(id, spec, was_gated);
        if let Some(pod) = self.pods.get_mut(id) {
            pod.record.containers.retain(|known| !(known.pending && known.name == spec.name));
            if was_gated && !spec.devices.is_empty() {
                pod.record.fenced_by.clear();
            }
        }
        self.register(id, spec);
    }

    /// Counts a deleted pod's shared container on the CPUs of one that is not gated. The kubelet moves a live one itself.
    fn report_overlap(&mut self, ledger: &Ledger, id: HoldId, spec: &ContainerSpec) {
        let cpus = spec.needs().cpus;
        let is_deleted =
            |other: &HoldId| ledger.hold(*other).is_some_and(|hold| hold.drain().is_some());
        if let Some(other) = self.shared_pods_on(ledger, &cpus).into_iter().find(is_deleted) {
            let obstacle = Obstacle::NotMoved(other, cpus);
            self.warn(id, Warning::Overlap(obstacle.clone()));
            self.stats.overlap(self.host.now(), id, Refusal::Obstacles(vec![obstacle]));
        }
    }
}
