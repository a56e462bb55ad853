//! The conditions that an operator can require of the node. Each check gives what is wrong, if anything.

use std::path::Path;

use bytesize::ByteSize;
use nix::net::if_::InterfaceFlags;

use crate::config::Space;
use crate::util::text::reason;

/// Can block.
pub fn free_disk(path: &Path, needed: Space) -> Option<String> {
    let shown = path.display();
    let stats = match rustix::fs::statvfs(path) {
        Ok(stats) => stats,
        Err(error) => {
            return Some(format!(
                "the free space of {shown} is unknown: {}",
                reason(&error.into())
            ));
        }
    };
    let [free, total] = [stats.f_bavail, stats.f_blocks].map(|n| n.saturating_mul(stats.f_frsize));
    // The words leave out how much is free, or they would change at every look.
    match needed {
        Space::Bytes(bytes) if free < bytes => {
            Some(format!("{shown} has less than the required {} free", ByteSize(bytes)))
        }
        Space::Percent(share) if u128::from(free) * 100 < u128::from(total) * u128::from(share) => {
            Some(format!("{shown} has less than the required {share}% free"))
        }
        _ => None,
    }
}

/// Up means that it has a carrier too. Can block.
pub fn link_up(name: &str) -> Option<String> {
    let mut links = match nix::ifaddrs::getifaddrs() {
        Ok(links) => links,
        Err(error) => {
            return Some(format!("the state of link {name} is unknown: {}", error.desc()));
        }
    };
    // A new link is `RUNNING` for up to a second before the kernel works out its state.
    // `LOWER_UP` is the carrier itself.
    let up = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_LOWER_UP;
    match links.find(|link| link.interface_name == name) {
        Some(link) if link.flags.contains(up) => None,
        Some(_) => Some(format!("the required link {name} is down")),
        None => Some(format!("the required link {name} does not exist")),
    }
}
