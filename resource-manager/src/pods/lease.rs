//! One pod's Lease: when it is written, when the other nodes' are read, and when it is deleted.
//!
//! A pod writes its own Lease and then reads the others, so of two that race, at least one sees the other.
//! A pod that has to wait deletes its Lease. Of those that race, the one with the least UID does that last, and so wins.

use std::time::Duration;

use super::{OtherWriter, Refusal, Writer};
use crate::Moment;

/// How often a waiter reads again. A watch tells it of Leases, but nothing tells it of nodes.
const READ_PERIOD: Duration = Duration::from_secs(5);
/// The same for a pod that overlaps another, and reads only to find when that ends.
const OVERLAP_READ_PERIOD: Duration = Duration::from_secs(300);
/// For this long, a read that found no other Lease spares the gate a new one.
const RECENT: Duration = Duration::from_secs(10);
/// How long the winner of a race waits for the others to withdraw. It doubles with each race.
const TIME_TO_WITHDRAW: Duration = Duration::from_secs(2);
/// The longest pause after a failure or a wake-up. It doubles with each failure in a row, or with each race.
const PAUSE: Duration = Duration::from_millis(100);
const MAX_DOUBLINGS: u32 = 6;
/// A successor is to start within 2 s.
const MAX_WAKE_DOUBLINGS: u32 = 3;

/// One is under way for a pod at a time. Each is answered with a [`LeaseEvent::Answered`].
#[derive(Clone, Debug)]
pub enum LeaseRequest {
    Write(Writer),
    /// Find the other nodes' writers of this pod's volumes: the Leases as of no earlier than its own, and their pods as of now.
    Read(Writer),
    /// With the pod's UID. If the request is held up, it must not delete what a later one has written.
    Delete(String),
}

impl LeaseRequest {
    pub fn uid(&self) -> &str {
        match self {
            Self::Write(Writer { uid, .. })
            | Self::Read(Writer { uid, .. })
            | Self::Delete(uid) => uid,
        }
    }
}

#[derive(Clone, Debug)]
pub enum LeaseAnswer {
    Written,
    Read(Vec<OtherWriter>),
    Deleted,
    /// With the cause. The request may have taken effect, or may yet.
    Failed(String),
}

#[derive(Clone, Debug)]
pub enum LeaseEvent {
    /// With the pod's UID.
    Answered(String, LeaseAnswer),
    /// This node's Leases, at the agent's start and from time to time. The list may be out of date.
    Listed(Vec<Writer>),
    /// A Lease on this persistent volume may have changed.
    Changed(String),
}

/// What the API server has.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stored {
    #[default]
    Nothing,
    Unknown,
    Current,
}

/// The outcome of a read.
struct Seen {
    at: Moment,
    others: usize,
    /// Those that the pod conflicts with, whether or not their Leases count.
    conflicts: Vec<OtherWriter>,
}

/// What a pod needs of its Lease.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// It may be writing, or cannot be kept from that.
    Keep,
    /// It has yet to write, and can be made to wait.
    Acquire,
    Release,
}

#[derive(Default)]
pub(super) struct Lease {
    writer: Writer,
    stored: Stored,
    /// Writing clears it, so with a current Lease it is from a later read.
    seen: Option<Seen>,
    read_at: Option<Moment>,
    is_under_way: bool,
    /// `writer` has changed since the request under way was sent.
    is_outdated: bool,
    /// The gate has had a read made for its next answer.
    is_asked: bool,
    /// No request is sent before this.
    paused_until: Moment,
    failures: u32,
    /// How often it has written its Lease and then found that it must wait.
    races: u32,
    error: Option<String>,
    /// An earlier agent wrote it, and may have known of tasks that this one does not.
    pub is_inherited: bool,
    /// It is not deleted before this.
    pub kept_until: Moment,
}

impl Lease {
    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    pub fn set_writer(&mut self, writer: Writer) {
        if self.writer != writer {
            (self.writer, self.seen, self.is_outdated) = (writer, None, self.is_under_way);
            if self.stored == Stored::Current {
                self.stored = Stored::Unknown;
            }
        }
    }

    /// A list is never taken at its word. Where it differs, the Lease is written or deleted again.
    pub fn compare(&mut self, listed: Option<&Writer>) {
        if listed != Some(&self.writer).filter(|_| self.stored == Stored::Current) {
            self.stored = Stored::Unknown;
        }
    }

    pub fn is_absent(&self) -> bool {
        self.stored == Stored::Nothing && !self.is_under_way
    }

    pub fn conflicts(&self) -> impl Iterator<Item = &OtherWriter> {
        self.seen.iter().flat_map(|seen| &seen.conflicts)
    }

    pub fn is_blocked(&self) -> bool {
        self.conflicts().any(OtherWriter::counts)
    }

    /// [`Refusal::OtherNode`], if the pod is blocked.
    pub fn blockers(&self) -> Option<Refusal> {
        let holders = self.conflicts().filter(|other| other.counts()).cloned();
        self.is_blocked().then(|| Refusal::OtherNode(self.writer.clone(), holders.collect()))
    }

