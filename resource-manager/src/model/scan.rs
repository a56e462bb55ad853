//! What is known of the node outside the ledger: who has devices open or writes to volumes, which devices exist, and
//! whether its conditions are met.
//!
//! A scan can block, so the agent runs it on request and answers later. A device that is found in use counts as
//! such until the next scan. One that is found free counts as such only in the step that brings the scan, and
//! only for holds that were already waiting, or already had no tasks, when the scan was requested.

use std::collections::{BTreeMap, BTreeSet};

use super::Holds;
use crate::{
    ClassName, Cordons, Device, DeviceRequest, Hold, HoldId, HolderState, Inventory, Memory,
    Moment, Sharing, Stage, Volume,
};

/// Pairs a scan with its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanId(u64);

/// What to scan. Every scan also lists the members of all classes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScanRequest {
    /// To be returned with the answer.
    pub id: ScanId,
    pub conditions: bool,
    pub volumes: Vec<KeptVolume>,
    devices: BTreeSet<Device>,
    classes: BTreeSet<ClassName>,
    /// Devices of holds that may still have tasks. A scan could disturb those tasks, and would free nothing.
    occupied: Vec<Device>,
    /// No waiter can have these, so none is reset for one.
    cordons: Cordons,
}

/// A volume whose holder has no task left. It stays held while a file in it is open for writing that the holder
/// opened, or a process did that was born since the holder was granted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeptVolume {
    pub hold: HoldId,
    pub volume: Volume,
    pub granted: Moment,
    /// It is meant for many writers, so only the holder's own files count.
    pub is_shared: bool,
}

/// Why a [`KeptVolume`] is not free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeUse {
    Written(Vec<FileWriter>),
    /// The scan failed, for this reason.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileWriter {
    pub pid: u32,
    pub comm: String,
    /// It opened the file, which is still open where no process shows it.
    pub unseen: bool,
}

impl ScanRequest {
    /// The devices whose state the scan must report, given the members of each class.
    pub fn devices(&self, inventory: &Inventory) -> BTreeSet<Device> {
        let members = self.classes.iter().filter_map(|class| inventory.get(class)).flatten();
        let members = members.filter(|member| self.cordons.of_device(member, inventory).is_none());
        let is_idle = |ours: &&Device| !self.occupied.iter().any(|busy| busy.conflicts_with(ours));
        self.devices.iter().chain(members).filter(is_idle).cloned().collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    pub id: ScanId,
    /// The members of each class, best first.
    pub inventory: Inventory,
    /// What the kernel shows for each of [`ScanRequest::devices`].
    pub states: BTreeMap<Device, DeviceState>,
    /// Those of [`ScanRequest::volumes`] that are not free, by their holder and their path.
    pub volumes: BTreeMap<(HoldId, String), VolumeUse>,
    pub unmet: Vec<Condition>,
}

/// A requirement of the operator's that the node does not meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// This filesystem has fewer than this many bytes free.
    DiskBytes(String, u64),
    /// This filesystem has less than this percentage free.
    DiskPercent(String, u8),
    /// The free space of this filesystem cannot be read, with the error.
    DiskUnknown(String, String),
    LinkDown(String),
    LinkMissing(String),
    /// The state of this link cannot be read, with the error.
    LinkUnknown(String, String),
}

/// What the kernel shows for a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Clear,
    /// These processes have it open or mapped.
    Used(Vec<DeviceUser>),
    /// The kernel itself uses it.
    Claimed(KernelUse),
    /// Nothing uses it, and it is being reset.
    Resetting,
    /// Nothing uses it, but its reset has not succeeded.
    Dirty(NotReset),
    Missing,
    /// The scan failed, for this reason. The device counts as in use.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelUse {
    Mounted(String),
    /// It backs the loop device of this name.
    Loop(String),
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
    OpenInPod,
    /// A job has another part of it, such as a partition.
    PartHeld,
    /// A container could take it at any moment, because the runtime does not ask.
    GateDown,
    NotRequested,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceUser {
    /// Its pid, for people to read.
    pub pid: u32,
    pub comm: String,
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

/// A request for a scan, and what was true when it was made.
#[derive(Clone, Debug)]
pub(crate) struct Pending {
    request: ScanRequest,
    /// Requests with a lower `seq` had arrived.
    next_seq: u64,
    /// These holds had no tasks left.
    pub vacated: BTreeSet<HoldId>,
}

/// The latest scan, and the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scans {
    pub latest: Scan,
    /// Requests with a lower `seq` had arrived when the latest was requested.
    pub covers: u64,
    pub is_due: bool,
    /// In files that finished holds have left behind.
    pub leftover: Memory,
    pending: Option<Pending>,
}

