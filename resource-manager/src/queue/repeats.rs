//! A long queue is mostly one request many times over, as a job array is. That needs only one verdict.

use super::{Verdict, Walk};
use crate::{Hold, HoldId, Moment, Obstacle, Request};

/// A waiter that left the walk as it found it.
pub(super) struct Precedent<'a> {
    hold: &'a Hold,
    obstacles: Vec<Obstacle>,
    state: State,
}

/// A walk only ever adds, so these differ if anything does: its claims, its queued members and its sharer.
type State = (usize, usize, Option<HoldId>);

impl<'a> Walk<'a> {
    /// Decides for the next waiter in order of arrival.
    pub fn serve(&mut self, hold: &'a Hold, now: Moment) -> Verdict {
        let (state, is_patient) = (self.state(), hold.deadline().is_none_or(|it| it > now));
        let applies =
            |it: &&Precedent| is_patient && it.state == state && self.alike(it.hold, hold);
        if let Some(same) = self.precedent.as_ref().filter(applies).map(|it| it.obstacles.clone()) {
            debug_assert!(
                matches!(self.judge(hold, now), Verdict::Wait(anew) if anew == same)
                    && self.state() == state
            );
            return Verdict::Wait(same);
        }
        let verdict = self.judge(hold, now);
        if let Verdict::Wait(obstacles) = &verdict
            && self.state() == state
        {
            self.precedent = Some(Precedent { hold, obstacles: obstacles.clone(), state });
        }
        verdict
    }

    fn state(&self) -> State {
        (self.claims.len(), self.queued.values().sum(), self.sharer)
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
            grace: _,
            patience: _,
            max_runtime: _,
            tenure: _,
            ports: _,
            parts: _,
            unallocated: _,
            sharing: _,
            open_ended: _,
        } = &a.request;
        let theirs = &b.request;
        (a.seq < self.outside.covers) == (b.seq < self.outside.covers)
            && (user, cpus, policy, memory)
                == (&theirs.user, &theirs.cpus, &theirs.policy, &theirs.memory)
            && (devices, excluded, volumes) == (&theirs.devices, &theirs.excluded, &theirs.volumes)
    }
}
