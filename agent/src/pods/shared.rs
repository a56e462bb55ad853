//! Keeps shared containers off the CPUs that others hold, those that the kubelet has forgotten too.
//!
//! The cgroup is written and read back here, because the runtime does not say when an update fails.
//! The runtime's record is put right in a reply, so that it does not undo the move.

use holdover_api::v1;
use resource_manager::{CpuSet, HoldId, Ledger, NumaSet};
use tracing::warn;

use super::{Container, Cpus, Pods};
use crate::config::Mode;
use crate::linux::is_gone;
use crate::util::text;

/// What the runtime is to record for a container.
pub struct Pin {
    pub cpus: CpuSet,
    /// Left as they are, if empty.
    pub mems: NumaSet,
    /// It has the CPUs to itself, and so no CFS quota.
    pub exclusive: bool,
}

impl Pin {
    /// Changes nothing but the CPUs.
    pub(super) fn to(cpus: CpuSet) -> Self {
        Self { cpus, mems: NumaSet::new(), exclusive: false }
    }
}

/// Containers, by id.
pub type Moves = Vec<(String, Pin)>;

/// Where a shared container belongs, if not where the kubelet put it. Never nowhere.
fn trimmed(ledger: &Ledger, requested: &CpuSet, held: &CpuSet) -> Option<CpuSet> {
    let (asked, online) = (or_all(ledger, requested), ledger.node().topology.online());
    let choices = [&(&asked & online) - held, ledger.shared_cpus()];
    choices.into_iter().find(|cpus| !cpus.is_empty()).filter(|_| asked.intersects(held))
}

fn or_all(ledger: &Ledger, cpus: &CpuSet) -> CpuSet {
    if cpus.is_empty() { ledger.node().topology.online() } else { cpus }.clone()
}

impl Pods {
    pub(super) fn containers(&self) -> impl Iterator<Item = (HoldId, &Container)> {
        self.pods.iter().flat_map(|(id, pod)| pod.record.containers.iter().map(|it| (*id, it)))
    }

    /// Moves every shared container, if the held CPUs have changed.
    pub fn seat_shared(&mut self, ledger: &Ledger) {
        let held = match self.mode {
            // It moves nobody off anything, but gives back what a guard before it took.
            Mode::Observe => CpuSet::default(),
            Mode::Guard => ledger.held_cpus(),
            Mode::Manage => ledger.node().topology.online() - &ledger.shared_cpus(),
        };
        if self.held.as_ref() != Some(&held) {
            self.held = Some(held);
            self.pods.all_are_unmoved();
            let all: Vec<_> = self.containers().map(|(id, it)| (id, it.id.clone())).collect();
            all.iter().for_each(|(id, container)| self.seat(ledger, *id, container));
        }
    }

    /// Call when CPUs have come or gone.
    pub fn cpus_changed(&mut self) {
        self.held = None;
    }

    /// The runtime has written a container's cgroup, perhaps with CPUs that have been taken since.
    pub fn updated(&mut self, ledger: &Ledger, container: &str) {
        let Some(id) = self.owner(container) else { return };
        self.seat(ledger, id, container);
        if let Some(hold) = ledger.hold(id).filter(|_| self.mode == Mode::Manage) {
            self.pin(ledger, hold, container);
        }
    }

    /// Leaves alone a container that is in nobody's way and has lost nothing.
    fn seat(&mut self, ledger: &Ledger, id: HoldId, container: &str) {
        let found = self.container(id, container);
        let Some(
            found @ Container { cpus: Cpus::Shared { requested, trimmed: was_trimmed, .. }, .. },
        ) = found
        else {
            return;
        };
        let (Some(cgroup), Some(held)) = (self.cgroup(found), &self.held) else {
            return;
        };
        let target = trimmed(ledger, requested, held);
        let (is_trimmed, was_trimmed) = (target.is_some(), *was_trimmed);
        let target = target.unwrap_or_else(|| or_all(ledger, requested));
        let wrong = |now: CpuSet| now != target && (was_trimmed || now.intersects(held));
        match cgroup
            .cpus()
            .and_then(|now| if wrong(now) { cgroup.confine(&target) } else { Ok(()) })
        {
            Err(error) if !is_gone(&error.source) => warn!("{error}"),
            // With no cgroup yet, it is seated when it starts.
            Err(_) => {}
            _ if is_trimmed == was_trimmed => {}
            _ => {
                if let Some(Container { cpus: Cpus::Shared { trimmed, .. }, .. }) =
                    self.container_mut(id, container)
                {
                    *trimmed = is_trimmed;
                }
            }
        }
    }

