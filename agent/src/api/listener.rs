//! The Unix socket. Its mode is the API's access control.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::Mode;
use rustix::process::umask;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tracing::warn;

use super::connection::Connection;
use super::limits::Limits;
use super::peer::Peer;
use super::service::Service;
use super::v1::holdover_server::HoldoverServer;
use crate::text::reason;

const MAX_REQUEST_BYTES: usize = 64 << 10;
/// More wait in the client.
const MAX_CALLS_PER_CONNECTION: u32 = 256;
/// How many connections that are over a limit can be told so at a time. More are just closed.
const MAX_REFUSED: usize = 64;

/// Removes its socket when dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// Listens for root, and for `group` if there is one.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self, String> {
        let shown = path.display();
        let failed = |error| {
            format!("cannot listen on {shown}: {}; choose another --socket", reason(&error))
        };
        match fs::symlink_metadata(path) {
            Ok(file) if !file.file_type().is_socket() => {
                return Err(format!("{shown} exists and is not a socket; choose another --socket"));
            }
            Ok(_) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
                return Err(format!(
                    "another agent is listening on {shown}; stop it, or choose another --socket"
                ));
            }
            Ok(_) => fs::remove_file(path).map_err(failed)?,
            Err(_) => {}
        }
        // Whatever the caller's mask was: the group must reach the socket, and jobs read their cgroups.
        let usual = Mode::from_raw_mode(0o022);
        umask(usual);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(path.parent().unwrap_or(path))
            .map_err(failed)?;
        umask(Mode::from_raw_mode(0o177));
        let socket = UnixListener::bind(path);
        umask(usual);
        let listener = Self { socket: socket.map_err(failed)?, path: path.to_owned() };
        std::os::unix::fs::chown(path, Some(0), Some(group.unwrap_or(0))).map_err(failed)?;
        fs::set_permissions(path, Permissions::from_mode(0o660)).map_err(failed)?;
        Ok(listener)
    }

    /// The API, to be run on a thread of its own. It returns only on an error.
    pub fn server(
        &self,
        service: Service,
        mut limits: Limits,
    ) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let socket = self.socket.try_clone();
        async move {
            let socket = socket.and_then(|it| it.set_nonblocking(true).map(|()| it));
            let socket = socket.and_then(tokio::net::UnixListener::from_std);
            let socket = socket.map_err(|error| format!("cannot listen: {}", reason(&error)))?;
            let (accepted, incoming) = mpsc::channel::<io::Result<Connection>>(1);
            let service = HoldoverServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES);
            let server = Server::builder()
                .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
                .initial_connection_window_size(MAX_REQUEST_BYTES as u32)
                .serve_with_incoming(
                    InterceptedService::new(service, Peer::admit),
                    ReceiverStream::new(incoming),
                );
            tokio::select! {
                served = server => served.map_err(|error| format!("the API stopped: {error}")),
                never = accept(socket, &mut limits, accepted) => never,
            }
        }
    }
}

async fn accept<T>(
    socket: tokio::net::UnixListener,
    limits: &mut Limits,
    accepted: mpsc::Sender<io::Result<Connection>>,
) -> T {
    let refused = Arc::new(Semaphore::new(MAX_REFUSED));
    loop {
        let stream = match socket.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Out of descriptors, most likely. Trying again at once would only spin.
                warn!("cannot accept a connection: {}", reason(&error));
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let Ok((peer, mut shares)) = Peer::new(&stream, limits) else { continue };
        if peer.refusal.is_some() {
            let Ok(share) = refused.clone().try_acquire_owned() else { continue };
            shares.push(share);
        }
        let _ = accepted.send(Ok(Connection::new(stream, peer, shares))).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
