//! Why a request waits.

use crate::{ClassName, CpuSet, Device, DeviceState, HoldId, Pages, Policy, Port};

/// A resource, as people name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Some CPUs.
    Cpus(CpuSet),
    /// A device's path.
    Device(String),
    /// A volume's path.
    Volume(String),
    /// Bytes of one kind of memory.
    Memory(Pages, u64),
    /// A host port.
    Port(Port),
}

/// When CPUs that keep to a policy can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fits {
    /// When the holds that are draining have gone.
    AfterDrain,
    /// Only when some hold that is still wanted has gone too.
    AfterLive,
    /// Not even on an idle node.
    Never,
}

/// The footing on which another hold is in the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HolderState {
    /// It has the resource and wants it.
    Live,
    /// It has the resource, and whether it still wants it is not known yet.
    Unconfirmed,
    /// It has the resource and is on its way out.
    Draining,
    /// It has the resource and will not die.
    Stuck,
    /// Its tasks are gone, but something else still uses its device.
    Leaked,
    /// It came first and could use the resource.
    Ahead,
    /// It runs on the shared CPUs, and these are the last of them.
    Sharing,
}

impl HolderState {
    /// Whether nothing under way is expected to end it.
    pub(crate) fn is_indefinite(self) -> bool {
        matches!(self, Self::Stuck | Self::Leaked)
    }
}

/// One reason why a request cannot be granted now. Each can pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Another hold is in the way.
    Hold {
        /// What of that hold's is wanted.
        resource: Resource,
        /// That hold.
        by: HoldId,
        /// Its footing.
        state: HolderState,
    },
    /// No hold has the device, but the kernel does not show it free.
    Device(Device, DeviceState),
    /// A class has fewer members than are wanted.
    ClassShort {
        /// The class.
        class: ClassName,
        /// Members on the node that the request could use.
        present: usize,
        /// Members wanted.
        wanted: usize,
    },
    /// These CPUs have gone offline, or left the pool, since the request was admitted.
    CpusLost(CpuSet),
    /// The free CPUs do not add up to what the policy wants.
    NoFit {
        /// How many are wanted.
        count: usize,
        /// The policy.
        policy: Policy,
        /// When they will.
        fits: Fits,
    },
    /// The node no longer has this much memory in all.
    MemoryShort(Pages, u64),
    /// This much memory is in files that finished holds have left behind.
    Leftover(Pages, u64),
    /// It could not start if it were granted, for this reason.
    Suspended(Suspension),
    /// The user's jobs would have more of a class than one user may.
    Capped {
        /// The class.
        class: ClassName,
        /// Members that they have now.
        held: usize,
        /// Members that earlier ones wait for.
        queued: usize,
        /// The most that they may have.
        cap: usize,
    },
    /// A condition of the node is not met.
    Condition(Condition),
    /// The kernel still lets this hold's shared tasks run on these CPUs.
    NotMoved(HoldId, CpuSet),
    /// This pod's volumes have yet to be read, so it may have any.
    VolumesUnknown(HoldId),
    /// The kernel refused a cpuset or a device rule, with this error.
    NotEnforced(String),
    /// A survey is under way, and will decide.
    Checking,
}

/// Why a waiter could not start if it were granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// A signal has stopped it, as after Ctrl-Z.
    Stopped,
    /// The filesystem of one of its volumes does not answer.
    VolumeHangs,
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
    /// This network link has no carrier.
    LinkDown(String),
    /// There is no such link.
    LinkMissing(String),
    /// The state of this link cannot be read, with the error.
    LinkUnknown(String, String),
}

impl Obstacle {
    /// The hold that is in the way, if one is.
    pub fn holder(&self) -> Option<HoldId> {
        match self {
            Self::Hold { by, .. } | Self::NotMoved(by, _) | Self::VolumesUnknown(by) => Some(*by),
            _ => None,
        }
    }

    /// Whether only another survey can show that it has passed.
    pub(crate) fn needs_rescan(&self) -> bool {
        matches!(self, Self::Device(..) | Self::ClassShort { .. } | Self::Condition(_))
    }
}
