//! The agent's answers as lines of text.

mod cpu_map;
mod devices;
mod event;
mod finished;
mod hold;
mod holds;
mod screen;
mod status;
mod why;

pub use self::event::event;
pub use self::finished::finished;
pub use self::hold::release_delay;
pub use self::screen::{BAD, Column, DIM, DRAINING, Line, PLAIN, Screen, TITLE};
pub use self::status::{Listing, status};
pub use self::why::why;

/// Gives the name to show for a uid.
pub type UserName = fn(u32) -> String;
