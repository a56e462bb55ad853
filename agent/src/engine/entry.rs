//! One event, as it is kept and stored, and as each reader is shown it.

use std::time::{Duration, SystemTime};

use holdover_api::v1::{Cause, Event, Kind, Source};
use resource_manager::{Hold, HoldId, UserId};
use serde::{Deserialize, Serialize};

use crate::explain::Told;
use crate::linux::{now, wall_micros};

/// The formatter panics after the year 9999, and a node's clock can be anything.
const LAST_MICROS: u64 = 253_402_300_799_000_000;

/// Enums are stored by the API's numbers, which never change.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub time_us: u64,
    pub monotonic_ns: u64,
    pub kind: i32,
    pub id: HoldId,
    pub name: String,
    pub user: UserId,
    pub cause: i32,
    pub via: i32,
    #[serde(default, skip_serializing_if = "Told::is_empty")]
    pub detail: Told,
    /// Who abandoned it, and why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overruled: Option<(String, String)>,
}

impl Entry {
    pub fn about(hold: &Hold, kind: Kind, detail: Told) -> Self {
        Self {
            time_us: wall_micros(),
            monotonic_ns: now().0,
            kind: kind.into(),
            id: hold.id,
            name: hold.request.name.to_string(),
            user: hold.request.user,
            cause: hold.drain().map_or(Cause::Unspecified, |drain| drain.cause.into()).into(),
            via: Source::Unspecified.into(),
            detail,
            overruled: None,
        }
    }

    pub fn shown_to(&self, user: UserId) -> Event {
        let (by, reason) = self.overruled.clone().unzip();
        Event {
            time: timestamp(self.time_us),
            monotonic_ns: self.monotonic_ns,
            kind: self.kind,
            id: self.id.to_string(),
            name: self.name.clone(),
            uid: self.user.0,
            cause: self.cause,
            detail: self.detail.shown_to(user, self.user).to_owned(),
            via: self.via,
            by,
            reason,
        }
    }
}

/// RFC 3339, in UTC.
pub fn timestamp(micros: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(LAST_MICROS));
    humantime::format_rfc3339_micros(time).to_string()
}
