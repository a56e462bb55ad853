//! Holds whose resources another allocator assigns. There is no queue and no choice: such a hold
//! gets what it was assigned as soon as nothing earlier is left on it.
//!
//! Exclusive CPUs are never shared, and `sharing.rs` has the rules for the rest.
//! A hold can leave the choice of its CPUs, and nothing else, to the queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::admission::{Decision, MAX_OBSTACLES, Pair};
use crate::{
    Allocator, Change, CpuAssignment, CpuSet, Device, DeviceState, Effect, Grant, Hold, HoldId,
    HolderState, Ledger, Memory, Obstacle, Pages, Phase, Policy, Request, Resource, Sharing,
};

impl Ledger {
    pub(crate) fn assign(&mut self, id: HoldId, mut request: Request) {
        if request.allocator == Allocator::Queue {
            request.allocator = Allocator::Kubelet;
        }
        let before = self.hold(id).map(Hold::outstanding).unwrap_or_default();
        match self.holds.get_mut(&id) {
            None => self.insert(id, request),
            Some(hold) if hold.is_live_pod() => {
                let mut all = hold.grant().cloned().unwrap_or_default();
                all.add(&request.exact());
                hold.request.unallocated.extend(request.unallocated);
                if all != hold.request.exact() {
                    hold.request.set_exact(all);
                    self.effects.push(Effect::Changed(id, Change::Amended));
                }
            }
            Some(_) => return,
        }
        // What was found before anybody waited for a device may be long out of date.
        let new = self.hold(id).map(|hold| hold.outstanding().without(&before)).unwrap_or_default();
        for device in new
            .devices
            .iter()
            .filter(|it| self.holders(id, it).next().is_none())
            .collect::<Vec<_>>()
        {
            self.scans.latest.states.remove(device);
        }
    }

    pub(crate) fn occupy(&mut self, id: HoldId, request: Request) {
        let taken = request.exact();
        match self.holds.get_mut(&id) {
            Some(hold) => hold.request.unallocated.extend(request.unallocated),
            None => self.assign(id, request),
        }
        let may_grow = |it: &&Hold| it.is_pod() && !it.is_vacated() && !it.is_abandoned();
        let Some(hold) = self.hold(id).filter(may_grow) else {
            return;
        };
        let new = hold.grant().map_or(taken.clone(), |grant| taken.without(grant));
        let mut overlaps = self.conflicts(hold, &new);
        overlaps.retain(|it| !matches!(it, Obstacle::Hold { state: HolderState::Unconfirmed, .. }));
        self.extend(id, new);
        self.effects.extend((!overlaps.is_empty()).then_some(Effect::Overlap(id, overlaps)));
    }

