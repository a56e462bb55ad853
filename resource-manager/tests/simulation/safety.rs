//! What must hold after every step. It is judged by what the kernel shows, and never by the ledger's word.
//!
//! Each excuse is one that `docs/kubernetes.md` lists as not guaranteed.

use std::collections::BTreeMap;

use resource_manager::pods::Mode;
use resource_manager::{Change, CpuSet, Device, Effect, Grant, Hold, HoldId, Pages};

use crate::pod::{Container, Pod};
use crate::trace::brief;
use crate::world::{VOLUMES, World};

/// A container or a job that has tasks.
struct User<'a> {
    pod: Option<(&'a Pod, &'a Container)>,
    job: Option<HoldId>,
    asked_at: u32,
    /// Where its tasks may run.
    cpus: CpuSet,
    /// The CPUs that it has been promised for itself.
    owned: CpuSet,
    /// Its devices, volumes and ports.
    claims: &'a Grant,
    /// Its cpuset has changed, and the agent has yet to hear of that or cannot undo it.
    is_astray: bool,
}

impl User<'_> {
    fn name(&self) -> String {
        self.pod.map_or(format!("the job {:?}", self.job.unwrap_or(HoldId(0))), |(_, container)| {
            container.id.clone()
        })
    }

    /// Whether it took something without the gate, at a time when `other` may have had that.
    fn came_ungated(&self, other: &Self) -> bool {
        self.pod.is_some_and(|(pod, _)| pod.ungated_at.is_some_and(|at| at >= other.asked_at))
    }
}

