//! The end of each step: who can be served now, and why the rest wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::queue::{Verdict, Walk};
use crate::{Cause, Change, Effect, HoldId, Ledger, Obstacle, Outcome, Phase, Standing};

/// A walk that is cut short ends after this many waiters in a row that it cannot serve.
const STRIDE: usize = 2;
/// When the whole queue is walked after that. The next job has started by then.
const CATCH_UP: Duration = Duration::from_millis(5);

/// How much of the queue a step must walk. Each waiter's verdict depends only on those ahead of it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    Whole,
    /// Until it has served somebody.
    FirstGrant,
    /// The step has freed nothing, so only reasons can have changed.
    Head,
}

/// Why each waiter waits.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reasons {
    all: BTreeMap<HoldId, Vec<Obstacle>>,
    /// Those that only a survey can clear.
    outside: BTreeSet<HoldId>,
    /// Those that gave up in the last step, and are still to be told why.
    gave_up: Vec<HoldId>,
}

impl Reasons {
    pub fn of(&self, id: HoldId) -> &[Obstacle] {
        self.all.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn any_outside(&self) -> bool {
        self.outside.iter().any(|id| !self.gave_up.contains(id))
    }

    /// Returns whether they are new.
    fn set(&mut self, id: HoldId, obstacles: Vec<Obstacle>) -> bool {
        if self.all.get(&id) == Some(&obstacles) {
            return false;
        }
        self.clear(id);
        self.outside.extend(obstacles.iter().any(Obstacle::is_outside).then_some(id));
        self.all.insert(id, obstacles);
        true
    }

    fn clear(&mut self, id: HoldId) {
        self.all.remove(&id);
        self.outside.remove(&id);
    }
}

impl Ledger {
    /// `fresh` says that the latest survey arrived in this step.
    pub(crate) fn serve_queue(&mut self, fresh: bool, reach: Reach) {
        // These come first: what another allocator has assigned has no substitute.
        let mut verdicts = self.serve_assigned(fresh);
        let is_whole =
            self.holds.queued().next().is_none() || self.walk(fresh, reach, &mut verdicts);
        self.catch_up = (!is_whole).then(|| self.catch_up.unwrap_or(self.now + CATCH_UP));

        std::mem::take(&mut self.reasons.gave_up).into_iter().for_each(|id| self.reasons.clear(id));
        let mut starts = Vec::new();
        for (id, verdict) in verdicts {
            match verdict {
                Verdict::Grant(grant) => {
                    self.enter(id, Phase::Reserved(grant), Change::Reserved);
                    starts.push(Effect::Start(id));
                }
                Verdict::Seat(parts) => self.seat(id, parts),
                Verdict::GiveUp(obstacles) => {
                    self.reasons.set(id, obstacles);
                    self.reasons.gave_up.push(id);
                    self.finish(id, Outcome::Cancelled(Cause::GaveUp));
                }
                Verdict::Wait(obstacles) => {
                    self.outside.wanted |= obstacles == [Obstacle::Checking];
                    // What keeps a leaked device can change while the obstacle stays the same.
                    let leak = |it: &Obstacle| {
                        matches!(it, Obstacle::Hold { standing: Standing::Leaked, .. })
                    };
                    let has_leak = fresh && obstacles.iter().any(leak);
                    if self.reasons.set(id, obstacles) || has_leak {
                        self.effects.push(Effect::Explain(id));
                    }
                }
            }
        }
        for id in self.holds.tidy() {
            if !self.hold(id).is_some_and(|hold| hold.waits())
                && !self.reasons.gave_up.contains(&id)
            {
                self.reasons.clear(id);
            }
        }
        self.repin_shared();
        self.effects.append(&mut starts);
    }

    /// Adds the queue's verdicts. Returns whether it came to its end.
    fn walk(&self, fresh: bool, mut reach: Reach, verdicts: &mut Vec<(HoldId, Verdict)>) -> bool {
        let mut walk = Walk::new(&self.node, &self.outside, fresh, &self.holds);
        let decided: BTreeSet<_> = verdicts.iter().map(|it| it.0).collect();
        for (id, verdict) in verdicts.iter() {
            if let (Some(hold), Verdict::Wait(obstacles)) = (self.hold(*id), verdict) {
                walk.earmark_memory(hold, obstacles);
            }
        }
        let mut unserved = 0;
        for hold in self.holds.queued().filter(|hold| !decided.contains(&hold.id)) {
            if reach == Reach::Head && unserved >= STRIDE {
                return false;
            }
            let verdict = match self.suspended.get(&hold.id) {
                Some(reason) if hold.deadline().is_some_and(|deadline| deadline <= self.now) => {
                    Verdict::GiveUp(vec![Obstacle::Suspended(reason.clone())])
                }
                Some(reason) => Verdict::Wait(vec![Obstacle::Suspended(reason.clone())]),
                None if hold.is_assigned() => walk.seat(hold),
                None => walk.serve(hold, self.now),
            };
            unserved += 1;
            if matches!(verdict, Verdict::Grant(_)) && reach != Reach::Whole {
                (reach, unserved) = (Reach::Head, 0);
            }
            verdicts.push((hold.id, verdict));
        }
        true
    }

    pub(crate) fn repin_shared(&mut self) {
        let shared = self.shared_cpus();
        if shared != self.shared && !shared.is_empty() {
            let sharers = self.holds.granted().filter(|hold| hold.is_sharing());
            self.effects.extend(sharers.map(|hold| Effect::Repin(hold.id, shared.clone())));
        }
        self.shared = shared;
    }
}
