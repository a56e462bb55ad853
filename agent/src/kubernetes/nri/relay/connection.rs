//! One connection to the runtime: registering with it, and reading from it.

use std::io;
use std::path::{Path, PathBuf};

use prost::Message;
use tokio::net::UnixStream;

use super::call::EVENTS;
use super::list::List;
use crate::kubernetes::nri::api::{self, Event};
use crate::kubernetes::nri::reply::Answer;
use crate::kubernetes::nri::runtime::{PLUGIN_NAME, Runtime};
use crate::kubernetes::nri::wire::{Incoming, Wire};
use crate::util::text::reason;

/// Plugins are called in this order. A late one sees the devices and mounts that others add.
const PLUGIN_INDEX: &str = "90";
/// The most pods, and the most containers, in one `Synchronize`.
const MAX_SYNCHRONISED: usize = 16384;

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

impl Connection {
    /// With the runtime's pid.
    pub(super) async fn dial(path: &Path) -> Result<(UnixStream, u32), Disconnected> {
        let socket = UnixStream::connect(path).await;
        let socket = socket.map_err(|error| Disconnected::Connect(path.to_owned(), error))?;
        let pid = socket.peer_cred()?.pid().map_or(1, i32::cast_unsigned);
        Ok((socket, pid))
    }

    pub(super) async fn register(
        socket: UnixStream,
        pid: u32,
        fail_closed: bool,
    ) -> Result<Self, Disconnected> {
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
