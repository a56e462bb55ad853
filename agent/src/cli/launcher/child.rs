//! The job's main process: waits for the grant, and then execs the command.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use holdover_api::v1::{EnterRequest, Start, SubmitRequest};
use holdover_api::{Api, Client};
use nix::errno::Errno;
use nix::unistd::execvpe;
use resource_manager::CpuSet;
use tokio::io::AsyncReadExt;

use super::command::cannot_run;
use super::detach::Detached;
use super::signals::Inherited;
use super::to_async;
use crate::cli::grant::GrantWait;
use crate::cli::waiting::WaitTimer;
use crate::cli::{Exit, Result, RunArgs};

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
        let exec = Exec::prepare(args);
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
        Err(cannot_run(&args.command[0], exec.run(inherited, &start)))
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

/// What can be made ready while the job waits.
struct Exec {
    command: Vec<CString>,
    environment: Vec<CString>,
}

impl Exec {
    fn prepare(args: &RunArgs) -> Self {
        let environment = std::env::vars_os().map(|(name, value)| entry(&name, &value));
        let command = args.command.iter().map(|word| c_string(word.as_bytes()));
        Self { command: command.collect(), environment: environment.collect() }
    }

    /// Returns only if it has failed.
    fn run(mut self, inherited: &Inherited, start: &Start) -> Errno {
        if start.exclusive {
            use_whole_cpuset(&start.cpus.parse().unwrap_or_default());
        }
        for (name, value) in start.variables() {
            let is_same = |rest: &[u8]| rest.starts_with(b"=");
            self.environment
                .retain(|old| !old.as_bytes().strip_prefix(name.as_bytes()).is_some_and(is_same));
            self.environment.push(entry(name.as_ref(), value.as_ref()));
        }
        inherited.restore_dispositions();
        let Err(error) = execvpe(&self.command[0], &self.command, &self.environment);
        error
    }
}

fn entry(name: &OsStr, value: &OsStr) -> CString {
    c_string([name.as_bytes(), b"=", value.as_bytes()].concat())
}

/// Arguments and the environment came from C strings, so they have no NUL.
fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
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
