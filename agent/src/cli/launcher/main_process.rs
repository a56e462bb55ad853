//! Watches the job's main process: passes signals on to it, and stops when it does.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, c_int};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpgid, getpid};
use rustix::process::{WaitId, WaitIdOptions, WaitIdStatus, waitid};
use tokio::io::Interest;
use tokio::time::sleep;

use super::group::Groups;
use super::helpers::{GroupSignals, Helper};
use super::{cannot_launch, signals};
use crate::cli::Result;
use crate::linux::family::children;
use crate::linux::process::is_stopped;
use crate::linux::readiness::Readiness;

/// There is no event when the job makes a process group. Most do so at once, so polling slows down.
const MIN_POLL: Duration = Duration::from_millis(2);
const MAX_POLL: Duration = Duration::from_secs(60);
const MAX_POLL_ON_TERMINAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Termination {
    Status(c_int),
    Signal(c_int),
}

impl Termination {
    /// Ends the launcher in the same way.
    pub fn exit(self) -> ! {
        match self {
            Self::Status(status) => std::process::exit(status),
            Self::Signal(signal) => {
                // The job has left its own core, which ours must not overwrite.
                let _ = nix::sys::prctl::set_dumpable(false);
                signals::raise_default(signal);
                // The first process of a pid namespace cannot signal itself.
                std::process::exit(128 + signal)
            }
        }
    }
}

pub struct MainProcess {
    pid: Pid,
    groups: Groups,
    /// There is one while the launcher is in the caller's group and the job is not.
    group_signals: Option<GroupSignals>,
    /// Its group is nobody's to signal, so that needs no watching.
    is_detached: bool,
    signals: SignalFd,
    readiness: Readiness,
    /// The child sends one byte when it is about to exec. `None` once that has come, or never will.
    link: Option<tokio::net::UnixStream>,
    started: Option<Instant>,
}

