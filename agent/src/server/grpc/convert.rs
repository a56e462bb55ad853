//! The engine's types as the API's messages.

use holdover_api::Named;
use holdover_api::v1::enter_response::Step;
use holdover_api::v1::{self, Cause, Kind, Source};
use resource_manager::UserId;
use tonic::{Code, Status};
use tracing::Level;

use super::error::refuse;
use crate::engine::{Granted, Progress};
use crate::explain::Reason;
use crate::linux::timestamp;
use crate::state::history::Entry;

impl From<Reason> for v1::Obstacle {
    fn from(Reason { text, holder, remedy }: Reason) -> Self {
        Self { reason: text, holder: holder.map(|id| id.to_string()), remedy }
    }
}

pub fn obstacles(reasons: impl IntoIterator<Item = Reason>) -> Vec<v1::Obstacle> {
    reasons.into_iter().map(Into::into).collect()
}

pub fn step(progress: Progress) -> Result<v1::EnterResponse, Status> {
    let step = match progress {
        Progress::Waiting(reasons) => Step::Waiting(v1::Waiting { obstacles: obstacles(reasons) }),
        Progress::Running(granted) => {
            let Granted { id, name, cpus, grant, cgroup } = *granted;
            let ids = grant.devices.iter().filter_map(|device| device.names.first());
            Step::Start(v1::Start {
                id: id.to_string(),
                name: name.to_string(),
                cpus: cpus.to_string(),
                exclusive: !grant.cpus.is_empty(),
                device_ids: ids.cloned().collect(),
                devices: grant.devices.into_iter().map(|device| device.path).collect(),
                cgroup,
            })
        }
        Progress::Draining(cause, detail) | Progress::Finished(cause, detail) => {
            Step::Over(v1::Over { cause: cause as i32, detail })
        }
        Progress::Rejected(rejection) => return Err(refuse(Code::FailedPrecondition, rejection)),
    };
    Ok(v1::EnterResponse { step: Some(step) })
}

/// With only the paths that `reader` may know.
pub fn event(entry: &Entry, reader: UserId) -> v1::Event {
    let (by, reason) = entry.overruled.clone().unzip();
    v1::Event {
        time: timestamp(entry.time_us),
        monotonic_ns: entry.monotonic_ns,
        kind: entry.kind as i32,
        id: entry.id.to_string(),
        name: entry.name.clone(),
        uid: entry.user.0,
        cause: entry.cause,
        detail: entry.detail.shown_to(reader, entry.user).to_owned(),
        via: entry.via as i32,
        by,
        reason,
    }
}

pub fn log_event(entry: &Entry) {
    let shown = event(entry, UserId(0));
    let cause = (shown.cause() != Cause::Unspecified).then(|| shown.cause().word());
    let via = (shown.via() != Source::Unspecified).then(|| shown.via().word());
    macro_rules! at {
        ($level:expr) => {
            tracing::event!(
                $level,
                event = shown.kind().word(),
                id = shown.id,
                name = shown.name,
                uid = shown.uid,
                cause,
                via,
                by = shown.by,
                reason = shown.reason,
                "{shown}"
            )
        };
    }
    match shown.kind() {
        Kind::Stuck => at!(Level::ERROR),
        Kind::Killed | Kind::Overlap | Kind::Abandoned => at!(Level::WARN),
        _ => at!(Level::INFO),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::history::{self, EventKind};

    #[test]
    fn the_stored_numbers_are_those_of_the_api() {
        fn agree<Ours: serde::de::DeserializeOwned + std::fmt::Debug, Theirs: Named>(
            numbers: impl Iterator<Item = i32>,
        ) {
            for number in numbers {
                let ours = format!("{:?}", serde_json::from_value::<Ours>(number.into()).unwrap());
                assert_eq!(
                    Some(ours.to_lowercase()),
                    Theirs::try_from(number).ok().map(Named::word)
                );
            }
        }
        agree::<EventKind, Kind>((1..=16).filter(|number| *number != Kind::Skipped as i32));
        agree::<history::Source, Source>(1..=4);
        for theirs in (1..).map_while(|number| Cause::try_from(number).ok()) {
            let ours: resource_manager::Cause =
                serde_json::from_value(theirs.word().into()).unwrap();
            assert_eq!(ours as i32, theirs as i32);
        }
    }
}
