//! Follows the job's main process: passes signals on to it, and stops when it does.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use libc::c_int;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgid, getpid};
use rustix::process::{DumpableBehavior, WaitId, WaitIdOptions, set_dumpable_behavior, waitid};
use tokio::io::Interest;
use tokio::time::sleep;

use super::group::Groups;
use super::helpers::{GroupSignals, Helper};
use super::{cannot_launch, signals};
use crate::linux::process::is_stopped;
use crate::linux::readiness::Readiness;
use crate::util::failure::Failure;

/// Nothing tells when the job makes a group. Most do so first thing, so the looks grow rarer.
const FIRST_LOOK: Duration = Duration::from_millis(2);
const RAREST_LOOK: Duration = Duration::from_secs(60);
const RAREST_LOOK_ON_TERMINAL: Duration = Duration::from_secs(1);

/// How the job's main process ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Status(c_int),
    Signal(c_int),
}

impl Ending {
    pub fn imitate(self) -> ! {
        match self {
            Self::Status(status) => std::process::exit(status),
            Self::Signal(signal) => {
                // The job has left its own core, which ours must not overwrite.
                let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
                signals::suffer(signal);
                // The first process of a pid namespace cannot signal itself.
                std::process::exit(128 + signal)
            }
        }
    }
}

pub struct Child {
    pid: Pid,
    groups: Groups,
    /// There is one while the launcher is in the caller's group and the job is not.
    group_signals: Option<GroupSignals>,
    signals: SignalFd,
    readiness: Readiness,
    /// It sends one byte when it is about to exec. `None` once that has come, or never will.
    link: Option<tokio::net::UnixStream>,
    started: Option<Instant>,
}

impl Child {
    pub fn new(pid: Pid, link: &UnixStream) -> Result<Self, Failure> {
        let signals =
            SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK).map_err(cannot_launch)?;
        let readiness = Readiness::new(&signals, Interest::READABLE).map_err(cannot_launch)?;
        let (groups, link) =
            (Groups::separate(pid).map_err(cannot_launch)?, super::asynchronous(link)?);
        Ok(Self {
            pid,
            groups,
            group_signals: None,
            signals,
            readiness,
            link: Some(link),
            started: None,
        })
    }

    /// Call once it has ended.
    pub fn has_started(&mut self) -> bool {
        self.started.is_some()
            || self.link.as_ref().is_some_and(|link| nix::unistd::read(link, &mut [0]) == Ok(1))
    }

    /// The next signal that is there. It skips those that the launcher itself has caused.
    fn pending(&self) -> Option<siginfo> {
        let mut all = std::iter::from_fn(|| self.signals.read_signal().ok()?);
        all.find(|info| info.ssi_pid.cast_signed() != getpid().as_raw())
    }

    /// Passes on signals and stops until the child has ended.
    pub async fn ending(&mut self) -> Ending {
        loop {
            while let Some(info) = self.pending() {
                self.pass_on(&info);
            }
            if let Some(ending) = self.look() {
                self.groups.rejoin();
                self.group_signals = None;
                return ending;
            }
            if self.groups.follow_job() && self.group_signals.is_none() {
                self.group_signals = GroupSignals::watch().ok();
            }
            let pause = self.pause();
            tokio::select! {
                () = self.readiness.edge() => {}
                () = sleep(pause) => {}
                Some(started) = start(self.link.as_mut()) => (self.link, self.started) = (None, started.then(Instant::now)),
            }
        }
    }

    fn pause(&self) -> Duration {
        match self.started.filter(|_| self.groups.stands_in_for_leader()) {
            Some(at) if self.groups.has_terminal() => {
                (at.elapsed() / 2).clamp(FIRST_LOOK, RAREST_LOOK_ON_TERMINAL)
            }
            Some(at) if !self.groups.job_leads() => {
                (at.elapsed() / 2).clamp(FIRST_LOOK, RAREST_LOOK)
            }
            _ => Duration::MAX,
        }
    }

    fn pass_on(&mut self, info: &siginfo) {
        let (signal, from_kernel) = (info.ssi_signo.cast_signed(), info.ssi_code > 0);
        if signal == libc::SIGCHLD {
            return;
        }
        let is_for_group = self.group_signals.as_mut().is_some_and(|group| group.claim(signal));
        if matches!(signal, libc::SIGTTIN | libc::SIGTTOU)
            && from_kernel
            && self.groups.reclaim_terminal()
        {
            return;
        }
        // The terminal signals whole groups, and may do so before the launcher has seen the job make one.
        let target = if (is_for_group || from_kernel) && self.groups.job_leads() {
            -self.pid.as_raw()
        } else {
            self.pid.as_raw()
        };
        signals::send(Pid::from_raw(target), signal);
    }

    /// A child that has ended is not reaped yet: the agent reads its status to decide on a reset.
    fn look(&mut self) -> Option<Ending> {
        let pid = rustix::process::Pid::from_raw(self.pid.as_raw())?;
        let wait = |options| waitid(WaitId::Pid(pid), options | WaitIdOptions::NOHANG).ok()?;
        while let Some(signal) =
            wait(WaitIdOptions::STOPPED).and_then(|status| status.stopping_signal())
        {
            self.stop_with(signal);
        }
        let status = wait(WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        status.exit_status().map(Ending::Status).or(status.terminating_signal().map(Ending::Signal))
    }

    /// Stops for as long as the child is stopped, so that the caller's shell sees it.
    fn stop_with(&mut self, signal: c_int) {
        let Ok(helper) = Helper::waker(self.pid) else { return };
        let waker = helper.pid();
        self.groups.rejoin();
        signals::suffer(signal);
        drop(helper);
        let _ = self.groups.leave();

        let (missed, is_stopped) = (
            Vec::from_iter(std::iter::from_fn(|| self.pending())),
            is_stopped(self.pid.as_raw().cast_unsigned()),
        );
        let is_continue = |info: &siginfo| info.ssi_signo.cast_signed() == libc::SIGCONT;
        let was_woken = missed
            .iter()
            .any(|info| is_continue(info) && info.ssi_pid.cast_signed() == waker.as_raw());
        // Otherwise the whole group was continued, and what came with that has reached the child too.
        if is_stopped || was_woken || self.groups.job_leads() {
            missed.iter().filter(|info| !is_continue(info)).for_each(|info| self.pass_on(info));
        }
        if is_stopped && !was_woken {
            let _ = getpgid(Some(self.pid)).and_then(|group| killpg(group, Signal::SIGCONT));
        }
    }

    /// After the child's end: a signal that tells the launcher not to wait for the release.
    pub async fn impatience(&self) -> c_int {
        loop {
            match self.pending().map(|info| info.ssi_signo.cast_signed()) {
                None => self.readiness.edge().await,
                Some(signal) if signals::is_ignored(signal) => {}
                Some(signal @ (libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTERM)) => {
                    return signal;
                }
                Some(libc::SIGTSTP) => signals::suffer(libc::SIGTSTP),
                Some(_) => {}
            }
        }
    }
}

/// Whether the child has said that it starts, or has ended first.
async fn start(link: Option<&mut tokio::net::UnixStream>) -> Option<bool> {
    Some(tokio::io::AsyncReadExt::read_u8(link?).await.is_ok())
}
