//! A long queue is mostly one request many times over, as a job array is. That needs only one decision.

use super::{Decision, Pass};
use crate::{Hold, HoldId, Obstacle, Request};

/// A waiter that left the walk as it found it.
pub(super) struct LastDecision<'a> {
    hold: &'a Hold,
    obstacles: Vec<Obstacle>,
    state: State,
}

/// A walk only ever adds, so these differ if anything does: its reservations, its queued members and its sharer.
type State = (usize, usize, Option<HoldId>);

impl<'a> Pass<'a> {
    /// Decides for the next waiter.
    pub fn serve(&mut self, hold: &'a Hold) -> Decision {
        let state = self.state();
        if let Some(last) = &self.last_decision
            && hold.deadline().is_none_or(|deadline| deadline > self.now)
            && last.state == state
            && self.alike(last.hold, hold)
        {
            let same = last.obstacles.clone();
            debug_assert!(matches!(self.decide(hold), Decision::Wait(anew) if anew == same));
            debug_assert!(self.state() == state);
            return Decision::Wait(same);
        }
        let decision = self.decide(hold);
        if let Decision::Wait(obstacles) = &decision
            && self.state() == state
        {
            self.last_decision = Some(LastDecision { hold, obstacles: obstacles.clone(), state });
        }
        decision
    }

    fn state(&self) -> State {
        (self.reservations.len(), self.queued.values().sum(), self.sharer)
    }

    fn alike(&self, a: &Hold, b: &Hold) -> bool {
        // Every field is named, so that a new one cannot be overlooked.
        let Request {
            user,
            cpus,
            devices,
            volumes,
            memory,
            policy,
            excluded,
            name: _,
            grace,
            wait_timeout: _,
            max_runtime,
            allocator: _,
            ports: _,
            assignments: _,
            unallocated: _,
            sharing: _,
            after: _,
            open_ended: _,
        } = &a.request;
        let theirs = &b.request;
        (a.seq < self.scans.covers) == (b.seq < self.scans.covers)
            && (*user == theirs.user || self.node.caps().next().is_none())
            && (cpus, policy, memory) == (&theirs.cpus, &theirs.policy, &theirs.memory)
            && (max_runtime, grace) == (&theirs.max_runtime, &theirs.grace)
            && (devices, excluded, volumes) == (&theirs.devices, &theirs.excluded, &theirs.volumes)
    }
}