    pub fn read_soon(&mut self, now: Moment) {
        self.read_at = Some(now);
    }

    /// Another Lease has changed. The pause keeps many waiters from all writing at once.
    pub fn wake(&mut self, now: Moment, random: u64) {
        self.read_at.get_or_insert(now + pause(self.races.min(MAX_WAKE_DOUBLINGS), random));
    }

    /// Whether the pod may start to write. With `can_wait`, the caller asks again when a read has come.
    pub fn admit(&mut self, now: Moment, can_wait: bool) -> Result<(), Refusal> {
        let alone =
            self.seen.as_ref().filter(|seen| seen.others == 0 && self.stored == Stored::Current);
        // Whoever has come since was live beside this pod, so an old read will do where a new one cannot be had.
        let can_read = can_wait && self.error.is_none();
        let is_known = alone.is_some_and(|seen| now.since(seen.at) < RECENT || !can_read);
        // A pod that was live at the last read may have been force-deleted since.
        if !is_known && !self.is_asked {
            self.read_soon(now);
        }
        let refusal = self.refusal().filter(|_| !is_known);
        self.is_asked = refusal.is_some();
        refusal.map_or(Ok(()), Err)
    }

    /// Why the pod may not start to write, going by the reads that have been asked for.
    pub fn refusal(&self) -> Option<Refusal> {
        let is_clear =
            self.stored == Stored::Current && self.read_at.is_none() && !self.is_under_way;
        self.blockers().or_else(|| (!is_clear).then(|| Refusal::NoLease(self.error.clone())))
    }

    /// The next request, and the earliest time for it. Without `may_delete`, it is never a deletion.
    pub fn next(&self, need: Need, may_delete: bool) -> Option<(Moment, LeaseRequest)> {
        let is_wanted = need == Need::Keep || (need == Need::Acquire && !self.is_blocked());
        let writer = || self.writer.clone();
        let (at, request) = match self.stored {
            _ if self.is_under_way => return None,
            Stored::Nothing | Stored::Unknown if is_wanted => (None, LeaseRequest::Write(writer())),
            Stored::Current | Stored::Unknown if !is_wanted && may_delete => {
                (None, LeaseRequest::Delete(self.writer.uid.clone()))
            }
            _ if need == Need::Release => return None,
            _ => (Some(self.next_read(need)?), LeaseRequest::Read(writer())),
        };
        Some((at.unwrap_or_default().max(self.paused_until), request))
    }

    fn next_read(&self, need: Need) -> Option<Moment> {
        let period = if need == Need::Keep { OVERLAP_READ_PERIOD } else { READ_PERIOD };
        let periodic =
            self.seen.as_ref().filter(|_| self.is_blocked()).map(|seen| seen.at + period);
        periodic.into_iter().chain(self.read_at).min()
    }

    pub fn on_sent(&mut self, request: &LeaseRequest) {
        self.is_under_way = true;
        match request {
            LeaseRequest::Write(_) => (self.stored, self.seen) = (Stored::Unknown, None),
            LeaseRequest::Read(_) => self.read_at = None,
            LeaseRequest::Delete(_) => self.stored = Stored::Unknown,
        }
    }

    pub fn on_answer(&mut self, now: Moment, answer: LeaseAnswer, random: u64) {
        let (failures, is_outdated) = (self.failures, std::mem::take(&mut self.is_outdated));
        (self.is_under_way, self.failures, self.error) = (false, 0, None);
        match answer {
            LeaseAnswer::Written | LeaseAnswer::Read(_) if is_outdated => {}
            LeaseAnswer::Written => (self.stored, self.read_at) = (Stored::Current, Some(now)),
            LeaseAnswer::Read(others) => self.on_read(now, others),
            LeaseAnswer::Deleted => self.stored = Stored::Nothing,
            LeaseAnswer::Failed(error) => {
                (self.failures, self.error) = (failures.saturating_add(1), Some(error));
                (self.paused_until, self.read_at) = (now + pause(self.failures, random), Some(now));
            }
        }
    }

    fn on_read(&mut self, now: Moment, mut conflicts: Vec<OtherWriter>) {
        let others = conflicts.len();
        conflicts.retain(|other| other.conflict(&self.writer).is_some());
        let follows_write = self.seen.replace(Seen { at: now, others, conflicts }).is_none();
        let yields =
            |other: &OtherWriter| !other.is_forgotten && other.writer.uid > self.writer.uid;
        let may_win = self.conflicts().filter(|other| other.counts()).all(yields);
        if follows_write && self.is_blocked() {
            self.kept_until = now + TIME_TO_WITHDRAW * (1 << self.races.min(MAX_DOUBLINGS));
            self.races = self.races.saturating_add(1);
        }
        if !may_win || !self.is_blocked() {
            self.kept_until = now;
        }
    }
}

fn pause(doublings: u32, random: u64) -> Duration {
    PAUSE * (1 << doublings.min(MAX_DOUBLINGS)) * u32::from(random as u8) / u32::from(u8::MAX)
}
