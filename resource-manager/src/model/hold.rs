//! A hold, and the phases of its life. These types are the stored format.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{
    Allocator, CpuAssignment, CpuRequest, CpuSet, Device, Grant, Moment, Rejection, Request,
};

/// One incarnation of one workload. Adapters choose it and never use it twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HoldId(pub u64);

/// A text that is not a hold's id.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a hold's id is 16 hexadecimal digits")]
pub struct BadHoldId;

impl FromStr for HoldId {
    type Err = BadHoldId;

    fn from_str(text: &str) -> Result<Self, BadHoldId> {
        if text.len() != 16 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(BadHoldId);
        }
        u64::from_str_radix(text, 16).map(Self).map_err(|_| BadHoldId)
    }
}

impl fmt::Display for HoldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for HoldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:x}", self.0)
    }
}

impl TryFrom<String> for HoldId {
    type Error = BadHoldId;

    fn try_from(text: String) -> Result<Self, BadHoldId> {
        text.parse()
    }
}

impl From<HoldId> for String {
    fn from(id: HoldId) -> Self {
        id.to_string()
    }
}

/// A workload's claim on the node, from its request to its release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// Its identity.
    pub id: HoldId,
    /// Its place in the order of arrival.
    pub seq: u64,
    /// What it asked for.
    pub request: Request,
    /// It was force-deleted: the name is free for another hold, and no longer reaches this one.
    pub forgotten: bool,
    /// When it arrived.
    pub submitted: Moment,
    /// When it entered its phase.
    pub since: Moment,
    /// Where it is in its life.
    pub phase: Phase,
}

/// Where an unfinished hold is in its life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// In the queue, with nothing.
    Waiting,
    /// Granted but not started. Occupied whatever the kernel shows, and never expires.
    Reserved(Grant),
    /// Started, and still wanted.
    Running(Grant),
    /// The holdover: unwanted, but not yet gone. The grant shrinks as resources leave.
    Draining(Grant, Drain),
}

/// Why a hold drains, and how far that has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// What first made it unwanted.
    pub cause: Cause,
    /// How far it has come.
    pub stage: Stage,
}

/// Why a hold drains. The history stores these by number, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Its main process exited.
    Exited = 1,
    /// Somebody deleted it.
    Deleted,
    /// Whoever launched it is gone.
    Orphaned,
    /// It ran longer than it said it would.
    Overran,
    /// It waited as long as it said it would.
    GaveUp,
    /// The adapter could not start it.
    Failed,
    /// Whoever runs it has stopped it for good.
    Stopped,
    /// Whoever acquired it has given it up.
    Released,
}

impl Cause {
    /// The cause, as a clause of a sentence.
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Exited => "its main process exited",
            Self::Deleted => "it was deleted",
            Self::Orphaned => "its launcher is gone",
            Self::Overran => "it ran past its --max-runtime",
            Self::GaveUp => "it gave up waiting",
            Self::Failed => "the agent could not start it",
            Self::Stopped => "its sandbox stopped",
            Self::Released => "its manager gave it up",
        }
    }
}

/// The steps of a drain. Only evidence leads to `Vacated` and `Leaked`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Asked to stop.
    Terminating {
        /// The end of its grace period.
        kill_at: Moment,
    },
    /// Killed.
    Killed {
        /// When it will count as stuck.
        stuck_at: Moment,
    },
    /// Killed long ago and still there.
    Stuck,
    /// Its tasks are gone. Only devices, or memory that outlasts them, are left.
    Vacated {
        /// When they will count as leaked.
        leaked_at: Moment,
    },
    /// Its tasks went long ago, and its devices are still not free.
    Leaked,
    /// An operator has taken its resources, though it may still have tasks. It ends when they have gone.
    Abandoned,
}

/// How a hold ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It had resources, and the kernel shows nothing left on them.
    Released(Cause),
    /// It left the queue without ever having any.
    Cancelled(Cause),
    /// It could never have fitted.
    Rejected(Rejection),
    /// Its tasks were gone, and an operator took the rest.
    Abandoned(Cause),
}

