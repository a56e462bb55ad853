//! The job's main process: waits for the grant, and then execs the command.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use holdover_api::v1::{EnterRequest, Start, SubmitRequest};
use holdover_api::{Api, Client};
use resource_manager::CpuSet;
use tokio::io::AsyncReadExt;

use super::command::cannot_run;
use super::detach::Detached;
use super::signals::Inherited;
use super::to_async;
use crate::cli::grant::GrantWait;
use crate::cli::waiting::WaitTimer;
use crate::cli::{Exit, Failure, Result, RunArgs};

pub fn run(
    client: &Client,
    args: &RunArgs,
    request: &SubmitRequest,
    inherited: &Inherited,
    mut launcher: UnixStream,
    unannounced: Option<Detached>,
) -> Result<Infallible> {
    inherited.restore_mask();
    // The exec is inside, so that the runtime is not torn down on the way to it.
    crate::util::threads::block_on(async {
        let timer = WaitTimer::start(args.resources.wait_timeout());
        let granted = async {
            // Connecting early saves time. If that fails, the wait tries again and says why.
            let (id, connection) = tokio::join!(receive_id(&launcher), client.connect());
            let request = EnterRequest { id: id? };
            let mut wait = GrantWait::new(client, timer);
            (wait.connection, wait.is_quiet) = (connection.ok(), args.detach);
            let is_orphaned = || matches!((&launcher).read(&mut [0]), Ok(0));
            wait.run(async |api: &mut Api| api.enter(request.clone()).await, is_orphaned).await
        };
        let start = timer.limit(granted).await?;
        args.resources.check_links(request)?;
        unannounced.map_or(Ok(()), Detached::announce)?;
        let _ = launcher.write_all(&[1]);
        Err(exec(args, inherited, start))
    })
}

async fn receive_id(launcher: &UnixStream) -> Result<String> {
    let mut id = [0; 16];
    if to_async(launcher)?.read_exact(&mut id).await.is_err() {
        // The launcher was refused, and says why, or it was killed.
        std::process::exit(Exit::Refused.code().into());
    }
    Ok(String::from_utf8_lossy(&id).into_owned())
}

fn exec(args: &RunArgs, inherited: &Inherited, start: Start) -> Failure {
    if start.exclusive {
        use_whole_cpuset(&start.cpus.parse().unwrap_or_default());
    }
    let granted = start.variables().into_iter().map(|(name, value)| (name.into(), value.into()));
    let granted: Vec<(OsString, OsString)> = granted.collect();
    let mut variables: Vec<_> = std::env::vars_os().collect();
    variables.retain(|(name, _)| granted.iter().all(|(ours, _)| ours != name));
    variables.extend(granted);
    // Arguments and the environment came from C strings, so they have no NUL.
    let c_string = |text: &OsString| CString::new(text.as_bytes()).unwrap_or_default();
    let entry = |(name, value)| c_string(&[name, value].join(OsStr::new("=")));
    let environment: Vec<_> = variables.into_iter().map(entry).collect();
    let command: Vec<_> = args.command.iter().map(c_string).collect();

    inherited.restore_dispositions();
    let Err(error) = nix::unistd::execvpe(&command[0], &command, &environment);
    cannot_run(&args.command[0], error)
}

/// A caller's `taskset` would otherwise keep the job off some of its own CPUs.
fn use_whole_cpuset(cpus: &CpuSet) {
    let mut mask = [0_u64; 128];
    for cpu in cpus.iter() {
        mask[usize::from(cpu / 64)] |= 1 << (cpu % 64);
    }
    // SAFETY: the kernel reads the length given, which is the array's. `cpu_set_t` is too short for
    // the 8192 CPUs that a `CpuSet` can name.
    unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
}
