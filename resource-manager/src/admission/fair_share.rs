//! The order of the queue: users take turns, and those who have lately used the least of a resource go first for it.
//!
//! All use fades at one rate, so a user who has nothing never falls behind one whom they were ahead of. What is
//! being collected for a large job is therefore not lost to those who were using it, and nobody waits for ever.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use crate::model::{Holds, Lane};
use crate::{Hold, Moment, PastUse, ResourceKind, Shares, UserId};

const HALF_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A start counts as this many seconds of use, so that users whose use is equal alternate.
const START: f64 = 60.0;

/// What the order is worked out from.
pub(crate) trait Waiters {
    fn holds(&self) -> &Holds;

    fn shares(&self, hold: &Hold) -> Shares;

    /// Whether it waits for nothing but its turn and other holds.
    fn is_contending(&self, hold: &Hold) -> bool;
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
    fn as_of(self, now: Moment) -> Self {
        Self { seconds: self.seconds * faded(now.since(self.at)), at: now, ..self }
    }
}

/// The use of finished jobs. That of the others follows from their holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct FairShare(BTreeMap<(UserId, ResourceKind), Use>);

/// Lowest first: the priority, whether its user has had a turn, their use, and its arrival.
type Rank = (i64, bool, u64, u64);

impl FairShare {
    pub fn add(&mut self, PastUse { user, shares, lasted, ago }: PastUse, now: Moment) {
        let running = HALF_LIFE.as_secs_f64() / LN_2 * (1.0 - faded(lasted));
        let seconds = (START * faded(lasted) + running) * faded(ago);
        for (kind, share) in shares.0 {
            let own = self.0.entry((user, kind)).or_default();
            *own = own.as_of(now);
            own.seconds += share.clamp(0.0, 1.0) * seconds;
            own.last_had = own.last_had.max(now.before(ago));
        }
    }

    /// Counts what a hold has had until now, if it is a job's.
    pub fn charge(&mut self, hold: &Hold, shares: Shares, now: Moment) {
        if hold.lane() != Lane::Managed {
            let lasted = hold.grant().map_or(Duration::ZERO, |_| now.since(hold.granted_at()));
            self.add(PastUse { user: hold.request.user, shares, lasted, ago: Duration::ZERO }, now);
        }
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
            running.for_each(|hold| used.charge(hold, waiters.shares(hold), now));
            let first_of =
                |lane: &Lane| holds.queued(*lane).find(|hold| waiters.is_contending(hold));
            for hold in lanes.iter().filter_map(first_of) {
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
            let rank = |(hold, shares): &(&Hold, Shares)| -> Rank {
                let kind = shares.main_kind().cloned();
                let since = oldest.get(&kind).copied();
                let own = kind.and_then(|kind| used.0.get(&(hold.request.user, kind)));
                let own = own.copied().unwrap_or_default().as_of(now);
                // Whoever has had no turn since the oldest waiter came gets one, whatever their use. The bits of
                // numbers that are not negative are in their order.
                (-i64::from(hold.priority), own.last_had >= since, own.seconds.to_bits(), hold.seq)
            };
            let firsts = lanes.iter_mut().filter_map(|lane| Some((rank(lane.peek()?), lane)));
            let (hold, shares) = firsts.min_by_key(|(rank, _)| *rank)?.1.next()?;
            if waiters.is_contending(hold) {
                used.charge(hold, shares, now);
            }
            Some(hold)
        })
    }
}
