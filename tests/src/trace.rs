//! What a `workload` process records of itself.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Signal, is_alive, now, send, until, until_true};

/// Written once a workload has done its set-up.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub pid: u32,
    /// Its clock at the top of `main`.
    pub first: u64,
    /// The CPUs that the kernel let it run on.
    pub cpus: String,
    /// `HOLDOVER_ID`.
    pub id: String,
    /// `HOLDOVER_DEVICES`.
    pub devices: String,
}

/// The files of one workload, which share this path and differ in extension.
#[derive(Clone)]
pub struct Trace(pub PathBuf);

impl Trace {
    pub fn start(&self) -> Option<Start> {
        serde_json::from_slice(&fs::read(self.0.with_extension("start")).ok()?).ok()
    }

    #[track_caller]
    pub fn started(&self) -> Start {
        until(&format!("{} starts", self.0.display()), || self.start())
    }

    /// Its clock when it last ran.
    pub fn last(&self) -> u64 {
        u64::from_le_bytes(fs::read(self.0.with_extension("beat")).unwrap().try_into().unwrap())
    }

    /// How often it has been run with `count`.
    pub fn runs(&self) -> u64 {
        fs::metadata(self.0.with_extension("runs")).map_or(0, |file| file.len())
    }

    /// The signals it has had, in order.
    pub fn signals(&self) -> Vec<String> {
        let text = fs::read_to_string(self.0.with_extension("signals")).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn await_signal(&self, signal: Signal) {
        until_true(&format!("{} gets {signal}", self.0.display()), || {
            self.signals().contains(&signal.to_string())
        });
    }

    /// Waits until it has run once more, which shows that it is alive now.
    #[track_caller]
    pub fn assert_running(&self) {
        let (since, pid) = (now(), self.started().pid);
        until_true("it runs again", || {
            assert!(is_alive(pid), "{} is dead", self.0.display());
            self.last() > since
        });
    }

    /// Tells it to exit with status 0, and waits until it has.
    #[track_caller]
    pub fn finish(&self) {
        send(self.started().pid, Signal::SIGUSR1);
        self.await_end();
    }

    #[track_caller]
    pub fn await_end(&self) {
        let pid = self.started().pid;
        until_true(&format!("{} ends", self.0.display()), || !is_alive(pid));
    }
}

/// How long two workloads both ran, by their own clocks. It waits for `earlier` to end.
#[track_caller]
pub fn overlap(earlier: &Trace, later: &Trace) -> Duration {
    earlier.await_end();
    Duration::from_nanos(earlier.last().saturating_sub(later.started().first))
}
