//! What a workload asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    ClassName, CpuAssignment, CpuSet, Device, DeviceNode, Grant, HoldId, Inventory, Memory, Moment,
    Policy, Port, Sharing, Volume,
};

/// The user who asked. Names are unique per user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UserId(pub u32);

impl UserId {
    pub fn is_root(self) -> bool {
        self.0 == 0
    }
}

/// A label for a hold. It passes from one hold to the next, so it is never an identity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a name must have 1 to {} bytes and no control character", Name::MAX_BYTES)]
pub struct BadName;

impl Name {
    const MAX_BYTES: usize = 512;

    /// The nearest name to a text that is not empty.
    pub fn lossy(text: &str) -> Self {
        let plain = text.replace(char::is_control, "?");
        Self(plain[..plain.floor_char_boundary(Self::MAX_BYTES)].to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let valid = (1..=Self::MAX_BYTES).contains(&text.len()) && !text.contains(char::is_control);
        valid.then_some(Self(text)).ok_or(BadName)
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CpuRequest {
    /// Whichever CPUs nobody holds, along with other shared workloads.
    Shared,
    /// This many, exclusively.
    Count(NonZeroUsize),
    /// These, exclusively.
    Exact(CpuSet),
}

/// A device, or several, that a workload wants to itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceRequest {
    Exact(Device),
    Class { class: ClassName, count: NonZeroUsize },
}

/// Who chooses a workload's resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Allocator {
    /// The ledger, in its queue. Nothing is shared.
    #[default]
    #[serde(rename = "queued")]
    Queue,
    /// The kubelet. The pod watch may not yet have shown a deletion that came before this pod.
    #[serde(rename = "assigned")]
    Kubelet,
    /// The kubelet, and the watch has shown this pod. Two such pods may share devices and volumes while both live.
    #[serde(rename = "confirmed")]
    KubeletConfirmed,
}

/// All that a workload wants. It is granted whole or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub name: Name,
    pub user: UserId,
    pub cpus: CpuRequest,
    pub devices: Vec<DeviceRequest>,
    pub volumes: Vec<Volume>,
    /// The time between terminating it and killing it.
    pub grace: Duration,
    /// How long it will wait; for ever if `None`.
    #[serde(rename = "patience")]
    pub wait_timeout: Option<Duration>,
    /// How long it may run; for ever if `None`.
    pub max_runtime: Option<Duration>,
    #[serde(default, rename = "tenure")]
    pub allocator: Allocator,
    #[serde(default, skip_serializing_if = "Memory::is_empty")]
    pub memory: Memory,
    /// Host ports. Only a pod has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    #[serde(default, skip_serializing_if = "Policy::is_default")]
    pub policy: Policy,
    /// The containers of a pod whose CPUs are chosen here; see [`Input::RequestCpus`](crate::Input::RequestCpus).
    #[serde(default, rename = "parts", skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<CpuAssignment>,
    /// Nodes of the members that are not to be chosen from a class, because its user may not open them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub excluded: BTreeSet<DeviceNode>,
    /// Nodes of the devices that a pod uses though the kubelet has not given them to it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unallocated: BTreeSet<DeviceNode>,
    /// By the path of each of a pod's volumes, unless that has the default.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sharing: BTreeMap<String, Sharing>,
    /// The jobs that have yet to succeed before it may start.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub after: BTreeSet<HoldId>,
    /// It is queued and need never end, as a service. The agent sets this again after a restart.
    #[serde(skip)]
    pub open_ended: bool,
}

impl Request {
    /// One for the queue that asks for the shared CPUs, nothing else, and has no limit on its time.
    pub fn new(name: Name, user: UserId, grace: Duration) -> Self {
        Self {
            name,
            user,
            cpus: CpuRequest::Shared,
            devices: Vec::new(),
            volumes: Vec::new(),
            grace,
            wait_timeout: None,
            max_runtime: None,
            allocator: Allocator::Queue,
            memory: Memory::default(),
            ports: Vec::new(),
            policy: Policy::default(),
            assignments: Vec::new(),
            excluded: BTreeSet::new(),
            unallocated: BTreeSet::new(),
            sharing: BTreeMap::new(),
            after: BTreeSet::new(),
            open_ended: false,
        }
    }

    /// When it is killed at the latest, if it starts at `start`.
    pub(crate) fn latest_end(&self, start: Moment) -> Option<Moment> {
        Some(start + self.max_runtime? + self.grace)
    }

    /// The resources that it names one by one.
    pub fn exact(&self) -> Grant {
        let cpus = match &self.cpus {
            CpuRequest::Exact(cpus) => cpus.clone(),
            _ => CpuSet::default(),
        };
        let (devices, volumes) = (self.exact_devices().cloned().collect(), self.volumes.clone());
        Grant { cpus, devices, volumes, memory: self.memory.clone(), ports: self.ports.clone() }
    }

    /// Makes it ask for just these. With no CPUs, it asks for the shared ones.
    pub fn set_exact(&mut self, Grant { cpus, devices, volumes, memory, ports }: Grant) {
        self.cpus = if cpus.is_empty() { CpuRequest::Shared } else { CpuRequest::Exact(cpus) };
        self.devices = devices.into_iter().map(DeviceRequest::Exact).collect();
        (self.volumes, self.memory, self.ports) = (volumes, memory, ports);
    }

    /// How many exclusive CPUs it asks for.
    pub fn cpu_count(&self) -> usize {
        match &self.cpus {
            CpuRequest::Shared => 0,
            CpuRequest::Count(count) => count.get(),
            CpuRequest::Exact(cpus) => cpus.len(),
        }
    }

    /// The devices asked for one by one.
    pub fn exact_devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.devices.iter().filter_map(|device| match device {
            DeviceRequest::Exact(device) => Some(device),
            DeviceRequest::Class { .. } => None,
        })
    }

    /// Whether a member of a class may be chosen for it.
    pub fn may_have(&self, member: &Device) -> bool {
        self.excluded.is_disjoint(&member.nodes)
    }

    /// The classes asked for, each once, with the total count.
    pub fn class_counts(&self) -> Vec<(&ClassName, usize)> {
        let mut counts: Vec<(&ClassName, usize)> = Vec::new();
        for device in &self.devices {
            let DeviceRequest::Class { class, count } = device else { continue };
            match counts.iter_mut().find(|(name, _)| *name == class) {
                Some((_, total)) => *total = total.saturating_add(count.get()),
                None => counts.push((class, count.get())),
            }
        }
        counts
    }

    /// How many members of a class it asks for, by count or one by one.
    pub fn count_of(&self, class: &ClassName, inventory: &Inventory) -> usize {
        let counted = self.class_counts().into_iter().find(|(name, _)| *name == class);
        let named = Device::count_among(self.exact_devices(), class, inventory);
        counted.map_or(named, |(_, count)| count.saturating_add(named))
    }
}
