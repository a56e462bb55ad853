//! What happened: the log, the recent events, and the feed of new ones.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use resource_manager::{
    Change, Effect, Hold, HoldId, Ledger, Obstacle, Outcome, Rejection, UserId,
};
use tokio::sync::broadcast;
use tracing::{error, info, warn};

use crate::api::Named;
use crate::api::v1::{Cause, Event, Kind, Source};
use crate::kernel::now;
use crate::text::clip;
use crate::viewer::Viewer;
use crate::words;

/// How many events are kept, and how far a follower may fall behind.
const KEPT: usize = 4096;
const MAX_DETAIL_CHARS: usize = 2048;

/// An event, as each kind of reader is shown it.
pub struct Entry {
    /// As root is.
    pub event: Event,
    /// Its details for the hold's owner and for others, if it has paths.
    discreet: Option<[String; 2]>,
}

impl Entry {
    pub fn shown_to(&self, user: UserId) -> Event {
        match self.discreet.as_ref().filter(|_| !user.is_root()) {
            Some([own, others]) => {
                let detail = if user.0 == self.event.uid { own } else { others }.clone();
                Event { detail, ..self.event.clone() }
            }
            None => self.event.clone(),
        }
    }
}

pub struct History {
    recent: VecDeque<Arc<Entry>>,
    feed: broadcast::Sender<Arc<Entry>>,
    /// Waiters whose wait for other holds has been recorded. Each step of a queue is not news.
    queued: BTreeSet<HoldId>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            feed: broadcast::Sender::new(KEPT),
            queued: BTreeSet::new(),
        }
    }
}

impl History {
    /// Oldest first.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = &Arc<Entry>> {
        self.recent.iter()
    }

    /// The events that come after [`Self::recent`].
    pub fn follow(&self) -> broadcast::Receiver<Arc<Entry>> {
        self.feed.subscribe()
    }

    pub(super) fn recovered(&mut self, hold: &Hold) {
        self.push(hold, |viewer| {
            Some(Event { detail: held(viewer, hold), ..about(hold, Kind::Recovered) })
        });
    }

    pub(super) fn record(&mut self, ledger: &Ledger, effect: &Effect, via: Source) {
        let told = |hold, kind, obstacles, viewer: &Viewer| {
            let detail = words::sentence(ledger, viewer, hold, obstacles);
            Some(Event { detail, ..about(hold, kind) })
        };
        match (effect, effect.hold().and_then(|id| ledger.hold(id))) {
            (Effect::Changed(_, change), Some(hold)) => {
                self.push(hold, |viewer| changed(viewer, hold, change, via))
            }
            (Effect::Explain(id), Some(hold)) if self.is_news(*id, ledger.obstacles(*id)) => {
                self.push(hold, |viewer| told(hold, Kind::Waiting, ledger.obstacles(*id), viewer))
            }
            (Effect::Overlap(_, obstacles), Some(hold)) => {
                self.push(hold, |viewer| told(hold, Kind::Overlap, obstacles, viewer))
            }
            (Effect::Finished(hold, outcome), _) => {
                self.queued.remove(&hold.id);
                self.push(hold, |viewer| Some(finished(viewer, hold, outcome, via)));
            }
            _ => {}
        }
    }

    fn is_news(&mut self, id: HoldId, all: &[Obstacle]) -> bool {
        let only_holds = all.iter().all(|obstacle| matches!(obstacle, Obstacle::Hold { .. }));
        all != [Obstacle::Checking] && (!only_holds || self.queued.insert(id))
    }

    fn push(&mut self, hold: &Hold, event: impl Fn(&Viewer) -> Option<Event>) {
        let clipped = |it: Event| Event { detail: clip(&it.detail, MAX_DETAIL_CHARS), ..it };
        let event = |viewer| event(&viewer).map(clipped);
        let Some(whole) = event(Viewer::ROOT) else { return };
        let discreet = whole.detail.contains('/').then(|| {
            [Viewer::of(hold.request.user), Viewer::STRANGER]
                .map(|viewer| event(viewer).unwrap_or_default().detail)
        });
        match whole.kind() {
            Kind::Stuck => error!("{whole}"),
            Kind::Killed | Kind::Overlap => warn!("{whole}"),
            _ => info!("{whole}"),
        }
        let entry = Arc::new(Entry { event: whole, discreet });
        let _ = self.feed.send(entry.clone());
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
    }
}

