//! A pod and its containers, as the runtime shows them and as they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use resource_manager::{CpuSet, Device, DeviceNode, Grant, Memory, NumaSet, Port, Volume};
use serde::{Deserialize, Serialize};

/// What the agent's annotations start with.
pub const ANNOTATION_PREFIX: &str = "holdover/";

/// One incarnation of a pod. A static pod that is put back has the same UID and cgroup, but not this `id`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// It comes from a file on the node, and the API server has only a mirror of it.
    pub is_static: bool,
    /// It has a process of its own, so its cgroup is empty only once it has stopped.
    pub has_pause: bool,
    /// From the top of the hierarchy.
    pub cgroup: Option<PathBuf>,
}

impl Sandbox {
    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodRecord {
    pub sandbox: Sandbox,
    /// Those that have tasks, or may yet.
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub cgroup: Option<PathBuf>,
    pub cpus: Cpus,
    /// It was admitted and no task of it has been seen. Only the runtime can say that none will come.
    pub promised: bool,
    /// Its memory, as far as the runtime shows that.
    #[serde(default, skip_serializing_if = "Memory::is_empty")]
    pub weight: Memory,
    /// It may have been made a partition, which has to be undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partitioned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cpus {
    Own(CpuSet),
    /// An empty set is every CPU.
    Shared {
        /// What the kubelet last asked for.
        requested: CpuSet,
        /// What the runtime has on record, and applies again at any update.
        recorded: CpuSet,
        /// The agent has taken CPUs from it, and has to give them back.
        trimmed: bool,
    },
}

impl Cpus {
    pub fn shared(requested: CpuSet) -> Self {
        Self::Shared { recorded: requested.clone(), requested, trimmed: false }
    }

    pub fn own(&self) -> Option<&CpuSet> {
        if let Self::Own(cpus) = self { Some(cpus) } else { None }
    }

    /// What the runtime has on record.
    pub fn recorded(&self) -> &CpuSet {
        let (Self::Own(cpus) | Self::Shared { recorded: cpus, .. }) = self;
        cpus
    }
}

/// A container's spec, as far as it matters here.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub id: String,
    pub name: String,
    pub cgroup: Option<PathBuf>,
    pub cpus: Cpus,
    pub devices: Vec<Device>,
    /// The nodes of those that it names and no device plugin has given it.
    pub unallocated: BTreeSet<DeviceNode>,
    pub volumes: Vec<Volume>,
    /// The persistent volume that each block device among those is, by the device's path.
    pub blocks: BTreeMap<String, String>,
    pub gaps: BTreeSet<Gap>,
    pub grace: Duration,
    pub weight: Memory,
    /// What its pod counts for with it. The gate works that out.
    pub memory: Memory,
    pub ports: Vec<Port>,
    /// The whole CPUs that it asks for, in a Guaranteed pod.
    pub wants: Option<usize>,
    /// The kubelet's static policy is on, and so has chosen its CPUs.
    pub static_policy: bool,
    /// The NUMA nodes that its memory is kept to, if any.
    pub mems: NumaSet,
    /// The NUMA nodes of the devices of each of its pod's containers.
    pub neighbours: BTreeMap<String, NumaSet>,
    /// Its pod's, as they were when the sandbox was made.
    pub annotations: BTreeMap<String, String>,
}

/// The runtime's list.
pub struct Listed {
    /// By id. One that has stopped is listed too.
    pub sandboxes: BTreeSet<String>,
    pub containers: Vec<ListedContainer>,
}

pub struct ListedContainer {
    pub sandbox: Sandbox,
    pub sighting: Sighting,
    pub started: bool,
}

impl Sighting {
    /// The most that a container's CPU shares can say.
    pub const MOST_CPUS: usize = 256;

    pub fn claims(&self) -> Grant {
        let cpus = self.cpus.own().cloned().unwrap_or_default();
        let Self { devices, volumes, memory, ports, .. } = self;
        Grant {
            cpus,
            devices: devices.clone(),
            volumes: volumes.clone(),
            memory: memory.clone(),
            ports: ports.clone(),
        }
    }
}

/// Why something of a container's is not guarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    Privileged,
    AllGpus,
    UnknownGpu,
    UnclassedDevice,
    NoCgroup,
    /// The node's files did not answer in time.
    Unread,
}

impl Gap {
    pub const ALL: [(Self, &str); 6] = [
        (Self::Privileged, "privileged"),
        (Self::AllGpus, "all_gpus"),
        (Self::UnknownGpu, "unknown_gpu"),
        (Self::UnclassedDevice, "unclassed_device"),
        (Self::NoCgroup, "no_cgroup"),
        (Self::Unread, "unread"),
    ];
}
