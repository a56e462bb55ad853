//! Soft admission: walks the queue in order of arrival and decides who can be served now.
//!
//! A request that must wait earmarks what it could use, so that later ones pass it only with the
//! rest. One that waits on something with no end in sight earmarks nothing.

mod caps;
mod cpus;
mod devices;
mod homes;
mod repeats;
mod volumes;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(crate) use self::homes::Home;
use crate::holds::Holds;
use crate::survey::Outside;
use crate::{
    ClassName, CpuRequest, CpuSet, Device, Finding, Grant, Hold, HoldId, Memory, Moment, Node,
    Obstacle, Part, Phase, Resource, Standing, UserId,
};

/// The most obstacles kept for one waiter.
pub(crate) const MAX_OBSTACLES: usize = 16;

/// What becomes of a waiter.
pub(crate) enum Verdict {
    Grant(Grant),
    /// An assigned hold's parts, each with its CPUs.
    Seat(Vec<Part>),
    Wait(Vec<Obstacle>),
    GiveUp(Vec<Obstacle>),
}

/// Resources that are held, or earmarked, by one hold.
struct Claim {
    by: HoldId,
    /// Whose job it is. An assigned hold is nobody's.
    user: Option<UserId>,
    standing: Standing,
    open_ended: bool,
    grant: Grant,
}

impl Claim {
    fn is_live_tenant(&self) -> bool {
        self.user.is_none() && self.standing == Standing::Live
    }

    /// A job ends. A pod or a service that is wanted need not, and a pod may be waiting behind whoever waits for it.
    fn is_endless(&self) -> bool {
        self.standing.is_indefinite() || (self.open_ended && self.standing == Standing::Live)
    }
}

/// How one request fares.
#[derive(Default)]
struct Attempt {
    /// With no obstacle, its grant. Otherwise what it could use.
    wants: Grant,
    obstacles: Vec<Obstacle>,
    /// It could not be served even if every drain and every live hold ended.
    indefinite: bool,
}

impl Attempt {
    fn note(&mut self, obstacle: Obstacle) {
        if self.obstacles.len() < MAX_OBSTACLES && !self.obstacles.contains(&obstacle) {
            self.obstacles.push(obstacle);
        }
    }

    /// Notes an obstacle that nothing under way will end.
    fn stall(&mut self, obstacle: Obstacle) {
        self.indefinite = true;
        self.note(obstacle);
    }

    fn absorb(&mut self, other: Self) {
        self.wants.add(&other.wants);
        other.obstacles.into_iter().for_each(|obstacle| self.note(obstacle));
    }
}

/// One walk of the queue.
pub(crate) struct Walk<'a> {
    node: &'a Node,
    outside: &'a Outside,
    /// The latest survey arrived in this very step.
    fresh: bool,
    /// Holds come before earmarks, so that a waiter is told of the holder first.
    claims: Vec<Claim>,
    volumes: volumes::Index,
    /// Online CPUs that no claim covers.
    spare: CpuSet,
    spare_memory: Memory,
    /// How many members of a capped class each user's earlier jobs wait for.
    queued: BTreeMap<(u32, ClassName), usize>,
    /// A hold that needs at least one spare CPU to stay so.
    sharer: Option<HoldId>,
    holds: &'a Holds,
    precedent: Option<repeats::Precedent<'a>>,
}

impl<'a> Walk<'a> {
    pub fn new(node: &'a Node, outside: &'a Outside, fresh: bool, holds: &'a Holds) -> Self {
        let mut walk = Self {
            node,
            outside,
            fresh,
            claims: Vec::new(),
            volumes: volumes::Index::default(),
            spare: node.topology.online().clone(),
            spare_memory: node.memory.minus(&outside.leftover),
            queued: BTreeMap::new(),
            sharer: None,
            holds,
            precedent: None,
        };
        for hold in holds.granted() {
            let Some(grant) = hold.grant() else { continue };
            let standing = outside.standing(hold, |user| walk.is_waiting(user));
            walk.claim(hold, standing, grant.clone());
            if hold.is_sharing() && (walk.sharer.is_none() || hold.is_open_ended()) {
                walk.sharer = Some(hold.id);
            }
        }
        walk
    }

    /// Waiters have run nothing yet, so a device that one inherited from its caller is in nobody's way.
    fn is_waiting(&self, id: HoldId) -> bool {
        self.holds.get(&id).is_some_and(|hold| hold.phase == Phase::Waiting)
    }

