//! The state of the connections to the runtime, the API server and the kubelet, for `status` and the log.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;

use crate::util::lock;

pub const GATE: &str = "the gate is down";
pub const WATCH: &str =
    "the API server is unreachable, so a new pod that shares a device or volume waits";

/// A runtime that has been synchronised with.
#[derive(Clone, Default)]
pub struct Gate {
    pub runtime: String,
    pub fails_closed: bool,
}

pub struct Health {
    pub gate: Mutex<Option<Gate>>,
    /// How often the supervisor has had to start the agent again.
    pub restarts: u64,
    /// The whole CPUs that the node offers to the scheduler, once that is known.
    pub allocatable_cpus: AtomicUsize,
    /// Each thing that is wrong, with its cause.
    problems: Mutex<BTreeMap<String, String>>,
}

impl Health {
    pub fn new(restarts: u64) -> Self {
        let problems = [(GATE, "it has yet to connect"), (WATCH, "it has yet to answer")];
        let problems = Mutex::new(problems.map(|(what, cause)| (what.into(), cause.into())).into());
        Self { gate: Mutex::new(None), restarts, allocatable_cpus: AtomicUsize::new(0), problems }
    }

    /// Records that `problem` is so, and why. A cause that is new is logged.
    pub fn fail(&self, problem: &str, cause: impl Display) {
        let cause = cause.to_string();
        if lock(&self.problems).insert(problem.to_owned(), cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!("{problem}: {cause}");
        }
    }

    pub fn clear(&self, problem: &str) {
        lock(&self.problems).remove(problem);
    }

    /// One or the other, as `outcome` says.
    pub fn record<T>(&self, problem: &str, outcome: &Result<T, impl Display>) {
        match outcome {
            Ok(_) => self.clear(problem),
            Err(cause) => self.fail(problem, cause),
        }
    }

    pub fn is_watching(&self) -> bool {
        !lock(&self.problems).contains_key(WATCH)
    }

    pub fn caveats(&self) -> Vec<String> {
        lock(&self.problems).iter().map(|(problem, cause)| format!("{problem}: {cause}")).collect()
    }
}
