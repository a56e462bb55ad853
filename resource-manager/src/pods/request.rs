//! The steps that `create`, `update` and `synchronize` share: from a container's spec to its pod's hold.

use super::store::Pod;
use super::{
    BadAnnotation, Container, ContainerSpec, Cpus, Gap, Host, Mode, PodManager, PodRecord, Refusal,
    Sandbox, Warning,
};
use crate::{
    Allocator, CpuSet, Grant, Hold, HoldId, Input, Ledger, Name, Obstacle, Request, UserId,
};

/// What the step that tells the ledger of a container leaves for the step that decides.
pub(super) struct Requested {
    pub id: HoldId,
    /// The container may be refused.
    pub is_gated: bool,
    /// The agent chooses its CPUs.
    pub is_managed: bool,
    /// Why it cannot be admitted, whatever the ledger says.
    pub refusal: Option<Refusal>,
}

impl<H: Host> PodManager<H> {
    /// A hold whose tasks are gone takes no more containers, so a late container starts another.
    pub(super) fn hold_for(&mut self, ledger: &Ledger, sandbox: &Sandbox) -> HoldId {
        let is_open = |id: &HoldId| ledger.hold(*id).is_some_and(|hold| !hold.is_vacated());
        if let Some(id) = self.pods.of_sandbox(&sandbox.id).find(is_open) {
            return id;
        }
        // The sandbox's cgroup can show later that it has stopped only if it shows the sandbox now.
        let mut sandbox = sandbox.clone();
        sandbox.cgroup.take_if(|path| self.host.is_gone(&path.with_file_name("")));
        sandbox.has_pause = sandbox.has_pause && !self.has_stopped(&sandbox);
        let id = self.host.new_id();
        self.pods.insert(id, Pod::new(PodRecord { sandbox, ..PodRecord::default() }));
        id
    }

    /// Fills in the pod's memory requests and the names of its claims, which NRI omits.
    pub(super) fn complete_spec(&mut self, id: HoldId, spec: &mut ContainerSpec) {
        // Nobody asked for an exempt pod to be guarded, and the agent's own pod is one.
        if self.host.is_exempt(&spec.sandbox) {
            spec.gaps.retain(|gap| *gap == Gap::Unread);
        }
        self.identify_volumes(id, spec);
        self.drop_admin_devices(id, spec);
        spec.pod_memory = self.pod_memory(id, Some(spec));
    }

    /// What the container needs, as a request, and what is wrong with the annotation on sharing, if that is to stop it.
    pub(super) fn request_for(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
    ) -> (Request, Option<BadAnnotation>) {
        let mut request = Request::new(Name::lossy(&spec.sandbox.label()), UserId(0), spec.grace);
        request.allocator = Allocator::Kubelet;
        request.unallocated.clone_from(&spec.unallocated);
        request.set_exact(spec.needs());
        let hold = ledger.hold(id);
        let volumes = Grant { volumes: spec.volumes.clone(), ..Grant::default() };
        match self.sharing(ledger, id, &spec.volumes, &spec.annotations) {
            Ok(sharing) => {
                if hold.is_some_and(|hold| hold.request.sharing != sharing) {
                    self.inputs.push_back(Input::SetSharing(id, sharing.clone()));
                }
                request.sharing = sharing;
            }
            Err(_) if volumes.is_empty() => {}
            // A mistyped annotation must not keep a running pod's container from restarting.
            Err(error) if hold.is_some_and(|hold| hold.has(&volumes)) => {
                self.warn(id, Warning::BadAnnotation(error))
            }
            Err(error) => return (request, Some(error)),
        }
        (request, None)
    }

    /// Has the pod wait for this container's needs, and for those of its other refused containers.
    pub(super) fn assign(&mut self, id: HoldId, spec: &ContainerSpec, mut request: Request) {
        let Some(pod) = self.pods.get_mut(id) else { return };
        pod.refused.insert(spec.name.clone(), spec.needs());
        let mut all = Grant::default();
        for needs in pod.refused.values() {
            all.add(needs);
        }
        request.set_exact(all);
        self.inputs.push_back(Input::Assign(id, request));
    }

