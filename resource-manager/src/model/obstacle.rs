//! Why a request waits.

use super::{Condition, DeviceState, HoldId, HolderState};
use crate::{ClassName, CpuSet, Device, Pages, Policy, Port};

/// A resource, as people name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpus(CpuSet),
    Device(String),
    Volume(String),
    /// Bytes of one kind of memory.
    Memory(Pages, u64),
    Port(Port),
}

/// When CPUs that keep to a policy can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fits {
    /// When the holds that are draining have gone.
    AfterDrain,
    /// Only when some live hold has gone too.
    AfterLive,
    /// Not even on an idle node.
    Never,
}

/// One reason why a request cannot be granted now. Each can pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The hold `by` has, or is ahead for, a resource that is wanted.
    Hold {
        resource: Resource,
        by: HoldId,
        state: HolderState,
    },
    /// No hold has the device, but the kernel does not show it free.
    Device(Device, DeviceState),
    /// A class has fewer members that the request could use than it wants.
    ClassShort {
        class: ClassName,
        present: usize,
        wanted: usize,
    },
    /// These CPUs have gone offline, or left the pool, since the request was admitted.
    CpusLost(CpuSet),
    /// It cannot fit without these CPUs or this device, which an operator has taken out of service for this reason.
    Cordoned(Resource, String),
    /// It is to run after this job, which has not finished.
    After(HoldId),
    /// No `count` of the free CPUs keep to the policy.
    NoFit {
        count: usize,
        policy: Policy,
        fits: Fits,
    },
    /// The node no longer has this much memory in all.
    MemoryShort(Pages, u64),
    /// This much memory is in files that finished holds have left behind.
    Leftover(Pages, u64),
    /// It could not start if it were granted, for this reason.
    Suspended(Suspension),
    /// The user's jobs would have more of a class than the cap, with the members that they hold and have queued for.
    Capped {
        class: ClassName,
        held: usize,
        queued: usize,
        cap: usize,
    },
    Condition(Condition),
    /// The kernel still lets this hold's shared tasks run on these CPUs.
    NotMoved(HoldId, CpuSet),
    /// This pod's volumes have yet to be read, so it may have any.
    VolumesUnknown(HoldId),
    /// The kernel refused a cpuset or a device rule, with this error.
    NotEnforced(String),
    /// A scan is under way, and will decide.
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

impl Obstacle {
    pub fn holder(&self) -> Option<HoldId> {
        match self {
            Self::Hold { by, .. } | Self::NotMoved(by, _) | Self::VolumesUnknown(by) => Some(*by),
            Self::After(job) => Some(*job),
            _ => None,
        }
    }

    /// Whether no turn in the queue would get its waiter past it.
    pub(crate) fn outlasts_turn(&self) -> bool {
        !matches!(
            self,
            Self::Hold { .. }
                | Self::NoFit { .. }
                | Self::Capped { .. }
                | Self::Device(..)
                | Self::Checking
        )
    }

    /// Whether only another scan can show that it has passed.
    pub(crate) fn needs_rescan(&self) -> bool {
        matches!(self, Self::Device(..) | Self::ClassShort { .. } | Self::Condition(_))
    }
}
