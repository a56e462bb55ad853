//! The launcher: submits the job, stands in for it before the caller, and waits for its release.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use holdover_api::v1::{Cause, SubmitRequest, WaitRequest, WaitResponse};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout};
use tokio::time::{sleep, timeout};

use super::follow::{Child, Ending};
use crate::cli::client::{Api, Backoff, Client};
use crate::engine::HEAD_START;
use crate::util::failure::{Exit, Failure};
use crate::util::text::say;
use crate::util::units::millis;

/// How often an agent that is there may drop the request before the launcher gives up.
const MAX_LOSSES: u32 = 5;
/// A connection costs the agent more memory than a job does, so only a brief job keeps its launcher's.
const BRIEF: Duration = Duration::from_millis(30);

pub fn run(
    client: &Client,
    request: SubmitRequest,
    pid: Pid,
    mut link: UnixStream,
) -> Result<Infallible, Failure> {
    let_go_of_files(link.as_raw_fd());
    let follow = async {
        let mut child = Child::new(pid, &link)?;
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
        if !child.has_started() {
            // It holds nothing that it has used. This is only so that its name is free on return.
            let freed = async { api.await?.wait(WaitRequest { id }).await.ok() };
            let _ = timeout(Duration::from_secs(2), freed).await;
            return Ok(ending);
        }
        tokio::select! {
            end = async { client.finished(api.await, &id).await } => Ok(report(&end, ending)),
            signal = child.impatience() => Ok(Ending::Signal(signal)),
            never = client.narrate_drain(&id) => never,
        }
    };
    // The exit is inside, so that the runtime is not torn down on the way to it.
    crate::util::threads::block_on(async {
        let ending = follow.await;
        // So that its times count as ours.
        let _ = nix::sys::wait::waitpid(pid, Some(nix::sys::wait::WaitPidFlag::WNOHANG));
        ending?.imitate()
    })
}

/// Says what the caller cannot tell from the job's status. One that was cut short is no success.
fn report(end: &WaitResponse, ending: Ending) -> Ending {
    if matches!(end.cause(), Cause::Deleted | Cause::Overran) {
        say(format!("the job was terminated: {}", end.cause().phrase()));
    }
    if !end.detail.is_empty() {
        say(&end.detail);
    }
    if end.cause() == Cause::Overran && ending == Ending::Status(0) {
        Ending::Signal(libc::SIGTERM)
    } else {
        ending
    }
}

/// With no agent at first, fails at the end of `--wait`. One that is lost in mid-call may have taken the job, so asks again.
async fn submit(client: &Client, mut request: SubmitRequest) -> Result<(Api, String), Failure> {
    let (began, wait_timeout) = (Instant::now(), request.wait_ms.map(Duration::from_millis));
    let (mut api, mut backoff) =
        (Some(client.connect_within(wait_timeout.unwrap_or_default()).await?), Backoff::default());
    let mut losses = 0;
    while losses < MAX_LOSSES {
        if let Some(mut api) = api {
            request.wait_ms = wait_timeout
                .map(|wait_timeout| millis(wait_timeout.saturating_sub(began.elapsed())));
            match api.submit(request.clone()).await.map_err(|status| client.failure(&status)) {
                Err(lost) if lost.exit == Exit::Unreachable => losses += 1,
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