impl Scans {
    /// The state of a granted hold. Processes of the holds that `ignored` accepts leak nothing.
    pub fn state(&self, hold: &Hold, ignored: impl Fn(HoldId) -> bool) -> HolderState {
        let mut states = hold.kept_devices().iter().filter_map(|kept| self.latest.states.get(kept));
        let is_leak = |state: &DeviceState| !state.is_transient() && !state.is_unused(&ignored);
        let is_written =
            hold.kept_volumes().iter().any(|kept| self.volume_use(hold.id, kept).is_some());
        match hold.stage() {
            None => HolderState::Live,
            Some(Stage::Stuck) => HolderState::Stuck,
            Some(_) if is_written || states.any(is_leak) => HolderState::Leaked,
            Some(_) => HolderState::Draining,
        }
    }

    pub fn volume_use(&self, hold: HoldId, volume: &Volume) -> Option<&VolumeUse> {
        self.latest.volumes.get(&(hold, volume.path.clone()))
    }

    /// Requests a scan, if one is due and none is under way.
    pub fn request(
        &mut self,
        holds: &Holds,
        next_seq: u64,
        cordons: &Cordons,
    ) -> Option<ScanRequest> {
        if !self.is_due || self.pending.is_some() {
            return None;
        }
        self.is_due = false;
        let id = ScanId(self.latest.id.0 + 1);
        let mut request = ScanRequest { id, cordons: cordons.clone(), ..ScanRequest::default() };
        request.conditions =
            holds.lanes().flat_map(|lane| holds.queued(lane)).any(|hold| !hold.is_pod());
        request.devices.extend(holds.lacking_assigned().flat_map(|pod| pod.outstanding().devices));
        let mut vacated = BTreeSet::new();
        for hold in holds.resource_holders() {
            let held = hold.owned_devices();
            if hold.is_vacated() {
                vacated.insert(hold.id);
                request.devices.extend(held.cloned());
                request.volumes.extend(hold.kept_volumes().iter().map(|volume| KeptVolume {
                    hold: hold.id,
                    volume: volume.clone(),
                    granted: hold.granted_at(),
                    is_shared: hold.request.sharing.get(&volume.path) == Some(&Sharing::Shared),
                }));
            } else {
                request.occupied.extend(held.cloned());
            }
        }
        for wanted in holds.awaited_devices() {
            match wanted {
                DeviceRequest::Class { class, .. } => drop(request.classes.insert(class.clone())),
                DeviceRequest::Exact(device) => {
                    if cordons.of_device(device, &self.latest.inventory).is_none() {
                        request.devices.insert(device.clone());
                    }
                }
            }
        }
        self.pending = Some(Pending { request: request.clone(), next_seq, vacated });
        Some(request)
    }

    /// Takes in a scan, unless it is not the one that was requested.
    pub fn accept(&mut self, mut scan: Scan) -> Option<Pending> {
        let pending = self.pending.take_if(|pending| pending.request.id == scan.id)?;
        let mut reported = std::mem::take(&mut scan.states);
        for device in pending.request.devices(&scan.inventory) {
            let state = reported.remove(&device);
            let skipped = || DeviceState::Unknown("the scan left it out".to_owned());
            scan.states.insert(device, state.unwrap_or_else(skipped));
        }
        self.latest = scan;
        self.covers = pending.next_seq;
        Some(pending)
    }
}
