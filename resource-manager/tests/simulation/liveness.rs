//! What must hold once the faults have ended: nobody waits without a cause, and in the end nothing is held.

use std::time::Duration;

use resource_manager::pods::{Call, Mode};
use resource_manager::{Cordons, CpuRequest, CpuSet, Grant, Input, Memory, Pages};

use crate::kernel::Cgroup;
use crate::pod::{Container, Ending, Pod, State};
use crate::trace::brief;
use crate::world::{Feature, POOL, VOLUMES, World};

/// Each round ends at least one workload or container, and there are far fewer.
const MAX_ROUNDS: usize = 100;

impl World {
    pub fn check_liveness(&mut self) {
        trace!("-- The faults end");
        self.features.retain(|feature| *feature == Feature::ForgottenPods);
        (self.config.pool, self.config.cordons) = (POOL.parse().unwrap(), Cordons::default());
        self.kernel_mut().writes_left = None;
        self.is_hotplug_pending = true;
        self.kernel_mut().online = (0..8).collect();
        for job in &mut self.jobs {
            job.is_suspended = false;
        }
        self.start_agent();
        self.notice_hotplug();
        self.apply(Input::Configure(self.node().into()));
        self.apply(Input::Leftover(Memory::default()));

        self.run_until_idle();
        self.check_causes();
        self.check_watches();
        self.check_cpusets();
        trace!("-- Each workload ends in its turn");
        let is_broken = |container: &Container| {
            self.kernel().populated(&container.cgroup).is_some_and(|cgroup| cgroup.is_broken)
        };
        for (pod, index) in self.containers(is_broken) {
            self.end_tasks(pod, index);
        }
        for _ in 0..MAX_ROUNDS {
            self.end_those_that_run();
            self.run_until_idle();
            let is_over = |pod: &Pod| pod.is_stopped && !pod.has_sandbox;
            if self.pods[1..].iter().all(is_over) && self.jobs.iter().all(|job| job.is_finished) {
                assert_eq!(self.journal.len(), 1, "holds are left over: {:?}", self.journal.keys());
                return self.check_cpusets();
            }
        }
        let ledger = &self.agent().ledger;
        let left = ledger.unsorted().map(|hold| (hold.id, hold.drain(), ledger.obstacles(hold.id)));
        panic!("these never finish: {:?}", Vec::from_iter(left));
    }

    /// All news is delivered, and all is tried again, until nothing more starts. No task ends.
    fn run_until_idle(&mut self) {
        loop {
            self.deliver_all();
            self.check_retries();
            let before = self.progress();
            for pod in 0..self.pods.len() {
                self.advance(pod);
            }
            for (pod, index) in self.containers(|container| container.state == State::Running) {
                self.reconcile(pod, index, false);
                self.check_safety();
            }
            for index in 0..self.jobs.len() {
                self.preflight(index);
                self.check_safety();
            }
            if self.progress() == before {
                return;
            }
        }
    }

    /// Grows with every creation, start, stop and update.
    fn progress(&self) -> (usize, [Option<u64>; 4]) {
        let progress = |pod: &Pod| {
            let states = pod.containers.iter().map(|container| container.state as usize + 1);
            states.sum::<usize>() + usize::from(pod.is_stopped)
        };
        let others = ["updated", "Input::Started", "Input::Requeue", "drained"]
            .map(|name| self.counts.get(name).copied());
        (self.pods.iter().map(progress).sum(), others)
    }

    fn advance(&mut self, index: usize) {
        if self.pods[index].ending.is_some() {
            self.tear_down(index, false);
        } else {
            self.sync_pod(index);
        }
        self.check_safety();
    }

    pub fn deliver_all(&mut self) {
        self.step += 1;
        self.pass(Duration::from_secs(6));
        self.connect();
        self.drain_backlog();
        while !self.agent().unread.is_empty() {
            self.reread();
        }
        for _ in 0..1000 {
            if self.is_watch_caught_up() {
                break;
            }
            self.follow_watch();
            self.read_claim();
        }
        assert!(self.is_watch_caught_up(), "the watch never catches up");
        while !self.kernel().wakeups.is_empty() {
            self.wake();
        }
        // A scan that was under way says nothing of what has happened since.
        for _ in 0..3 {
            self.fire_timers();
            self.scan();
            self.scan();
            self.pass(Duration::from_secs(2));
        }
        for (pod, index) in self.containers(|container| container.state != State::Stopped) {
            self.pods[pod].containers[index].has_drifted = false;
        }
        self.check_safety();
    }

