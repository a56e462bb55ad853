//! Processes that only sleep.

use std::process::{Command, Stdio};

use crate::node::Reaped;
use crate::{Signal, send, state, until_true};

/// They end when this is dropped, or else after an hour.
pub struct Crowd(Vec<Reaped>);

impl Crowd {
    pub fn of(count: usize) -> Self {
        let sleep = |_| Command::new("sleep").arg("3600").stdin(Stdio::null()).spawn().unwrap();
        Self((0..count).map(sleep).map(Reaped).collect())
    }

    /// Has each of them run for a moment.
    pub fn wake(&self) {
        for signal in [Signal::SIGSTOP, Signal::SIGCONT] {
            self.pids().for_each(|pid| send(pid, signal));
        }
        self.pids().for_each(|pid| until_true("it sleeps again", || state(pid) == 'S'));
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|child| child.0.id())
    }
}
