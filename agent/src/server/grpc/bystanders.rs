//! Who else has a hold's devices and volumes, for `why`.

use std::collections::BTreeSet;

use holdover_api::v1;
use resource_manager::{Device, DeviceKind, DeviceUser, Extent, Grant, HoldId, UserId, Volume};

use crate::devices::{ScanContext, Scanner};
use crate::linux::bystanders::{self, Has};
use crate::linux::process::comm;
use crate::util::deadline::{Kind, run_with_deadline};

/// `hold` is the one whose own processes do not count. Only root is told which file they have.
pub async fn of(
    scanner: &Scanner,
    context: &ScanContext,
    user: UserId,
    hold: Option<HoldId>,
    grant: Grant,
) -> Vec<v1::Bystander> {
    let mut found = Vec::new();
    let volumes: Vec<_> = grant.devices.iter().filter_map(as_volume).chain(grant.volumes).collect();
    let devices: BTreeSet<_> = grant.devices.into_iter().collect();
    for (device, users) in scanner.users.of(devices, context.clone()).await {
        let users = users.unwrap_or_default();
        // Whoever else has a device that no hold has is named by its obstacle.
        let is_other =
            |user: &DeviceUser| user.service.is_some() || (hold.is_some() && user.hold != hold);
        let others = users.into_iter().filter(|user| !user.unseen && is_other(user));
        found.extend(others.map(|it| v1::Bystander {
            pid: it.pid,
            comm: it.comm,
            has: match &it.service {
                Some(service) => format!("{} open, for the host's {service}", device.path),
                None => format!("{} open", device.path),
            },
            holder: it.hold.map(|id| id.to_string()),
            holder_name: None,
        }));
    }
    if volumes.is_empty() {
        return found;
    }
    let (users, context) = (scanner.users.clone(), context.clone());
    let search = move || {
        let is_outside = |pid| {
            pid != std::process::id()
                && !context.launchers.contains_key(&pid)
                && (hold.is_none() || users.hold_of(pid, &context) != hold)
        };
        let named = |it: bystanders::Bystander| v1::Bystander {
            pid: it.pid,
            comm: comm(it.pid),
            has: match (it.has, user.is_root()) {
                (Has::Open(path), true) => format!("{} open", path.display()),
                (Has::Open(_), false) => format!("a file of {} open", it.volume),
                (Has::Mounted(point), true) => {
                    format!("{} mounted at {} in another namespace", it.volume, point.display())
                }
                (Has::Mounted(_), false) => format!("{} mounted in another namespace", it.volume),
            },
            holder: users.hold_of(it.pid, &context).map(|id| id.to_string()),
            holder_name: None,
        };
        bystanders::find(&volumes, is_outside).into_iter().map(named).collect::<Vec<_>>()
    };
    found.extend(
        run_with_deadline(Kind::Path(user), "bystanders", search).await.unwrap_or_default(),
    );
    found
}

/// The filesystems on a disk.
fn as_volume(device: &Device) -> Option<Volume> {
    let blocks = device.nodes.iter().filter(|node| node.kind == DeviceKind::Block);
    let extents: Vec<_> =
        blocks.map(|it| Extent { filesystem: (it.major, it.minor), root: "/".into() }).collect();
    (!extents.is_empty()).then(|| Volume::new(&device.path, extents))
}
