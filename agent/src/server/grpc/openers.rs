//! Who has the members of the classes open, for an operator who wants to know what would block.

use std::sync::Arc;

use holdover_api::v1;

use crate::devices::{Classes, Inventory, ScanContext, Users};
use crate::explain;

/// The processes outside every hold, by device.
pub async fn openers(
    users: &Arc<Users>,
    classes: &Classes,
    inventory: &Inventory,
    context: Arc<ScanContext>,
) -> Vec<v1::Opener> {
    let members = inventory.values().flatten().cloned().collect();
    let mut openers = Vec::new();
    for (device, users) in users.of(members, context).await {
        let policy = classes.foreign(inventory, &device);
        for user in users.unwrap_or_default().into_iter().filter(|user| user.hold.is_none()) {
            openers.push(v1::Opener {
                device: device.path.clone(),
                owner: explain::owner(&user).unwrap_or_default(),
                blocks: !policy.allows(&user),
                pid: user.pid,
                comm: user.comm,
            });
        }
    }
    openers
}
