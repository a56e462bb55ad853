//! In `manage` mode, keeps each exclusive container on its part's CPUs.
//!
//! A container's record changes only after the kernel has confirmed its move, and its old CPUs are
//! given back only after that.

use std::time::Duration;

use resource_manager::{CpuAssignment, CpuSet, Hold, HoldId, Input, Ledger};
use tracing::warn;

use super::drain::idle;
use super::plan::seat_of;
use super::{Cpus, Occasion, Pin, Pods, Sighting};
use crate::kubernetes::apiserver::Reason;
use crate::linux::partition::{self, Partition};
use crate::linux::{self, is_gone, memory, now, quota};

/// systemd puts a unit's cpuset and quota back as they were when it reloads, and no event tells of that.
const AUDIT: Duration = Duration::from_secs(5);

impl Pods {
    /// Moves the containers whose parts have changed under them, and yields what nothing needs.
    pub(super) fn follow_parts(&mut self, ledger: &Ledger) {
        let holds = ledger.resource_holders().filter(|hold| self.has(hold.id));
        let holds: Vec<_> =
            holds.filter(|it| it.grant().is_some_and(|it| !it.cpus.is_empty())).collect();
        self.audit = (!holds.is_empty()).then(|| self.audit.unwrap_or(now() + AUDIT));
        for hold in holds {
            if self.follow_hotplug(ledger, hold) || !hold.is_live_pod() {
                continue;
            }
            let containers = self.record(hold.id).into_iter().flat_map(|it| &it.containers);
            let astray = containers.filter(|it| {
                !it.promised
                    && seat_of(hold, &it.name).is_some_and(|seat| it.cpus.own() != Some(seat))
            });
            for container in astray.map(|it| it.id.clone()).collect::<Vec<_>>() {
                self.pin(ledger, hold, &container);
            }
            let Some(pod) = self.pods.get(&hold.id) else { continue };
            let spare = &idle(hold, pod) - &CpuAssignment::cpus_of(&hold.request.assignments);
            // What the kubelet has assigned is kept for a container that is about to be created.
            let spare = pod.asks.values().fold(spare, |spare, ask| &spare - &ask.cpus);
            self.inputs.extend((!spare.is_empty()).then_some(Input::ReleaseCpus(hold.id, spare)));
        }
    }

    /// A part that has lost CPUs asks for others, until its own return. Returns whether any part changes.
    fn follow_hotplug(&mut self, ledger: &Ledger, hold: &Hold) -> bool {
        let (online, parts) = (ledger.node().topology.online(), &hold.request.assignments);
        if CpuAssignment::cpus_of(parts).is_subset(online)
            && parts.iter().all(CpuAssignment::is_allocated)
        {
            return false;
        }
        let containers = self.record(hold.id).into_iter().flat_map(|it| &it.containers);
        let owners: Vec<_> = containers
            .filter_map(|it| Some((it.id.clone(), it.name.clone(), it.cpus.own()?.clone())))
            .collect();
        // The kernel would put one that has none left on everybody else's.
        for (container, _, own) in owners.iter().filter(|(.., own)| !own.intersects(online)) {
            if self.unseat(ledger, hold.id, container)
                && let Some(known) = self.container_mut(hold.id, container)
            {
                known.cpus = Cpus::Shared {
                    requested: CpuSet::default(),
                    recorded: own.clone(),
                    trimmed: true,
                };
            }
        }
        self.amend(hold, |part| {
            let back = owners.iter().find(|(_, name, own)| {
                *name == part.name && own.len() == part.count && own.is_subset(online)
            });
            part.cpus = back
                .filter(|_| !part.is_allocated())
                .map_or(&part.cpus & online, |it| it.2.clone());
        })
    }

    /// Puts right whatever has changed the containers' cgroups behind the agent's back.
    pub(super) fn read_back(&mut self, ledger: &Ledger) {
        let started = self.containers().filter(|(_, it)| !it.promised).map(|(_, it)| it.id.clone());
        started.collect::<Vec<_>>().iter().for_each(|container| self.updated(ledger, container));
    }

    /// Gives its part's CPUs to a container that cannot be refused, if they are ready.
    pub(super) fn seat_at_once(&mut self, ledger: &Ledger, id: HoldId, sighting: &Sighting) {
        let seat = ledger.hold(id).and_then(|hold| seat_of(hold, &sighting.name));
        if let Some(seat) =
            seat.filter(|seat| self.lodgers(ledger, seat).iter().all(|it| it.0 == id))
        {
            self.container_mut(id, &sighting.id)
                .into_iter()
                .for_each(|it| it.cpus = Cpus::Own(seat.clone()));
        }
    }

