//! holdover's gRPC API. Its messages are also the command line's JSON.

pub mod text;
pub mod units;

use resource_manager::{Memory, Pages};

use self::v1::{Kind, Source};

/// Where the agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/holdover/holdover.sock";

/// The code generated from `proto/holdover/v1/holdover.proto`.
#[allow(clippy::all, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("holdover.v1");
}

/// An enum whose values have a word for JSON and for people.
pub trait Named: TryFrom<i32> + Copy {
    /// `CAUSE_GAVE_UP` is `gave_up`.
    fn word(self) -> String;
}

macro_rules! named {
    ($($kind:ident),*) => {$(
        impl Named for v1::$kind {
            fn word(self) -> String {
                self.as_str_name().split_once('_').unwrap_or_default().1.to_lowercase()
            }
        }
    )*};
}
named!(Cause, Kind, Mechanism, Phase, Source, Stage, State);

/// Serialises an enum field as its word, and an unspecified or unknown value as null.
fn by_name<E: Named, S: serde::Serializer>(value: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    let known = E::try_from(*value).ok().filter(|_| *value != 0);
    serde::Serialize::serialize(&known.map(Named::word), serializer)
}

impl From<resource_manager::Cause> for v1::Cause {
    fn from(cause: resource_manager::Cause) -> Self {
        use resource_manager::Cause;
        match cause {
            Cause::Exited => Self::Exited,
            Cause::Deleted => Self::Deleted,
            Cause::Orphaned => Self::Orphaned,
            Cause::Overran => Self::Overran,
            Cause::GaveUp => Self::GaveUp,
            Cause::Failed => Self::Failed,
            Cause::Stopped => Self::Stopped,
            Cause::Released => Self::Released,
        }
    }
}

impl v1::Cause {
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Unspecified => "it ended",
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

impl v1::Obstacle {
    /// One that is no hold's, and needs nobody to act.
    pub fn plain(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }

    pub fn held_by(holder: resource_manager::HoldId, reason: String) -> Self {
        Self { holder: Some(holder.to_string()), ..Self::plain(reason) }
    }
}

impl v1::Hold {
    /// Why it drains.
    pub fn because(&self) -> &'static str {
        match self.cause() {
            v1::Cause::Orphaned if self.acquired => {
                "its cgroup, or whoever was acquiring it, is gone"
            }
            _ if self.forgotten && !self.acquired && self.stage() != v1::Stage::Abandoned => {
                "it was force-deleted"
            }
            cause => cause.phrase(),
        }
    }
}

impl From<&Memory> for v1::Memory {
    fn from(memory: &Memory) -> Self {
        let huge =
            |(pages, bytes)| if let Pages::Huge(size) = pages { Some((size, bytes)) } else { None };
        Self {
            bytes: memory.of(Pages::Normal),
            hugepages: memory.iter().filter_map(huge).collect(),
        }
    }
}

impl From<&v1::Memory> for Memory {
    fn from(memory: &v1::Memory) -> Self {
        let huge = memory.hugepages.iter().map(|(size, bytes)| (Pages::Huge(*size), *bytes));
        huge.chain([(Pages::Normal, memory.bytes)]).collect()
    }
}

/// All but the time.
impl std::fmt::Display for v1::Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:9} {}", self.kind().word(), text::label(&self.name, &self.id))?;
        if matches!(self.kind(), Kind::Draining | Kind::Cancelled) {
            write!(f, ": {}", self.cause().phrase())?;
        }
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        if let (Some(by), Some(reason)) = (&self.by, &self.reason) {
            write!(f, ": by {by}, because: {reason}")?;
        }
        match self.via() {
            Source::Unspecified => Ok(()),
            via => write!(f, " [{}]", via.word()),
        }
    }
}

impl std::fmt::Display for v1::Opener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device, pid, comm, owner, blocks } = self;
        let whose = if owner.is_empty() { String::new() } else { format!(" of {owner}") };
        let effect = if *blocks { "which would block it" } else { "which does not block it" };
        write!(f, "{device} is open in pid {pid} ({comm}){whose}, {effect}")
    }
}

impl v1::Start {
    /// What a workload is told of its grant.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let is_gpu = |id: &&String| id.starts_with("GPU-") || id.starts_with("MIG-");
        let gpus: Vec<_> = self.device_ids.iter().filter(is_gpu).cloned().collect();
        let mut variables = vec![
            ("HOLDOVER_ID", self.id.clone()),
            ("HOLDOVER_CPUS", self.cpus.clone()),
            ("HOLDOVER_DEVICES", self.devices.join(",")),
        ];
        variables.extend((!gpus.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", gpus.join(","))));
        variables
    }
}
