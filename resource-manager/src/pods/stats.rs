//! The counts of overlaps, and of what could not be guarded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Gap, Host, PodManager, Refusal};
use crate::{HoldId, Ledger, Moment, Obstacle, Resource};

/// Since the agent's start.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// Waits of a pod for what was in use.
    pub overlaps_stopped: u64,
    /// Pods that went ahead on what another hold still had.
    pub overlaps_seen: u64,
    /// Containers with something that could not be guarded, by the reason.
    pub unguarded: BTreeMap<Gap, u64>,
    /// By the newcomer.
    ongoing: BTreeMap<HoldId, Overlap>,
    ended: Duration,
}

#[derive(Clone, Debug)]
struct Overlap {
    since: Moment,
    /// Those on this node.
    holders: BTreeSet<HoldId>,
    /// What the gate would have said.
    cause: Refusal,
}

impl Overlap {
    /// Whether `holder` had the newcomer's CPUs, and now has nothing of the newcomer's.
    fn has_left(&self, ledger: &Ledger, newcomer: HoldId, holder: HoldId) -> bool {
        let had_cpus = |one: &_| matches!(one, Obstacle::Hold { resource: Resource::Cpus(_), by, .. } if *by == holder);
        let conflicts = || {
            let hold = ledger.hold(newcomer)?;
            Some(ledger.conflicts(hold, hold.grant()?))
        };
        self.cause.obstacles().iter().any(had_cpus)
            && conflicts().into_iter().flatten().all(|one| one.holder() != Some(holder))
    }
}

impl Stats {
    pub fn overlap_time(&self, now: Moment) -> Duration {
        self.ended + self.ongoing.values().map(|one| now.since(one.since)).sum::<Duration>()
    }

    /// The pods that are on what another still has, with what the gate would have said.
    pub fn overlaps(&self) -> impl Iterator<Item = (HoldId, &Refusal)> {
        self.ongoing.iter().map(|(id, overlap)| (*id, &overlap.cause))
    }

    pub(super) fn overlap(&mut self, since: Moment, id: HoldId, cause: Refusal) {
        self.overlaps_seen += u64::from(!self.ongoing.contains_key(&id));
        let holders = cause.holders().collect::<Vec<_>>();
        let new = Overlap { since, holders: BTreeSet::new(), cause };
        self.ongoing.entry(id).or_insert(new).holders.extend(holders);
    }
}

impl<H: Host> PodManager<H> {
    pub(super) fn end_overlaps(&mut self, ledger: &Ledger) {
        let has_tasks = |id: &HoldId| ledger.hold(*id).is_some_and(|hold| !hold.is_vacated());
        let mut ongoing = std::mem::take(&mut self.stats.ongoing);
        let is_over = |id: &HoldId, overlap: &mut Overlap| {
            let is_on = |holder| has_tasks(holder) && !overlap.has_left(ledger, *id, *holder);
            !has_tasks(id) || !(overlap.holders.iter().any(is_on) || self.overlaps_other_node(*id))
        };
        let ended =
            ongoing.extract_if(.., is_over).map(|(_, one)| self.host.now().since(one.since));
        self.stats.ended += ended.sum::<Duration>();
        self.stats.ongoing = ongoing;
    }
}
