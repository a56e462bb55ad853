//! Serves each user's connections on a thread of that user's own, so that the kernel shares the CPU among them.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use holdover_api::v1::holdover_server::HoldoverServer;
use resource_manager::UserId;
use tokio::io::Interest;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tracing::warn;

use super::Service;
use super::connection::Connection;
use super::limits::{Allowance, Inbox, Limits};
use super::peer::{self, Peer};
use crate::linux::readiness::Readiness;
use crate::util::failure::{Failure, Result};
use crate::util::text::reason;
use crate::util::threads::aside;

const MAX_REQUEST_BYTES: usize = 64 << 10;
/// More wait in the client.
const MAX_CALLS_PER_CONNECTION: u32 = 256;
/// How many connections that are over a limit can be told so at a time. More are just closed.
const MAX_REFUSED: usize = 64;

/// Only accepts, and passes each connection on. Returns only on an error.
pub async fn serve(
    mut sockets: watch::Receiver<Arc<UnixListener>>,
    service: Service,
    mut limits: Limits,
) -> Result {
    // Root's thread stays, for the day when no other can be started.
    let root = limits.allowance(UserId(0));
    inbox(&root, &service)?;
    let refused = Arc::new(Semaphore::new(MAX_REFUSED));
    loop {
        let socket = sockets.borrow_and_update().clone();
        let readiness = Readiness::new(&socket, Interest::READABLE);
        let readiness = readiness.map_err(|error| Failure::cannot("listen", reason(&error)))?;
        loop {
            match socket.accept() {
                Ok((stream, _)) => drop(pass_on(stream, &mut limits, &refused, &service)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::select! {
                    () = readiness.edge() => {}
                    Ok(()) = sockets.changed() => break,
                },
                Err(error) => {
                    // Out of descriptors, most likely. Trying again at once would only spin.
                    warn!("cannot accept a connection: {}", reason(&error));
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

/// `None` if the connection had to be closed.
fn pass_on(
    stream: UnixStream,
    limits: &mut Limits,
    refused: &Arc<Semaphore>,
    service: &Service,
) -> Option<()> {
    let mut accepted = peer::accept(stream, limits).ok()?;
    if accepted.refusal.is_some() {
        accepted.shares.push(refused.clone().try_acquire_owned().ok()?);
    }
    let allowance = accepted.allowance.clone();
    inbox(&allowance, service).ok()?.send(accepted).ok()
}

fn inbox<'a>(allowance: &'a Allowance, service: &Service) -> Result<&'a Inbox> {
    if let Some(inbox) = allowance.inbox.get() {
        return Ok(inbox);
    }
    let (inbox, accepted) = mpsc::unbounded_channel();
    let connections = UnboundedReceiverStream::new(accepted)
        .filter_map(|accepted| Connection::new(Peer::new(accepted)).ok())
        .map(Ok::<_, io::Error>);
    let service = HoldoverServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let server = Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .initial_connection_window_size(MAX_REQUEST_BYTES as u32)
        .serve_with_incoming(InterceptedService::new(service, Peer::admit), connections);
    drop(aside("user", async { Ok(server.await?) })?);
    Ok(allowance.inbox.get_or_init(|| inbox))
}
