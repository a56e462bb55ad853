//! What a supervisor tells the kubelet's probes. During an upgrade two pods share the node's port, so that cannot.

use std::io;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

use crate::linux::host;
use crate::util::text::reason;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    NotReady,
    Ready,
    /// Another supervisor has taken over. This one's pod has to count as ready, or it would be deleted before the other works.
    StandingBy,
}

/// In the abstract namespace, and one for each container.
fn address() -> io::Result<String> {
    Ok(format!("\0holdover/supervisor/{}", host::namespace("self", "mnt")?))
}

/// Never returns.
pub async fn serve<T>(now: impl Fn() -> Readiness) -> T {
    match address().and_then(UnixListener::bind) {
        Ok(listener) => loop {
            match listener.accept().await {
                Ok((probe, _)) => _ = rustix::io::write(probe, &[now() as u8]),
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        },
        Err(error) => warn!("cannot answer the kubelet's probes: {}", reason(&error)),
    }
    std::future::pending().await
}

/// That of the supervisor in this container.
pub async fn ask() -> io::Result<Readiness> {
    let mut supervisor = UnixStream::connect(address()?).await?;
    let (is_root, said) = (supervisor.peer_cred()?.uid() == 0, supervisor.read_u8().await?);
    let known = [Readiness::Ready, Readiness::StandingBy]
        .into_iter()
        .find(|one| is_root && *one as u8 == said);
    Ok(known.unwrap_or(Readiness::NotReady))
}
