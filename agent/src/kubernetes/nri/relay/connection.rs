//! One connection to the runtime: registering with it, and taking its calls apart.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tokio::net::UnixStream;

use super::list::List;
use crate::kubernetes::nri::api::{self, Event};
use crate::kubernetes::nri::reply::{Answer, refusal};
use crate::kubernetes::nri::runtime::{PLUGIN_NAME, Runtime, USUAL_DEADLINE};
use crate::kubernetes::nri::wire::{Incoming, Wire};
use crate::util::text::reason;

/// Plugins are called in this order. A late one sees the devices and mounts that others add.
const PLUGIN_INDEX: &str = "90";
const EVENTS: [(Event, &str); 9] = [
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
/// The most pods, and the most containers, in one `Synchronize`.
const MAX_SYNCHRONISED: usize = 16384;
/// gRPC's status code. A newer runtime then falls back to the older form of the call.
const UNIMPLEMENTED: i32 = 12;

#[derive(Debug, thiserror::Error)]
pub enum Disconnected {
    #[error("cannot connect to {}: {}; is NRI turned on?", .0.display(), reason(.1))]
    Connect(PathBuf, io::Error),
    #[error("the runtime closed the connection")]
    Closed,
    #[error("the connection to the runtime failed: {}", reason(.0))]
    Io(io::Error),
    #[error("the runtime turned the plugin down: {0}")]
    Refused(String),
    #[error("the node has more than {MAX_SYNCHRONISED} pods or containers")]
    TooMany,
}

impl From<io::Error> for Disconnected {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

impl From<prost::DecodeError> for Disconnected {
    fn from(error: prost::DecodeError) -> Self {
        Self::Io(error.into())
    }
}

/// One that is registered and synchronised.
pub struct Connection {
    pub(super) wire: Wire<UnixStream>,
    pub(super) view: View,
}

/// All that an agent has to be told of a connection.
pub(super) struct View {
    pub peer: api::Peer,
    pub list: List,
}

impl View {
    pub fn encode(&self) -> api::Connected {
        api::Connected { peer: Some(self.peer.clone()), list: self.list.encode() }
    }

    /// Whether it has the subscriptions that a new connection would.
    pub fn is_current(&self, fail_closed: bool) -> bool {
        self.peer.events == events(&self.peer.runtime.clone().unwrap_or_default(), fail_closed)
    }
}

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

impl Connection {
    pub(super) async fn open(path: &Path, fail_closed: bool) -> Result<Self, Disconnected> {
        let socket = UnixStream::connect(path).await;
        let socket = socket.map_err(|error| Disconnected::Connect(path.to_owned(), error))?;
        let pid = socket.peer_cred()?.pid().map_or(1, i32::cast_unsigned);
        let (mut wire, mut list) = (Wire::new(socket), List::default());
        let mut peer = api::Peer { pid, ..api::Peer::default() };
        let register =
            api::Register { plugin_name: PLUGIN_NAME.into(), plugin_idx: PLUGIN_INDEX.into() };
        let register = api::Call {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: register.encode_to_vec(),
            timeout_nano: 0,
        };
        wire.call(&register).await?;
        let mut has_more = true;
        while has_more {
            let (stream, call) = next_call(&mut wire).await?;
            let answer = match &*call.method {
                "Configure" => {
                    let runtime = peer.runtime.insert(Message::decode(&call.payload[..])?);
                    peer.events = events(runtime, fail_closed);
                    Ok(api::Configured { events: peer.events }.encode_to_vec())
                }
                "Synchronize" => {
                    has_more = list.extend(&call.payload)?;
                    if list.len() > MAX_SYNCHRONISED {
                        return Err(Disconnected::TooMany);
                    }
                    Ok(api::Updates { update: Vec::new(), more: has_more }.encode_to_vec())
                }
                _ => Ok(Vec::new()),
            };
            wire.reply(stream, &answer.into()).await?;
        }
        Ok(Self { wire, view: View { peer, list } })
    }
}

/// With the stream to answer on. It can be cancelled.
pub async fn next_call(wire: &mut Wire<UnixStream>) -> Result<(u32, api::Call), Disconnected> {
    loop {
        match wire.receive().await? {
            Incoming::Call(stream, call) => return Ok((stream, call)),
            Incoming::Reply(reply) => {
                Answer::from(reply).map_err(|status| Disconnected::Refused(status.message))?
            }
        };
    }
}

/// What to subscribe to.
fn events(runtime: &api::Configure, fail_closed: bool) -> i32 {
    let validates = fail_closed && Runtime::of(runtime).can_fail_closed();
    let validation = validates.then_some(Event::ValidateContainerAdjustment);
    let events = EVENTS.map(|(event, _)| event).into_iter().chain(validation);
    events.map(|event| 1 << (event as i32 - 1)).sum()
}
