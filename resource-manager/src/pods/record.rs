//! A pod and its containers, as the runtime shows them and as they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Allocation;
use crate::{CpuSet, Device, DeviceNode, Grant, HoldId, Memory, NumaSet, Port, Volume};

/// One incarnation of a pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// The runtime's id. A static pod that is put back has the same UID and cgroup, but not this.
    pub id: String,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// It comes from a file on the node, and the API server has only a mirror of it.
    pub is_static: bool,
    /// It has a pause process, so its cgroup is empty only once it has stopped.
    pub has_pause: bool,
    /// From the top of the hierarchy.
    pub cgroup: Option<PathBuf>,
}

impl Sandbox {
    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodRecord {
    pub sandbox: Sandbox,
    /// Those that have tasks, or may yet.
    pub containers: Vec<Container>,
    /// The names of all that have gone ahead, those that have since exited too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub admitted: BTreeSet<String>,
    /// The path of each volume that no container has started on, and the last container to ask for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unused_volumes: BTreeMap<String, String>,
    /// The holdovers whose fenced devices it has taken without the gate. It does not share those on purpose.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub fenced_by: BTreeSet<HoldId>,
    #[serde(default, skip_serializing_if = "Allocation::is_empty")]
    pub allocation: Allocation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    /// From the top of the hierarchy.
    pub cgroup: Option<PathBuf>,
    pub cpus: Cpus,
    /// It was admitted and no task of it has been seen. Only the runtime can say that none will come.
    #[serde(rename = "promised")]
    pub pending: bool,
    /// Its request, as far as the runtime shows that.
    #[serde(default, rename = "weight", skip_serializing_if = "Memory::is_empty")]
    pub memory: Memory,
    /// It may have been made a partition, which has to be undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partitioned: bool,
    /// It was taken on before its volumes could be read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unread: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cpus {
    /// It has these to itself.
    Own(CpuSet),
    /// It is in the shared pool. An empty set is every CPU.
    Shared {
        /// What the kubelet last asked for.
        requested: CpuSet,
        /// What the runtime has on record, and applies again at any update.
        recorded: CpuSet,
        /// The agent has taken CPUs from it, and has to give them back.
        #[serde(rename = "trimmed")]
        narrowed: bool,
    },
}

impl Default for Cpus {
    fn default() -> Self {
        Self::shared(CpuSet::default())
    }
}

impl Cpus {
    /// Shared, as the kubelet asks.
    pub fn shared(requested: CpuSet) -> Self {
        Self::Shared { recorded: requested.clone(), requested, narrowed: false }
    }

    /// Shared in `manage` mode, where the kubelet asks for nothing and the agent has set the cpuset.
    pub(super) fn managed_shared(recorded: CpuSet) -> Self {
        Self::Shared { requested: CpuSet::default(), recorded, narrowed: true }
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

/// What a container's spec needs of the node.
#[derive(Clone, Debug, Default)]
pub struct ContainerSpec {
    pub sandbox: Sandbox,
    pub id: String,
    pub name: String,
    pub started: bool,
    /// From the top of the hierarchy.
    pub cgroup: Option<PathBuf>,
    pub cpus: Cpus,
    /// The whole CPUs that it asks for, in a Guaranteed pod.
    pub exclusive_cpus: Option<usize>,
    /// The kubelet's static policy is on, and so has chosen its CPUs.
    pub static_policy: bool,
    /// The NUMA nodes that its memory is bound to, if any.
    pub mems: NumaSet,
    pub devices: Vec<Device>,
    /// The nodes of those that it names and no device plugin has given it.
    pub unallocated: BTreeSet<DeviceNode>,
    /// The NUMA nodes of the devices of each of its pod's containers, by the container's name.
    pub device_nodes: BTreeMap<String, NumaSet>,
    /// Its writable volumes.
    pub volumes: Vec<Volume>,
    /// The persistent volume that each block device among those is, by the device's path.
    pub block_volumes: BTreeMap<String, String>,
    /// Its request, as far as the runtime shows that.
    pub memory: Memory,
    /// What its pod counts for with it. The pod manager fills this in.
    pub pod_memory: Memory,
    pub ports: Vec<Port>,
    /// Its pod's `terminationGracePeriodSeconds`.
    pub grace: Duration,
    /// Its pod's, as they were when the sandbox was made.
    pub annotations: BTreeMap<String, String>,
    pub gaps: BTreeSet<Gap>,
}

impl ContainerSpec {
    /// The most that a container's CPU shares can say.
    pub const MAX_CPUS: usize = 256;

    /// All that its pod must hold for it.
    pub fn needs(&self) -> Grant {
        Grant {
            cpus: self.cpus.own().cloned().unwrap_or_default(),
            devices: self.devices.clone(),
            volumes: self.volumes.clone(),
            memory: self.pod_memory.clone(),
            ports: self.ports.clone(),
        }
    }

    pub(super) fn keep_only_cpus(&mut self) {
        self.devices.clear();
        self.volumes.clear();
        self.ports.clear();
    }
}

/// Why something of a container's is not guarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// It is given every device, and does not say which it uses.
    Privileged,
    AllGpus,
    UnknownGpu,
    UnclassedDevice,
    /// The kernel shows no cgroup for it.
    NoCgroup,
    /// The node's files did not answer in time.
    Unread,
}

impl Gap {
    /// Each, with its label in the metrics.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Privileged, "privileged"),
        (Self::AllGpus, "all_gpus"),
        (Self::UnknownGpu, "unknown_gpu"),
        (Self::UnclassedDevice, "unclassed_device"),
        (Self::NoCgroup, "no_cgroup"),
        (Self::Unread, "unread"),
    ];
}
