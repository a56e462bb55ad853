//! The conditions that an operator can require of the node. Each check gives what is wrong, if anything.

use std::path::Path;

use nix::net::if_::InterfaceFlags;
use resource_manager::Condition;

use crate::config::Space;
use crate::util::text::reason;

/// Can block.
pub fn free_disk(path: &Path, needed: Space) -> Option<Condition> {
    let shown = path.display().to_string();
    let stats = match rustix::fs::statvfs(path) {
        Ok(stats) => stats,
        Err(error) => return Some(Condition::DiskUnknown(shown, reason(&error.into()))),
    };
    let [free, total] =
        [stats.f_bavail, stats.f_blocks].map(|blocks| blocks.saturating_mul(stats.f_frsize));
    match needed {
        Space::Bytes(bytes) if free < bytes => Some(Condition::DiskBytes(shown, bytes)),
        Space::Percent(share) if u128::from(free) * 100 < u128::from(total) * u128::from(share) => {
            Some(Condition::DiskPercent(shown, share))
        }
        _ => None,
    }
}

/// Up means that it has a carrier too. Can block.
pub fn link_up(name: String) -> Option<Condition> {
    let mut links = match nix::ifaddrs::getifaddrs() {
        Ok(links) => links,
        Err(error) => return Some(Condition::LinkUnknown(name, error.desc().to_owned())),
    };
    // A new link is `RUNNING` for up to a second before the kernel works out its state.
    // `LOWER_UP` is the carrier itself.
    let up = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_LOWER_UP;
    match links.find(|link| link.interface_name == name) {
        Some(link) if link.flags.contains(up) => None,
        Some(_) => Some(Condition::LinkDown(name)),
        None => Some(Condition::LinkMissing(name)),
    }
}