    pub(crate) fn request_cpus(
        &mut self,
        id: HoldId,
        policy: Policy,
        mut assignments: Vec<CpuAssignment>,
    ) {
        let Some(hold) = self.holds.get_mut(&id).filter(|it| it.is_live_pod()) else { return };
        let held = hold.cpus();
        assignments.iter_mut().for_each(|assignment| assignment.cpus = &assignment.cpus & &held);
        if (policy, &assignments) != (hold.request.policy, &hold.request.assignments) {
            (hold.request.policy, hold.request.assignments) = (policy, assignments);
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn allocate(&mut self, id: HoldId, assignments: Vec<CpuAssignment>) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let held = hold.cpus();
        let cpus = &CpuAssignment::cpus_of(&assignments) - &held;
        hold.request.assignments = assignments;
        self.effects.extend(cpus.is_empty().then_some(Effect::Changed(id, Change::Amended)));
        self.extend(id, Grant { cpus, ..Grant::default() });
    }

    pub(crate) fn set_memory(&mut self, id: HoldId, memory: Memory) {
        let Some(hold) = self.holds.get_mut(&id).filter(|it| it.is_live_pod()) else { return };
        // What it still waits for is not its own to count.
        let waits = !hold.outstanding().memory.is_empty();
        if let Some(grant) = grant_of(&mut hold.phase).filter(|it| !waits && it.memory != memory) {
            (grant.memory, hold.request.memory) = (memory.clone(), memory);
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn share(&mut self, id: HoldId, sharing: BTreeMap<String, Sharing>) {
        if let Some(hold) = self.holds.get_mut(&id)
            && hold.is_pod()
            && hold.request.sharing != sharing
        {
            hold.request.sharing = sharing;
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn confirm(&mut self, id: HoldId) {
        if let Some(hold) =
            self.holds.get_mut(&id).filter(|it| it.request.allocator == Allocator::Kubelet)
        {
            hold.request.allocator = Allocator::KubeletConfirmed;
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn release_cpus(&mut self, id: HoldId, cpus: &CpuSet) {
        let Some(hold) = self.holds.get_mut(&id).filter(|hold| hold.is_pod()) else { return };
        let Some(grant) = grant_of(&mut hold.phase).filter(|it| it.cpus.intersects(cpus)) else {
            return;
        };
        let freed = Grant { cpus: &grant.cpus & cpus, ..Grant::default() };
        grant.cpus = &grant.cpus - cpus;
        hold.request.set_exact(hold.request.exact().without(&freed));
        hold.request.assignments.retain(|assignment| !assignment.cpus.intersects(cpus));
        self.effects.push(Effect::Changed(id, Change::Freed(freed)));
    }

    /// Grants what it can, and returns the holds that wait.
    pub(crate) fn serve_assigned(&mut self, fresh: bool) -> Vec<(HoldId, Decision)> {
        self.pass_on_shared_devices();
        let wanting: Vec<_> =
            self.holds.lacking_assigned().map(|hold| (hold.id, hold.outstanding())).collect();
        let mut waiting = Vec::new();
        for (id, wanted) in wanting {
            match self.hold(id).map(|hold| self.obstacles_to(hold, &wanted, fresh)) {
                Some(obstacles) if !obstacles.is_empty() => {
                    waiting.push((id, Decision::Wait(obstacles)))
                }
                _ => self.extend(id, wanted),
            }
        }
        waiting
    }

    /// No survey can show a device free while another hold is on it. That one's end will be surveyed.
    fn pass_on_shared_devices(&mut self) {
        let shared = |hold: &Hold| {
            let in_use = |device: &&Device| {
                self.holders(hold.id, device).any(|other| {
                    !other.is_vacated()
                        && other
                            .owned_devices()
                            .any(|theirs| theirs.nodes.is_superset(&device.nodes))
                })
            };
            let devices: Vec<_> = hold.kept_devices().iter().filter(in_use).cloned().collect();
            (!devices.is_empty()).then_some((hold.id, devices))
        };
        let shared: Vec<_> =
            self.holds.resource_holders().filter(|it| it.is_pod()).filter_map(shared).collect();
        for (id, devices) in shared {
            self.free(id, Grant { devices, ..Grant::default() });
        }
    }

    fn obstacles_to(&self, hold: &Hold, wanted: &Grant, fresh: bool) -> Vec<Obstacle> {
        let (mut obstacles, mut checked) = (self.conflicts(hold, wanted), true);
        for device in wanted.devices.iter().filter(|it| self.holders(hold.id, it).next().is_none())
        {
            match self.device_state(device) {
                Some(device_state) if !device_state.is_unused(|user| self.ignores(hold, user)) => {
                    obstacles
                        .push(Obstacle::Device(device.clone(), DeviceState::clone(device_state)));
                }
                device_state => checked &= fresh && device_state.is_some(),
            }
        }
        if obstacles.is_empty() && !checked {
            obstacles.push(Obstacle::Checking);
        }
        obstacles.truncate(MAX_OBSTACLES);
        obstacles
    }

    /// The other holds that keep `hold` from `wanted`.
    fn conflicts(&self, hold: &Hold, wanted: &Grant) -> Vec<Obstacle> {
        let mut obstacles = Vec::new();
        for other in self.holds.resource_holders().filter(|other| other.id != hold.id) {
            let Some(theirs) = other.grant() else { continue };
            let state = self.scans.state(other, |user| self.ignores(hold, user));
            let obstacle = |resource, state| Obstacle::Hold { resource, by: other.id, state };
            if theirs.cpus.intersects(&wanted.cpus) {
                obstacles.push(obstacle(Resource::Cpus(&theirs.cpus & &wanted.cpus), state));
            }
            let pair = Pair { holds: &self.holds, newcomer: hold, holder: other, state };
            for device in &theirs.devices {
                if wanted.devices.iter().any(|ours| ours.conflicts_with(device))
                    && let Some(state) = pair.device(device)
                {
                    obstacles.push(obstacle(Resource::Device(device.path.clone()), state));
                }
            }
            for volume in &theirs.volumes {
                let ours = wanted.volumes.iter().filter(|ours| ours.conflicts_with(volume));
                if let Some(state) = ours.filter_map(|ours| pair.volume(ours, volume)).next() {
                    obstacles.push(obstacle(Resource::Volume(volume.path.clone()), state));
                }
            }
            for port in &theirs.ports {
                if wanted.ports.iter().any(|ours| ours.conflicts_with(port))
                    && let Some(state) = pair.port()
                {
                    obstacles.push(obstacle(Resource::Port(*port), state));
                }
            }
        }
        obstacles.extend(self.memory_conflicts(hold, &wanted.memory));
        obstacles
    }

    /// The holds that would keep an assigned one from counting for this much memory. It changes nothing.
    pub fn memory_conflicts(&self, hold: &Hold, memory: &Memory) -> Vec<Obstacle> {
        memory
            .iter()
            .flat_map(|(pages, bytes)| self.memory_conflicts_in(hold, pages, bytes))
            .take(MAX_OBSTACLES)
            .collect()
    }

    /// The holds that the other allocator may not have counted, if it takes them to leave too little memory.
    fn memory_conflicts_in(&self, hold: &Hold, pages: Pages, bytes: u64) -> Vec<Obstacle> {
        if self.holds.memory(pages) + u128::from(bytes) <= self.node().memory.of(pages).into() {
            return Vec::new();
        }
        let (mut counted, mut unsure, mut uncounted) = (0_u64, Vec::new(), Vec::new());
        for other in self.holds.values().filter(|other| other.id != hold.id) {
            match (
                other.grant().map_or(0, |it| it.memory.of(pages)),
                hold.request.allocator,
                other.request.allocator,
            ) {
                (0, ..) => {}
                (theirs, ..) if !other.is_live_pod() => {
                    uncounted.push((theirs, other.id, self.scans.state(other, |_| true)));
                }
                (theirs, Allocator::KubeletConfirmed, Allocator::KubeletConfirmed) => {
                    counted = counted.saturating_add(theirs)
                }
                (theirs, ..) => unsure.push((theirs, other.id, HolderState::Unconfirmed)),
            }
        }
        let Some(room) = self.node().memory.of(pages).checked_sub(counted.saturating_add(bytes))
        else {
            return Vec::new();
        };
        let sum = |holds: &[(u64, HoldId, HolderState)]| {
            holds.iter().fold(0, |sum, it| it.0.saturating_add(sum))
        };
        match room.checked_sub(sum(&unsure)) {
            Some(room) if room >= sum(&uncounted) => return Vec::new(),
            Some(_) => {}
            None => uncounted.append(&mut unsure),
        }
        uncounted
            .sort_by_key(|(bytes, _, state)| (*state == HolderState::Unconfirmed, Reverse(*bytes)));
        let obstacle = |(bytes, by, state)| Obstacle::Hold {
            resource: Resource::Memory(pages, bytes),
            by,
            state,
        };
        uncounted.into_iter().map(obstacle).collect()
    }

    /// The holds, other than `id`, that own some of a device.
    fn holders<'a>(&'a self, id: HoldId, device: &'a Device) -> impl Iterator<Item = &'a Hold> {
        let has = |hold: &Hold| hold.owned_devices().any(|owned| owned.conflicts_with(device));
        self.holds.resource_holders().filter(move |other| other.id != id && has(other))
    }

    fn extend(&mut self, id: HoldId, new: Grant) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let mut all = hold.request.exact();
        all.add(&new);
        hold.request.set_exact(all);
        match grant_of(&mut hold.phase) {
            None => self.enter(id, Phase::Reserved(new), Change::Reserved),
            Some(_) if new.is_empty() => {}
            Some(grant) => {
                grant.add(&new);
                self.effects.push(Effect::Changed(id, Change::Extended(new)));
            }
        }
    }
}

fn grant_of(phase: &mut Phase) -> Option<&mut Grant> {
    match phase {
        Phase::Waiting => None,
        Phase::Reserved(grant) | Phase::Running(grant) | Phase::Draining(grant, _) => Some(grant),
    }
}
