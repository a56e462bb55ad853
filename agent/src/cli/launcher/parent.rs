//! The launcher: submits the job, forwards signals to it, and waits for its release.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use backon::BackoffBuilder;
use holdover_api::v1::{Cause, SubmitRequest, WaitRequest, WaitResponse};
use holdover_api::{Api, BACKOFF, Client, Error};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout};
use tokio::time::{sleep, timeout};

use super::main_process::{MainProcess, Termination};
use crate::cli::Result;
use crate::cli::waiting::{WaitTimer, connect, report_drain};
use crate::engine::HEAD_START;
use crate::util::text::say;
use crate::util::units::millis;

/// How many connections may be lost during `Submit` before the launcher gives up.
const MAX_LOSSES: u32 = 5;
/// A connection costs the agent more memory than a job does, so it is kept only this long.
const KEEP_CONNECTION: Duration = Duration::from_millis(30);

/// A detached job has its `id` already, and none of its caller's files.
pub fn run(
    client: &Client,
    job: SubmitRequest,
    id: Option<String>,
    pid: Pid,
    link: UnixStream,
) -> Result<Infallible> {
    if id.is_none() {
        close_inherited_files(link.as_raw_fd());
    }
    // The exit is inside, so that the runtime is not torn down on the way to it.
    crate::util::threads::block_on(async {
        let termination = supervise(client, job, id, pid, &link).await;
        // Reaping the child adds its CPU time to the launcher's.
        let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
        termination?.exit()
    })
}

async fn supervise(
    client: &Client,
    request: SubmitRequest,
    id: Option<String>,
    pid: Pid,
    mut link: &UnixStream,
) -> Result<Termination> {
    let mut child = MainProcess::new(pid, link, request.detach)?;
    let submit = async {
        match id {
            Some(id) => Ok((None, id)),
            None => submit(client, request).await.map(|(api, id)| (Some(api), id)),
        }
    };
    let submitted = tokio::select! {
        termination = child.wait() => return Ok(termination),
        submitted = submit => submitted,
    };
    if submitted.is_err() {
        let _ = link.shutdown(Shutdown::Both);
        child.wait().await;
    }
    let (mut kept, id) = submitted?;
    let _ = link.write_all(id.as_bytes());
    let termination = match timeout(KEEP_CONNECTION, child.wait()).await {
        Ok(termination) => termination,
        Err(_) => {
            kept = None;
            child.wait().await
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
        // The job has used nothing. This short wait is only so that its name is free on return.
        let freed = async { api.await?.wait(WaitRequest { id }).await.ok() };
        let _ = timeout(Duration::from_secs(2), freed).await;
        return Ok(termination);
    }
    tokio::select! {
        end = async { client.wait_finished(api.await, &id).await } => Ok(report(&end, termination)),
        signal = child.interrupt() => Ok(Termination::Signal(signal)),
        never = report_drain(client, &id) => match never {},
    }
}

/// Prints what the exit status does not show. A job that overran fails even if it exited with 0.
fn report(end: &WaitResponse, termination: Termination) -> Termination {
    if matches!(end.cause(), Cause::Deleted | Cause::Overran) {
        say(format!("the job was terminated: {}", end.cause().phrase()));
    }
    if !end.detail.is_empty() {
        say(&end.detail);
    }
    match (end.cause(), termination) {
        (Cause::Overran, Termination::Status(0)) => Termination::Signal(libc::SIGTERM),
        _ => termination,
    }
}

/// An agent that is lost during the call may have taken the job, so the call is repeated.
pub async fn submit(client: &Client, mut request: SubmitRequest) -> Result<(Api, String), Error> {
    let timer = WaitTimer::start(request.wait_ms.map(Duration::from_millis));
    let mut connection = Some(connect(client, timer.timeout).await?);
    let mut delays = BACKOFF.build();
    let mut losses = 0;
    while losses < MAX_LOSSES {
        if let Some(mut api) = connection {
            request.wait_ms = timer.left().map(millis);
            match api.submit(request.clone()).await.map_err(|status| client.error(&status)) {
                Err(error) if error.is_unreachable() => losses += 1,
                Ok(reply)
                    if !reply.get_ref().knows_after
                        && (request.detach || !request.after.is_empty()) =>
                {
                    return Err(Error::Unimplemented);
                }
                reply => {
                    let reply = reply?.into_inner();
                    reply.warnings.iter().for_each(say);
                    return Ok((api, reply.id));
                }
            }
            if losses == 1 {
                say("waiting: lost the connection to the agent");
            }
        }
        sleep(delays.next().unwrap_or_default()).await;
        connection = client.connect().await.ok();
    }
    Err(client.disconnected())
}

/// Only the job should have the caller's files, so that its pipes and devices close when it closes them.
fn close_inherited_files(link: RawFd) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        // A name keeps no pipe open, and shows the agent which processes are in the job's pipeline.
        let name = |fd| {
            File::options()
                .read(true)
                .custom_flags(libc::O_PATH)
                .open(format!("/proc/self/fd/{fd}"))
                .ok()
        };
        let is_pipe = |file: &File| {
            file.metadata().is_ok_and(|it| it.file_type().is_fifo() || it.file_type().is_socket())
        };
        let [stdin, stdout] = [0, 1].map(|fd| name(fd).filter(is_pipe));
        let _ = (
            dup2_stdin(stdin.as_ref().unwrap_or(&null)),
            dup2_stdout(stdout.as_ref().unwrap_or(&null)),
        );
    }
    for (first, last) in [(3, link - 1), (link + 1, RawFd::MAX)] {
        // SAFETY: apart from `link`, nothing in this process owns a descriptor above 2 yet.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
}
