//! Pods, whose resources the kubelet assigns. There is no queue and no choice: a pod
//! gets what it was assigned as soon as nothing earlier is left on it.
//!
//! Exclusive CPUs are never shared, and `sharing.rs` has the rules for the rest.
//! A pod can leave the choice of its CPUs, and nothing else, to the queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Ledger;
use crate::HolderState::Unconfirmed;
use crate::admission::{Decision, MAX_OBSTACLES, Pair};
use crate::{
    Allocator, Change, CpuAssignment, CpuSet, Device, Effect, Grant, Hold, HoldId, HolderState,
    Memory, Obstacle, Pages, Phase, Policy, Request, Resource, Sharing,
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
        for device in &new.devices {
            if self.holders(id, device).next().is_none() {
                self.scans.latest.states.remove(device);
            }
        }
    }

    pub(crate) fn occupy(&mut self, id: HoldId, request: Request) {
        let taken = request.exact();
        match self.holds.get_mut(&id) {
            Some(hold) => hold.request.unallocated.extend(request.unallocated),
            None => self.assign(id, request),
        }
        let may_grow = |hold: &&Hold| hold.is_pod() && !hold.is_vacated() && !hold.is_abandoned();
        let Some(hold) = self.hold(id).filter(may_grow) else { return };
        let new = hold.grant().map_or(taken.clone(), |grant| taken.without(grant));
        let mut overlaps = self.conflicts(hold, &new);
        overlaps.retain(|why| !matches!(why, Obstacle::Hold { state: Unconfirmed, .. }));
        self.extend(id, new);
        if !overlaps.is_empty() {
            self.effects.push(Effect::Overlap(id, overlaps));
        }
    }

    pub(crate) fn request_cpus(&mut self, id: HoldId, policy: Policy, mut all: Vec<CpuAssignment>) {
        let Some(hold) = self.holds.get_mut(&id).filter(|hold| hold.is_live_pod()) else { return };
        for assignment in &mut all {
            assignment.cpus = &assignment.cpus & &hold.cpus();
        }
        if (policy, &all) != (hold.request.policy, &hold.request.assignments) {
            (hold.request.policy, hold.request.assignments) = (policy, all);
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn allocate(&mut self, id: HoldId, assignments: Vec<CpuAssignment>) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let cpus = &CpuAssignment::cpus_of(&assignments) - &hold.cpus();
        hold.request.assignments = assignments;
        if cpus.is_empty() {
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
        self.extend(id, Grant { cpus, ..Grant::default() });
    }

    pub(crate) fn set_memory(&mut self, id: HoldId, memory: Memory) {
        let Some(hold) = self.holds.get_mut(&id).filter(|hold| hold.is_live_pod()) else { return };
        let Some(grant) = grant_of(&mut hold.phase) else { return };
        if hold.request.memory != memory {
            (grant.memory, hold.request.memory) = (grant.memory.at_most(&memory), memory);
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    pub(crate) fn set_sharing(&mut self, id: HoldId, sharing: BTreeMap<String, Sharing>) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        if hold.is_pod() && hold.request.sharing != sharing {
            hold.request.sharing = sharing;
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    /// There is nothing to store, since [`Self::open`] takes every pod for unconfirmed.
    pub(crate) fn confirm(&mut self, id: HoldId) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        if hold.request.allocator == Allocator::Kubelet {
            hold.request.allocator = Allocator::KubeletConfirmed;
        }
    }

    pub(crate) fn release_cpus(&mut self, id: HoldId, cpus: &CpuSet) {
        let Some(hold) = self.holds.get_mut(&id).filter(|hold| hold.is_pod()) else { return };
        let overlaps = |grant: &&mut Grant| grant.cpus.intersects(cpus);
        let Some(grant) = grant_of(&mut hold.phase).filter(overlaps) else { return };
        let freed = Grant { cpus: &grant.cpus & cpus, ..Grant::default() };
        grant.cpus = &grant.cpus - cpus;
        hold.request.set_exact(hold.request.exact().without(&freed));
        hold.request.assignments.retain(|assignment| !assignment.cpus.intersects(cpus));
        self.effects.push(Effect::Changed(id, Change::Freed(freed)));
    }

    /// Grants what it can, and returns the holds that wait.
    pub(crate) fn serve_pods(&mut self, fresh: bool) -> Vec<(HoldId, Decision)> {
        self.pass_on_shared_devices();
        let wanting: Vec<_> =
            self.holds.lacking_assigned().map(|hold| (hold.id, hold.outstanding())).collect();
        let mut waiting = Vec::new();
        for (id, wanted) in wanting {
            match self.hold(id).map(|hold| self.obstacles_to(hold, &wanted, fresh)) {
                Some(found) if !found.is_empty() => waiting.push((id, Decision::Wait(found))),
                _ => self.extend(id, wanted),
            }
        }
        waiting
    }

    /// No scan can show a device free while another hold is on it. The device is scanned when that hold ends.
    fn pass_on_shared_devices(&mut self) {
        let shared = |hold: &Hold| {
            let in_use = |device: &&Device| {
                let others = self.holders(hold.id, device).filter(|other| !other.is_vacated());
                let mut held = others.flat_map(Hold::owned_devices);
                held.any(|held| held.nodes.is_superset(&device.nodes))
            };
            let devices: Vec<_> = hold.kept_devices().iter().filter(in_use).cloned().collect();
            (!devices.is_empty()).then_some((hold.id, devices))
        };
        for (id, devices) in self.holds.resource_holders().filter_map(shared).collect::<Vec<_>>() {
            self.free(id, Grant { devices, ..Grant::default() });
        }
    }

    fn obstacles_to(&self, hold: &Hold, wanted: &Grant, fresh: bool) -> Vec<Obstacle> {
        let (mut obstacles, mut checked) = (self.conflicts(hold, wanted), true);
        let is_unheld = |device: &&Device| self.holders(hold.id, device).next().is_none();
        for device in wanted.devices.iter().filter(is_unheld) {
            match self.device_state(device) {
                Some(state) if !state.is_unused(|user| self.ignores(hold, user)) => {
                    obstacles.push(Obstacle::Device(device.clone(), state.clone()));
                }
                state => checked &= fresh && state.is_some(),
            }
        }
        if obstacles.is_empty() && !checked {
            obstacles.push(Obstacle::Checking);
        }
        obstacles.truncate(MAX_OBSTACLES);
        obstacles
    }

    /// The other holds that keep `hold` from `wanted`.
    pub(crate) fn conflicts(&self, hold: &Hold, wanted: &Grant) -> Vec<Obstacle> {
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

    /// The holds that would keep a pod from counting for this much memory. It changes nothing.
    pub fn memory_conflicts(&self, hold: &Hold, memory: &Memory) -> Vec<Obstacle> {
        let conflicts = |(pages, bytes)| self.memory_conflicts_in(hold, pages, bytes);
        memory.iter().flat_map(conflicts).take(MAX_OBSTACLES).collect()
    }

    /// The holds that the kubelet may not have counted, if it takes them to leave too little memory.
    fn memory_conflicts_in(&self, hold: &Hold, pages: Pages, bytes: u64) -> Vec<Obstacle> {
        let capacity = self.node.memory.of(pages);
        if self.holds.memory(pages) + u128::from(bytes) <= capacity.into() {
            return Vec::new();
        }
        let (mut counted, mut unsure, mut uncounted) = (bytes, Vec::new(), Vec::new());
        for other in self.holds.values().filter(|other| other.id != hold.id) {
            let theirs = other.grant().map_or(0, |grant| grant.memory.of(pages));
            if theirs == 0 {
                continue;
            }
            if !other.is_live_pod() {
                uncounted.push((theirs, other.id, self.scans.state(other, |_| true)));
            } else if hold.is_confirmed() && other.is_confirmed() {
                counted = counted.saturating_add(theirs);
            } else {
                unsure.push((theirs, other.id, Unconfirmed));
            }
        }
        let Some(room) = capacity.checked_sub(counted) else { return Vec::new() };
        let sum = |holds: &[(u64, HoldId, HolderState)]| {
            holds.iter().fold(0, |sum, (bytes, ..)| bytes.saturating_add(sum))
        };
        match room.checked_sub(sum(&unsure)) {
            Some(room) if room >= sum(&uncounted) => return Vec::new(),
            Some(_) => {}
            None => uncounted.append(&mut unsure),
        }
        uncounted.sort_by_key(|(bytes, _, state)| (*state == Unconfirmed, Reverse(*bytes)));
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
