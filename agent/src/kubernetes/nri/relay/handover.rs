//! Passes the connection from one supervisor to the next, so that the runtime notices no upgrade.
//!
//! Connecting anew would not do: containerd 2 keeps a plugin waiting while any container is being stopped,
//! and every new container behind it.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::time::timeout;

use super::connection::{Connection, View};
use super::list::List;
use crate::kubernetes::nri::wire::{Unread, Wire};
use crate::kubernetes::nri::{Link, api};

const FORMAT: u32 = 1;
/// For the other process to take its turn. Nobody answers the runtime during a handover.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Asks the supervisor at the other end for the connection.
pub async fn request(link: &mut Link) -> io::Result<()> {
    link.send(&api::Empty {}).await
}

/// Whether the other end asks for the connection. One that only looks for a supervisor says nothing.
pub async fn is_requested(link: &mut Link) -> bool {
    matches!(timeout(TIMEOUT, link.receive::<api::Empty>()).await, Ok(Ok(_)))
}

/// If it succeeds, the connection is the other's, and must be dropped here. If not, it is still ours.
pub async fn send(link: &mut Link, connection: Option<&Connection>) -> io::Result<()> {
    let Unread { frames, plugin, runtime } =
        connection.map(|connection| connection.wire.unread.clone()).unwrap_or_default();
    let connected = connection.map(|connection| connection.view.encode());
    let handover = api::Handover { format: FORMAT, connected, frames, plugin, runtime };
    let send = async {
        link.send(&handover).await?;
        link.send_fd(connection.map(|connection| connection.wire.socket.as_fd())).await
    };
    timeout(TIMEOUT, send).await?
}

/// Waits for the other end to let go. `None` if it had no connection, or one in a form that is not known.
pub async fn receive(link: &mut Link) -> io::Result<Option<Connection>> {
    let api::Handover { format, connected, frames, plugin, runtime } = link.receive().await?;
    let (FORMAT, Some(connected), Some(socket)) = (format, connected, link.receive_fd().await?)
    else {
        return Ok(None);
    };
    let mut view = View { peer: connected.peer.unwrap_or_default(), list: List::default() };
    view.list.extend(&connected.list)?;
    let wire =
        Wire { socket: Link::from_fd(socket)?.0, unread: Unread { frames, plugin, runtime } };
    Ok(Some(Connection { wire, view }))
}
