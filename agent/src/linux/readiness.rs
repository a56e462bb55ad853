//! Waits for one of the kernel's descriptors to become ready, and opens the usual kinds.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::inotify::{InitFlags, Inotify};
use nix::sys::socket::{self, AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType};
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
        let registered = unsafe { AsyncFd::register_with_interest(fd, interest) };
        Ok(Self { fd: registered.map_err(|error| error.into_parts().1)?, interest })
    }

    /// Returns when the descriptor has become ready since the last call. Drain it before the next.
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

pub(super) fn inotify() -> nix::Result<Inotify> {
    Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
}

/// A socket that receives these multicast groups.
pub(super) fn netlink(protocol: SockProtocol, groups: u32) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    socket::bind(fd.as_raw_fd(), &NetlinkAddr::new(0, groups)).map(|()| fd)
}
