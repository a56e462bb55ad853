//! What is known of the node outside the ledger: who has devices open, which devices exist, and
//! whether its conditions are met.
//!
//! Looking can block, so an adapter does it on order and answers later. Bad news stands until the
//! next survey. Good news counts only in the step that brings it, and only for what was already
//! true when the survey was ordered.

use std::collections::{BTreeMap, BTreeSet};

use crate::{ClassName, Condition, Device, Hold, HoldId, HolderState, Memory, Phase, Stage};

/// Pairs a survey with its order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanId(u64);

/// What to look at. Every survey also lists the members of all classes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScanRequest {
    /// To be returned with the answer.
    pub id: ScanId,
    /// Whether to check the node's conditions.
    pub conditions: bool,
    devices: BTreeSet<Device>,
    classes: BTreeSet<ClassName>,
    /// Devices of holds that may still have tasks. A look could disturb them, and change nothing.
    occupied: Vec<Device>,
}

impl ScanRequest {
    /// The devices that need a finding, given the members of each class.
    pub fn devices(&self, inventory: &BTreeMap<ClassName, Vec<Device>>) -> BTreeSet<Device> {
        let members = self.classes.iter().filter_map(|class| inventory.get(class)).flatten();
        let unoccupied =
            |device: &&Device| !self.occupied.iter().any(|it| it.conflicts_with(device));
        self.devices.iter().chain(members).filter(unoccupied).cloned().collect()
    }
}

/// The answer to a [`ScanRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    /// The order's ticket.
    pub id: ScanId,
    /// The members of each class, best first.
    pub inventory: BTreeMap<ClassName, Vec<Device>>,
    /// What the kernel shows for each of [`ScanRequest::devices`].
    pub states: BTreeMap<Device, DeviceState>,
    /// Each condition that is not met.
    pub unmet: Vec<Condition>,
}

/// What the kernel shows for a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    /// Nothing uses it.
    Clear,
    /// These processes have it open or mapped.
    Used(Vec<DeviceUser>),
    /// The kernel itself uses it.
    Claimed(KernelUse),
    /// Nothing uses it, and it is being reset.
    Resetting,
    /// Nothing uses it, but its reset has not succeeded.
    Dirty(NotReset),
    /// It is not on the node.
    Missing,
    /// Looking failed, for this reason. Doubt means held.
    Unknown(String),
}

/// How the kernel itself uses a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelUse {
    /// It is mounted at this path.
    Mounted(String),
    /// It backs the loop device of this name.
    Loop(String),
    /// Its VFIO group is busy.
    Vfio,
    /// An exclusive open fails, as for swap, RAID, device mapper or a mount in another namespace.
    Busy,
}

/// Why a device that needs a reset has not had one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotReset {
    /// Its reset command failed, with this error.
    Failed(String),
    /// Its reset command has outlived its kill.
    Stuck,
    /// A running pod has it open.
    OpenInPod,
    /// A job has another part of it, such as a partition.
    PartHeld,
    /// A container could take it at any moment, because the runtime does not ask.
    GateDown,
    /// No workload has asked for it.
    NotRequested,
}

/// A process that uses a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceUser {
    /// Its pid, for people to read.
    pub pid: u32,
    /// Its command name.
    pub comm: String,
    /// The hold it belongs to, if any.
    pub hold: Option<HoldId>,
    /// Whose process it is, for people to read, if it belongs to no hold.
    pub owner: Option<String>,
    /// The service of the host whose own process it is.
    pub service: Option<String>,
    /// It opened the device and no longer shows the file, which is still open somewhere.
    pub unseen: bool,
}

impl DeviceState {
    /// Whether something under way is expected to clear it.
    pub(crate) fn is_transient(&self) -> bool {
        *self == Self::Resetting
    }

    /// Whether the device is unused but for processes of the holds that `ignored` accepts.
    pub(crate) fn is_unused(&self, ignored: impl Fn(HoldId) -> bool) -> bool {
        match self {
            Self::Clear | Self::Missing => true,
            Self::Used(users) => users.iter().all(|user| user.hold.is_some_and(&ignored)),
            Self::Claimed(_) | Self::Resetting | Self::Dirty(_) | Self::Unknown(_) => false,
        }
    }
}

/// A survey's order, and what was true when it was given.
#[derive(Clone, Debug)]
pub(crate) struct Pending {
    order: ScanRequest,
    /// Requests with a lower `seq` had arrived.
    next_seq: u64,
    /// These holds had no tasks left.
    pub vacated: BTreeSet<HoldId>,
}

/// The latest survey, and the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scans {
    pub latest: Scan,
    /// Requests with a lower `seq` had arrived when the latest was ordered.
    pub covers: u64,
    pub wanted: bool,
    /// In files that finished holds have left behind.
    pub leftover: Memory,
    pending: Option<Pending>,
}

impl Scans {
    /// The footing of a granted hold. Processes of the holds that `ignored` accepts leak nothing.
    pub fn state(&self, hold: &Hold, ignored: impl Fn(HoldId) -> bool) -> HolderState {
        let mut states = hold.kept_devices().iter().filter_map(|it| self.latest.states.get(it));
        match hold.drain() {
            None => HolderState::Live,
            Some(drain) if drain.stage == Stage::Stuck => HolderState::Stuck,
            Some(_) if states.any(|it| !it.is_transient() && !it.is_unused(&ignored)) => {
                HolderState::Leaked
            }
            Some(_) => HolderState::Draining,
        }
    }

    /// Orders a survey, if one is wanted and none is under way.
    pub fn order<'a>(
        &mut self,
        holds: impl Iterator<Item = &'a Hold>,
        next_seq: u64,
    ) -> Option<ScanRequest> {
        if !self.wanted || self.pending.is_some() {
            return None;
        }
        self.wanted = false;
        let id = ScanId(self.latest.id.0 + 1);
        let mut order = ScanRequest { id, ..ScanRequest::default() };
        let mut vacated = BTreeSet::new();
        for hold in holds {
            let held = hold.owned_devices();
            order.devices.extend(hold.outstanding().devices);
            if hold.phase == Phase::Waiting && !hold.is_pod() {
                order.conditions = true;
                order.devices.extend(hold.request.exact_devices().cloned());
                order.classes.extend(hold.request.class_counts().into_iter().map(|c| c.0.clone()));
            } else if hold.is_vacated() {
                vacated.insert(hold.id);
                order.devices.extend(held.cloned());
            } else {
                order.occupied.extend(held.cloned());
            }
        }
        self.pending = Some(Pending { order: order.clone(), next_seq, vacated });
        Some(order)
    }

    /// Takes in an answer, unless it answers no order.
    pub fn accept(&mut self, mut scan: Scan) -> Option<Pending> {
        let pending = self.pending.take_if(|pending| pending.order.id == scan.id)?;
        let mut given = std::mem::take(&mut scan.states);
        for device in pending.order.devices(&scan.inventory) {
            let device_state = given.remove(&device);
            let skipped = || DeviceState::Unknown("the survey left it out".to_owned());
            scan.states.insert(device, device_state.unwrap_or_else(skipped));
        }
        self.latest = scan;
        self.covers = pending.next_seq;
        Some(pending)
    }
}