impl World {
    fn users(&self) -> Vec<User<'_>> {
        let (kernel, mut users) = (self.kernel(), Vec::new());
        for pod in self.pods.iter().filter(|pod| !pod.is_abandoned) {
            for container in &pod.containers {
                let Some(cgroup) = kernel.populated(&container.cgroup) else { continue };
                users.push(User {
                    pod: Some((pod, container)),
                    job: None,
                    asked_at: pod.asked_at.unwrap(),
                    cpus: kernel.effective_cpus(cgroup),
                    owned: &cgroup.owned & &kernel.online,
                    claims: &container.declared.claims,
                    is_astray: container.is_unchecked || container.has_drifted,
                });
            }
        }
        for job in self.jobs.iter().filter(|job| !job.is_abandoned) {
            let Some(claims) = &job.grant else { continue };
            let (cpus, owned) = (&job.cpus & &kernel.online, &claims.cpus & &kernel.online);
            users.push(User {
                pod: None,
                job: Some(job.id),
                asked_at: job.asked_at,
                cpus,
                owned,
                claims,
                is_astray: false,
            });
        }
        users
    }

    pub fn check_safety(&mut self) {
        self.catch_up();
        let users = self.users();
        for (index, one) in users.iter().enumerate() {
            self.check_journal(one);
            for other in &users[..index] {
                let is_same_pod =
                    one.pod.zip(other.pod).is_some_and(|(a, b)| std::ptr::eq(a.0, b.0));
                if self.mode != Mode::Observe && !is_same_pod {
                    self.check_cpus(one, other);
                    self.check_cpus(other, one);
                    self.check_claims(one, other);
                }
            }
        }
        self.check_memory();
    }

    fn check_cpus(&self, owner: &User<'_>, other: &User<'_>) {
        if !owner.owned.intersects(&other.cpus)
            || owner.is_astray
            || other.is_astray
            || self.is_hotplug_pending
        {
            return;
        }
        // The kubelet's choice cannot be undone, nor can a cgroup that refuses writes be moved.
        let is_fixed = match other.pod {
            Some((_, container)) if self.kernel().cgroups[&container.cgroup].is_broken => true,
            Some((_, container)) => {
                let looks_exclusive = container.declared.count == Some(container.recorded.len());
                self.mode == Mode::Guard && (container.is_exclusive || looks_exclusive)
            }
            None => self.mode == Mode::Guard && !other.owned.is_empty(),
        };
        // Nor can it be kept off a CPU that comes back online.
        let is_broken = other
            .pod
            .is_some_and(|(_, container)| self.kernel().cgroups[&container.cgroup].is_broken);
        assert!(
            is_fixed && (owner.came_ungated(other) || other.came_ungated(owner))
                || is_broken && self.has_lost_a_cpu,
            "{} has CPUs {} to itself, and {} runs on {}",
            owner.name(),
            owner.owned,
            other.name(),
            other.cpus
        );
    }

    fn check_claims(&self, one: &User<'_>, other: &User<'_>) {
        if one.came_ungated(other) || other.came_ungated(one) {
            return;
        }
        let (ours, theirs) = (one.claims, other.claims);
        let devices = ours.devices.iter().filter(|device| theirs.devices.contains(device));
        let volumes = ours.volumes.iter().filter(|volume| theirs.volumes.contains(volume));
        let ports = ours.ports.iter().filter(|port| theirs.ports.contains(port));
        let paths = devices.map(|device| &*device.path).chain(volumes.map(|volume| &*volume.path));
        for path in paths.chain(ports.map(|_| "the port")) {
            let may_share = one.pod.zip(other.pod).is_some_and(|((a, _), (b, _))| {
                path != VOLUMES[3]
                    && a.sandbox.uid != b.sandbox.uid
                    && !self.must_wait(a, b, path)
                    && !self.must_wait(b, a, path)
            });
            assert!(may_share, "{} and {} both have {path}", one.name(), other.name());
        }
    }

    /// Whether the agent can know that `old` was terminating before `new` came, and no rule lets them share.
    fn must_wait(&self, new: &Pod, old: &Pod, path: &str) -> bool {
        let is_before = |at: Option<u32>| at.is_some_and(|at| at < new.created_at);
        let is_known =
            is_before(old.shown_at) || (is_before(old.deleted_at) && !new.sandbox.is_static);
        let has_it = |pod: &Pod| {
            let Grant { devices, volumes, .. } = pod.claims();
            devices.iter().any(|device| device.path == path)
                || volumes.iter().any(|volume| volume.path == path)
        };
        let mut others = self
            .pods
            .iter()
            .filter(|pod| ![&old.sandbox.id, &new.sandbox.id].contains(&&pod.sandbox.id));
        let is_orderly = old.had_grace || old.is_stopped;
        let is_shared = path == VOLUMES[2] || (is_orderly && others.any(has_it));
        is_known && (!is_shared || new.sandbox.label() == old.sandbox.label())
    }

    /// Whatever is in use is stored as held, so that it stays so if the agent dies now.
    fn check_journal(&self, user: &User<'_>) {
        let mut used =
            Grant { cpus: user.owned.clone(), memory: Default::default(), ..user.claims.clone() };
        let mut holds = self.journal.values();
        let stored = match user.pod {
            _ if user.is_astray => return,
            None => holds.find(|(hold, _)| Some(hold.id) == user.job),
            Some((_, container)) => holds.find(|(_, record)| {
                let mut known = record.iter().flat_map(|record| &record.containers);
                known.find(|known| known.id == container.id).is_some_and(|known| {
                    used.volumes.retain(|_| !known.unread);
                    true
                })
            }),
        };
        let lost =
            used.without(stored.and_then(|(hold, _)| hold.grant()).unwrap_or(&Grant::default()));
        assert!(
            lost.is_empty(),
            "{} is on {}, which is not held for it",
            user.name(),
            brief(&lost)
        );
    }

    /// The kubelet counts a pod out as soon as it ends or shrinks. Until the watch shows that, its sums are trusted.
    pub fn excuse_stale_memory(&mut self) {
        let live = self.agent().ledger.granted().filter(|hold| hold.is_live_pod());
        let counted: u64 =
            live.filter_map(|hold| Some(hold.grant()?.memory.of(Pages::Normal))).sum();
        self.is_memory_excused |= counted > self.kernel.borrow().memory;
    }

    fn check_memory(&self) {
        if self.is_memory_excused {
            return;
        }
        let kernel = self.kernel();
        let of_pod = |pod: &Pod| {
            let of_container = |declared: &crate::pod::Declared| {
                let container = &pod.containers[pod.latest(declared.name)?];
                kernel.populated(&container.cgroup)?;
                Some(container.declared.memory.min(declared.memory))
            };
            let running =
                pod.declared.iter().filter(|declared| pod.needs(declared)).filter_map(of_container);
            running.sum::<u64>().max(pod.files(&kernel))
        };
        let of_jobs =
            self.jobs.iter().filter_map(|job| Some(job.grant.as_ref()?.memory.of(Pages::Normal)));
        // A pod's sandboxes have one cgroup, and so one limit.
        let mut by_cgroup = BTreeMap::<_, u64>::new();
        for pod in &self.pods {
            let most = by_cgroup.entry(&pod.sandbox.uid).or_default();
            *most = of_pod(pod).max(*most);
        }
        let used: u64 = by_cgroup.into_values().chain(of_jobs).sum();
        assert!(used <= kernel.memory, "{used} of {} bytes of memory are in use", kernel.memory);
    }

    /// No pod that is still wanted is drained, and so refused for good.
    pub fn check_effect(&self, effect: &Effect) {
        let Effect::Changed(id, Change::Draining(_)) = effect else { return };
        let Some(record) = self.agent.as_ref().unwrap().pods.record(*id) else { return };
        let pod = self.pods.iter().find(|pod| pod.sandbox.id == record.sandbox.id).unwrap();
        assert!(pod.is_terminating(), "{} is drained while it is wanted", pod.sandbox.id);
    }

    /// A container that the gate has admitted has the CPUs that it asks for, no device that has leaked,
    /// and no volume that another writer has taken without the gate.
    pub fn check_admission(&self, index: usize, container: usize) {
        let pod = &self.pods[index];
        let Container { id, declared, recorded, is_exclusive, is_ungated, .. } =
            &pod.containers[container];
        if *is_ungated || pod.is_terminating() {
            return;
        }
        assert_eq!(
            is_exclusive.then(|| recorded.len()),
            declared.count,
            "the exclusive CPUs of {id}"
        );
        for device in self.closed_to(pod) {
            assert!(!declared.claims.devices.contains(device), "{id} gets a fenced device");
        }
        let has_one_writer =
            |claims: &Grant| claims.volumes.iter().any(|volume| volume.path == VOLUMES[3]);
        let mut earlier = pod.containers[..container].iter();
        if has_one_writer(&declared.claims)
            && !earlier.any(|other| has_one_writer(&other.declared.claims))
        {
            let is_other =
                |user: &User<'_>| user.pod.is_some_and(|(other, _)| !std::ptr::eq(other, pod));
            for user in self.users().iter().filter(|user| is_other(user) && !user.is_astray) {
                assert!(
                    !has_one_writer(user.claims),
                    "{id} gets the volume that {} writes",
                    user.name()
                );
            }
        }
        for device in declared.claims.devices.iter().filter(|_| pod.ungated_at.is_none()) {
            // A device that a live pod has is not scanned.
            let has_it =
                |other: &Pod| other.asked_at.is_some() && other.claims().devices.contains(device);
            let users: Vec<_> = (0..self.pods.len())
                .filter(|other| *other != index && has_it(&self.pods[*other]))
                .collect();
            let leak = self.leak_before(device, pod.asked_at.unwrap());
            assert!(
                leak.is_none_or(|by| users.iter().any(|user| Some(*user) != by)),
                "{id} gets {}, which is open",
                device.path
            );
        }
    }

    /// A container that the supervisor lets through on `cpus` is on nobody's own, and unless it is exempt it claims nothing.
    pub fn check_passed(&self, pod: usize, container: &Container, cpus: &CpuSet) {
        let claims = &container.declared.claims;
        assert!(
            !self.is_gated(pod) || claims.is_empty(),
            "{} passes with {}",
            container.id,
            brief(claims)
        );
        let online = self.kernel().online.clone();
        let cpus = if cpus.is_empty() { &online } else { cpus };
        let looks_exclusive =
            self.mode == Mode::Guard && container.declared.count == Some(container.recorded.len());
        let held =
            self.journal.values().fold(CpuSet::default(), |held, (hold, _)| &held | &hold.cpus());
        if self.mode == Mode::Observe || looks_exclusive || online.is_subset(&held) {
            return;
        }
        for user in self.users().iter().filter(|user| !user.is_astray) {
            assert!(
                !user.owned.intersects(cpus),
                "{} passes on the CPUs of {}",
                container.id,
                user.name()
            );
        }
    }

    pub fn check_job_start(&self, index: usize) {
        let job = &self.jobs[index];
        for device in &job.grant.as_ref().unwrap().devices {
            assert!(
                self.leak_before(device, job.asked_at).is_none(),
                "the job {:?} gets {}, which is open",
                job.id,
                device.path
            );
        }
    }

    /// The pod, if it was one, that had leaked a device by this step.
    fn leak_before(&self, device: &Device, step: u32) -> Option<Option<usize>> {
        self.leaks.iter().find(|leak| leak.device == *device && leak.at < step).map(|leak| leak.pod)
    }

    /// An operator takes a draining hold's resources, and with them every promise about it.
    pub fn abandon(&mut self) {
        let Some(agent) = &self.agent else { return };
        let draining: Vec<_> = agent
            .ledger
            .unsorted()
            .filter(|hold| hold.drain().is_some())
            .map(|hold: &Hold| hold.id)
            .collect();
        let Some(id) = self.rng.choice(draining) else { return };
        trace!("{id:?} is abandoned");
        let sandbox = agent.pods.record(id).map(|record| &record.sandbox.id);
        for pod in self.pods.iter_mut().filter(|pod| Some(&pod.sandbox.id) == sandbox) {
            pod.is_abandoned = true;
        }
        for job in self.jobs.iter_mut().filter(|job| job.id == id) {
            job.is_abandoned = true;
        }
        self.is_memory_excused = true;
        self.apply(resource_manager::Input::Abandon(id));
    }
}