    fn end_those_that_run(&mut self) {
        self.leaks.clear();
        for (pod, index) in self.containers(|container| self.has_tasks(container)) {
            let (owner, container) = (&self.pods[pod], &self.pods[pod].containers[index]);
            if owner.ending.is_some()
                || container.declared.is_init()
                || container.state == State::Stopped
            {
                self.end_tasks(pod, index);
            }
        }
        for (pod, index) in self
            .containers(|container| container.state == State::Running && !self.has_tasks(container))
        {
            self.stop_container(pod, index);
        }
        for index in 1..self.pods.len() {
            let pod = &self.pods[index];
            let is_initialising =
                pod.declared.iter().any(|declared| declared.is_init() && pod.needs(declared));
            if pod.ending.is_some() {
                self.tear_down(index, true);
            } else if pod.next().is_none() && !is_initialising {
                self.end_pod(index, Ending::ForceDeleted);
            }
        }
        // The kernel reports a cgroup's removal too, though it may have dropped the event before that.
        let is_removed =
            |id: &str| self.pods.iter().any(|pod| pod.sandbox.id == id && !pod.has_sandbox);
        let records = self.agent.iter().flat_map(|agent| agent.pods.records());
        let removed = Vec::from_iter(
            records.filter(|(_, record)| is_removed(&record.sandbox.id)).map(|(id, _)| id),
        );
        self.kernel_mut().wakeups.extend(removed);
        for index in 0..self.jobs.len() {
            let job = &self.jobs[index];
            // One that is deleted ends only by SIGKILL.
            if job.is_deleted && !job.is_killed && !job.is_finished {
                self.delete_job(index);
                self.pass(Duration::from_secs(30));
            } else if job.grant.is_some() {
                self.end_job(index);
            }
        }
    }

    /// The pods that may have resources: the wanted ones, and those that are not yet gone.
    fn holders<'a>(&'a self, but: &'a Pod) -> impl Iterator<Item = &'a Pod> {
        let others = self.pods.iter().filter(move |pod| !std::ptr::eq(*pod, but));
        others.filter(|pod| {
            !pod.is_terminating()
                || pod.is_on_node(&self.kernel())
                || (pod.has_lost_an_exit && pod.has_sandbox && pod.is_stopped)
        })
    }

    fn check_causes(&self) {
        let agent = self.agent.as_ref().unwrap();
        for pod in self.pods.iter().filter(|pod| pod.ending.is_none()) {
            let Some(next) = pod.next() else { continue };
            let mut holds =
                agent.pods.records().filter(|(_, record)| record.sandbox.id == pod.sandbox.id);
            let refusal = holds.find_map(|(id, _)| agent.pods.refusal(id));
            assert!(
                self.has_cause(pod),
                "{} waits for {} without a cause: {refusal:?}",
                pod.sandbox.id,
                brief(&next.claims)
            );
        }
        let is_idle = self.holders(&self.pods[0]).next().is_none()
            && self.leaks.is_empty()
            && self.jobs.iter().all(|job| job.grant.is_none());
        assert!(
            !is_idle || !self.jobs.iter().any(|job| job.is_waiting()),
            "a job waits on an idle node"
        );
    }

    /// The agent would learn from the kernel of each running container's exit.
    fn check_watches(&self) {
        let runs = |container: &Container| container.state == State::Running;
        for (pod, index) in self.containers(runs) {
            let Container { id, cgroup, .. } = &self.pods[pod].containers[index];
            let is_watched = self.kernel().populated(cgroup).is_none_or(Cgroup::is_watched);
            assert!(is_watched, "nothing watches {id}");
        }
    }

