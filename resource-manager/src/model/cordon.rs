//! The CPUs and devices that an operator has taken out of service. These types are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{CpuSet, Device, Inventory};

/// Why each is out of service. Whoever has one keeps it, and the queue grants it to nobody else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cordons {
    pub cpus: BTreeMap<u16, String>,
    /// Members of classes, by [`Device::id`].
    pub devices: BTreeMap<String, String>,
}

impl Cordons {
    pub fn cpu_set(&self) -> CpuSet {
        self.cpus.keys().copied().collect()
    }

    /// The reason, if a device is a cordoned member or a part of one.
    pub fn of_device(&self, device: &Device, inventory: &Inventory) -> Option<&str> {
        if self.devices.is_empty() {
            return None;
        }
        let members = inventory.values().flatten().filter(|member| member.conflicts_with(device));
        members.chain([device]).find_map(|one| self.devices.get(one.id())).map(String::as_str)
    }
}
