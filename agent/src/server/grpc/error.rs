//! Errors as gRPC statuses.

use std::fmt::Display;

use tonic::{Code, Status};

use crate::batch::external::AcquireError;
use crate::batch::run::JobError;
use crate::engine::AbandonError;

/// A status travels in a header, and a client drops the connection over one that is too long.
const MAX_CHARS: usize = 800;

pub type Result<T, E = Status> = std::result::Result<T, E>;

pub fn refuse(code: Code, message: impl Display) -> Status {
    Status::new(code, crate::util::text::clip(&message.to_string(), MAX_CHARS))
}

pub fn invalid(message: impl Display) -> Status {
    refuse(Code::InvalidArgument, message)
}

/// Returns early with [`invalid`], and a message as for `format!`.
macro_rules! reject {
    ($($message:tt)*) => { return Err($crate::server::grpc::error::invalid(format!($($message)*))) };
}
pub(super) use reject;

pub fn not_found(message: impl Display) -> Status {
    refuse(Code::NotFound, message)
}

pub fn stopping() -> Status {
    Status::unavailable("the agent is stopping")
}

impl From<JobError> for Status {
    fn from(error: JobError) -> Self {
        let code = match error {
            JobError::Forgotten | JobError::NoSuchJob(_) | JobError::OnlyNamesakes(..) => {
                Code::NotFound
            }
            JobError::NotLaunchersChild | JobError::NotYours(_) => Code::PermissionDenied,
            JobError::Rejected(_)
            | JobError::TooMany(_)
            | JobError::HasFailed(_)
            | JobError::Entered => Code::FailedPrecondition,
            JobError::Pod(_)
            | JobError::External(_)
            | JobError::NoOutcome(_)
            | JobError::Nested(_) => Code::InvalidArgument,
        };
        refuse(code, error)
    }
}

impl From<AcquireError> for Status {
    fn from(error: AcquireError) -> Self {
        let is_missing = matches!(error, AcquireError::NotAcquired(_));
        if is_missing { not_found(error) } else { invalid(error) }
    }
}

impl From<AbandonError> for Status {
    fn from(error: AbandonError) -> Self {
        if matches!(error, AbandonError::Unknown(_)) { not_found(error) } else { invalid(error) }
    }
}
