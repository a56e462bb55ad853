//! Devices, known by their nodes' numbers and not by path.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::NumaSet;

/// The name of a configured group of interchangeable devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClassName(pub String);

impl fmt::Display for ClassName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The members of each class.
pub type Inventory = BTreeMap<ClassName, Vec<Device>>;

/// Block and character devices have separate numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceKind {
    Block,
    Char,
}

/// One device node, whichever path leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceNode {
    pub kind: DeviceKind,
    pub major: u32,
    pub minor: u32,
}

/// A device: every node through which the same hardware is reached.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    /// What people and jobs call it. No part of its identity.
    pub path: String,
    /// Its nodes, such as a disk and its partitions.
    pub nodes: BTreeSet<DeviceNode>,
    /// A partition's disk. It conflicts with that disk, and not with the disk's other partitions.
    pub within: Option<DeviceNode>,
    /// Other names for it, such as a UUID or a PCI address. The first outlasts a reboot.
    pub names: Vec<String>,
    /// The NUMA node that it is attached to, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa: Option<u32>,
}

impl Device {
    /// What it is called from one boot to the next.
    pub fn id(&self) -> &str {
        self.names.first().unwrap_or(&self.path)
    }

    /// The NUMA nodes that these are attached to.
    pub fn nodes_of<'a>(devices: impl IntoIterator<Item = &'a Self>) -> NumaSet {
        devices.into_iter().filter_map(|device| device.numa).collect()
    }

    /// How many members of a class these are, or are parts of.
    pub(crate) fn count_among<'a>(
        devices: impl Iterator<Item = &'a Self> + Clone,
        class: &ClassName,
        inventory: &Inventory,
    ) -> usize {
        let members = inventory.get(class).into_iter().flatten();
        members.filter(|member| devices.clone().any(|device| device.conflicts_with(member))).count()
    }

    /// Whether the same hardware can be reached through both.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        !self.nodes.is_disjoint(&other.nodes)
            || self.within.is_some_and(|disk| other.nodes.contains(&disk))
            || other.within.is_some_and(|disk| self.nodes.contains(&disk))
    }
}
