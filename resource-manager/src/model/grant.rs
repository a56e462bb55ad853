//! A set of resources.

use serde::{Deserialize, Serialize};

use crate::{CpuSet, Device, Memory, Port, Volume};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Exclusive CPUs; none for a shared workload.
    pub cpus: CpuSet,
    pub devices: Vec<Device>,
    pub volumes: Vec<Volume>,
    #[serde(default, skip_serializing_if = "Memory::is_empty")]
    pub memory: Memory,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
}

impl Grant {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it has something that only a scan can show to be free.
    pub(crate) fn needs_scan(&self) -> bool {
        !(self.devices.is_empty() && self.volumes.is_empty())
    }

    /// What it has that `other` does not cover, by identity and not by name. An amount of memory
    /// that is not covered stays whole.
    pub fn without(&self, other: &Self) -> Self {
        let has_device = |nodes| other.devices.iter().any(|theirs| theirs.nodes.is_superset(nodes));
        let trees = || other.volumes.iter().flat_map(|volume| &volume.extents);
        let has_extent = |extent| trees().any(|tree| tree.contains(extent));
        let new_volumes = self.volumes.iter().filter(|ours| !ours.extents.iter().all(has_extent));
        let new_memory = self.memory.iter().filter(|&(kind, bytes)| bytes > other.memory.of(kind));
        Self {
            cpus: &self.cpus - &other.cpus,
            devices: self.devices.iter().filter(|ours| !has_device(&ours.nodes)).cloned().collect(),
            volumes: new_volumes.cloned().collect(),
            memory: new_memory.collect(),
            ports: self.ports.iter().filter(|port| !other.ports.contains(port)).copied().collect(),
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
