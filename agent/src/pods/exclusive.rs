//! In `manage` mode, keeps each exclusive container on its part's CPUs.
//!
//! A container's record changes only after the kernel has confirmed its move, and its old CPUs are
//! given back only after that.

use resource_manager::{CpuSet, Hold, HoldId, Input, Ledger, Part};
use tracing::warn;

use super::drain::idle;
use super::plan::seat_of;
use super::{Cpus, Occasion, Pin, Pods, Sighting};
use crate::cluster::Reason;
use crate::kernel::partition::{self, Partition};
use crate::kernel::{self, is_gone, quota, topology};

impl Pods {
    /// Moves the containers whose parts have changed under them, and yields what nothing needs.
    pub(super) fn follow_parts(&mut self, ledger: &Ledger) {
        let online = ledger.node().topology.online();
        let holds = self.pods.keys().filter_map(|id| ledger.hold(*id));
        let holds = holds
            .filter(|it| it.is_live_tenant() && it.grant().is_some_and(|it| !it.cpus.is_empty()));
        for hold in holds.collect::<Vec<_>>() {
            // A part that has lost a CPU to hotplug asks for another.
            if !Part::cpus_of(&hold.request.parts).is_subset(online) {
                self.amend(hold, |part| part.cpus = &part.cpus & online);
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
            let spare = &idle(hold, pod) - &Part::cpus_of(&hold.request.parts);
            // What the kubelet has assigned is kept for a container that is about to be created.
            let spare = pod.asks.values().fold(spare, |spare, ask| &spare - &ask.cpus);
            self.inputs.extend((!spare.is_empty()).then_some(Input::Yield(hold.id, spare)));
        }
    }

    /// Makes the kernel show a started container on its part's CPUs, alone and unthrottled.
    pub(super) fn pin(&mut self, ledger: &Ledger, hold: &Hold, container: &str) {
        let Some(found) = self.container(hold.id, container).filter(|it| !it.promised).cloned()
        else {
            return;
        };
        let (Some(seat), Some(cgroup)) = (seat_of(hold, &found.name), self.cgroup(&found)) else {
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
        if let Err(error) = pinned.and_then(|()| quota::lift(&cgroup)) {
            return self.failed(hold.id, &error);
        }
        let (kind, lack) = self.site.partitions.resolve(hold.request.policy.partition);
        if moves || (kind != Partition::None && !found.partitioned) {
            if let Some(known) = self.container_mut(hold.id, container) {
                known.cpus = Cpus::Own(seat.clone());
                known.partitioned |= kind != Partition::None;
            }
            self.pods
                .entry(hold.id)
                .and_modify(|pod| pod.unrecorded.extend(moves.then(|| found.id)));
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

    fn failed(&mut self, id: HoldId, error: &kernel::Error) {
        if !is_gone(&error.source) {
            self.warn(id, Reason::Weakened, error.to_string());
        }
    }

    /// The pod's own quota would throttle its containers too. The kubelet writes it again at a resize.
    pub(super) fn unthrottle(&self, hold: &Hold) {
        let path = self.record(hold.id).and_then(|it| it.sandbox.cgroup.clone());
        if let Some(path) = path.filter(|_| !hold.request.parts.is_empty())
            && let Err(error) =
                quota::lift(&kernel::cgroups::Cgroup::at(self.hierarchy.clone(), path))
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
        let local = || topology::memory_beside(&ledger.node().topology, &cpus);
        let mems = match (occasion, sighting.mems.is_empty()) {
            _ if !hold.request.policy.has_local_memory() => None,
            (Occasion::Create, true) => Some(local()),
            // Never narrower: the kernel would move its pages while the runtime waits.
            (Occasion::Update, false) => Some(&local() | &sighting.mems),
            _ => None,
        };
        Some(Pin { cpus, mems: mems.unwrap_or_default(), exclusive: true })
    }

    /// The CPUs that a pod's container has to itself.
    pub(super) fn own_cpus(&self, id: HoldId, container: &str) -> CpuSet {
        self.container(id, container).and_then(|it| it.cpus.own()).cloned().unwrap_or_default()
    }
}
