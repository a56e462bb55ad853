//! The order of the queue: users take turns, and those who have lately used the least of a resource go first for it.
//!
//! All use fades at one rate, so a user who has nothing never falls behind one whom they were ahead of. What is
//! being collected for a large job is therefore not lost to those who were using it, and nobody waits for ever.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use crate::model::{Holds, Lane};
use crate::{Hold, HoldId, Moment, PastUse, ResourceKind, Shares, UserId};

const HALF_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A start counts as this many seconds of use, so that users whose use is equal alternate.
const START: f64 = 60.0;

/// What the order is worked out from.
pub(crate) trait Waiters {
    fn holds(&self) -> &Holds;

    fn shares(&self, hold: &Hold) -> Shares;

    /// Whether it waits for nothing but its turn and other holds.
    fn is_contending(&self, hold: &Hold) -> bool;

    fn first_contender(&self, lane: Lane) -> Option<&Hold> {
        self.holds().queued(lane).find(|hold| self.is_contending(hold))
    }
}

/// What is left of a second of use after this time.
fn faded(time: Duration) -> f64 {
    (-time.div_duration_f64(HALF_LIFE)).exp2()
}

/// One user's recent use of one kind of resource.
#[derive(Clone, Copy, Debug, Default)]
struct Use {
    /// Of all that the node has, as of `at`.
    seconds: f64,
    at: Moment,
    /// When one of their jobs last had any, if that was in this boot.
    last_had: Option<Moment>,
}

impl Use {
    fn plus(self, other: Self, now: Moment) -> Self {
        let left = |of: Self| of.seconds * faded(now.since(of.at));
        let last_had = self.last_had.max(other.last_had);
        Self { seconds: left(self) + left(other), at: now, last_had }
    }
}

/// The use of finished jobs, apart by the waiter that they passed. That of the others follows from their holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct FairShare(BTreeMap<(UserId, ResourceKind), BTreeMap<Option<HoldId>, Use>>);

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    priority: Reverse<i32>,
    /// Its user has had some since the oldest waiter came.
    has_had_turn: bool,
    used: Duration,
    seq: u64,
}

impl Rank {
    /// `oldest` is when the oldest waiter for the same kind was submitted.
    fn of(waiter: &Hold, Use { seconds, last_had, .. }: Use, oldest: Option<Moment>) -> Self {
        Self {
            priority: Reverse(waiter.priority),
            has_had_turn: oldest.is_none_or(|since| last_had.is_some_and(|had| had >= since)),
            used: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
            seq: waiter.seq,
        }
    }
}

impl FairShare {
    pub fn add(&mut self, past: PastUse, holds: &Holds, now: Moment) {
        let PastUse { user, shares, lasted, ago, passed } = past;
        let running = HALF_LIFE.as_secs_f64() / LN_2 * (1.0 - faded(lasted));
        let seconds = (START * faded(lasted) + running) * faded(ago);
        let is_gone = |waiter: &Option<HoldId>| waiter.is_some_and(|id| holds.get(&id).is_none());
        for (kind, share) in shares.0 {
            let parts = self.0.entry((user, kind)).or_default();
            let seconds = share.clamp(0.0, 1.0) * seconds;
            let new = Use { seconds, at: now, last_had: now.before(ago) };
            let stale = Vec::from_iter(parts.extract_if(.., |waiter, _| is_gone(waiter)));
            for (waiter, part) in stale.into_iter().chain([(passed, new)]) {
                let sum = parts.entry(if is_gone(&waiter) { None } else { waiter }).or_default();
                *sum = sum.plus(part, now);
            }
        }
    }

    /// Counts what a hold has had until now, if it is a job's.
    pub fn charge(&mut self, hold: &Hold, shares: Shares, holds: &Holds, now: Moment) {
        if hold.lane() != Lane::Managed {
            let lasted = hold.grant().map_or(Duration::ZERO, |_| now.since(hold.granted_at()));
            let (user, passed) = (hold.request.user, hold.passed);
            self.add(PastUse { user, shares, lasted, ago: Duration::ZERO, passed }, holds, now);
        }
    }

    /// The use that counts against a waiter. A backfilled job of its own user's does not, or it would lose its
    /// turn, and all that has been reserved for it.
    fn against(&self, waiter: &Hold, kind: &ResourceKind, holds: &Holds, now: Moment) -> Use {
        let has_passed = |id: HoldId| {
            holds.get(&id).is_some_and(|passed| passed.waits() && waiter.seq <= passed.seq)
        };
        let parts = self.0.get(&(waiter.request.user, kind.clone())).into_iter().flatten();
        let counted = parts.filter(|(passed, _)| !passed.is_some_and(has_passed));
        counted.fold(Use::default(), |sum, (_, part)| sum.plus(*part, now))
    }

    /// The waiters, from the first. It works out only as many as are taken.
    pub fn order<'a, W: Waiters>(
        &self,
        waiters: &'a W,
        now: Moment,
    ) -> impl Iterator<Item = &'a Hold> + use<'a, W> {
        let mut managed = waiters.holds().queued(Lane::Managed).peekable();
        let mut jobs = self.jobs(waiters, now).peekable();
        std::iter::from_fn(move || {
            let next_job = jobs.peek().map_or(u64::MAX, |job| job.seq);
            managed.next_if(|hold| hold.seq <= next_job).or_else(|| jobs.next())
        })
    }

    fn jobs<'a, W: Waiters>(
        &self,
        waiters: &'a W,
        now: Moment,
    ) -> impl Iterator<Item = &'a Hold> + use<'a, W> {
        let holds = waiters.holds();
        let lanes = Vec::from_iter(holds.lanes().filter(|lane| *lane != Lane::Managed));
        let has_rivals = lanes.len() > 1;
        let (mut used, mut oldest) = (Self::default(), BTreeMap::new());
        if has_rivals {
            used = self.clone();
            let running = holds.granted().filter(|hold| hold.lane() != Lane::Managed);
            running.for_each(|hold| used.charge(hold, waiters.shares(hold), holds, now));
            for hold in lanes.iter().filter_map(|lane| waiters.first_contender(*lane)) {
                let since = oldest.entry(waiters.shares(hold).main_kind().cloned()).or_insert(now);
                *since = hold.submitted.min(*since);
            }
        }

        let with_shares =
            move |hold| (hold, if has_rivals { waiters.shares(hold) } else { Shares::default() });
        let mut lanes = Vec::from_iter(
            lanes.into_iter().map(|lane| holds.queued(lane).map(with_shares).peekable()),
        );
        std::iter::from_fn(move || {
            let rank = |(hold, shares): &(&Hold, Shares)| {
                let kind = shares.main_kind();
                let own = kind.map(|kind| used.against(hold, kind, holds, now));
                Rank::of(hold, own.unwrap_or_default(), oldest.get(&kind.cloned()).copied())
            };
            let firsts = lanes.iter_mut().filter_map(|lane| Some((rank(lane.peek()?), lane)));
            let (hold, shares) = firsts.min_by_key(|(rank, _)| *rank)?.1.next()?;
            if waiters.is_contending(hold) {
                // Its user's next job is ranked as if this one had started.
                used.charge(hold, shares, holds, now);
            }
            Some(hold)
        })
    }
}
