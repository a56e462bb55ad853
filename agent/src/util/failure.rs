//! holdover's own failures: one line, and an exit status after `timeout(1)` and `env(1)`.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Unreachable,
    GaveUp,
    Refused,
    NotExecutable,
    NotFound,
    /// That of a job that was waited for.
    Job(u8),
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Self::Unreachable => 123,
            Self::GaveUp => 124,
            Self::Refused => 125,
            Self::NotExecutable => 126,
            Self::NotFound => 127,
            Self::Job(status) => status,
        }
    }
}

/// Why a command failed. The message has the cause and the remedy.
#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Any error is a refusal, except that the client cannot reach the agent.
impl<E: std::error::Error + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        match (&error as &dyn std::error::Error).downcast_ref::<holdover_api::Error>() {
            Some(error) if error.is_unreachable() => Self::new(Exit::Unreachable, error),
            _ => Self::refused(error),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Returns early with [`Failure::refused`], and a message as for `format!`.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::util::failure::Failure::refused(format!($($message)*))) };
}
pub(crate) use refuse;

impl Failure {
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub fn refused(message: impl Display) -> Self {
        Self::new(Exit::Refused, message)
    }

    pub fn cannot(operation: impl Display, cause: impl Display) -> Self {
        Self::refused(format!("cannot {operation}: {cause}"))
    }
}
