//! Takes the runtime's calls apart.

use std::time::Duration;

use prost::Message;

use crate::kubernetes::nri::api::{self, Event};
use crate::kubernetes::nri::reply::{Answer, refusal};
use crate::kubernetes::nri::runtime::USUAL_DEADLINE;

/// What the plugin subscribes to, each with its method.
pub const EVENTS: [(Event, &str); 9] = [
    (Event::RunPodSandbox, "RunPodSandbox"),
    (Event::StopPodSandbox, "StopPodSandbox"),
    (Event::RemovePodSandbox, "RemovePodSandbox"),
    (Event::CreateContainer, "CreateContainer"),
    (Event::StartContainer, "StartContainer"),
    (Event::UpdateContainer, "UpdateContainer"),
    (Event::PostUpdateContainer, "PostUpdateContainer"),
    (Event::StopContainer, "StopContainer"),
    (Event::RemoveContainer, "RemoveContainer"),
];
/// gRPC's status code. A newer runtime then falls back to the older form of the call.
const UNIMPLEMENTED: i32 = 12;

/// A call about one pod or container.
pub(super) struct Call {
    pub event: Event,
    pub raw: api::RawSubject,
    pub subject: api::Subject,
    /// How long the runtime waits for the reply.
    pub allowed: Duration,
}

impl Call {
    /// The error is the answer to a call of any other kind.
    pub fn of(call: &api::Call) -> Result<Self, Answer> {
        let unreadable =
            |error| Err(refusal(format!("cannot read the runtime's {}: {error}", call.method)));
        let (event, raw) = match &*call.method {
            // It is enough to be asked: the runtime refuses a container when this call fails.
            "Shutdown" | "ValidateContainerAdjustment" => return Err(Ok(Vec::new())),
            "StateChange" => {
                let change = api::RawStateChange::decode(&call.payload[..]).map_err(unreadable)?;
                let (event, api::RawStateChange { pod, container, .. }) = (change.event(), change);
                (event, api::RawSubject { pod, container, resources: None })
            }
            method => {
                let unknown =
                    api::Status { code: UNIMPLEMENTED, message: format!("no method {method}") };
                let known = EVENTS.iter().find(|(_, name)| *name == method).ok_or(Err(unknown))?;
                (known.0, Message::decode(&call.payload[..]).map_err(unreadable)?)
            }
        };
        let subject = Message::decode(&raw.encode_to_vec()[..]).map_err(unreadable)?;
        let given = u64::try_from(call.timeout_nano).ok().filter(|nanos| *nanos > 0);
        let allowed = given.map_or(USUAL_DEADLINE, Duration::from_nanos).min(USUAL_DEADLINE);
        Ok(Self { event, raw, subject, allowed })
    }
}
