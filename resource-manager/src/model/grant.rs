//! A set of resources.

use serde::{Deserialize, Serialize};

use crate::{CpuSet, Device, Memory, Port, Volume};

/// The resources that a hold has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Exclusive CPUs; none for a shared workload.
    pub cpus: CpuSet,
    /// Devices.
    pub devices: Vec<Device>,
    /// Volumes.
    pub volumes: Vec<Volume>,
    /// Memory.
    #[serde(default, skip_serializing_if = "Memory::is_empty")]
    pub memory: Memory,
    /// Host ports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
}

impl Grant {
    /// Whether it has nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What it has that `other` does not cover, by identity and not by name. An amount of memory
    /// that is not covered stays whole.
    pub fn without(&self, other: &Self) -> Self {
        let new_device =
            |ours: &&Device| !other.devices.iter().any(|it| it.nodes.is_superset(&ours.nodes));
        let trees = || other.volumes.iter().flat_map(|volume| &volume.extents);
        let new_volume =
            |ours: &&Volume| !ours.extents.iter().all(|it| trees().any(|tree| tree.contains(it)));
        Self {
            cpus: &self.cpus - &other.cpus,
            devices: self.devices.iter().filter(new_device).cloned().collect(),
            volumes: self.volumes.iter().filter(new_volume).cloned().collect(),
            memory: self
                .memory
                .iter()
                .filter(|(pages, bytes)| *bytes > other.memory.of(*pages))
                .collect(),
            ports: self.ports.iter().filter(|it| !other.ports.contains(it)).copied().collect(),
        }
    }

    /// Takes on what it lacks of `other`.
    pub fn add(&mut self, other: &Self) {
        let new = other.without(self);
        self.cpus = &self.cpus | &new.cpus;
        self.devices.extend(new.devices);
        self.volumes.extend(new.volumes);
        self.memory = self.memory.at_least(&new.memory);
        self.ports.extend(new.ports);
    }
}
