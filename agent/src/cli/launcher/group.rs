//! The process groups of the launcher and the job, and which of them has the terminal.
//!
//! A process cannot tell a signal to its group from one to its pid, so the two never share a group while the job
//! runs. The job stays in the caller's, where signals and the terminal reach it as they would without
//! holdover. The launcher leaves it, and rejoins whenever its shell has to be able to signal it.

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
    /// The launcher's stderr may be anything, so this is opened separately.
    terminal: Option<File>,
    /// Another command of the caller's pipeline has asked for the terminal.
    pipeline_needs_terminal: bool,
}

impl Groups {
    /// Call before the job can have run anything.
    pub fn separate(job: Pid) -> nix::Result<Self> {
        let terminal = File::options()
            .read(true)
            .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
            .open("/dev/tty");
        let terminal = terminal.ok();
        let groups = Self { job, callers: getpgrp(), terminal, pipeline_needs_terminal: false };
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

    /// Whether the launcher leads the caller's group, which the job would lead without holdover.
    pub fn leads_callers_group(&self) -> bool {
        self.callers == getpid()
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn leave(&self) -> nix::Result<()> {
        if !self.leads_callers_group() {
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

    /// If the job has made its own group, rejoins the caller's and gives the job the terminal.
    /// Returns whether it did.
    pub fn follow_job(&self) -> bool {
        if !(self.leads_callers_group() && self.job_leads()) {
            return false;
        }
        let _ = setpgid(getpid(), self.callers);
        if !self.pipeline_needs_terminal {
            self.pass_terminal(self.callers, self.job);
        }
        true
    }

    /// Takes the terminal back for a process of the caller's group. Returns whether the job had it.
    pub fn reclaim_terminal(&mut self) -> bool {
        let job_had_it = self.pass_terminal(self.job, self.callers);
        self.pipeline_needs_terminal |= job_had_it;
        job_had_it
    }

    /// Goes back to the caller's group, with the terminal if the job's group has it.
    pub fn rejoin(&self) {
        let _ = setpgid(getpid(), self.callers);
        if let Some(terminal) = &self.terminal
            && self.leads_callers_group()
            && tcgetpgrp(terminal) == Ok(self.job)
        {
            let _ = tcsetpgrp(terminal, self.callers);
        }
    }

    /// Also sends SIGCONT, because a process that used the terminal too early has been stopped.
    fn pass_terminal(&self, from: Pid, to: Pid) -> bool {
        let Some(terminal) = &self.terminal else { return false };
        tcgetpgrp(terminal) == Ok(from)
            && tcsetpgrp(terminal, to).is_ok()
            && killpg(to, Signal::SIGCONT).is_ok()
    }
}
