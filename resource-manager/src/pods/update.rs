//! `UpdateContainer`: the kubelet has new CPUs for a container, or resizes it. It retries a refused update.

use super::request::Requested;
use super::{
    ContainerSpec, Cpus, Engine, Host, Mode, PodManager, Refusal, Reply, Resources, Response,
    Warning,
};
use crate::{CpuSet, Hold, HoldId, Ledger, Obstacle};

pub fn update(engine: &mut impl Engine, spec: ContainerSpec, limits: (u64, u64)) -> Response {
    // The kubelet also updates containers that have just exited.
    let Some(id) = engine.step(|pods, _| pods.pods.owner(&spec.id)) else {
        return Response::Admit(Reply::default());
    };
    // It counts for the larger limit until its CPUs are decided too.
    let (before, after) = limits;
    let most = before.max(after);
    if let Err(refusal) =
        engine.step(|pods, ledger| pods.grow_memory(ledger, id, &spec, before, most))
    {
        return Response::Refuse(id, refusal);
    }
    let response = update_cpus(engine, id, spec.clone());
    let limit = if matches!(response, Response::Admit(_)) { after } else { before };
    engine.step(|pods, ledger| pods.set_limit(ledger, id, &spec.id, most, limit));
    response
}

fn update_cpus(engine: &mut impl Engine, id: HoldId, mut spec: ContainerSpec) -> Response {
    // An update asks only for what changes.
    spec.keep_only_cpus();
    if engine.step(|pods, _| pods.mode) == Mode::Manage && spec.cpus.recorded().is_empty() {
        let before = engine.step(|pods, ledger| pods.begin_resize(ledger, id, &mut spec));
        return engine.step(|pods, ledger| pods.finish_resize(ledger, id, &spec, before));
    }
    if spec.cpus.recorded().is_empty() {
        return Response::Admit(Reply::default());
    }
    let requested = engine.step(|pods, ledger| pods.begin_update(ledger, id, &mut spec));
    let job = engine.job_in_the_way(id, spec.needs().cpus);
    engine.step(|pods, ledger| pods.finish_update(ledger, &requested, &spec, job))
}

/// The kubelet has chosen the container's CPUs.
impl<H: Host> PodManager<H> {
    fn begin_update(&mut self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) -> Requested {
        // Once the kubelet has forgotten a pod, it can take the pod's containers for shared ones.
        if let Some(own) = self.kept_cpus(ledger, id, &spec.id)
            && (own == spec.cpus.recorded() || self.is_gated(&spec.sandbox))
        {
            spec.cpus = Cpus::Own(own.clone());
        }
        self.on_kubelet_assigned(ledger, id, spec.cpus.recorded());

        // Only a holdover or a job is waited for. A kubelet that has lost its state can swap two live pods'
        // CPUs, and each would wait for the other.
        let cpus = spec.needs().cpus;
        let is_in_the_way = |hold: &Hold| !hold.is_live_pod() && hold.cpus().intersects(&cpus);
        let is_gated = ledger.resource_holders().any(is_in_the_way) && self.is_gated(&spec.sandbox);
        let (request, _) = self.request_for(ledger, id, spec);
        if is_gated {
            self.assign(id, spec, request);
        } else {
            self.occupy(ledger, id, request);
            self.register(id, spec);
        }
        self.drop_assignment(ledger, id, &spec.name);
        Requested { id, is_gated, is_managed: false, refusal: None }
    }

    fn finish_update(
        &mut self,
        ledger: &Ledger,
        requested: &Requested,
        spec: &ContainerSpec,
        job: Option<Obstacle>,
    ) -> Response {
        let id = requested.id;
        let in_the_way = self.pod_on(ledger, id, &spec.needs().cpus).or(job);
        if requested.is_gated {
            let obstacles = match ledger.hold(id) {
                Some(hold) if hold.has(&spec.needs()) => in_the_way.map(|obstacle| vec![obstacle]),
                Some(hold) if hold.is_live_pod() => Some(ledger.obstacles(id).to_vec()),
                _ => return Response::Refuse(id, Refusal::Terminating),
            };
            if let Some(obstacles) = obstacles {
                return self.refuse(ledger, id, Refusal::Obstacles(obstacles));
            }
            self.register(id, spec);
        }
        let adjustment = match self.kept_cpus(ledger, id, &spec.id) {
            Some(own) if self.is_gated(&spec.sandbox) => Some(Resources::cpus(own.clone())),
            _ => self.narrowed_resources(ledger, id, &spec.id),
        };
        Response::Admit(Reply { adjustment, updates: self.take_updates(ledger, &spec.id) })
    }
}

/// The agent chooses the container's CPUs, and their number may change.
impl<H: Host> PodManager<H> {
    /// Returns how many exclusive CPUs the container asked for until now.
    fn begin_resize(&mut self, ledger: &Ledger, id: HoldId, spec: &mut ContainerSpec) -> usize {
        self.keep_or_share(ledger, id, spec);
        self.keep_cpus(ledger, id, spec);
        self.register(id, spec);
        let mut all = ledger.hold(id).into_iter().flat_map(|hold| &hold.request.assignments);
        all.find(|known| known.name == spec.name).map_or(0, |known| known.count)
    }

    fn finish_resize(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        spec: &ContainerSpec,
        before: usize,
    ) -> Response {
        let own = self.own_cpus(id, &spec.id);
        if let (Some(hold), Some(count)) = (ledger.hold(id), spec.exclusive_cpus)
            && count != before
            && count != own.len()
            && self.is_gated(&spec.sandbox)
        {
            return Response::Refuse(id, self.cancel_resize(ledger, hold, spec, before, &own));
        }
        let mut adjustment = self.exclusive_resources(id, &spec.id);
        // Never narrower: the kernel would move the container's pages while the runtime waits.
        if let Some(resources) = &mut adjustment
            && !spec.mems.is_empty()
            && ledger.hold(id).is_some_and(|hold| hold.request.policy.has_local_memory())
        {
            resources.mems = &ledger.node().topology.nodes_of(&resources.cpus) | &spec.mems;
        }
        // An update that names no CPUs has the runtime apply those on its record, which may be old.
        let adjustment = adjustment.or_else(|| self.shared_resources(ledger, id, &spec.id));
        Response::Admit(Reply { adjustment, updates: self.take_updates(ledger, &spec.id) })
    }

    /// A resize keeps no place in the queue, because nothing would tell if it were called off.
    fn cancel_resize(
        &mut self,
        ledger: &Ledger,
        hold: &Hold,
        spec: &ContainerSpec,
        before: usize,
        own: &CpuSet,
    ) -> Refusal {
        let obstacles = ledger.obstacles(hold.id).to_vec();
        let refusal =
            Refusal::Resize { container: spec.name.clone(), cpus: spec.exclusive_cpus, obstacles };
        self.amend_cpus(hold, |assignment| {
            if assignment.name == spec.name {
                assignment.count = before;
                assignment.cpus.clone_from(own);
            }
        });
        self.warn(hold.id, Warning::Resize(refusal.clone()));
        refusal
    }
}