    /// The kubelet's own retries are slow, so it is told as soon as a pod has nothing left in its way.
    fn check_retries(&self) {
        let agent = self.agent.as_ref().unwrap();
        for pod in self.pods.iter().filter(|pod| pod.awaits_retry && pod.ending.is_none()) {
            let mut holds =
                agent.pods.records().filter(|(_, record)| record.sandbox.id == pod.sandbox.id);
            let waits = holds.any(|(id, _)| {
                !agent.ledger.obstacles(id).is_empty()
                    || agent.pods.granted_conflict(&agent.ledger, id).is_some()
            });
            assert!(waits, "{} can start, and the kubelet was not told", pod.sandbox.id);
        }
    }

    /// Whether a rule lets the agent keep a pod's next container waiting.
    fn has_cause(&self, pod: &Pod) -> bool {
        // A pod is granted all that its refused containers claim, or nothing.
        let wanted = &pod.claims();
        let overlaps = |theirs: &Grant| wanted.without(theirs) != *wanted;
        let is_in_the_way = |other: &Pod| {
            let mut theirs = other.claims();
            for container in &other.containers {
                theirs.cpus = &theirs.cpus | &container.declared.claims.cpus;
                // A deleted pod's shared pool can have the size of its request, and is then kept for it.
                if other.is_terminating()
                    && container.declared.count == Some(container.recorded.len())
                {
                    theirs.cpus = &theirs.cpus | &container.recorded;
                }
                if let Some(cgroup) = self.kernel().populated(&container.cgroup) {
                    theirs.cpus = &theirs.cpus | &cgroup.owned;
                }
            }
            let is_namesake = other.sandbox.label() == pod.sandbox.label();
            theirs.volumes.retain(|volume| volume.path != VOLUMES[2] || is_namesake);
            if !other.is_terminating() {
                theirs.volumes.retain(|volume| volume.path == VOLUMES[3]);
                (theirs.devices, theirs.ports) = (Vec::new(), Vec::new());
            }
            overlaps(&theirs)
        };
        let jobs = || self.jobs.iter().filter(|job| !job.is_finished);
        let has_broken = self.kernel().cgroups.values().any(|cgroup| cgroup.is_broken);
        let of_pod = |pod: &Pod| {
            let left = pod
                .containers
                .iter()
                .filter(|container| container.state == State::Stopped && self.has_tasks(container));
            // A container that starts late has a hold of its own, beside the one that counts the pod's files.
            let files = if pod.is_terminating() && pod.ungated_at.is_some() {
                pod.files(&self.kernel())
            } else {
                0
            };
            pod.most_memory + files + left.map(|container| container.declared.memory).sum::<u64>()
        };
        let memory = self.holders(pod).chain([pod]).map(of_pod).sum::<u64>()
            + jobs().map(|job| job.request.memory.of(Pages::Normal)).sum::<u64>();
        let capacity = self.kernel().memory;
        // One that came and went while the agent was down is in no hold, so what it has open is in use.
        let blocks_a_device = |container: &Container| {
            container.is_ungated
                && container.state == State::Stopped
                && self.has_tasks(container)
                && !container.declared.claims.devices.is_empty()
        };
        self.holders(pod).any(is_in_the_way)
            || jobs().any(|job| job.grant.as_ref().is_some_and(overlaps))
            || self.leaks.iter().any(|leak| wanted.devices.contains(&leak.device))
            || pod.containers.iter().any(blocks_a_device)
            || (!wanted.volumes.is_empty() && self.has_unreadable_container())
            || (pod.memory() > 0 && memory > capacity)
            || (has_broken && (pod.cpu_count() > 0 || jobs().any(|job| job.is_waiting())))
            || (pod.cpu_count() > 0 && self.lacks_cpus(pod))
    }

    /// Whether the runtime has stopped a container, which still has tasks, before its volumes were read.
    fn has_unreadable_container(&self) -> bool {
        let mut known = self
            .journal
            .values()
            .flat_map(|(_, record)| record)
            .flat_map(|record| &record.containers);
        known.any(|known| {
            let is_it = |container: &Container| {
                container.id == known.id
                    && container.state == State::Stopped
                    && self.has_tasks(container)
            };
            known.unread && !self.containers(is_it).is_empty()
        })
    }