    fn judge(&mut self, hold: &Hold, now: Moment) -> Verdict {
        let request = &hold.request;
        let mut attempt = self.try_cpus_and_devices(request);
        self.try_memory(&request.memory, &mut attempt);
        self.try_volumes(&request.volumes, &mut attempt);
        for condition in &self.outside.latest.unmet {
            attempt.stall(Obstacle::Condition(condition.clone()));
        }
        let unsurveyed = self.needs_survey(hold, &attempt);
        self.try_caps(request, &mut attempt, unsurveyed);

        let checking = self.needs_survey(hold, &attempt);
        if !checking && attempt.obstacles.is_empty() {
            self.take(hold, Standing::Live, attempt.wants.clone());
            return Verdict::Grant(attempt.wants);
        }
        if !checking && hold.deadline().is_some_and(|deadline| deadline <= now) {
            return Verdict::GiveUp(attempt.obstacles);
        }
        if checking || !attempt.indefinite {
            self.take(hold, Standing::Ahead, attempt.wants);
        }
        Verdict::Wait(if checking { vec![Obstacle::Checking] } else { attempt.obstacles })
    }

    /// Neither a grant nor a refusal may rest on a survey older than the request.
    fn needs_survey(&self, hold: &Hold, attempt: &Attempt) -> bool {
        if !self.node.has_conditions && hold.request.devices.is_empty() {
            return false;
        }
        let seen = |device| self.finding(device).is_some();
        let confirmed = self.fresh && attempt.wants.devices.iter().all(seen);
        hold.seq >= self.outside.covers || (attempt.obstacles.is_empty() && !confirmed)
    }

    fn take(&mut self, hold: &Hold, standing: Standing, grant: Grant) {
        if hold.request.cpus == CpuRequest::Shared && grant.cpus.is_empty() {
            self.sharer.get_or_insert(hold.id);
        }
        self.claim(hold, standing, grant);
    }

    /// Keeps only what is new, so that a long queue for the same things stays a short list.
    fn claim(&mut self, hold: &Hold, standing: Standing, mut grant: Grant) {
        if standing == Standing::Ahead {
            grant.cpus = &grant.cpus & &self.spare;
            grant.memory = grant.memory.at_most(&self.spare_memory);
            let known = || self.claims.iter().map(|claim| &claim.grant);
            grant.devices.retain(|new| !known().any(|old| old.devices.contains(new)));
        }
        if grant != Grant::default() {
            self.spare = &self.spare - &grant.cpus;
            self.spare_memory = self.spare_memory.minus(&grant.memory);
            let user = (!hold.is_assigned()).then_some(hold.request.user);
            self.claims.push(Claim {
                by: hold.id,
                user,
                standing,
                open_ended: hold.is_open_ended(),
                grant,
            });
        }
    }

    /// Keeps later jobs off the memory that an assigned hold waits for.
    pub fn earmark_memory(&mut self, hold: &Hold, obstacles: &[Obstacle]) {
        if !obstacles.iter().any(|it| self.is_indefinite(it)) {
            let memory =
                hold.outstanding().memory.minus(&hold.grant().cloned().unwrap_or_default().memory);
            self.claim(hold, Standing::Ahead, Grant { memory, ..Grant::default() });
        }
    }

    fn try_memory(&self, memory: &Memory, attempt: &mut Attempt) {
        attempt.wants.memory = memory.clone();
        for (pages, _) in memory.minus(&self.spare_memory).iter() {
            let (mut obtainable, mut holders) = (self.node.memory.of(pages), Vec::new());
            for claim in self.claims.iter().filter(|it| it.grant.memory.of(pages) > 0) {
                let bytes = claim.grant.memory.of(pages);
                obtainable = obtainable.saturating_sub(if claim.is_endless() { bytes } else { 0 });
                holders.push((claim.standing, bytes, claim.by));
            }
            if self.node.memory.of(pages) < memory.of(pages) {
                attempt.stall(Obstacle::MemoryShort(pages, memory.of(pages)));
                continue;
            }
            let leftover = self.outside.leftover.of(pages);
            attempt.indefinite |= obtainable.saturating_sub(leftover) < memory.of(pages);
            if leftover > 0 {
                attempt.note(Obstacle::Leftover(pages, leftover));
            }
            holders.sort_by_key(|(standing, bytes, _)| {
                (*standing == Standing::Ahead, Reverse(*bytes))
            });
            for (standing, bytes, by) in holders {
                attempt.note(Obstacle::Hold {
                    resource: Resource::Memory(pages, bytes),
                    by,
                    standing,
                });
            }
        }
    }

    /// Notes an obstacle to something that has no substitute.
    fn require(&self, obstacle: Obstacle, attempt: &mut Attempt) {
        attempt.indefinite |= self.is_indefinite(&obstacle);
        attempt.note(obstacle);
    }

    fn is_indefinite(&self, obstacle: &Obstacle) -> bool {
        match obstacle {
            Obstacle::Hold { by, standing: Standing::Live, .. } => {
                self.claims.iter().any(|it| it.by == *by && it.is_endless())
            }
            Obstacle::Hold { standing, .. } => standing.is_indefinite(),
            Obstacle::Device(_, finding) => !finding.is_passing(),
            _ => true,
        }
    }

    fn finding(&self, device: &Device) -> Option<&Finding> {
        self.outside.latest.findings.get(device)
    }
}