impl MainProcess {
    pub fn new(pid: Pid, link: &UnixStream, is_detached: bool) -> Result<Self> {
        let signals =
            SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK).map_err(cannot_launch)?;
        let readiness = Readiness::new(&signals, Interest::READABLE).map_err(cannot_launch)?;
        let groups = Groups::separate(pid).map_err(cannot_launch)?;
        let link = Some(super::to_async(link)?);
        // The agent finds what has left the job's cgroup among the launcher's descendants.
        if children(std::process::id()).is_some() {
            set_child_subreaper(true).map_err(cannot_launch)?;
        }
        Ok(Self {
            pid,
            groups,
            group_signals: None,
            is_detached,
            signals,
            readiness,
            link,
            started: None,
        })
    }

    /// Whether the child reached its exec. Call once it has ended.
    pub fn has_started(&self) -> bool {
        self.started.is_some()
            || self.link.as_ref().is_some_and(|link| nix::unistd::read(link, &mut [0]) == Ok(1))
    }

    /// The next pending signal that the launcher did not cause itself.
    fn pending(&self) -> Option<siginfo> {
        let mut all = std::iter::from_fn(|| self.signals.read_signal().ok()?);
        let info = all.find(|info| info.ssi_pid.cast_signed() != getpid().as_raw())?;
        // At the job's exit, its successor needs the CPU more.
        let is_jobs_exit =
            info.ssi_pid.cast_signed() == self.pid.as_raw() && info.ssi_code == libc::CLD_EXITED;
        if info.ssi_signo.cast_signed() == SIGCHLD && !is_jobs_exit {
            self.reap_orphans();
        }
        Some(info)
    }

    fn reap_orphans(&self) {
        let all = children(std::process::id())
            .into_iter()
            .flatten()
            .map(|pid| Pid::from_raw(pid.cast_signed()));
        all.filter(|pid| *pid != self.pid)
            .for_each(|pid| _ = waitpid(pid, Some(WaitPidFlag::WNOHANG)));
    }

    /// Forwards signals, and stops whenever the child does, until the child has ended.
    pub async fn wait(&mut self) -> Termination {
        loop {
            while let Some(info) = self.pending() {
                self.forward(&info);
            }
            if let Some(termination) = self.try_wait() {
                self.groups.rejoin();
                self.group_signals = None;
                return termination;
            }
            if self.groups.follow_job() && self.group_signals.is_none() && !self.is_detached {
                self.group_signals = GroupSignals::watch().ok();
            }
            let poll_interval = self.poll_interval();
            tokio::select! {
                () = self.readiness.edge() => {}
                () = sleep(poll_interval) => {}
                Some(started) = read_start(self.link.as_mut()) => {
                    self.link = None;
                    self.started = started.then(Instant::now);
                }
            }
        }
    }

    fn poll_interval(&self) -> Duration {
        let Some(started) = self.started else { return Duration::MAX };
        let has_terminal = self.groups.has_terminal();
        if !self.groups.leads_callers_group() || (!has_terminal && self.groups.job_leads()) {
            return Duration::MAX;
        }
        let longest = if has_terminal { MAX_POLL_ON_TERMINAL } else { MAX_POLL };
        (started.elapsed() / 2).clamp(MIN_POLL, longest)
    }

    fn forward(&mut self, info: &siginfo) {
        let signal = info.ssi_signo.cast_signed();
        let from_kernel = info.ssi_code > 0;
        if signal == SIGCHLD {
            return;
        }
        let is_for_group = self.group_signals.as_mut().is_some_and(|group| group.claim(signal));
        let needs_terminal = from_kernel && matches!(signal, SIGTTIN | SIGTTOU);
        if needs_terminal && self.groups.reclaim_terminal() {
            return;
        }
        // The terminal signals whole groups, and may do so before the launcher has seen the job make one.
        let to_group = (is_for_group || from_kernel) && self.groups.job_leads();
        signals::send(if to_group { Pid::from_raw(-self.pid.as_raw()) } else { self.pid }, signal);
    }

    /// `nix`'s `waitid` fails for a child that a real-time signal has killed.
    fn poll(&self, options: WaitIdOptions) -> Option<WaitIdStatus> {
        let pid = rustix::process::Pid::from_raw(self.pid.as_raw())?;
        waitid(WaitId::Pid(pid), options | WaitIdOptions::NOHANG).ok()?
    }

    /// A child that has ended is not reaped yet: the agent reads its status to decide on a reset.
    fn try_wait(&mut self) -> Option<Termination> {
        while let Some(stop) = self.poll(WaitIdOptions::STOPPED) {
            self.stop_with(stop.stopping_signal()?);
        }
        let status = self.poll(WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        let exited = status.exit_status().map(Termination::Status);
        exited.or(status.terminating_signal().map(Termination::Signal))
    }

    /// Stops for as long as the child is stopped, so that the caller's shell sees it.
    fn stop_with(&mut self, signal: c_int) {
        let Ok(helper) = Helper::waker(self.pid) else { return };
        let waker = helper.pid();
        self.groups.rejoin();
        signals::raise_default(signal);
        drop(helper);
        let _ = self.groups.leave();

        let missed = Vec::from_iter(std::iter::from_fn(|| self.pending()));
        // A stop that has yet to be reported is a new one, such as a second Ctrl-Z, and must not be undone.
        let is_stopped = is_stopped(self.pid.as_raw().cast_unsigned())
            && self.poll(WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT).is_none();
        let is_continue = |info: &siginfo| info.ssi_signo.cast_signed() == SIGCONT;
        let is_from_waker = |info: &siginfo| info.ssi_pid.cast_signed() == waker.as_raw();
        let was_woken = missed.iter().any(|info| is_continue(info) && is_from_waker(info));
        // Otherwise the whole group was continued, and what came with that has reached the child too.
        if is_stopped || was_woken || self.groups.job_leads() {
            for info in missed.iter().filter(|info| !is_continue(info)) {
                self.forward(info);
            }
        }
        if is_stopped && !was_woken {
            let _ = getpgid(Some(self.pid)).and_then(|group| killpg(group, Signal::SIGCONT));
        }
    }

    /// After the child has ended, waits for a signal that cancels the wait for the release.
    pub async fn interrupt(&self) -> c_int {
        loop {
            match self.pending().map(|info| info.ssi_signo.cast_signed()) {
                None => self.readiness.edge().await,
                Some(signal) if signals::is_ignored(signal) => {}
                Some(signal @ (SIGHUP | SIGINT | SIGQUIT | SIGTERM)) => return signal,
                Some(SIGTSTP) => signals::raise_default(SIGTSTP),
                Some(_) => {}
            }
        }
    }
}

/// Whether the child has said that it starts, or has ended first.
async fn read_start(link: Option<&mut tokio::net::UnixStream>) -> Option<bool> {
    Some(tokio::io::AsyncReadExt::read_u8(link?).await.is_ok())
}
