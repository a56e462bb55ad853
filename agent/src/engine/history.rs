//! What happened: the log, the recent events, the feed of new ones, and the timeline's samples.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use resource_manager::{
    Change, Effect, Hold, HoldId, Ledger, Moment, Obstacle, Outcome, Rejection,
};
use tokio::sync::broadcast;

use super::HEAD_START;
use crate::explain::{self, Told, Viewer};
use crate::linux::{now, wall_micros, wall_micros_at};
use crate::state::history::{Entry, EventKind, HistoryLog, Sample, Source};

/// How many events are kept in memory, and how far a follower may fall behind.
const KEPT: usize = 4096;
/// What a restart has recovered is no news. It waits for the first new event, or for this long.
const RECOVERY_HEAD_START: Duration = Duration::from_secs(1);

pub struct History {
    recent: VecDeque<Arc<Entry>>,
    feed: broadcast::Sender<Arc<Entry>>,
    /// Waiters whose wait for other holds has been recorded. A move up the queue is no new event.
    queued: BTreeSet<HoldId>,
    disk: HistoryLog,
    /// What has yet to be passed on to the log, the feed and the disk.
    unsent: Vec<Unsent>,
    /// When to do that. Each of them wakes a thread, which would take a CPU from a job that is starting.
    flush_at: Option<Moment>,
    log: fn(&Entry),
}

enum Unsent {
    Event(Arc<Entry>),
    Sample(Box<Sample>),
    Finished(u64, HoldId),
}

impl History {
    /// `log` writes an event to the agent's log.
    pub fn new(disk: HistoryLog, log: fn(&Entry)) -> Self {
        let (recent, queued, unsent, flush_at) = Default::default();
        Self { recent, feed: broadcast::Sender::new(KEPT), queued, disk, unsent, flush_at, log }
    }

    /// Oldest first.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = &Arc<Entry>> {
        self.recent.iter()
    }

    /// The events that come after [`Self::recent`].
    pub fn follow(&self) -> broadcast::Receiver<Arc<Entry>> {
        self.feed.subscribe()
    }

    pub fn disk(&self) -> &HistoryLog {
        &self.disk
    }

    pub(super) fn deadline(&self) -> Option<Moment> {
        self.flush_at
    }

    pub(super) fn close(&mut self) {
        self.flush();
        self.disk.close();
    }

    fn defer(&mut self, item: Unsent) {
        let soon = now() + HEAD_START;
        self.flush_at = Some(self.flush_at.map_or(soon, |at| at.min(soon)));
        self.unsent.push(item);
    }

    /// Call before [`Self::follow`], or a follower would get these twice.
    pub(super) fn flush(&mut self) {
        self.flush_at = None;
        for unsent in std::mem::take(&mut self.unsent) {
            match unsent {
                Unsent::Event(entry) => {
                    (self.log)(&entry);
                    let _ = self.feed.send(entry.clone());
                    self.disk.event(entry);
                }
                Unsent::Sample(sample) => self.disk.sample(*sample),
                Unsent::Finished(at, id) => self.disk.finished(at, id),
            }
        }
    }

    /// Call it before anything else is recorded.
    pub(super) fn recovered(&mut self, ledger: &Ledger) {
        for hold in ledger.holds() {
            self.push(Entry::about(hold, EventKind::Recovered, held(hold)));
            self.sample(ledger, hold, wall_micros_at(hold.since));
        }
        self.flush_at = self.flush_at.map(|_| now() + RECOVERY_HEAD_START);
    }

    pub(super) fn abandoned(&mut self, hold: &Hold, by: &str, reason: &str) {
        let overruled = Some((by.to_owned(), reason.to_owned()));
        self.push(Entry { overruled, ..Entry::about(hold, EventKind::Abandoned, held(hold)) });
    }

    pub(super) fn record(&mut self, ledger: &Ledger, effect: &Effect, via: Source) {
        let told = |hold, kind, obstacles| {
            let why = Told::of(hold, |viewer| explain::sentence(ledger, viewer, hold, obstacles));
            Entry::about(hold, kind, why)
        };
        match (effect, effect.hold().and_then(|id| ledger.hold(id))) {
            (Effect::Changed(_, change), Some(hold)) => {
                if let Some(entry) = changed(hold, change, via) {
                    self.push(entry);
                }
                self.sample(ledger, hold, wall_micros());
            }
            (Effect::Explain(id), Some(hold)) if self.is_new_wait(*id, ledger.obstacles(*id)) => {
                self.push(told(hold, EventKind::Waiting, ledger.obstacles(*id)));
                self.sample(ledger, hold, wall_micros());
            }
            (Effect::Overlap(_, obstacles), Some(hold)) => {
                self.push(told(hold, EventKind::Overlap, obstacles))
            }
            (Effect::Finished(hold, outcome), _) => {
                self.queued.remove(&hold.id);
                if let Some(entry) = finished(hold, outcome, via) {
                    self.push(entry);
                }
                self.defer(Unsent::Finished(wall_micros(), hold.id));
            }
            _ => {}
        }
    }

    /// A reset begins and ends with no change to its hold.
    pub(super) fn scanned(&mut self, ledger: &Ledger) {
        for hold in ledger.resource_holders().filter(|hold| !hold.kept_devices().is_empty()) {
            self.sample(ledger, hold, wall_micros());
        }
    }

    fn is_new_wait(&mut self, id: HoldId, all: &[Obstacle]) -> bool {
        let only_holds = all.iter().all(|obstacle| matches!(obstacle, Obstacle::Hold { .. }));
        all != [Obstacle::Checking] && (!only_holds || self.queued.insert(id))
    }

    fn sample(&mut self, ledger: &Ledger, hold: &Hold, since_us: u64) {
        self.defer(Unsent::Sample(Sample::of(ledger, hold, since_us).into()));
    }

    fn push(&mut self, entry: Entry) {
        let entry = Arc::new(entry);
        self.defer(Unsent::Event(entry.clone()));
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
    }
}

