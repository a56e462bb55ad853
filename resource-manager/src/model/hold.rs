//! A hold, and the phases of its life. These types are the stored format.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{
    Allocator, CpuAssignment, CpuRequest, CpuSet, Device, Grant, Moment, Rejection, Request, Volume,
};

/// One incarnation of one workload. The agent chooses it and never uses it twice.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub struct HoldId(pub u64);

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

/// A workload's resources, from its request to its release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub id: HoldId,
    /// Its place in the order of arrival.
    pub seq: u64,
    pub request: Request,
    /// It was force-deleted: the name is free for another hold, and no longer reaches this one.
    pub forgotten: bool,
    pub submitted: Moment,
    /// When it entered its phase.
    pub since: Moment,
    /// When it was last granted. Release 0.1.0 did not store this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted: Option<Moment>,
    pub phase: Phase,
    /// A job goes before those that have less. Only an operator changes it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub priority: i32,
    /// The first waiter of its user's, if it was granted ahead of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed: Option<HoldId>,
    /// How a job's main process ended, once that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit: Option<ExitStatus>,
}

fn is_zero(number: &i32) -> bool {
    *number == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
}

impl ExitStatus {
    /// A job that was told to stop has not succeeded, whatever it then exited with.
    pub fn is_success(self, cause: Cause) -> bool {
        (self, cause) == (Self::Code(0), Cause::Exited)
    }
}

/// Where an unfinished hold is in its life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// In the queue, with nothing.
    Waiting,
    /// Granted but not started. Occupied whatever the kernel shows, and never expires.
    Reserved(Grant),
    /// Started, and not yet draining.
    Running(Grant),
    /// The holdover: terminating, but not yet gone. The grant shrinks as resources leave.
    Draining(Grant, Drain),
}

/// Why a hold drains, and how far that has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// The first, if there were several.
    pub cause: Cause,
    pub stage: Stage,
}

/// Why a hold drains. The history stores these by number, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Exited = 1,
    Deleted,
    Orphaned,
    Overran,
    GaveUp,
    Failed,
    Stopped,
    Released,
    Dependency,
}

impl Cause {
    pub const ALL: [Self; 9] = {
        use Cause::*;
        [Exited, Deleted, Orphaned, Overran, GaveUp, Failed, Stopped, Released, Dependency]
    };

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
            Self::Dependency => "a job that it was to run after did not succeed",
        }
    }
}

/// The steps of a drain. Only evidence leads to `Vacated` and `Leaked`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Asked to stop, and within its grace period.
    Terminating { kill_at: Moment },
    /// Its grace period has ended.
    Killed { stuck_at: Moment },
    /// Killed long ago and still there.
    Stuck,
    /// Its tasks are gone. Only devices, volumes, or memory that outlasts them, are left.
    Vacated { leaked_at: Moment },
    /// Its tasks went long ago, and its devices or volumes are still not free.
    Leaked,
    /// An operator has taken its resources, though it may still have tasks. It ends when they have gone.
    Abandoned,
}

/// The state of a hold that is in another's way.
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
    /// Its tasks are gone, but something else still uses its device or writes to its volume.
    Leaked,
    /// It came first and could use the resource.
    Ahead,
    /// It runs on the shared CPUs, and these are the last of them.
    Sharing,
}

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
    pub fn new(id: HoldId, seq: u64, request: Request, now: Moment) -> Self {
        let phase = Phase::Waiting;
        Self {
            id,
            seq,
            request,
            forgotten: false,
            submitted: now,
            since: now,
            granted: None,
            phase,
            priority: 0,
            passed: None,
            exit: None,
        }
    }

    /// The name that reaches it. One that was force-deleted has none.
    pub fn current_name(&self) -> Option<&str> {
        (!self.forgotten).then(|| self.request.name.as_str())
    }

    pub fn grant(&self) -> Option<&Grant> {
        match &self.phase {
            Phase::Waiting => None,
            Phase::Reserved(held) | Phase::Running(held) | Phase::Draining(held, _) => Some(held),
        }
    }

    /// No process that is older than this is its own, or has been started for it.
    pub fn granted_at(&self) -> Moment {
        self.granted.unwrap_or(self.submitted)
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
        let found = self.request.assignments.iter().find(|entry| entry.name == container)?;
        found.is_allocated().then_some(&found.cpus)
    }

    pub fn drain(&self) -> Option<Drain> {
        match self.phase {
            Phase::Draining(_, drain) => Some(drain),
            _ => None,
        }
    }

    pub(crate) fn stage(&self) -> Option<Stage> {
        Some(self.drain()?.stage)
    }

    /// Whether it is draining and its tasks are known to be gone.
    pub fn is_vacated(&self) -> bool {
        matches!(self.stage(), Some(Stage::Vacated { .. } | Stage::Leaked))
    }

    /// Whether an operator has taken its resources from its tasks.
    pub fn is_abandoned(&self) -> bool {
        self.stage() == Some(Stage::Abandoned)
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
        if self.is_vacated() { self.devices() } else { &[] }
    }

    /// The same for its volumes.
    pub fn kept_volumes(&self) -> &[Volume] {
        self.grant().filter(|_| self.is_vacated()).map_or(&[], |grant| &grant.volumes)
    }

    pub fn devices(&self) -> &[Device] {
        self.grant().map_or(&[], |grant| &grant.devices)
    }

    /// Whether the kubelet chooses its resources.
    pub fn is_pod(&self) -> bool {
        self.request.allocator != Allocator::Queue
    }

    /// Whether it is a pod that is not draining, so that other pods may share with it.
    pub fn is_live_pod(&self) -> bool {
        self.is_pod() && self.drain().is_none()
    }

    /// Whether it is live, and may stay so for ever.
    pub(crate) fn is_open_ended(&self) -> bool {
        (self.is_pod() || self.request.open_ended) && self.drain().is_none()
    }

    /// The devices that are not searched for other users, nor reset, for as long as it has tasks.
    ///
    /// A pod cannot switch that off for a device by naming it.
    pub fn owned_devices(&self) -> impl Iterator<Item = &Device> {
        let is_allocated = |device: &Device| self.request.unallocated.is_disjoint(&device.nodes);
        self.devices().iter().filter(move |device| self.drain().is_some() || is_allocated(device))
    }

    /// What it has been assigned, still wants, and does not have.
    pub fn outstanding(&self) -> Grant {
        match self.grant() {
            _ if !self.is_live_pod() => Grant::default(),
            Some(grant) => self.request.exact().without(grant),
            None => self.request.exact(),
        }
    }

    /// Whether it is a live pod with a container that has yet to get its exclusive CPUs.
    pub fn needs_cpus(&self) -> bool {
        self.is_live_pod() && !self.request.assignments.iter().all(CpuAssignment::is_allocated)
    }

    /// When its limits will have ended its tasks, if it has any limit.
    pub(crate) fn latest_end(&self, now: Moment) -> Option<Moment> {
        match (&self.phase, self.stage()) {
            (_, Some(Stage::Terminating { kill_at })) => Some(kill_at),
            (_, Some(_)) => Some(now),
            (Phase::Running(_), _) => self.request.latest_end(self.since),
            _ => self.request.latest_end(now),
        }
    }

    /// Others count on a job's limit, so no grace period that is given later takes it beyond that.
    pub(crate) fn longest_grace(&self, now: Moment) -> Duration {
        self.latest_end(now).map_or(Duration::MAX, |end| end.since(now).max(self.request.grace))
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
