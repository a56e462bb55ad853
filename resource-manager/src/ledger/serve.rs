//! The end of each step: who can be served now, and why the rest wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Ledger;
use crate::HolderState::Leaked;
use crate::admission::{Decision, Pass};
use crate::{Cause, Change, Effect, Hold, HoldId, Obstacle, Outcome, Phase};

/// A walk that is cut short ends after this many waiters in a row that it cannot serve.
const STRIDE: usize = 2;
/// When the whole queue is walked after that. The next job has started by then.
const CATCH_UP: Duration = Duration::from_millis(5);
/// After [`Depth::Front`], each waiter adds this, as its processes add to the scan.
const CATCH_UP_EACH: Duration = Duration::from_micros(20);

/// How much of the queue a step must walk. Each waiter's decision depends only on those ahead of it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    Whole,
    /// Until it has served somebody.
    FirstGrant,
    /// For as long as it serves somebody. The rest would take a CPU from the scan that a handover waits for.
    Front,
    /// The step has freed nothing, so only reasons can have changed.
    None,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reasons {
    all: BTreeMap<HoldId, Vec<Obstacle>>,
    /// Those that only a scan can clear.
    rescanned: BTreeSet<HoldId>,
    /// Those that gave up in the last step, and are still to be told why.
    gave_up: Vec<HoldId>,
}

impl Reasons {
    pub fn of(&self, id: HoldId) -> &[Obstacle] {
        self.all.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn any_needs_rescan(&self) -> bool {
        self.rescanned.iter().any(|id| !self.gave_up.contains(id))
    }

    /// Returns whether they are new.
    fn set(&mut self, id: HoldId, obstacles: Vec<Obstacle>) -> bool {
        if self.all.get(&id) == Some(&obstacles) {
            return false;
        }
        self.clear(id);
        if obstacles.iter().any(Obstacle::needs_rescan) {
            self.rescanned.insert(id);
        }
        self.all.insert(id, obstacles);
        true
    }

    fn clear(&mut self, id: HoldId) {
        self.all.remove(&id);
        self.rescanned.remove(&id);
    }
}

impl Ledger {
    /// `fresh` says that the latest scan arrived in this step.
    pub(crate) fn serve_queue(&mut self, fresh: bool, depth: Depth) {
        // These come first: what the kubelet has assigned has no substitute.
        let mut decisions = self.serve_pods(fresh);
        let is_complete = self.holds.lanes().next().is_none()
            || (depth != Depth::None && self.pass(fresh, depth, &mut decisions));
        let scanned = if depth == Depth::Front { self.holds.queue_length() as u32 } else { 0 };
        let due = self.now + (CATCH_UP + CATCH_UP_EACH * scanned);
        self.catch_up =
            (!is_complete).then(|| self.catch_up.map_or(due, |earlier| earlier.min(due)));

        for id in std::mem::take(&mut self.reasons.gave_up) {
            self.reasons.clear(id);
        }
        let mut starts = Vec::new();
        for (id, decision) in decisions {
            match decision {
                Decision::Grant(grant) => {
                    self.note_passed(id);
                    self.enter(id, Phase::Reserved(grant), Change::Reserved);
                    starts.push(Effect::Start(id));
                }
                Decision::AssignCpus(assignments) => self.allocate(id, assignments),
                Decision::GiveUp(obstacles) => {
                    self.reasons.set(id, obstacles);
                    self.reasons.gave_up.push(id);
                    self.finish(id, Outcome::Cancelled(Cause::GaveUp));
                }
                Decision::Wait(obstacles) => {
                    self.scans.is_due |= obstacles == [Obstacle::Checking];
                    // What keeps a leaked device can change while the obstacle stays the same.
                    let leak = |why: &_| matches!(why, Obstacle::Hold { state: Leaked, .. });
                    let has_leak = fresh && obstacles.iter().any(leak);
                    if self.reasons.set(id, obstacles) || has_leak {
                        self.effects.push(Effect::Explain(id));
                    }
                }
            }
        }
        // Such a job has earmarked nothing, so its going changes no decision.
        while self.cancel_dependents() {}
        for id in self.holds.reindex() {
            if !self.hold(id).is_some_and(Hold::waits) && !self.reasons.gave_up.contains(&id) {
                self.reasons.clear(id);
            }
        }
        self.repin_shared();
        self.effects.append(&mut starts);
    }

    /// Adds the queue's decisions. Returns whether it came to its end.
    fn pass(&self, fresh: bool, depth: Depth, decisions: &mut Vec<(HoldId, Decision)>) -> bool {
        let mut pass = Pass::new(&self.node, &self.scans, fresh, &self.holds, self.now);
        let decided: BTreeSet<_> = decisions.iter().map(|(id, _)| *id).collect();
        for (id, decision) in decisions.iter() {
            if let (Some(hold), Decision::Wait(obstacles)) = (self.hold(*id), decision) {
                pass.earmark_memory(hold, obstacles);
            }
        }
        // Those in a row that it has not served, once it may be cut short.
        let mut unserved = (depth == Depth::Front).then_some(0);
        for hold in self.queue().filter(|hold| !decided.contains(&hold.id)) {
            if unserved >= Some(STRIDE) {
                return false;
            }
            let decision = match self.not_ready(hold) {
                none if none.is_empty() && hold.is_pod() => pass.allocate(hold),
                none if none.is_empty() => pass.serve(hold),
                why if hold.deadline().is_some_and(|at| at <= self.now) => Decision::GiveUp(why),
                why => Decision::Wait(why),
            };
            let restarts_count = matches!(decision, Decision::Grant(_)) && depth != Depth::Whole;
            unserved = if restarts_count { Some(0) } else { unserved.map(|count| count + 1) };
            decisions.push((hold.id, decision));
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
