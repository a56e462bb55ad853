//! Refusals that fit in a gRPC status.

use std::fmt::Display;

use tonic::{Code, Status};

/// A status travels in a header, and a client drops the connection over one that is too long.
const MAX_CHARS: usize = 800;

pub fn refuse(code: Code, message: impl Display) -> Status {
    Status::new(code, crate::util::text::clip(&message.to_string(), MAX_CHARS))
}

pub fn invalid(message: impl Display) -> Status {
    refuse(Code::InvalidArgument, message)
}

pub fn not_found(message: impl Display) -> Status {
    refuse(Code::NotFound, message)
}
