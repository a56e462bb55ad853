//! The gRPC API. Its messages are also the command line's JSON.

mod abandon;
mod acquire;
mod advice;
mod bystanders;
mod connection;
mod history;
mod limits;
mod listener;
mod looks;
mod peer;
mod refusal;
mod server;
mod service;
mod submit;
mod view;
mod why;

pub use limits::{DESCRIPTORS, Limits};
pub use listener::Listener;
pub use service::Service;
pub use submit::Terms;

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
