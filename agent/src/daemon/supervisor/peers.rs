//! How the supervisors of a node find each other: the one that has the connection listens in the state directory.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::relay::{Connection, handover};
use crate::linux::{self, During};
use crate::util::failure::Result;
use crate::util::text::reason;

const SOCKET: &str = "supervisor.sock";
/// For a predecessor to stop its agent.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(30);
/// For a supervisor that has been handed the connection to start listening.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

pub struct Peers(PathBuf);

/// Removes the socket when it is dropped.
struct Listening<'a>(UnixListener, &'a Path);

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.1);
    }
}

impl Peers {
    pub fn in_dir(state_dir: &Path) -> Self {
        Self(state_dir.join(SOCKET))
    }

    /// The supervisor that was there before, which now stands by, and the connection that it had.
    pub async fn take_over(&self) -> (Option<Link>, Option<Connection>) {
        let Ok(mut link) = UnixStream::connect(&self.0).await.map(Link) else {
            return (None, None);
        };
        let exchange = async {
            handover::request(&mut link).await?;
            handover::receive(&mut link).await
        };
        match timeout(TAKE_OVER_TIMEOUT, exchange).await.map_err(io::Error::from).flatten() {
            Ok(connection) => {
                info!("this supervisor has taken over from another");
                (Some(link), connection)
            }
            Err(error) => {
                warn!("cannot take over from the other supervisor: {}", reason(&error));
                (None, None)
            }
        }
    }

    /// Returns when the connection is handed back, or no supervisor has it any more.
    pub async fn stand_by(&self, successor: &mut Link) -> Option<Connection> {
        if let Ok(connection) = handover::receive(successor).await {
            return connection;
        }
        // The successor has died, which leaves its socket behind, or has passed the connection on to a third.
        let mut last_seen = Instant::now();
        loop {
            match UnixStream::connect(&self.0).await {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return None,
                Err(_) if last_seen.elapsed() > LISTEN_TIMEOUT => return None,
                Err(_) => {}
                Ok(_) => last_seen = Instant::now(),
            }
            sleep(POLL).await;
        }
    }

    /// Whether any supervisor listens.
    pub fn has_owner(&self) -> bool {
        std::os::unix::net::UnixStream::connect(&self.0).is_ok()
    }

    pub fn remove_socket(&self) {
        let _ = fs::remove_file(&self.0);
    }

    /// Listens until another supervisor asks to take over.
    pub async fn successor(&self) -> Result<Link> {
        self.0.parent().map_or(Ok(()), linux::create_dir)?;
        self.remove_socket();
        let listening =
            Listening(UnixListener::bind(&self.0).during("listen on", &self.0)?, &self.0);
        loop {
            let mut link = Link(listening.0.accept().await.during("listen on", &self.0)?.0);
            let is_root = link.0.peer_cred().is_ok_and(|peer| peer.uid() == 0);
            if is_root && handover::is_requested(&mut link).await {
                return Ok(link);
            }
        }
    }
}