    /// Gives the pod what a container that cannot be refused is on, whoever else has it.
    pub(super) fn occupy(&mut self, ledger: &Ledger, id: HoldId, request: Request) {
        if !ledger.hold(id).is_some_and(|hold| hold.has(&request.exact())) {
            self.inputs.push_back(Input::Occupy(id, request));
        }
    }

    /// Records a container that goes ahead, or the new CPUs of one that is known.
    pub(super) fn register(&mut self, id: HoldId, spec: &ContainerSpec) {
        let Some(pod) = self.pods.get_mut(id) else { return };
        pod.refused.remove(&spec.name);
        if pod.refused.is_empty() {
            pod.wait = None;
        }
        if let Some(known) = pod.record.containers.iter_mut().find(|known| known.id == spec.id) {
            let old = std::mem::replace(&mut known.cpus, spec.cpus.clone());
            // The cgroup may have been set to the old request since the runtime wrote the new one.
            if let Cpus::Shared { requested: before, narrowed: was_narrowed, .. } = &old
                && let Cpus::Shared { requested, narrowed, .. } = &mut known.cpus
            {
                *narrowed |= *was_narrowed || (before != requested && self.mode != Mode::Observe);
            }
            self.changed.extend((known.cpus != old).then_some(id));
            return;
        }
        self.changed.insert(id);
        let ContainerSpec { id, name, cgroup, cpus, gaps, memory, .. } = spec.clone();
        let unread = gaps.contains(&Gap::Unread);
        let (pending, partitioned) = (true, false);
        let container = Container { id, name, cgroup, cpus, pending, memory, partitioned, unread };
        pod.record.containers.push(container);
        for gap in gaps {
            *self.stats.unguarded.entry(gap).or_default() += 1;
        }
    }

    /// The exclusive CPUs of a container whose pod is draining.
    pub(super) fn kept_cpus(&self, ledger: &Ledger, id: HoldId, of: &str) -> Option<&CpuSet> {
        ledger.hold(id)?.drain()?;
        self.container(id, of)?.cpus.own()
    }

    /// Another pod that is still on the CPUs that the hold `id` has been granted.
    pub(super) fn pod_on(&mut self, ledger: &Ledger, id: HoldId, on: &CpuSet) -> Option<Obstacle> {
        self.reconcile_shared_pool(ledger);
        let other = self.shared_pods_on(ledger, on).into_iter().find(|other| *other != id)?;
        Some(Obstacle::NotMoved(other, on.clone()))
    }

    /// A pod, other than `id`, whose volumes have yet to be read.
    pub(super) fn unread_pod(&self, ledger: &Ledger, id: HoldId) -> Option<Obstacle> {
        let is_unread =
            |record: &PodRecord| record.containers.iter().any(|container| container.unread);
        let mut unread = self.records().filter(|(other, record)| *other != id && is_unread(record));
        let (other, _) =
            unread.find(|(other, _)| !ledger.hold(*other).is_some_and(Hold::is_abandoned))?;
        Some(Obstacle::VolumesUnknown(other))
    }

    /// A pod that is, or may be, on what a job has been granted.
    pub fn in_the_way(&mut self, ledger: &Ledger, id: HoldId, grant: &Grant) -> Option<Obstacle> {
        if self.mode == Mode::Observe {
            return None;
        }
        let unmoved = self.pod_on(ledger, id, &grant.cpus);
        if grant.volumes.is_empty() {
            return unmoved;
        }
        // A pod's volumes can have been read since the grant. A job that kept that could be what the pod waits for.
        let (hold, volumes) = (ledger.hold(id)?, grant.volumes.clone());
        let holder = ledger.conflicts(hold, &Grant { volumes, ..Grant::default() }).pop();
        if holder.is_some() {
            self.inputs.push_back(Input::Requeue(id, hold.request.volumes.clone()));
        }
        holder.or(unmoved).or(self.unread_pod(ledger, id))
    }
}
