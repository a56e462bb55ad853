//! Soft admission: walks the queue and decides who can be served now.
//!
//! A request that must wait earmarks what it could use, so that later ones pass it only with the
//! rest. One that waits on something with no end in sight earmarks nothing.

mod affinity;
mod backfill;
mod caps;
mod cpus;
mod devices;
mod repeats;
mod volumes;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(crate) use self::affinity::Affinity;
use crate::model::{Holds, Scans};
use crate::{
    ClassName, CpuAssignment, CpuRequest, CpuSet, Device, DeviceState, Grant, Hold, HoldId,
    HolderState, Inventory, Memory, Moment, Node, Obstacle, Phase, Request, Resource, UserId,
};

pub(crate) const MAX_OBSTACLES: usize = 16;

pub(crate) enum Decision {
    Grant(Grant),
    /// A pod's containers, each with its CPUs.
    AssignCpus(Vec<CpuAssignment>),
    Wait(Vec<Obstacle>),
    GiveUp(Vec<Obstacle>),
}

/// Resources that are held, or earmarked, by one hold.
#[derive(Clone)]
struct Reservation {
    by: HoldId,
    /// Whose job it is. A pod is nobody's.
    user: Option<UserId>,
    state: HolderState,
    open_ended: bool,
    grant: Grant,
    /// When its holder's limits end it. For an earmark, when its waiter can start, once that is worked out.
    until: Option<Moment>,
}

impl Reservation {
    fn of(hold: &Hold, state: HolderState, grant: Grant) -> Self {
        let user = (!hold.is_pod()).then_some(hold.request.user);
        Self { by: hold.id, user, state, open_ended: hold.is_open_ended(), grant, until: None }
    }

    fn obstacle(&self, resource: Resource) -> Obstacle {
        Obstacle::Hold { resource, by: self.by, state: self.state }
    }

    /// A job ends. A live pod or service need not, and a pod may be waiting behind whoever waits for it.
    fn is_indefinite(&self) -> bool {
        matches!(self.state, HolderState::Stuck | HolderState::Leaked)
            || (self.open_ended && self.state == HolderState::Live)
    }
}

/// The result of trying to serve one request.
#[derive(Default)]
struct Attempt {
    /// With no obstacle, its grant. Otherwise what it could use.
    wants: Grant,
    obstacles: Vec<Obstacle>,
    /// It could not be served even if every drain and every live hold ended.
    indefinite: bool,
}

impl Attempt {
    fn add(&mut self, obstacle: Obstacle) {
        if self.obstacles.len() < MAX_OBSTACLES && !self.obstacles.contains(&obstacle) {
            self.obstacles.push(obstacle);
        }
    }

    /// Adds an obstacle that nothing under way will end.
    fn stall(&mut self, obstacle: Obstacle) {
        self.indefinite = true;
        self.add(obstacle);
    }

    fn absorb(&mut self, other: Self) {
        self.wants.add(&other.wants);
        for obstacle in other.obstacles {
            self.add(obstacle);
        }
    }
}

/// One walk of the queue.
pub(crate) struct Pass<'a> {
    node: &'a Node,
    scans: &'a Scans,
    inventory: &'a Inventory,
    /// The latest scan arrived in this very step.
    fresh: bool,
    now: Moment,
    /// Holds come before earmarks, so that a waiter is told of the holder first.
    reservations: Vec<Reservation>,
    /// How many of the earmarks have had their `until` worked out.
    estimated: usize,
    volumes: volumes::Index,
    /// Online CPUs that are in service, and that no reservation covers.
    spare: CpuSet,
    spare_memory: Memory,
    /// How many members of a capped class each user's earlier jobs wait for.
    queued: BTreeMap<(u32, ClassName), usize>,
    /// A hold that needs at least one spare CPU to stay so.
    sharer: Option<HoldId>,
    holds: &'a Holds,
    last_decision: Option<repeats::LastDecision<'a>>,
}

impl<'a> Pass<'a> {
    fn idle(node: &'a Node, scans: &'a Scans, holds: &'a Holds, now: Moment) -> Self {
        Self {
            node,
            scans,
            inventory: &scans.latest.inventory,
            fresh: false,
            now,
            reservations: Vec::new(),
            estimated: 0,
            volumes: volumes::Index::default(),
            spare: node.topology.online() - &node.cordons.cpu_set(),
            spare_memory: node.memory.minus(&scans.leftover),
            queued: BTreeMap::new(),
            sharer: None,
            holds,
            last_decision: None,
        }
    }

    pub fn new(
        node: &'a Node,
        scans: &'a Scans,
        fresh: bool,
        holds: &'a Holds,
        now: Moment,
    ) -> Self {
        let mut pass = Self { fresh, ..Self::idle(node, scans, holds, now) };
        for hold in holds.granted() {
            let Some(grant) = hold.grant() else { continue };
            let state = scans.state(hold, |user| pass.is_waiting(user));
            pass.reserve(hold, state, grant.clone());
            if hold.is_sharing() && (pass.sharer.is_none() || hold.is_open_ended()) {
                pass.sharer = Some(hold.id);
            }
        }
        pass
    }

    /// Waiters have run nothing yet, so a device that one inherited from its caller is in nobody's way.
    fn is_waiting(&self, id: HoldId) -> bool {
        self.holds.get(&id).is_some_and(|hold| hold.phase == Phase::Waiting)
    }

    fn try_resources(&mut self, request: &Request) -> Attempt {
        let mut attempt = self.try_cpus_and_devices(request);
        self.try_memory(&request.memory, &mut attempt);
        self.try_volumes(&request.volumes, &mut attempt);
        attempt
    }

