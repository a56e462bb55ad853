//! The client's errors.

use std::path::PathBuf;

/// Why a call failed. Each message has the cause and the remedy. A path is the agent's socket.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no agent is listening on {0}; start one with 'sudo holdover agent', or check --socket"
    )]
    NotRunning(PathBuf),
    #[error("you may not use the agent on {0}; run as root, or join the group in its config")]
    Forbidden(PathBuf),
    #[error("cannot reach the agent on {0}: {cause}; check --socket", cause = crate::text::reason(.1))]
    Connect(PathBuf, #[source] std::io::Error),
    #[error("lost the agent on {0}; check that it is running")]
    Disconnected(PathBuf),
    #[error("the agent on {0} does not answer; check that it is not stopped")]
    TimedOut(PathBuf),
    #[error("{0}")]
    NotFound(String),
    /// The caller has reached one of the agent's limits.
    #[error("{0}")]
    LimitReached(String),
    /// The request is invalid or forbidden, or does not fit the hold's state.
    #[error("{0}")]
    Refused(String),
    #[error("that is more than one message to or from the agent can have; ask for less ({0})")]
    TooLarge(String),
    #[error("the agent is older than this command; upgrade and restart it")]
    Unimplemented,
}

impl Error {
    /// Whether the connection failed, as opposed to the agent refusing the call.
    pub fn is_unreachable(&self) -> bool {
        use Error::*;
        matches!(self, NotRunning(_) | Forbidden(_) | Connect(..) | Disconnected(_) | TimedOut(_))
    }
}
