//! The kubelet. It forgets a pod as soon as that is force-deleted, and knows of no job.

use resource_manager::pods::{CgroupState, Mode, Sandbox};
use resource_manager::{CpuSet, Grant};

use crate::kernel::EXEMPT_NAMESPACE;
use crate::pod::{Container, Declared, Ending, Pod, State};
use crate::world::{DEVICES, Feature, POOL, PORT, VOLUMES, World, device, volume};

/// More show nothing new, and make every step slow.
const MAX_PODS: usize = 6;
const FILES: u64 = 20;

impl World {
    /// A random pod. The agent's own is left alone.
    pub fn any_pod(&mut self, keep: impl Fn(&Pod) -> bool) -> Option<usize> {
        let all: Vec<_> = (1..self.pods.len()).filter(|index| keep(&self.pods[*index])).collect();
        self.rng.choice(all)
    }

    fn known_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !pod.is_forgotten())
    }

    /// The static policy's `defaultCpuSet`. Under any other policy there is none.
    pub fn shared_pool(&self) -> CpuSet {
        if self.mode == Mode::Manage {
            return CpuSet::default();
        }
        let mut pool: CpuSet = (0..8).collect();
        for pod in self.known_pods() {
            for declared in pod.declared.iter().filter(|declared| pod.needs(declared)) {
                pool = &pool - &declared.claims.cpus;
            }
            // A container keeps its old CPUs until an update has succeeded.
            for container in
                pod.containers.iter().filter(|container| container.state != State::Stopped)
            {
                pool = &pool - &container.declared.claims.cpus;
            }
        }
        pool
    }

    /// Whether the known pods fit the node.
    fn fits(&self) -> bool {
        // As for the scheduler, a smaller size counts only once it has been applied.
        let memory = |pod: &Pod| {
            let running = pod
                .containers
                .iter()
                .filter(|container| container.state == State::Created || self.has_tasks(container));
            pod.memory().max(running.map(|container| container.declared.memory).sum())
        };
        self.known_pods().map(memory).sum::<u64>() <= self.kernel().memory
            && self.known_pods().map(Pod::cpu_count).sum::<u64>() <= 7
    }

    pub fn add_own_pod(&mut self) {
        let declared = vec![Declared { name: "agent", ..Declared::default() }];
        let pod = Pod {
            sandbox: self.sandbox(EXEMPT_NAMESPACE, "holdover".into()),
            declared,
            ..Pod::default()
        };
        self.api.apply(&pod);
        self.pods.push(pod);
        self.sync_pod(0);
        self.sync_pod(0);
    }

    pub fn sandbox(&self, namespace: &str, name: String) -> Sandbox {
        let (id, uid) = (format!("p{}", self.pods.len()), format!("u{}", self.pods.len()));
        let cgroup = Some(format!("kubepods/{uid}").into());
        Sandbox {
            id,
            uid,
            namespace: namespace.into(),
            name,
            is_static: false,
            has_pause: true,
            cgroup,
        }
    }

    pub fn add_pod(&mut self) {
        let name = format!("n{}", self.rng.u8(..6));
        let is_taken = |pod: &Pod| pod.sandbox.name == name && self.api.has(&pod.sandbox.uid);
        if self.pods.iter().any(is_taken)
            || self.pods.iter().filter(|pod| !pod.is_stopped).count() > MAX_PODS
        {
            return;
        }
        let namespace =
            if self.strikes(Feature::ExemptPods, 4) { EXEMPT_NAMESPACE } else { "default" };
        let is_static = self.strikes(Feature::StaticPods, 3);
        let sandbox = Sandbox { is_static, ..self.sandbox(namespace, name) };
        let mut pod = Pod { sandbox, created_at: self.step, ..Pod::default() };
        let is_guaranteed = !self.one_in(3);
        for name in ["init", "sidecar", "main"] {
            if name == "main" || self.strikes(Feature::InitContainers, 2) {
                pod.declared.push(self.declare(name, is_guaranteed, is_static));
            }
        }
        if self.mode == Mode::Manage && pod.claims().devices.is_empty() && self.one_in(4) {
            pod.annotations.insert("holdover/numa".into(), "single-numa-node".into());
        }
        let mut free = &self.shared_pool() & &POOL.parse().unwrap();
        let all = free.clone();
        for declared in pod.declared.iter_mut().filter(|_| self.mode != Mode::Manage) {
            let Some(cpus) = take(&free, declared.count) else { return };
            // Later containers reuse an init container's.
            free = if declared.is_init() { all.clone() } else { &free - &cpus };
            declared.claims.cpus = cpus;
        }
        (pod.most_memory, pod.most_cpus) = (pod.memory(), pod.cpu_count());
        self.pods.push(pod);
        if !self.fits() {
            return drop(self.pods.pop());
        }
        let pod = self.pods.last().unwrap();
        trace!(
            "The pod {} {} is added, static: {is_static}, {:?}",
            pod.sandbox.id,
            pod.sandbox.label(),
            pod.annotations
        );
        self.api.apply(pod);
        self.is_memory_excused |= is_static && self.has_hidden_deletion();
    }

    fn declare(&mut self, name: &'static str, is_guaranteed: bool, is_static: bool) -> Declared {
        let (mut taken, mut claims) = (Grant::default(), Grant::default());
        for pod in self.known_pods() {
            taken.add(&pod.claims());
        }
        let odds = if name == "main" { 3 } else { 8 };
        let wanted = device(self.rng.u32(..DEVICES));
        // A device plugin can offer one device several times.
        if self.one_in(odds) && (!taken.devices.contains(&wanted) || self.one_in(3)) {
            claims.devices.push(wanted);
        }
        // With more than one, two pods could each hold what the other waits for.
        if name == "main" && self.one_in(2) {
            claims.volumes.push(volume(VOLUMES[if is_static { 0 } else { self.rng.usize(..4) }]));
        }
        if self.one_in(odds) && taken.ports.is_empty() {
            claims.ports.push(PORT);
        }
        let count = Some(self.rng.usize(..4)).filter(|count| is_guaranteed && *count > 0);
        let memory = if self.one_in(odds - 1) { self.rng.choice([20, 50]).unwrap() } else { 0 };
        Declared { name, count, memory, claims }
    }

    /// Whether the kubelet has forgotten a pod that the agent may take for a live one.
    fn has_hidden_deletion(&self) -> bool {
        self.pods.iter().any(|pod| pod.is_forgotten() && pod.shown_at.is_none())
    }

    pub fn end_pod(&mut self, index: usize, mut ending: Ending) {
        let pod = &mut self.pods[index];
        if pod.sandbox.is_static && ending != Ending::Replaced {
            ending = Ending::Completed;
        }
        trace!("{} is {ending:?}", pod.sandbox.id);
        pod.had_grace |= ending == Ending::Deleted;
        pod.ending = Some(ending);
        if matches!(ending, Ending::Completed | Ending::Replaced) {
            return;
        }
        // A deletion goes for every sandbox that the pod has had.
        let uid = pod.sandbox.uid.clone();
        for pod in self.pods.iter_mut().filter(|pod| pod.sandbox.uid == uid) {
            pod.deleted_at.get_or_insert(self.step);
        }
        match ending {
            Ending::Deleted => self.api.apply(&self.pods[index]),
            _ => self.api.remove(&uid),
        }
    }

    /// Creates or starts a pod's next container. Returns whether it has.
    pub fn sync_pod(&mut self, index: usize) -> bool {
        self.run_sandbox(index);
        let pod = &self.pods[index];
        let Some(declared) = pod.next().cloned() else { return false };
        match pod
            .latest(declared.name)
            .filter(|latest| pod.containers[*latest].state == State::Created)
        {
            Some(latest) => self.start_container(index, latest),
            None => {
                let (declared, cpus) = self.resources(index, declared);
                return self.create_container(index, declared, cpus);
            }
        }
        if declared.name == "main" && declared.memory >= FILES && self.strikes(Feature::Leaks, 2) {
            let cgroup = self.pods[index].cgroup();
            self.kernel_mut().cgroups.get_mut(&cgroup).unwrap().files = FILES;
        }
        true
    }

    /// What the kubelet asks for a container now, and the cpuset with that.
    fn resources(&self, pod: usize, mut declared: Declared) -> (Declared, CpuSet) {
        if self.pods[pod].is_forgotten() {
            declared.claims.cpus = CpuSet::default();
        }
        let cpus = if declared.claims.cpus.is_empty() {
            self.shared_pool()
        } else {
            declared.claims.cpus.clone()
        };
        (declared, cpus)
    }

    /// Updates a running container if the kubelet has something new for it, or with `always`.
    pub fn reconcile(&mut self, pod: usize, index: usize, always: bool) {
        let (owner, container) = (&self.pods[pod], &self.pods[pod].containers[index]);
        let wanted = match owner.ending {
            None => owner
                .declared
                .iter()
                .find(|declared| declared.name == container.declared.name)
                .unwrap(),
            Some(Ending::ForceDeleted) if self.has(Feature::ForgottenPods) => &container.declared,
            Some(_) => return,
        };
        let (declared, cpus) = self.resources(pod, wanted.clone());
        let old = &container.declared;
        if always
            || container.has_failed_update
            || (declared.count, declared.memory, &cpus)
                != (old.count, old.memory, &container.requested)
        {
            self.update_container(pod, index, declared, cpus);
        }
    }

    /// Allocates other CPUs or memory to a pod's main container. [`Self::reconcile`] applies that.
    pub fn resize(&mut self, index: usize) {
        let mut free = &self.shared_pool() & &POOL.parse().unwrap();
        // An update does not wait for a pod that the agent takes for a live one.
        for pod in self.pods.iter().filter(|pod| {
            pod.shown_at.is_none() && (!pod.is_stopped || pod.is_on_node(&self.kernel()))
        }) {
            for declared in
                pod.containers.iter().map(|container| &container.declared).chain(&pod.declared)
            {
                free = &free - &declared.claims.cpus;
            }
        }
        // Nor does it wait for a shared container that cannot be moved.
        let may_move = self.mode == Mode::Manage || !self.has(Feature::CgroupFaults);
        let pod = &mut self.pods[index];
        let main = pod.declared.last_mut().unwrap();
        let old = main.clone();
        if main.memory > 0 && self.rng.bool() {
            main.memory = self.rng.choice([20, 50, 70]).unwrap();
        } else if main.count.is_some() && may_move {
            main.count = Some(self.rng.usize(1..4));
            if self.mode != Mode::Manage {
                let Some(cpus) = take(&(&free | &old.claims.cpus), main.count) else {
                    return *main = old;
                };
                main.claims.cpus = cpus;
            }
        }
        if !self.fits() {
            return *self.pods[index].declared.last_mut().unwrap() = old;
        }
        let pod = &mut self.pods[index];
        let main = pod.declared.last().unwrap();
        trace!(
            "{} is resized to count {:?} {:?}, memory {}",
            pod.sandbox.id, main.count, main.claims.cpus, main.memory
        );
        let has_grown = main.memory > old.memory;
        pod.most_memory = pod.most_memory.max(pod.memory());
        pod.most_cpus = pod.most_cpus.max(pod.cpu_count());
        self.api.apply(pod);
        self.is_memory_excused |= has_grown && self.has_hidden_deletion();
    }

    /// Takes a pod that is ending one step on: a container, the sandbox, and last its cgroup.
    pub fn tear_down(&mut self, index: usize, may_kill: bool) {
        let pod = &self.pods[index];
        if let Some(running) =
            pod.containers.iter().rposition(|container| container.state == State::Running)
        {
            let has_tasks = self.has_tasks(&pod.containers[running]);
            if !has_tasks || self.strikes(Feature::Leaks, 3) {
                self.stop_container(index, running);
            } else if may_kill {
                self.end_tasks(index, running);
            }
        } else if !pod.is_stopped {
            self.stop_sandbox(index);
            self.after_stop(index);
        } else if may_kill && self.kernel().state(&pod.cgroup()) != CgroupState::Populated {
            trace!("The cgroup of {} is removed", pod.sandbox.id);
            self.kernel_mut().cgroups.remove(&pod.cgroup());
            self.pods[index].has_sandbox = false;
        }
    }

    fn after_stop(&mut self, index: usize) {
        let old = &self.pods[index];
        let uid = old.sandbox.uid.clone();
        if old.sandbox.is_static || old.ending == Some(Ending::Deleted) {
            self.api.remove(&uid);
        }
        if old.ending != Some(Ending::Replaced) {
            return;
        }
        // An init container runs again, on the CPUs that the others have.
        let mut declared = old.declared.clone();
        declared.retain(|declared| !declared.is_init() || self.mode == Mode::Manage);
        let pod = Pod {
            sandbox: Sandbox { id: format!("p{}", self.pods.len()), ..old.sandbox.clone() },
            annotations: old.annotations.clone(),
            declared,
            created_at: old.created_at,
            most_memory: old.most_memory,
            most_cpus: old.most_cpus,
            ..Pod::default()
        };
        trace!("{} takes the place of {}", pod.sandbox.id, old.sandbox.id);
        if let Some(cgroup) = self.kernel_mut().cgroups.get_mut(&old.cgroup()) {
            cgroup.files = 0;
        }
        self.api.apply(&pod);
        self.pods.push(pod);
    }

    pub fn has_tasks(&self, container: &Container) -> bool {
        self.kernel().populated(&container.cgroup).is_some()
    }
}

/// The lowest `count` of `free`, if it has so many.
fn take(free: &CpuSet, count: Option<usize>) -> Option<CpuSet> {
    let count = count.unwrap_or(0);
    (free.len() >= count).then(|| free.iter().take(count).collect())
}
