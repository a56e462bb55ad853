//! The conditions that an operator can require of the node, in the config's `[require]`.

use std::path::Path;

use nix::net::if_::InterfaceFlags;
use resource_manager::Condition;

use crate::config::{Parsed, Require, Space};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::reason;

pub async fn unmet(require: &Require) -> Vec<Condition> {
    let mut unmet = Vec::new();
    for (path, &space) in &require.free_disk {
        let (dir, shown) = (path.0.clone(), path.0.display().to_string());
        let hung = Condition::DiskUnknown(shown.clone(), "its filesystem does not answer".into());
        let check = run_with_deadline(Kind::Scan, shown, move || free_disk(&dir, space));
        unmet.extend(check.await.unwrap_or(Some(hung)));
    }
    for Parsed(name) in &require.links {
        let link = name.clone();
        let hung = Condition::LinkUnknown(name.clone(), "the kernel does not answer".into());
        let check = run_with_deadline(Kind::Scan, format!("link {name}"), || link_up(link));
        unmet.extend(check.await.unwrap_or(Some(hung)));
    }
    unmet
}

/// Can block.
fn free_disk(path: &Path, needed: Space) -> Option<Condition> {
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
fn link_up(name: String) -> Option<Condition> {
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
