//! One event, as it is kept and stored. This is a stored format.

use resource_manager::{Hold, HoldId, UserId};
use serde::{Deserialize, Serialize};
use serde_repr::{Deserialize_repr, Serialize_repr};

use crate::explain::Told;
use crate::linux::{now, wall_micros};

/// What happened. The numbers are those of the API, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize_repr, Deserialize_repr)]
#[repr(i32)]
pub enum EventKind {
    Submitted = 1,
    Waiting,
    Reserved,
    Running,
    Draining,
    Forgotten,
    Killed,
    Stuck,
    Freed,
    Released,
    Cancelled,
    Rejected,
    Recovered,
    Overlap = 15,
    Abandoned,
}

/// What told the agent that something had become free. Its numbers are the API's too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize_repr, Deserialize_repr)]
#[repr(i32)]
pub enum Source {
    None,
    Ebpf,
    Cgroupfs,
    Procfs,
    Pidfd,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub time_us: u64,
    pub monotonic_ns: u64,
    pub kind: EventKind,
    pub id: HoldId,
    pub name: String,
    pub user: UserId,
    /// The number of its [`Cause`](resource_manager::Cause), or 0.
    pub cause: i32,
    pub via: Source,
    #[serde(default, skip_serializing_if = "Told::is_empty")]
    pub detail: Told,
    /// Who abandoned it, and why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overruled: Option<(String, String)>,
}

impl Entry {
    pub fn about(hold: &Hold, kind: EventKind, detail: Told) -> Self {
        Self {
            time_us: wall_micros(),
            monotonic_ns: now().0,
            kind,
            id: hold.id,
            name: hold.request.name.to_string(),
            user: hold.request.user,
            cause: hold.drain().map_or(0, |drain| drain.cause as i32),
            via: Source::None,
            detail,
            overruled: None,
        }
    }
}