impl Hold {
    /// What it has now.
    pub fn grant(&self) -> Option<&Grant> {
        match &self.phase {
            Phase::Waiting => None,
            Phase::Reserved(grant) | Phase::Running(grant) | Phase::Draining(grant, _) => {
                Some(grant)
            }
        }
    }

    /// The CPUs that it has to itself now.
    pub fn cpus(&self) -> CpuSet {
        self.grant().map(|grant| grant.cpus.clone()).unwrap_or_default()
    }

    /// Whether it has been granted all of `wanted`.
    pub fn has(&self, wanted: &Grant) -> bool {
        self.grant().is_some_and(|grant| wanted.without(grant).is_empty())
    }

    /// The exclusive CPUs of a pod's container, if it has all that it asks for.
    pub fn cpus_for(&self, container: &str) -> Option<&CpuSet> {
        let found =
            self.request.assignments.iter().find(|assignment| assignment.name == container)?;
        found.is_allocated().then_some(&found.cpus)
    }

    /// Its drain, if it is draining.
    pub fn drain(&self) -> Option<Drain> {
        match self.phase {
            Phase::Draining(_, drain) => Some(drain),
            _ => None,
        }
    }

    /// Whether it is draining and its tasks are known to be gone.
    pub fn is_vacated(&self) -> bool {
        self.drain()
            .is_some_and(|drain| matches!(drain.stage, Stage::Vacated { .. } | Stage::Leaked))
    }

    /// Whether an operator has taken its resources from its tasks.
    pub fn is_abandoned(&self) -> bool {
        self.drain().is_some_and(|drain| drain.stage == Stage::Abandoned)
    }

    /// Whether it has, or is about to have, tasks on the shared CPUs.
    pub fn is_sharing(&self) -> bool {
        self.request.cpus == CpuRequest::Shared
            && self.grant().is_some()
            && !self.is_vacated()
            && !self.is_abandoned()
    }

    /// The devices that it keeps although its tasks are gone.
    pub fn kept_devices(&self) -> &[Device] {
        self.grant().filter(|_| self.is_vacated()).map_or(&[], |grant| &grant.devices)
    }

    /// Whether another allocator chooses its resources.
    pub fn is_pod(&self) -> bool {
        self.request.allocator != Allocator::Queue
    }

    /// Whether it is assigned and still wanted, so that others of its kind may share with it.
    pub fn is_live_pod(&self) -> bool {
        self.is_pod() && self.drain().is_none()
    }

    /// Whether it is wanted, and may stay so for ever.
    pub(crate) fn is_open_ended(&self) -> bool {
        (self.is_pod() || self.request.open_ended) && self.drain().is_none()
    }

    /// The devices that are not searched for other users, nor reset, for as long as it has tasks.
    ///
    /// A pod cannot switch that off for a device by naming it.
    pub fn owned_devices(&self) -> impl Iterator<Item = &Device> {
        let held = self.grant().into_iter().flat_map(|grant| &grant.devices);
        held.filter(|device| {
            self.drain().is_some() || self.request.unallocated.is_disjoint(&device.nodes)
        })
    }

    /// What it has been assigned, still wants, and does not have.
    pub fn outstanding(&self) -> Grant {
        match self.grant() {
            _ if !self.is_live_pod() => Grant::default(),
            Some(grant) => self.request.exact().without(grant),
            None => self.request.exact(),
        }
    }

    /// Whether it is still wanted, and some part of it has yet to get its CPUs.
    pub fn needs_cpus(&self) -> bool {
        self.is_live_pod() && !self.request.assignments.iter().all(CpuAssignment::is_allocated)
    }

    /// When time alone will next move it on.
    pub(crate) fn deadline(&self) -> Option<Moment> {
        match self.phase {
            Phase::Waiting => self.request.wait_timeout.map(|span| self.submitted + span),
            Phase::Reserved(_) => None,
            Phase::Running(_) => self.request.max_runtime.map(|span| self.since + span),
            Phase::Draining(_, Drain { stage, .. }) => match stage {
                Stage::Terminating { kill_at: at }
                | Stage::Killed { stuck_at: at }
                | Stage::Vacated { leaked_at: at } => Some(at),
                Stage::Stuck | Stage::Leaked | Stage::Abandoned => None,
            },
        }
    }
}
