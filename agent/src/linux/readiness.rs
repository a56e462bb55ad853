//! Waits for one of the kernel's descriptors to become ready.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Readiness {
    fd: AsyncFd<OwnedFd>,
    interest: Interest,
}

impl Readiness {
    /// Keeps a duplicate of `fd`.
    pub fn new(fd: impl AsFd, interest: Interest) -> io::Result<Self> {
        let fd = fd.as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned here and never handed out mutably, so it stays the same.
        let fd = unsafe { AsyncFd::register_with_interest(fd, interest) }
            .map_err(|it| it.into_parts().1)?;
        Ok(Self { fd, interest })
    }

    /// Returns when there is news since the last call. Read all of it before the next.
    pub async fn edge(&self) {
        match self.fd.ready(self.interest).await {
            Ok(mut ready) => ready.clear_ready(),
            // The runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.get_ref().as_fd()
    }
}
