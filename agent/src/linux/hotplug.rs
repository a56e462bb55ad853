//! The kernel's word that a CPU or a device has come or gone.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket,
};
use tokio::io::Interest;

use super::readiness::Readiness;

/// The kernel's own group; udev's is 2.
const KERNEL_GROUP: u32 = 1;

pub struct Hotplug(Readiness);

impl Hotplug {
    pub fn listen() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket(
            AddressFamily::Netlink,
            SockType::Raw,
            flags,
            SockProtocol::NetlinkKObjectUEvent,
        )?;
        bind(fd.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_GROUP))?;
        Readiness::new(fd, Interest::READABLE).map(Self)
    }

    /// Returns when it is worth looking again. An event says no more than that.
    pub async fn next(&self) {
        let mut news = false;
        while !news {
            self.0.edge().await;
            let mut event = [0; 8192];
            loop {
                match nix::unistd::read(&self.0, &mut event) {
                    Ok(len @ 1..) => news |= matters(&event[..len]),
                    // Some were lost.
                    Err(nix::Error::ENOBUFS) => news = true,
                    _ => break,
                }
            }
        }
    }
}

fn matters(event: &[u8]) -> bool {
    let has = |start: &[u8]| event.split(|byte| *byte == 0).any(|field| field.starts_with(start));
    !has(b"ACTION=change") && (has(b"DEVNAME=") || has(b"DEVPATH=/devices/system/cpu/"))
}
