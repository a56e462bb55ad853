//! How much of each kind of resource a job takes, for its user's turns. `Shares` is a stored format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ClassName, HoldId, Inventory, Node, Pages, Request, UserId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResourceKind {
    Class(ClassName),
    Cpus,
    Memory,
    /// Volumes, and devices of no class.
    Other,
}

/// The part that a job takes of each kind, from 0 to 1. It takes its turn by the first: its devices if it has any,
/// and the larger part before the smaller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares(pub Vec<(ResourceKind, f64)>);

impl Shares {
    pub(crate) fn of(request: &Request, node: &Node, inventory: &Inventory) -> Self {
        let part = |of: u64, all: u64| of as f64 / all.max(of).max(1) as f64;
        let mut shares = vec![
            (
                ResourceKind::Cpus,
                part(request.cpu_count() as u64, node.whole_pool(request.policy).len() as u64),
            ),
            (
                ResourceKind::Memory,
                part(request.memory.of(Pages::Normal), node.memory.of(Pages::Normal)),
            ),
        ];
        shares.retain(|(_, share)| *share > 0.0);
        for (class, members) in inventory.iter().filter(|_| !request.devices.is_empty()) {
            let share = part(request.count_of(class, inventory) as u64, members.len() as u64);
            shares.extend((share > 0.0).then(|| (ResourceKind::Class(class.clone()), share)));
        }
        let is_class = |kind: &_| matches!(kind, ResourceKind::Class(_));
        shares.sort_by(|(a, ours), (b, theirs)| {
            is_class(b).cmp(&is_class(a)).then(theirs.total_cmp(ours))
        });
        if shares.is_empty() && !(request.devices.is_empty() && request.volumes.is_empty()) {
            shares.push((ResourceKind::Other, 1.0));
        }
        Self(shares)
    }

    pub(crate) fn main_kind(&self) -> Option<&ResourceKind> {
        self.0.first().map(|(kind, _)| kind)
    }
}

/// What a job has had.
#[derive(Clone, Debug)]
pub struct PastUse {
    pub user: UserId,
    pub shares: Shares,
    pub lasted: Duration,
    /// The time since its release.
    pub ago: Duration,
    /// As in its hold.
    pub passed: Option<HoldId>,
}
