//! Keeps the agent running, as the supervisor's child.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{error, info, warn};

use crate::daemon::catch;
use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::relay::{Lost, MAX_ABSENCE, Relay};
use crate::linux;
use crate::linux::process::Process;
use crate::server::metrics::{Backend, Monitor};
use crate::util::failure::{Exit, Failure, Result, refuse};
use crate::util::text::reason;

/// The least time from one start to the next. Each start costs the API server a list.
const START_PERIOD: Duration = Duration::from_secs(2);
const START_PERIOD_WHEN_OVERDUE: Duration = Duration::from_secs(15);
/// For the agent to stop by itself, and again for a kill to end it.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
/// The kernel spares such a process even when it kills the rest of its cgroup.
const NEVER_KILL: &str = "-1000";
/// What the kubelet gives a critical pod.
const KILL_LAST: &str = "-997";

pub struct Keeper {
    address: Option<SocketAddr>,
    hangups: unix::Signal,
    child: Option<Child>,
    restarts: u64,
}

struct Child {
    handle: std::process::Child,
    process: Process,
}

impl Keeper {
    pub fn new(address: Option<SocketAddr>) -> Result<Self> {
        let hangups = catch(SignalKind::hangup())?;
        linux::write("/proc/self/oom_score_adj", NEVER_KILL)
            .unwrap_or_else(|error| warn!("{error}"));
        Ok(Self { address, hangups, child: None, restarts: 0 })
    }

    /// Returns only if the agent has never come up, and more tries are of no use or a predecessor would do better.
    /// Call [`Self::stop`] after that, or after dropping it.
    pub async fn run(&mut self, relay: &Relay, predecessor: Option<&mut Link>) -> Failure {
        let run = async {
            let port = self.address.map(Monitor::bind).transpose()?;
            tokio::select! {
                failed = self.restart(relay, port.as_ref(), predecessor) => failed,
                Some(failed) = OptionFuture::from(port.as_ref().map(|port| stand_in(relay, port))) => failed,
            }
        };
        let Err(failure) = run.await;
        failure
    }

    /// Ends the agent, which stops by itself once its link is closed.
    pub async fn stop(&mut self) {
        let Some(child) = &mut self.child else { return };
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            child.process.signal(Signal::KILL);
            let _ = timeout(STOP_TIMEOUT, child.wait()).await;
        }
        self.child = None;
    }

    async fn restart(
        &mut self,
        relay: &Relay,
        port: Option<&Monitor>,
        mut predecessor: Option<&mut Link>,
    ) -> Result<Infallible> {
        loop {
            let started = Instant::now();
            let outcome = self.run_once(relay, port).await;
            let has_worked = relay.absence().is_some();
            match outcome {
                Ok(status) if !has_worked && status.code() == Some(Exit::Refused.code().into()) => {
                    refuse!("the agent cannot start; fix what it says above")
                }
                Ok(status) => error!("the agent has ended ({status}), and is started again"),
                Err(error) => error!("cannot start the agent: {}", reason(&error)),
            }
            self.restarts += 1;
            if relay.is_overdue() {
                let span = humantime::format_duration(MAX_ABSENCE);
                let stands_by = |link: &mut &mut Link| link.closed().now_or_never().is_none();
                if !has_worked && predecessor.as_mut().is_some_and(stands_by) {
                    refuse!("the agent has not come up in {span}, so the earlier one goes on");
                }
            }
            warn_if_overdue(relay);
            sleep_until(
                started + if relay.is_overdue() { START_PERIOD_WHEN_OVERDUE } else { START_PERIOD },
            )
            .await;
        }
    }

    async fn run_once(&mut self, relay: &Relay, port: Option<&Monitor>) -> io::Result<ExitStatus> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut link = Link::from_fd(ours.into())?;
        link.send_fd(port.map(Monitor::as_fd)).await?;
        let child = self.child.insert(Child::spawn(theirs.into(), self.restarts)?);
        let _ = linux::write(format!("/proc/{}/oom_score_adj", child.process.pid()), KILL_LAST);
        let announce = async {
            relay.agent_is_up(true).await;
            let _ = sd_notify::notify(&[NotifyState::Ready]);
            while self.hangups.recv().await.is_some() {
                child.process.signal(Signal::HUP);
            }
            std::future::pending().await
        };
        let lost = tokio::select! {
            lost = relay.link(&mut link) => lost,
            never = announce => never,
        };
        if lost == Lost::Hangs {
            info!("the agent hangs, so it is killed");
        }
        child.process.signal(Signal::KILL);
        let pid = child.process.pid();
        let status = loop {
            match timeout(START_PERIOD_WHEN_OVERDUE, child.wait()).await {
                Ok(status) => break status,
                Err(_) => error!(
                    "the agent, pid {pid}, is killed and has not exited, so no other can start"
                ),
            }
            warn_if_overdue(relay);
        };
        self.child = None;
        status
    }
}

impl Child {
    /// This program again, with the same arguments, and the link as its stdin.
    fn spawn(link: OwnedFd, restarts: u64) -> io::Result<Self> {
        let (mut args, mut command) = (std::env::args_os(), Command::new("/proc/self/exe"));
        command
            .arg0(args.next().unwrap_or_default())
            .args(args)
            .arg(format!("--supervised={restarts}"));
        let handle = command.env_remove("NOTIFY_SOCKET").stdin(link).spawn()?;
        Ok(Self { process: Process::open(handle.id())?, handle })
    }

    async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.process.exited().await;
        self.handle.wait()
    }
}

fn warn_if_overdue(relay: &Relay) {
    if relay.is_overdue() {
        let span = humantime::format_duration(MAX_ABSENCE);
        error!(
            "the agent has been down for over {span}: unless fail_closed is set, no container is refused"
        );
    }
}

/// Answers the kubelet's probes while the agent cannot. Else the kubelet would restart the supervisor too.
async fn stand_in(relay: &Relay, port: &Monitor) -> Result<Infallible> {
    loop {
        tokio::select! {
            failed = port.try_clone()?.serve(Backend::Absent) => failed?,
            () = relay.agent_is_up(true) => relay.agent_is_up(false).await,
        }
    }
}
