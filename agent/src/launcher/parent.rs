//! The launcher: submits the job, stands in for it before the caller, and waits for its release.

use std::convert::Infallible;
use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::c_int;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, getpgid, getpgrp, getpid, getsid, tcgetpgrp};
use rustix::process::{DumpableBehavior, WaitId, WaitIdOptions, set_dumpable_behavior, waitid};
use tokio::io::Interest;
use tokio::time::{sleep, timeout};

use super::{cannot_launch, signals};
use crate::api::v1::{Cause, SubmitRequest, WaitRequest};
use crate::client::{Api, Backoff, Client};
use crate::engine::HEAD_START;
use crate::failure::{Exit, Failure};
use crate::kernel::readiness::Readiness;
use crate::text::say;

/// How often an agent that is there may drop the request before the launcher gives up.
const MAX_LOSSES: u32 = 5;
/// A connection costs the agent more memory than a job does, so only a brief job keeps its launcher's.
const BRIEF: Duration = Duration::from_millis(30);

/// How the child ended.
#[derive(Clone, Copy)]
enum Ending {
    Status(c_int),
    Signal(c_int),
}

pub fn run(
    client: &Client,
    request: SubmitRequest,
    pid: Pid,
    mut link: UnixStream,
) -> Result<Infallible, Failure> {
    let_go_of_files(link.as_raw_fd());
    let limit = request.memory_bytes;
    let follow = async {
        let mut child = Child::new(pid)?;
        let (api, id) = tokio::select! {
            ending = child.ending() => return Ok(ending),
            submitted = submit(client, request) => match submitted {
                Ok(submitted) => submitted,
                Err(failure) => {
                    let _ = link.shutdown(Shutdown::Both);
                    child.ending().await;
                    return Err(failure);
                }
            },
        };
        let _ = link.write_all(id.as_bytes());
        let (ending, kept) = match timeout(BRIEF, child.ending()).await {
            Ok(ending) => (ending, Some(api)),
            Err(_) => {
                drop(api);
                (child.ending().await, None)
            }
        };
        let api = async {
            if kept.is_some() {
                return kept;
            }
            sleep(HEAD_START).await;
            client.connect().await.ok()
        };
        let started = link.set_nonblocking(true).is_ok() && matches!(link.read(&mut [0]), Ok(1));
        if !started {
            // It holds nothing that it has used. This is only so that its name is free on return.
            let freed = async { api.await?.wait(WaitRequest { id }).await.ok() };
            let _ = timeout(Duration::from_secs(2), freed).await;
            return Ok(ending);
        }
        tokio::select! {
            cause = async { client.finished(api.await, &id).await } => {
                if matches!(cause, Cause::Deleted | Cause::Overran) {
                    say(format!("the job was terminated: {}", cause.phrase()));
                } else if let (Ending::Signal(libc::SIGKILL), Some(bytes)) = (ending, limit) {
                    say(format!("the job was killed, perhaps for using more than its --memory, {}", crate::words::size(bytes)));
                }
                Ok(ending)
            }
            signal = child.impatience() => Ok(Ending::Signal(signal)),
            never = client.narrate_drain(&id) => never,
        }
    };
    // The exit is inside, so that the runtime is not torn down on the way to it.
    crate::runtime::block_on(async {
        let ending = follow.await;
        // So that its times count as ours.
        let _ = nix::sys::wait::waitpid(pid, Some(nix::sys::wait::WaitPidFlag::WNOHANG));
        ending?.imitate()
    })
}