    /// The shared containers that the kernel still lets run on `cpus`, after one more try to move
    /// them: each one's pod, and a sentence. The ledger speaks for CPUs that are a container's own.
    pub(super) fn lodgers(&mut self, ledger: &Ledger, cpus: &CpuSet) -> Vec<(HoldId, String)> {
        if cpus.is_empty() {
            return Vec::new();
        }
        // Doubt means that it is on them.
        let on_them = |this: &Self, container: &Container| {
            this.cgroup(container).is_some_and(|cgroup| match cgroup.cpus() {
                Ok(now) => now.intersects(cpus),
                Err(error) => !is_gone(&error.source),
            })
        };
        let shared = self.containers().filter(|(_, it)| it.cpus.own().is_none());
        let suspects: Vec<_> =
            shared.filter(|(_, it)| on_them(self, it)).map(|(id, it)| (id, it.clone())).collect();
        let stays = |(id, container): (HoldId, Container)| {
            self.seat(ledger, id, &container.id);
            let who = self.record(id).filter(|_| on_them(self, &container))?.sandbox.label();
            Some((
                id,
                format!(
                    "the shared container {} of {who} is still on {}",
                    container.name,
                    text::cpus(cpus)
                ),
            ))
        };
        suspects.into_iter().filter_map(stays).collect()
    }

    /// A shared container that keeps a job from `cpus`.
    pub fn lodger(&mut self, ledger: &Ledger, cpus: &CpuSet) -> Option<v1::Obstacle> {
        let (id, reason) = self.guards().then(|| self.lodgers(ledger, cpus))?.pop()?;
        Some(v1::Obstacle::held_by(id, reason))
    }

    /// The CPUs to give a container that is being created or updated, if not those that it asks for.
    pub(super) fn place(&mut self, ledger: &Ledger, id: HoldId, container: &str) -> Option<Pin> {
        let held = self.held.clone()?;
        let Cpus::Shared { requested, recorded, trimmed: is_trimmed } =
            &mut self.container_mut(id, container)?.cpus
        else {
            return None;
        };
        let target = trimmed(ledger, requested, &held)?;
        (*recorded, *is_trimmed) = (target.clone(), true);
        Some(Pin::to(target))
    }

    /// The shared CPUs, for a container that [`Self::place`] has left where it is.
    pub(super) fn place_anew(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        container: &str,
    ) -> Option<Pin> {
        let Cpus::Shared { recorded, .. } = &mut self.container_mut(id, container)?.cpus else {
            return None;
        };
        *recorded = ledger.shared_cpus();
        Some(Pin::to(recorded.clone()))
    }

    /// The runtime's records that are wrong and that the kubelet will not put right, less `but`'s.
    pub fn take_moves(&mut self, ledger: &Ledger, but: &str) -> Moves {
        let Some(held) = self.held.clone() else { return Moves::new() };
        let mut moves = Moves::new();
        self.pods.move_each(|id, pod| {
            let deleted = ledger.hold(id).is_some_and(|hold| hold.drain().is_some());
            for container in pod.record.containers.iter_mut().filter(|it| it.id != but) {
                let (requested, recorded) = match &mut container.cpus {
                    Cpus::Shared { requested, recorded, .. } => (requested, recorded),
                    Cpus::Own(cpus) => {
                        let pin = Pin { exclusive: true, ..Pin::to(cpus.clone()) };
                        moves.extend(pod.unrecorded.take(&container.id).map(|id| (id, pin)));
                        continue;
                    }
                };
                let target =
                    trimmed(ledger, requested, &held).unwrap_or_else(|| or_all(ledger, requested));
                let on_record = or_all(ledger, recorded);
                // Each update holds the reply's container up, and the static policy narrows a live one itself.
                let ours = deleted || (self.mode == Mode::Manage && requested.is_empty());
                if target != on_record
                    && (ours || container.promised || !target.is_subset(&on_record))
                {
                    recorded.clone_from(&target);
                    moves.push((container.id.clone(), Pin::to(target)));
                    self.changed.insert(id);
                }
            }
            pod.record.containers.iter().all(|it| it.id != but)
        });
        moves
    }
}
