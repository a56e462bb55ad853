//! Writing to stdout, and what kind of terminal it is.

use std::env;
use std::io::{ErrorKind, IsTerminal, Write, stdout};

use holdover_api::render::Screen;
use rustix::termios::{Winsize, tcgetwinsize};
use serde::Serialize;

use super::{Failure, Output, Result};
use crate::util::text::{printable, printable_json, reason};

/// Prints one line of JSON, or lines of text.
pub fn print<T: Serialize>(to: Output, value: &T, text: impl FnOnce(&T) -> Vec<String>) -> Result {
    write_out(match to {
        Output::Json => json(value)? + "\n",
        Output::Text => text(value).iter().map(|line| printable(line) + "\n").collect(),
    })
}

pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(printable_json(&serde_json::to_string(value)?))
}

/// Writes text that is already escaped.
pub fn write_out(text: impl AsRef<[u8]>) -> Result {
    match stdout().write_all(text.as_ref()).and_then(|()| stdout().flush()) {
        Ok(()) => Ok(()),
        // A reader such as `head` closes the pipe when it has enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => Err(Failure::refused(format!("cannot write the output: {}", reason(&error)))),
    }
}

/// A pipe has unlimited width, unless `COLUMNS` sets one.
pub fn screen() -> Screen {
    let columns = env::var("COLUMNS").ok().and_then(|text| text.trim().parse().ok());
    let width = columns.filter(|width| *width > 0).or(window().map(|size| size.ws_col.into()));
    let colour = takes_escapes() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    Screen::new(width.unwrap_or(usize::MAX), colour)
}

pub fn height() -> Option<usize> {
    window().map(|size| size.ws_row.into())
}

/// Whether stdout is a terminal that takes escape sequences.
pub fn takes_escapes() -> bool {
    stdout().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

// `nix` has no safe call for the window's size.
fn window() -> Option<Winsize> {
    tcgetwinsize(stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0)
}
