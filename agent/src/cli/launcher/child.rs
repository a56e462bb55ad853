//! The job's main process: waits for its turn, says why, and becomes the command.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;

use holdover_api::v1::{EnterRequest, Start, SubmitRequest};
use resource_manager::CpuSet;
use tokio::io::AsyncReadExt;

use super::asynchronous;
use super::command::cannot_run;
use super::signals::Inherited;
use crate::cli::RunArgs;
use crate::cli::client::{Api, Client, Turn};
use crate::util::failure::{Exit, Failure};

pub fn run(
    client: &Client,
    args: &RunArgs,
    request: &SubmitRequest,
    inherited: &Inherited,
    mut launcher: UnixStream,
) -> Result<Infallible, Failure> {
    inherited.restore_mask();
    // The exec is inside, so that the runtime is not torn down on the way to it.
    crate::util::threads::block_on(async {
        let mut turn = Turn::new(client, args.wants.wait_timeout());
        let limit = turn.limit();
        let wait = async {
            let (id, ()) = tokio::join!(receive_id(&launcher), turn.connect_early());
            let id = id?;
            let enter = async |api: &mut Api, _| api.enter(EnterRequest { id: id.clone() }).await;
            let is_orphaned = || matches!((&launcher).read(&mut [0]), Ok(0));
            turn.wait(enter, is_orphaned).await
        };
        let start = limit.on(wait).await?;
        args.wants.confirm(request)?;
        let _ = launcher.write_all(&[1]);
        Err(exec(args, inherited, start))
    })
}

async fn receive_id(launcher: &UnixStream) -> Result<String, Failure> {
    let mut id = [0; 16];
    if asynchronous(launcher)?.read_exact(&mut id).await.is_err() {
        // The launcher was refused, and says why, or it was killed.
        std::process::exit(Exit::Refused as i32);
    }
    Ok(String::from_utf8_lossy(&id).into_owned())
}

fn exec(args: &RunArgs, inherited: &Inherited, start: Start) -> Failure {
    if start.exclusive {
        use_whole_cpuset(&start.cpus.parse().unwrap_or_default());
    }
    let ours: Vec<_> = start
        .variables()
        .into_iter()
        .map(|(name, value)| (OsString::from(name), OsString::from(value)))
        .collect();
    let theirs = std::env::vars_os().filter(|(name, _)| ours.iter().all(|ours| ours.0 != *name));
    let entry = |(name, value): (OsString, OsString)| [name, value].join("=".as_ref() as &OsStr);
    // Arguments and the environment came from C strings, so they have no NUL.
    let c_string = |text: OsString| CString::new(text.into_vec()).unwrap_or_default();
    let environment: Vec<_> = theirs.chain(ours.clone()).map(entry).map(c_string).collect();
    let command: Vec<_> = args.command.iter().cloned().map(c_string).collect();
    let program = command.first().cloned().unwrap_or_default();

    inherited.restore_dispositions();
    let Err(error) = nix::unistd::execvpe(&program, &command, &environment);
    cannot_run(OsStr::from_bytes(program.as_bytes()), error)
}

/// A caller's `taskset` would otherwise keep the job off some of its own CPUs.
fn use_whole_cpuset(cpus: &CpuSet) {
    let mut mask = [0_u64; 128];
    cpus.iter().for_each(|cpu| mask[usize::from(cpu / 64)] |= 1 << (cpu % 64));
    // SAFETY: the kernel reads the length given, which is the array's. `cpu_set_t` is too short for
    // the 8192 CPUs that a `CpuSet` can name.
    unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
}
