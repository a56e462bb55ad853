//! The process groups of the launcher and the job, and which of them has the terminal.
//!
//! Nothing tells a signal to a group from one to a process, so the two never share a group while the job
//! runs. The job stays in the caller's, where signals and the terminal reach it as they would without
//! holdover. The launcher steps out, and comes back whenever its shell has to be able to signal it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{
    ForkResult, Pid, fork, getpgid, getpgrp, getpid, getsid, setpgid, tcgetpgrp, tcsetpgrp,
};

pub struct Groups {
    job: Pid,
    /// The group in which the launcher was started.
    callers: Pid,
    /// The launcher's stderr may be anything, so this is opened apart.
    terminal: Option<File>,
    /// Another command of the caller's pipeline has asked for the terminal.
    is_contested: bool,
}

impl Groups {
    /// Call before the job can have run anything.
    pub fn separate(job: Pid) -> nix::Result<Self> {
        let terminal = File::options()
            .read(true)
            .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
            .open("/dev/tty");
        let groups = Self { job, callers: getpgrp(), terminal: terminal.ok(), is_contested: false };
        // The leader of a session cannot leave its group, so the job does.
        if getsid(None) == Ok(getpid()) {
            setpgid(job, job)?;
        }
        groups.leave().map(|()| groups)
    }

    /// Whether the job leads a group, as `timeout` and shells make themselves do.
    pub fn job_leads(&self) -> bool {
        getpgid(Some(self.job)) == Ok(self.job)
    }

    /// Without holdover, the job would lead the caller's group, and making one would change nothing.
    pub fn stands_in_for_leader(&self) -> bool {
        self.callers == getpid()
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn leave(&self) -> nix::Result<()> {
        if !self.stands_in_for_leader() {
            return setpgid(getpid(), getpid());
        }
        if self.job_leads() {
            self.follow_job();
            return Ok(());
        }
        // A group is named after its first process, and our pid names the caller's.
        // SAFETY: the child makes two system calls, and allocates nothing.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            let _ = setpgid(getpid(), getpid());
            // SAFETY: it takes an integer, and does not return.
            unsafe { libc::_exit(0) }
        };
        let joined = waitid(Id::Pid(child), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
            .and_then(|_| setpgid(getpid(), child));
        waitpid(child, None).and(joined)
    }

    /// Once the job has a group of its own, the launcher answers for the caller's, and lends it the terminal.
    /// Returns whether that is so.
    pub fn follow_job(&self) -> bool {
        let answers = self.stands_in_for_leader() && self.job_leads();
        if answers {
            let _ = setpgid(getpid(), self.callers);
            if !self.is_contested {
                self.pass_terminal(self.callers, self.job);
            }
        }
        answers
    }

    /// Another process of the caller's group was stopped for using the terminal. Returns whether the job had that.
    pub fn reclaim_terminal(&mut self) -> bool {
        let was_lent = self.pass_terminal(self.job, self.callers);
        self.is_contested |= was_lent;
        was_lent
    }

    /// Goes back to the caller's group, with the terminal if the job's own has that.
    pub fn rejoin(&self) {
        let _ = setpgid(getpid(), self.callers);
        if let Some(terminal) = self
            .terminal
            .as_ref()
            .filter(|terminal| self.stands_in_for_leader() && tcgetpgrp(terminal) == Ok(self.job))
        {
            let _ = tcsetpgrp(terminal, self.callers);
        }
    }

    /// Whoever tried the terminal too early has been stopped, and goes on.
    fn pass_terminal(&self, from: Pid, to: Pid) -> bool {
        let owned = self.terminal.as_ref().filter(|terminal| tcgetpgrp(terminal) == Ok(from));
        owned.is_some_and(|terminal| {
            tcsetpgrp(terminal, to).and_then(|()| killpg(to, Signal::SIGCONT)).is_ok()
        })
    }
}
