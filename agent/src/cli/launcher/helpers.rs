//! Processes that the launcher forks to learn what the kernel does not tell it.

use libc::c_int;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid, pause};

use crate::linux::process::{is_stopped, pending_signals};

const STOPPED_POLL: std::time::Duration = std::time::Duration::from_millis(100);

/// A child that has every signal blocked and no file open. It ends when it is dropped, or the launcher ends.
pub struct Helper(Pid);

impl Helper {
    fn repeating(step: impl Fn()) -> nix::Result<Self> {
        let launcher = getpid();
        // SAFETY: the launcher has no other thread, so the child may do anything that it could.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self(child));
        }
        let _ = set_pdeathsig(Signal::SIGKILL);
        // SAFETY: this function does not return, so nothing uses or drops a closed descriptor.
        unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
        while getppid() == launcher {
            step();
        }
        // SAFETY: it takes an integer, and does not return.
        unsafe { libc::_exit(0) }
    }

    /// Sends the launcher SIGCONT once `job` runs again, because `kill -CONT JOB` reaches only the job.
    pub fn waker(job: Pid) -> nix::Result<Self> {
        let launcher = getpid();
        Self::repeating(|| {
            std::thread::sleep(STOPPED_POLL);
            if !is_stopped(job.as_raw().cast_unsigned()) {
                let _ = kill(launcher, Signal::SIGCONT);
            }
        })
    }

    pub fn pid(&self) -> Pid {
        self.0
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL).and_then(|()| waitpid(self.0, None));
    }
}

/// Tells a signal to the launcher's group from one to its pid: only the first is pending in another member.
///
/// The kernel signals a group's newest member first, so the helper has the signal before the launcher does.
pub struct GroupSignals {
    member: Helper,
    unclaimed: u64,
}

impl GroupSignals {
    pub fn watch() -> nix::Result<Self> {
        Ok(Self { member: Helper::repeating(pause)?, unclaimed: 0 })
    }

    /// Whether a signal that the launcher received was sent to its whole group.
    pub fn claim(&mut self, signal: c_int) -> bool {
        let pending = |member: &Helper| pending_signals(member.0.as_raw().cast_unsigned());
        // A new member has nothing pending.
        if pending(&self.member) != 0
            && let Ok(fresh) = Helper::repeating(pause)
        {
            self.unclaimed |= pending(&std::mem::replace(&mut self.member, fresh));
        }
        let bit = 1 << (signal - 1);
        let was_there = self.unclaimed & bit != 0;
        self.unclaimed &= !bit;
        was_there
    }
}
