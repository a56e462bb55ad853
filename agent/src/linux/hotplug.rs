//! The uevents that say that a CPU or a device has come or gone.

use nix::sys::socket::SockProtocol;
use tokio::io::Interest;

use super::readiness::{Readiness, netlink};

/// The kernel's own group; udev's is 2.
const KERNEL_GROUP: u32 = 1;

pub struct Hotplug(Readiness);

impl Hotplug {
    pub fn listen() -> std::io::Result<Self> {
        let socket = netlink(SockProtocol::NetlinkKObjectUEvent, KERNEL_GROUP)?;
        Readiness::new(socket, Interest::READABLE).map(Self)
    }

    /// Returns when the CPUs and devices should be read again.
    pub async fn next(&self) {
        let mut changed = false;
        while !changed {
            self.0.edge().await;
            let mut event = [0; 8192];
            loop {
                changed |= match nix::unistd::read(&self.0, &mut event) {
                    Ok(len @ 1..) => matters(&event[..len]),
                    // Some events were lost.
                    Err(nix::Error::ENOBUFS) => true,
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