    /// In `manage` mode, whether others have, or are ahead for, the CPUs that a pod needs.
    fn lacks_cpus(&self, pod: &Pod) -> bool {
        let of_pod = |pod: &Pod| {
            let kernel = self.kernel();
            let stopped = pod
                .containers
                .iter()
                .filter(|container| container.state == State::Stopped || pod.is_terminating());
            let kept: usize = stopped
                .filter_map(|container| Some(kernel.populated(&container.cgroup)?.owned.len()))
                .sum();
            let running =
                pod.containers.iter().filter(|container| container.state == State::Running);
            let unresized: usize = running.filter_map(|container| container.declared.count).sum();
            // A container with no task is kept until the runtime, or its sandbox's cgroup, shows that none will come.
            let unstarted = pod.containers.iter().filter(|container| match container.state {
                State::Stopped => !kernel.cgroups.contains_key(&container.cgroup),
                _ => kernel.populated(&container.cgroup).is_none(),
            });
            let unstarted: usize = unstarted.filter_map(|container| container.declared.count).sum();
            // An init container's CPUs can be apart from those of the containers after it.
            let is_initialising =
                pod.declared.iter().any(|declared| declared.is_init() && pod.needs(declared));
            let all: usize = pod.declared.iter().filter_map(|declared| declared.count).sum();
            let most =
                unresized.max(if is_initialising { all } else { 0 }).max(pod.most_cpus as usize);
            // Until the agent is told that it has ended, it keeps all.
            let is_known_to_end = pod.is_terminating() && pod.shown_at.or(pod.deleted_at).is_some();
            kept + if is_known_to_end { unstarted } else { most }
        };
        let of_jobs =
            self.jobs.iter().filter(|job| !job.is_finished).map(|job| match job.request.cpus {
                // Those that are ahead can be ahead for any.
                CpuRequest::Count(_) if job.grant.is_none() => 7,
                CpuRequest::Count(count) => count.get(),
                _ => 0,
            });
        let others: usize = self.holders(pod).map(of_pod).chain(of_jobs).sum();
        let has_policy = |pod: &Pod| {
            let has_init = pod.declared.iter().any(|declared| declared.is_init());
            !pod.annotations.is_empty()
                && (pod.next().is_some() || pod.ungated_at.is_some() || has_init)
        };
        let is_choosy = has_policy(pod) || self.holders(pod).any(has_policy);
        self.mode == Mode::Manage && (others + of_pod(pod) > 7 || is_choosy)
    }

    /// Shared containers have got their CPUs back, and the runtime would write what the cgroups have.
    fn check_cpusets(&mut self) {
        // The next reply of any kind brings the runtime's records up to date.
        self.notify(Call::StopContainer(String::new()));
        self.check_safety();
        let (held, kernel) = (self.agent().ledger.held_cpus(), self.kernel());
        for pod in &self.pods {
            for container in
                pod.containers.iter().filter(|container| container.state == State::Running)
            {
                let Some(cgroup) =
                    kernel.populated(&container.cgroup).filter(|cgroup| !cgroup.is_broken)
                else {
                    continue;
                };
                let or_all = |cpus: &CpuSet| {
                    if cpus.is_empty() { kernel.online.clone() } else { cpus.clone() }
                };
                let (id, cpus, recorded) =
                    (&container.id, kernel.effective_cpus(cgroup), or_all(&container.recorded));
                let due = if cgroup.owned.is_empty() {
                    &container.due - &held
                } else {
                    cgroup.owned.clone()
                };
                // A deleted pod's shared pool can have the size of its request, and is then kept for it.
                let is_kept = pod.is_terminating() && cpus.is_subset(&held);
                assert!(
                    is_kept || due.is_subset(&cpus),
                    "{id} is on CPUs {cpus}, and should have {due}"
                );
                let is_right = if self.mode == Mode::Manage {
                    recorded == cpus
                } else {
                    cpus.is_subset(&recorded)
                };
                assert!(
                    is_right || self.is_crio,
                    "{id} is on CPUs {cpus}, and the runtime has {recorded} on record"
                );
            }
        }
    }
}
