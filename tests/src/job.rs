//! A process in the background that runs a workload: `holdover run`, or anything to compare it with.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use crate::{Trace, until, until_true, workload};

/// It derefs to its workload's [`Trace`].
pub struct Job {
    launcher: Child,
    trace: Trace,
}

impl Job {
    /// Appends `workload TRACE BEHAVIOUR...` to `launcher`, and starts that.
    pub fn spawn(launcher: Command, trace: Trace, behaviour: &str) -> Self {
        Self::spawn_program(launcher, &workload(), trace, behaviour)
    }

    pub(crate) fn spawn_program(
        mut launcher: Command,
        workload: &Path,
        trace: Trace,
        behaviour: &str,
    ) -> Self {
        launcher.arg(workload).arg(&trace.0).args(behaviour.split_whitespace());
        let stderr = File::create(trace.0.with_extension("stderr")).unwrap();
        launcher.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr).process_group(0);
        Self { launcher: launcher.spawn().unwrap(), trace }
    }

    pub fn launcher(&self) -> u32 {
        self.launcher.id()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.trace.0.with_extension("stderr")).unwrap()
    }

    #[track_caller]
    pub fn await_stderr(&self, text: &str) {
        until_true(&format!("it says {text:?}"), || self.stderr().contains(text));
    }

    /// Waits until it gives `reason` for waiting, and fails at once if it starts instead.
    #[track_caller]
    pub fn assert_waits(&self, reason: &str) {
        until_true(&format!("it waits, saying {reason:?}"), || {
            assert!(self.start().is_none(), "it started, and should wait for {reason:?}");
            self.stderr().contains(reason)
        });
    }

    pub fn has_returned(&mut self) -> bool {
        self.launcher.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn returned(&mut self) -> ExitStatus {
        until("the launcher returns", || self.launcher.try_wait().unwrap())
    }
}

impl std::ops::Deref for Job {
    type Target = Trace;

    fn deref(&self) -> &Trace {
        &self.trace
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let said = fs::read_to_string(self.trace.0.with_extension("stderr"));
            eprintln!("--- stderr of {}\n{}", self.trace.0.display(), said.unwrap_or_default());
        }
        // Only while it is unreaped is its pid sure to be its group's.
        if !self.has_returned() {
            let group = nix::unistd::Pid::from_raw(self.launcher.id().cast_signed());
            let _ = nix::sys::signal::killpg(group, crate::Signal::SIGKILL);
            let _ = self.launcher.kill();
            let _ = self.launcher.wait();
        }
    }
}