fn held(hold: &Hold) -> Told {
    Told::of(hold, |viewer| explain::grant(&viewer.grant(hold, hold.grant())))
}

fn changed(hold: &Hold, change: &Change, via: Source) -> Option<Entry> {
    let show = |viewer: &Viewer, grant| explain::grant(&viewer.grant(hold, grant));
    let part = |grant| Told::of(hold, |viewer| show(viewer, Some(grant)));
    let plain = |text: &str| Told::of(hold, |_| text.to_owned());
    let stuck = |viewer: &Viewer| {
        let see = format_args!("see: holdover why {}", hold.id);
        if hold.is_vacated() {
            format!("{} is still not free; {see}", show(viewer, hold.grant()))
        } else if explain::was_given_up(hold) {
            format!("its cgroup is still not empty; {see}")
        } else {
            format!("it outlived the kill; {see}")
        }
    };
    let request = |viewer: &Viewer| explain::request(&viewer.request(hold));
    let (kind, detail) = match change {
        Change::Submitted => (EventKind::Submitted, Told::of(hold, request)),
        Change::Reserved => (EventKind::Reserved, held(hold)),
        Change::Extended(more) => (EventKind::Reserved, part(more)),
        Change::Running => (EventKind::Running, Told::default()),
        Change::Draining(_) => (EventKind::Draining, Told::default()),
        Change::GraceShortened | Change::Amended | Change::Abandoned => return None,
        Change::Forgotten => {
            (EventKind::Forgotten, plain("its name is free; its resources are not"))
        }
        Change::Killed if explain::was_given_up(hold) => return None,
        Change::Killed => (EventKind::Killed, plain("its grace period ended")),
        Change::Stuck => (EventKind::Stuck, Told::of(hold, stuck)),
        Change::Freed(freed) => {
            let detail = Some(part(freed)).filter(|detail| !detail.is_empty())?;
            return Some(Entry { via, ..Entry::about(hold, EventKind::Freed, detail) });
        }
    };
    Some(Entry::about(hold, kind, detail))
}

fn finished(hold: &Hold, outcome: &Outcome, via: Source) -> Option<Entry> {
    let entry = |kind, detail| Entry::about(hold, kind, detail);
    let redacted = |why: &Rejection, viewer: &Viewer| match why {
        Rejection::DeviceTwice(..) if !viewer.owns(hold) => "it named a device twice".to_owned(),
        _ => why.to_string(),
    };
    Some(match outcome {
        Outcome::Released(_) => Entry { via, ..entry(EventKind::Released, held(hold)) },
        Outcome::Cancelled(cause) => {
            Entry { cause: *cause as i32, ..entry(EventKind::Cancelled, Told::default()) }
        }
        Outcome::Rejected(why) => {
            entry(EventKind::Rejected, Told::of(hold, |viewer| redacted(why, viewer)))
        }
        // An abandonment has an event of its own, with who and why.
        Outcome::Abandoned(_) => return None,
    })
}

#[cfg(test)]
mod tests {
    use resource_manager::{Grant, Phase, Request, UserId, Volume};
    use tokio::sync::broadcast::error::TryRecvError;

    use super::*;

    #[test]
    fn it_is_bounded_and_a_reader_that_falls_behind_is_told() {
        let volumes = vec![Volume::new("/long".repeat(1000), Vec::new())];
        let hold = Hold {
            granted: None,
            priority: 0,
            passed: None,
            exit: None,
            id: HoldId(1),
            seq: 0,
            request: Request::new("a".parse().unwrap(), UserId(1), Duration::ZERO),
            forgotten: false,
            submitted: now(),
            since: now(),
            phase: Phase::Running(Grant { volumes, ..Grant::default() }),
        };
        let dir = tempfile::tempdir().unwrap();
        let mut history = History::new(HistoryLog::open(dir.path().to_owned()).unwrap(), |_| {});
        let mut reader = history.follow();
        (0..KEPT + 7)
            .for_each(|_| history.push(Entry::about(&hold, EventKind::Recovered, held(&hold))));
        history.flush();
        assert_eq!(history.recent().count(), KEPT);
        assert!(
            history
                .recent()
                .all(|entry| entry.detail.shown_to(UserId(0), entry.user).len()
                    == 2048 + "...".len())
        );
        assert_eq!(reader.try_recv().err(), Some(TryRecvError::Lagged(7)));
        history.disk.close();
    }
}