    fn decide(&mut self, hold: &Hold) -> Decision {
        let request = &hold.request;
        let attempt = self.try_resources(request);
        let mut attempt = self.try_backfill(request, &attempt).unwrap_or(attempt);
        for condition in &self.scans.latest.unmet {
            attempt.stall(Obstacle::Condition(condition.clone()));
        }
        let unscanned = self.needs_scan(hold, &attempt);
        self.try_caps(request, &mut attempt, unscanned);

        let checking = self.needs_scan(hold, &attempt);
        if !checking && attempt.obstacles.is_empty() {
            self.take(hold, HolderState::Live, attempt.wants.clone());
            return Decision::Grant(attempt.wants);
        }
        if !checking && hold.deadline().is_some_and(|deadline| deadline <= self.now) {
            return Decision::GiveUp(attempt.obstacles);
        }
        if checking || !attempt.indefinite {
            self.take(hold, HolderState::Ahead, attempt.wants);
        }
        Decision::Wait(if checking { vec![Obstacle::Checking] } else { attempt.obstacles })
    }

    /// Neither a grant nor a refusal may rest on a scan older than the request.
    fn needs_scan(&self, hold: &Hold, attempt: &Attempt) -> bool {
        if !self.node.has_conditions && hold.request.devices.is_empty() {
            return false;
        }
        let seen = |device| self.device_state(device).is_some();
        let confirmed = self.fresh && attempt.wants.devices.iter().all(seen);
        hold.seq >= self.scans.covers || (attempt.obstacles.is_empty() && !confirmed)
    }

    fn take(&mut self, hold: &Hold, state: HolderState, grant: Grant) {
        if hold.request.cpus == CpuRequest::Shared && grant.cpus.is_empty() {
            self.sharer.get_or_insert(hold.id);
        }
        self.reserve(hold, state, grant);
    }

    /// Keeps only what is new, so that a long queue for the same things stays a short list.
    fn reserve(&mut self, hold: &Hold, state: HolderState, mut grant: Grant) {
        if state == HolderState::Ahead {
            grant.cpus = &grant.cpus & &self.spare;
            grant.memory = grant.memory.at_most(&self.spare_memory);
            let known = || self.reservations.iter().map(|taken| &taken.grant);
            grant.devices.retain(|new| !known().any(|old| old.devices.contains(new)));
        }
        if grant != Grant::default() {
            let is_ending = matches!(state, HolderState::Live | HolderState::Draining);
            let until = hold.latest_end(self.now).filter(|_| is_ending);
            self.add(Reservation { until, ..Reservation::of(hold, state, grant) });
        }
    }

    fn add(&mut self, taken: Reservation) {
        self.spare = &self.spare - &taken.grant.cpus;
        self.spare_memory = self.spare_memory.minus(&taken.grant.memory);
        self.reservations.push(taken);
    }

    /// The devices that nobody has, and that are kept for a waiter.
    pub fn earmarked_devices(self) -> Vec<(Device, HoldId)> {
        let earmarks =
            self.reservations.into_iter().filter(|taken| taken.state == HolderState::Ahead);
        let devices =
            |taken: Reservation| taken.grant.devices.into_iter().map(move |it| (it, taken.by));
        earmarks.flat_map(devices).collect()
    }

    /// Keeps later jobs off the memory that a pod waits for.
    pub fn earmark_memory(&mut self, hold: &Hold, obstacles: &[Obstacle]) {
        if !obstacles.iter().any(|obstacle| self.is_indefinite(obstacle)) {
            let held = hold.grant().map(|grant| grant.memory.clone()).unwrap_or_default();
            let memory = hold.outstanding().memory.minus(&held);
            self.reserve(hold, HolderState::Ahead, Grant { memory, ..Grant::default() });
        }
    }

    fn try_memory(&self, memory: &Memory, attempt: &mut Attempt) {
        attempt.wants.memory = memory.clone();
        for (pages, _) in memory.minus(&self.spare_memory).iter() {
            let (wanted, leftover) = (memory.of(pages), self.scans.leftover.of(pages));
            if self.node.memory.of(pages) < wanted {
                attempt.stall(Obstacle::MemoryShort(pages, wanted));
                continue;
            }
            let bytes = |taken: &Reservation| taken.grant.memory.of(pages);
            let mut reservations: Vec<_> =
                self.reservations.iter().filter(|taken| bytes(taken) > 0).collect();
            let lost =
                reservations.iter().copied().filter(|taken| taken.is_indefinite()).map(bytes);
            let obtainable = lost.fold(self.node.memory.of(pages), u64::saturating_sub);
            attempt.indefinite |= obtainable.saturating_sub(leftover) < wanted;
            if leftover > 0 {
                attempt.add(Obstacle::Leftover(pages, leftover));
            }
            reservations
                .sort_by_key(|taken| (taken.state == HolderState::Ahead, Reverse(bytes(taken))));
            for taken in reservations {
                attempt.add(taken.obstacle(Resource::Memory(pages, bytes(taken))));
            }
        }
    }

    fn is_indefinite(&self, obstacle: &Obstacle) -> bool {
        match obstacle {
            Obstacle::Hold { by, state: HolderState::Live, .. } => {
                self.reservations.iter().any(|taken| taken.by == *by && taken.is_indefinite())
            }
            Obstacle::Hold { state, .. } => {
                matches!(state, HolderState::Stuck | HolderState::Leaked)
            }
            Obstacle::Device(_, state) => !state.is_transient(),
            _ => true,
        }
    }

    fn device_state(&self, device: &Device) -> Option<&DeviceState> {
        self.scans.latest.states.get(device)
    }
}
