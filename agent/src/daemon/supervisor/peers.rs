//! How the supervisors of a node find each other: the one that has the connection listens in the state directory.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::relay::{Connection, handover};
use crate::linux::{self, During, host};
use crate::util::failure::Result;
use crate::util::text::reason;

pub const SOCKET: &str = "supervisor.sock";
/// For a predecessor to stop its agent.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(30);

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

    /// Listens until another supervisor asks to take over.
    pub async fn successor(&self) -> Result<Link> {
        self.0.parent().map_or(Ok(()), linux::create_dir)?;
        let _ = fs::remove_file(&self.0);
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

/// Where the supervisor is that has the connection.
#[derive(PartialEq, Eq)]
pub enum Owner {
    ThisContainer,
    Another,
}

pub async fn owner(state_dir: &Path) -> Option<Owner> {
    let pid = UnixStream::connect(state_dir.join(SOCKET)).await.ok()?.peer_cred().ok()?.pid()?;
    let is_here =
        host::namespace(&pid.to_string(), "mnt").ok()? == host::namespace("self", "mnt").ok()?;
    Some(if is_here { Owner::ThisContainer } else { Owner::Another })
}
