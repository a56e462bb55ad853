//! `run --detach`: the launcher gets a session and a cgroup of its own, and the job's output goes to a file.

use std::fs::File;
use std::io::{PipeWriter, Read, Write};

use holdover_api::Client;
use holdover_api::v1::SubmitRequest;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::{cannot_launch, parent};
use crate::cli::logs::LogDir;
use crate::cli::{Exit, Output, Result, print};
use crate::util::threads::block_on;

/// A job that has been submitted, and whose caller still waits to hear of it.
pub struct Detached {
    pub id: String,
    log: File,
    caller: PipeWriter,
}

impl Detached {
    /// Returns `None` in the caller's process, once it has printed the job's id.
    pub fn submit(
        client: &Client,
        request: &SubmitRequest,
        output: Output,
    ) -> Result<Option<Self>> {
        let logs = LogDir::create()?;
        // Whoever reads the caller's pipes, as `ssh` does, would wait for the job.
        // SAFETY: nothing in this process owns a descriptor above 2 yet.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
        let (mut from_launcher, caller) = std::io::pipe().map_err(cannot_launch)?;
        // SAFETY: no thread has been started, so the child may do anything that the parent could.
        let ForkResult::Parent { child } = unsafe { fork() }.map_err(cannot_launch)? else {
            drop(from_launcher);
            setsid().map_err(cannot_launch)?;
            let id = block_on(async { Ok(parent::submit(client, request.clone()).await?.1) })?;
            let log = logs.create_file(id.parse()?)?;
            return Ok(Some(Self { id, log, caller }));
        };
        drop(caller);
        let mut id = [0; 16];
        if from_launcher.read_exact(&mut id).is_err() {
            // It has said why.
            std::process::exit(match waitpid(child, None) {
                Ok(WaitStatus::Exited(_, status)) => status,
                _ => Exit::Refused.code().into(),
            });
        }
        let id = String::from_utf8_lossy(&id);
        print(output, &serde_json::json!({ "id": id }), |_| vec![id.to_string()]).map(|()| None)
    }

    /// Takes this process off its caller's terminal.
    pub fn redirect(&self) -> Result {
        let null = File::open("/dev/null").map_err(cannot_launch)?;
        dup2_stdin(null)
            .and_then(|()| dup2_stdout(&self.log))
            .and_then(|()| dup2_stderr(&self.log))
            .map_err(cannot_launch)
    }

    /// Lets the caller return. Fails if that has been interrupted, so that no job runs of which nobody knows.
    pub fn announce(mut self) -> Result {
        self.redirect()?;
        self.caller.write_all(self.id.as_bytes()).map_err(cannot_launch)
    }
}