impl Ending {
    fn imitate(self) -> ! {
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

/// With no agent at first, fails. One that is lost in mid-call may have taken the job, so asks again.
async fn submit(client: &Client, request: SubmitRequest) -> Result<(Api, String), Failure> {
    let (mut api, mut backoff) = (Some(client.connect().await?), Backoff::default());
    let mut losses = 0;
    while losses < MAX_LOSSES {
        if let Some(mut api) = api {
            match api.submit(request.clone()).await.map_err(|status| client.failure(&status)) {
                Err(lost) if lost.exit == Exit::Unreachable => losses += 1,
                Ok(reply)
                    if reply.get_ref().policy.is_none()
                        && (request.memory_bytes.is_some() || !request.policy.is_empty()) =>
                {
                    return Err(Failure::refused(
                        "the agent is too old for --memory and --policy; restart it",
                    ));
                }
                answer => return answer.map(|reply| (api, reply.into_inner().id)),
            }
            if losses == 1 {
                say("waiting: the agent went away");
            }
        }
        backoff.pause().await;
        api = client.connect().await.ok();
    }
    Err(client.lost())
}

/// Only the job should have the caller's files, so that its pipes and devices close when it closes them.
fn let_go_of_files(link: RawFd) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = (dup2_stdin(&null), dup2_stdout(&null));
    }
    for (first, last) in [(3, link - 1), (link + 1, RawFd::MAX)] {
        // SAFETY: apart from `link`, nothing in this process owns a descriptor above 2 yet.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
}

struct Child {
    pid: Pid,
    signals: SignalFd,
    readiness: Readiness,
    /// Whether job control has asked for a stop since the child last went on.
    stop_asked: bool,
}

impl Child {
    fn new(pid: Pid) -> Result<Self, Failure> {
        let signals =
            SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK).map_err(cannot_launch)?;
        let readiness = Readiness::new(&signals, Interest::READABLE).map_err(cannot_launch)?;
        Ok(Self { pid, signals, readiness, stop_asked: false })
    }

    /// The next signal, and whether the kernel sent it. It skips those that our own writes raise.
    async fn signal(&self) -> (c_int, bool) {
        loop {
            match self.signals.read_signal() {
                Ok(Some(info)) if info.ssi_pid.cast_signed() == getpid().as_raw() => {}
                Ok(Some(info)) => return (info.ssi_signo.cast_signed(), info.ssi_code > 0),
                _ => self.readiness.edge().await,
            }
        }
    }

    /// Passes on signals and stops until the child has ended.
    async fn ending(&mut self) -> Ending {
        loop {
            let (signal, from_kernel) = self.signal().await;
            match signal {
                libc::SIGCHLD => match self.look() {
                    Some(ending) => return ending,
                    None => continue,
                },
                libc::SIGTSTP => self.stop_asked = true,
                libc::SIGCONT => self.stop_asked = false,
                _ => {}
            }
            // A terminal signals the whole group, except that a hang-up goes to the leader alone.
            let to_group = from_kernel
                && match signal {
                    libc::SIGHUP | libc::SIGCONT => getsid(None) != Ok(getpid()),
                    libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH => true,
                    _ => matches!(signal, libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU),
                };
            match getpgid(Some(self.pid)) {
                Ok(group) if group == getpgrp() && to_group => {}
                // It made a group of its own, as `timeout` does, which the terminal does not know.
                Ok(group) if group == self.pid && (to_group || signal == libc::SIGCONT) => {
                    signals::send(Pid::from_raw(-group.as_raw()), signal);
                }
                _ => signals::send(self.pid, signal),
            }
        }
    }

    /// Stops for as long as the child is stopped, so that the caller's shell sees it.
    ///
    /// A child that has ended is not reaped yet: the agent reads its status to decide on a reset.
    fn look(&self) -> Option<Ending> {
        let pid = rustix::process::Pid::from_raw(self.pid.as_raw())?;
        let wait = |options| waitid(WaitId::Pid(pid), options | WaitIdOptions::NOHANG).ok()?;
        // A shell that suspends itself has a group of its own, and hands the terminal back.
        let suspended = || getpgid(Some(self.pid)) != Ok(getpgrp()) && is_in_foreground();
        match wait(WaitIdOptions::STOPPED).and_then(|status| status.stopping_signal()) {
            // Whoever stops the job by its pid will continue it by its pid, and not us.
            Some(libc::SIGSTOP) if !self.stop_asked && !suspended() => {}
            Some(signal) => signals::suffer(signal),
            None => {}
        }
        let status = wait(WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        status.exit_status().map(Ending::Status).or(status.terminating_signal().map(Ending::Signal))
    }

    /// After the child's end: a signal that tells the launcher not to wait for the release.
    async fn impatience(&self) -> c_int {
        loop {
            match self.signal().await.0 {
                signal if signals::is_ignored(signal) => {}
                signal @ (libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTERM) => {
                    return signal;
                }
                libc::SIGTSTP => signals::suffer(libc::SIGTSTP),
                _ => {}
            }
        }
    }
}

fn is_in_foreground() -> bool {
    let terminal =
        File::options().read(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open("/dev/tty");
    terminal.is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}
