//! Who else has a hold's devices and volumes, for `why`.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdover_api::v1;
use resource_manager::{Device, DeviceKind, DeviceUser, Extent, Grant, HoldId, UserId, Volume};

use crate::devices::{ScanContext, Scanner};
use crate::linux::bystanders::{self, Bystander, Has};
use crate::linux::process::comm;
use crate::util::deadline::{Kind, run_with_deadline};

/// `hold` is the one whose own processes do not count. Only root is told which file they have.
pub async fn of(
    scanner: &Scanner,
    context: &Arc<ScanContext>,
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
        for DeviceUser { pid, comm, hold, service, .. } in others {
            let service = service.map(|unit| format!(", for the host's {unit}"));
            let has = format!("{} open{}", device.path, service.unwrap_or_default());
            found.push(bystander(pid, comm, has, hold));
        }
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
        let describe = |Bystander { pid, volume, has }| {
            let has = match (has, user.is_root()) {
                (Has::Open(path), true) => format!("{} open", path.display()),
                (Has::Open(_), false) => format!("a file of {volume} open"),
                (Has::Mounted(at), true) => {
                    format!("{volume} mounted at {} in another namespace", at.display())
                }
                (Has::Mounted(_), false) => format!("{volume} mounted in another namespace"),
            };
            bystander(pid, comm(pid), has, users.hold_of(pid, &context))
        };
        bystanders::find(&volumes, is_outside).into_iter().map(describe).collect::<Vec<_>>()
    };
    let searched = run_with_deadline(Kind::Path(user), "bystanders", search).await;
    [found, searched.unwrap_or_default()].concat()
}

fn bystander(pid: u32, comm: String, has: String, holder: Option<HoldId>) -> v1::Bystander {
    v1::Bystander { pid, comm, has, holder: holder.map(|id| id.to_string()), holder_name: None }
}

/// The filesystems on a disk.
fn as_volume(device: &Device) -> Option<Volume> {
    let blocks = device.nodes.iter().filter(|node| node.kind == DeviceKind::Block);
    let whole =
        blocks.map(|node| Extent { filesystem: (node.major, node.minor), root: "/".into() });
    Some(Volume::new(&device.path, whole.collect())).filter(|volume| !volume.extents.is_empty())
}
