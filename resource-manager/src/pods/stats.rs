//! The counts of overlaps, and of what could not be guarded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Gap;
use crate::{HoldId, Ledger, Moment};

/// Since the agent's start.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// Waits of a pod for what was in use.
    pub overlaps_stopped: u64,
    /// Pods that went ahead on what another hold still had.
    pub overlaps_seen: u64,
    /// Containers with something that could not be guarded, by the reason.
    pub unguarded: BTreeMap<Gap, u64>,
    /// By the newcomer: those that it overlaps, and since when.
    ongoing: BTreeMap<HoldId, (BTreeSet<HoldId>, Moment)>,
    ended: Duration,
}

impl Stats {
    pub fn overlap_time(&self, now: Moment) -> Duration {
        self.ended + self.ongoing.values().map(|(_, since)| now.since(*since)).sum::<Duration>()
    }

    pub(super) fn overlap(&mut self, now: Moment, id: HoldId, holders: Vec<HoldId>) {
        self.overlaps_seen += u64::from(!self.ongoing.contains_key(&id));
        self.ongoing.entry(id).or_insert((BTreeSet::new(), now)).0.extend(holders);
    }

    pub(super) fn end_overlaps(&mut self, now: Moment, ledger: &Ledger) {
        let has_tasks = |id: &HoldId| ledger.hold(*id).is_some_and(|hold| !hold.is_vacated());
        let is_on = |id: &_, others: &BTreeSet<_>| has_tasks(id) && others.iter().any(has_tasks);
        let ended = self.ongoing.extract_if(.., |id, (holders, _)| !is_on(id, holders));
        self.ended += ended.map(|(_, (_, since))| now.since(since)).sum::<Duration>();
    }
}