fn held(viewer: &Viewer, hold: &Hold) -> String {
    words::grant(&viewer.grant(hold, hold.grant()))
}

fn changed(viewer: &Viewer, hold: &Hold, change: &Change, via: Source) -> Option<Event> {
    let (held, part) = (|| held(viewer, hold), |it| words::grant(&viewer.grant(hold, Some(it))));
    let (kind, detail) = match change {
        Change::Submitted => (Kind::Submitted, words::request(&viewer.request(hold))),
        Change::Reserved => (Kind::Reserved, held()),
        Change::Extended(more) => (Kind::Reserved, part(more)),
        Change::Running => (Kind::Running, String::new()),
        Change::Draining(_) => (Kind::Draining, String::new()),
        Change::Hurried | Change::Amended => return None,
        Change::Forgotten => {
            (Kind::Forgotten, "its name is free; its resources are not".to_owned())
        }
        Change::Killed => (Kind::Killed, "its grace period ended".to_owned()),
        Change::Stuck if hold.is_vacated() => {
            (Kind::Stuck, format!("{} is still not free; see: holdover why {}", held(), hold.id))
        }
        Change::Stuck => {
            (Kind::Stuck, format!("it outlived the kill; see: holdover why {}", hold.id))
        }
        Change::Freed(freed) => {
            let detail = Some(part(freed)).filter(|detail| !detail.is_empty())?;
            return Some(Event { detail, via: via.into(), ..about(hold, Kind::Freed) });
        }
    };
    Some(Event { detail, ..about(hold, kind) })
}

fn finished(viewer: &Viewer, hold: &Hold, outcome: &Outcome, via: Source) -> Event {
    match outcome {
        Outcome::Released(_) => {
            Event { detail: held(viewer, hold), via: via.into(), ..about(hold, Kind::Released) }
        }
        Outcome::Cancelled(cause) => {
            Event { cause: Cause::from(*cause).into(), ..about(hold, Kind::Cancelled) }
        }
        Outcome::Rejected(Rejection::DeviceTwice(..)) if !viewer.owns(hold) => {
            Event { detail: "it named a device twice".to_owned(), ..about(hold, Kind::Rejected) }
        }
        Outcome::Rejected(why) => Event { detail: why.to_string(), ..about(hold, Kind::Rejected) },
    }
}

fn about(hold: &Hold, kind: Kind) -> Event {
    Event {
        id: hold.id.to_string(),
        name: hold.request.name.to_string(),
        uid: hold.request.user.0,
        cause: hold.drain().map_or(Cause::Unspecified, |drain| drain.cause.into()).into(),
        ..Event::now(kind)
    }
}

impl Event {
    /// An event of this moment that is about no hold yet.
    pub fn now(kind: Kind) -> Self {
        // The formatter panics before 1970, and a node's clock can be anything.
        let time = SystemTime::now().max(SystemTime::UNIX_EPOCH);
        let time = humantime::format_rfc3339_micros(time).to_string();
        Self { time, monotonic_ns: now().0, kind: kind.into(), ..Self::default() }
    }
}

/// All but the time.
impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:9} {}", self.kind().word(), words::label(&self.name, &self.id))?;
        if matches!(self.kind(), Kind::Draining | Kind::Cancelled) {
            write!(f, ": {}", self.cause().phrase())?;
        }
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        match self.via() {
            Source::Unspecified => Ok(()),
            via => write!(f, " [{}]", via.word()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use resource_manager::{Grant, Phase, Request, Volume};
    use tokio::sync::broadcast::error::TryRecvError;

    use super::*;

    #[test]
    fn it_is_bounded_and_a_reader_that_falls_behind_is_told() {
        let volumes = vec![Volume { path: "/long".repeat(1000), extents: Vec::new() }];
        let hold = Hold {
            id: HoldId(1),
            seq: 0,
            request: Request::new("a".parse().unwrap(), UserId(1), Duration::ZERO),
            forgotten: false,
            submitted: now(),
            since: now(),
            phase: Phase::Running(Grant { volumes, ..Grant::default() }),
        };
        let mut history = History::default();
        let mut reader = history.follow();
        (0..KEPT + 7).for_each(|_| history.recovered(&hold));
        assert_eq!(history.recent().count(), KEPT);
        assert!(history.recent().all(|it| it.event.detail.len() == MAX_DETAIL_CHARS + "...".len()));
        assert_eq!(reader.try_recv().err(), Some(TryRecvError::Lagged(7)));
    }
}
