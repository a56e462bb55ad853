//! The queue as people see and change it: its order, priorities, start times, and jobs that run after others.

use super::Ledger;
use crate::admission::{Pass, Waiters};
use crate::model::{Holds, Lane};
use crate::{
    Cause, Change, Device, Effect, Hold, HoldId, Moment, Obstacle, Outcome, Phase, Shares,
};

/// No start is estimated for a waiter further back than this.
const MAX_PLANNED: usize = 256;

impl Waiters for Ledger {
    fn holds(&self) -> &Holds {
        &self.holds
    }

    fn shares(&self, hold: &Hold) -> Shares {
        self.shares_of(hold)
    }

    fn is_contending(&self, hold: &Hold) -> bool {
        !self.obstacles(hold.id).iter().any(Obstacle::outlasts_turn)
    }
}

impl Ledger {
    /// The waiters that the queue serves, from the first.
    pub fn queue(&self) -> impl Iterator<Item = &Hold> {
        self.fair_share.order(self, self.now)
    }

    pub fn shares_of(&self, hold: &Hold) -> Shares {
        Shares::of(&hold.request, &self.node, self.inventory())
    }

    /// When a waiter starts if the queue keeps its order, and each job in its way runs to its limit.
    pub fn expected_start(&self, id: HoldId, now: Moment) -> Option<Moment> {
        let mut pass = Pass::new(&self.node, &self.scans, false, &self.holds, now);
        let ready = self.queue().take(MAX_PLANNED).filter(|hold| self.not_ready(hold).is_empty());
        ready.map(|hold| (hold.id, pass.plan(hold))).find(|(planned, _)| *planned == id)?.1
    }

    /// The devices that nobody has, and that are kept for a waiter.
    pub fn earmarked_devices(&self, now: Moment) -> Vec<(Device, HoldId)> {
        let mut pass = Pass::new(&self.node, &self.scans, false, &self.holds, now);
        for hold in self.queue().filter(|hold| !hold.is_pod() && self.not_ready(hold).is_empty()) {
            pass.serve(hold);
        }
        pass.earmarked_devices()
    }

    /// Why a waiter could not start even on an idle node.
    pub(super) fn not_ready(&self, hold: &Hold) -> Vec<Obstacle> {
        let suspension = self.suspended.get(&hold.id).copied().map(Obstacle::Suspended);
        suspension
            .into_iter()
            .chain(hold.request.after.iter().copied().map(Obstacle::After))
            .collect()
    }

    /// Records which waiter of its own user's a job goes ahead of. Call before its grant.
    pub(super) fn note_passed(&mut self, id: HoldId) {
        let Some(job) = self.hold(id).filter(|hold| hold.lane() != Lane::Managed) else { return };
        let first = self.first_contender(job.lane());
        let passed = first.filter(|first| first.seq < job.seq).map(|first| first.id);
        if let Some(job) = self.holds.get_mut(&id) {
            job.passed = passed;
        }
    }

    pub(super) fn prioritize(&mut self, id: HoldId, priority: i32) {
        let waits =
            self.hold(id).is_some_and(|hold| hold.phase == Phase::Waiting && !hold.is_pod());
        if waits && let Some(hold) = self.holds.remove(&id) {
            self.holds.insert(Hold { priority, ..hold });
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    /// Tells the jobs that are to run after a hold that it has succeeded. Call before its end is stored.
    pub(super) fn release_dependents(&mut self, succeeded: HoldId) {
        for &id in &self.dependents {
            if self.holds.get(&id).is_some_and(|hold| hold.request.after.contains(&succeeded))
                && let Some(hold) = self.holds.get_mut(&id)
            {
                hold.request.after.remove(&succeeded);
                self.effects.push(Effect::Changed(id, Change::Amended));
            }
        }
    }

    /// Cancels each job that is to run after one that has gone without success. Returns whether there was any.
    pub(super) fn cancel_dependents(&mut self) -> bool {
        let holds = &self.holds;
        self.dependents
            .retain(|id| holds.get(id).is_some_and(|hold| !hold.request.after.is_empty()));
        let is_gone = |id: &HoldId| holds.get(id).is_none();
        let is_doomed =
            |id: &HoldId| holds.get(id).is_some_and(|hold| hold.request.after.iter().any(is_gone));
        let doomed = Vec::from_iter(self.dependents.iter().copied().filter(is_doomed));
        for &id in &doomed {
            self.finish(id, Outcome::Cancelled(Cause::Dependency));
        }
        !doomed.is_empty()
    }
}
