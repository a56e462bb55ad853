//! An event as one line.

use std::fmt;

use crate::v1::{Event, Kind, Source};
use crate::{Named, text};

/// The event with its time. Pass it through [`text::printable`] for a terminal.
pub fn event(event: &Event) -> String {
    format!("{} {event}", event.time)
}

/// Leaves out the time, which a log has already.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