    /// Makes the kernel show a started container on its part's CPUs, alone and unthrottled.
    pub(super) fn pin(&mut self, ledger: &Ledger, hold: &Hold, container: &str) {
        let Some(found) = self.container(hold.id, container).filter(|it| !it.promised).cloned()
        else {
            return;
        };
        let seat =
            seat_of(hold, &found.name).filter(|it| it.is_subset(ledger.node().topology.online()));
        let (Some(seat), Some(cgroup)) = (seat, self.cgroup(&found)) else {
            return;
        };
        let moves = found.cpus.own() != Some(seat);
        if moves && self.lodgers(ledger, seat).iter().any(|(id, _)| *id != hold.id) {
            return;
        }
        let pinned = match cgroup.cpus() {
            Ok(now) if now == *seat => Ok(()),
            _ => partition::undo(&cgroup).and_then(|()| cgroup.pin(seat)),
        };
        if let Err(error) = pinned.and_then(|()| cgroup.lift_quota()) {
            return self.failed(hold.id, &error);
        }
        if found.cpus.own().is_none() && hold.request.policy.has_local_memory() {
            self.warn(
                hold.id,
                Reason::Weakened,
                format!(
                    "{} got its CPUs after its start, so its memory is not bound to them",
                    found.name
                ),
            );
        }
        let (kind, lack) = self.site.partitions.resolve(hold.request.policy.partition);
        if moves || (kind != Partition::None && !found.partitioned) {
            if let Some(known) = self.container_mut(hold.id, container) {
                known.cpus = Cpus::Own(seat.clone());
                known.partitioned |= kind != Partition::None;
            }
            if let Some(pod) = self.pods.get_mut(&hold.id) {
                pod.unrecorded.extend(moves.then_some(found.id));
            }
        }
        self.unthrottle(hold);
        if let Err(error) = partition::make(&cgroup, seat, kind) {
            self.failed(hold.id, &error);
        }
        lack.into_iter().for_each(|lack| self.warn(hold.id, Reason::Weakened, lack));
    }

    /// Returns whether a container that has no task left keeps its CPUs from nobody.
    pub(super) fn undo_partition(&mut self, id: HoldId, container: &str) -> bool {
        let cgroup = self
            .container(id, container)
            .filter(|it| it.partitioned)
            .and_then(|it| self.cgroup(it));
        let undone =
            cgroup.map_or(Ok(()), |it| partition::undo_removed(&it, &self.own_cpus(id, container)));
        undone.inspect_err(|error| self.failed(id, error)).is_ok()
    }

    fn failed(&mut self, id: HoldId, error: &linux::Error) {
        if !is_gone(&error.source) {
            self.warn(id, Reason::Weakened, error.to_string());
        }
    }

    /// The pod's own quota would throttle its containers too. The kubelet writes it again at a resize.
    pub(super) fn unthrottle(&self, hold: &Hold) {
        let path = self.record(hold.id).and_then(|it| it.sandbox.cgroup.clone());
        if let Some(path) = path.filter(|_| !hold.request.assignments.is_empty())
            && let Err(error) =
                quota::lift(&linux::cgroups::Cgroup::at(self.hierarchy.clone(), path))
        {
            warn!("{error}");
        }
    }

    /// Moves a container that no longer wants CPUs of its own to the shared ones. Returns whether it has moved.
    pub(super) fn unseat(&mut self, ledger: &Ledger, id: HoldId, container: &str) -> bool {
        let Some(cgroup) = self.container(id, container).and_then(|it| self.cgroup(it)) else {
            return false;
        };
        let moved = partition::undo(&cgroup).and_then(|()| cgroup.confine(&ledger.shared_cpus()));
        moved.inspect_err(|error| self.failed(id, error)).is_ok()
    }

    /// What to have the runtime record of a container that is on its part's CPUs.
    pub(super) fn own_pin(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        occasion: Occasion,
        sighting: &Sighting,
    ) -> Option<Pin> {
        let hold = ledger.hold(id).filter(|it| seat_of(it, &sighting.name).is_some())?;
        let cpus = self.container(id, &sighting.id)?.cpus.own()?.clone();
        self.pods.get_mut(&id)?.unrecorded.remove(&sighting.id);
        let mems = match (occasion, sighting.mems.is_empty()) {
            _ if !hold.request.policy.has_local_memory() => None,
            (Occasion::Create, true) => Some(memory::home(ledger, hold, &cpus)),
            // Never narrower: the kernel would move its pages while the runtime waits.
            (Occasion::Update, false) => {
                Some(&ledger.node().topology.nodes_of(&cpus) | &sighting.mems)
            }
            _ => None,
        };
        Some(Pin { cpus, mems: mems.unwrap_or_default(), exclusive: true })
    }

    /// The CPUs that a pod's container has to itself.
    pub(super) fn own_cpus(&self, id: HoldId, container: &str) -> CpuSet {
        self.container(id, container).and_then(|it| it.cpus.own()).cloned().unwrap_or_default()
    }
}
