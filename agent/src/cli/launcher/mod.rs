//! `holdover run`, which stands between the caller and the job as `env` or `timeout` would.
//!
//! It forks at once. The child waits for the grant and then execs the command, so the job inherits
//! the caller's state. The parent, the launcher, passes on signals and exits as the job did.

mod child;
mod command;
mod detach;
mod group;
mod helpers;
mod main_process;
mod parent;
mod signals;

use std::io;
use std::os::unix::net::UnixStream;

use holdover_api::Client;
use holdover_api::v1::SubmitRequest;
use nix::unistd::{ForkResult, fork};

use self::detach::Detached;
use super::{Failure, Output, Result, RunArgs};
use crate::util::text::{clip_words, reason};
use crate::util::units::millis;

/// Returns only to the caller of a detached job, or on a failure of holdover's own, in any of the processes.
pub fn run(client: &Client, args: &RunArgs, output: Output) -> Result {
    let request = request(args)?;
    // clap requires a command.
    command::check(&args.command[0])?;
    let (mut id, mut unannounced) = (None, None);
    if args.detach {
        let Some(detached) = Detached::submit(client, &request, output)? else { return Ok(()) };
        id = Some(detached.id.clone());
        // A caller that will not wait is to know whether the job has started.
        if request.wait_ms == Some(0) {
            unannounced = Some(detached)
        } else {
            detached.announce()?
        }
    }
    let inherited = signals::Inherited::block_all().map_err(cannot_launch)?;
    // The launcher sends the job's id over this link. The child sends one byte back when it is about to exec.
    let (ours, theirs) = UnixStream::pair().map_err(cannot_launch)?;
    // SAFETY: no thread has been started, so the child may do anything that the parent could.
    match unsafe { fork() }.map_err(cannot_launch)? {
        ForkResult::Child => {
            drop(ours);
            match child::run(client, args, &request, &inherited, theirs, unannounced)? {}
        }
        ForkResult::Parent { child } => {
            drop(theirs);
            unannounced.map_or(Ok(()), |detached| detached.redirect())?;
            match parent::run(client, request, id, child, ours)? {}
        }
    }
}

fn cannot_launch(error: impl Into<io::Error>) -> Failure {
    let cause = reason(&error.into());
    Failure::refused(format!("cannot launch the job: {cause}; check your ulimits"))
}

fn to_async(link: &UnixStream) -> Result<tokio::net::UnixStream> {
    link.set_nonblocking(true).map_err(cannot_launch)?;
    link.try_clone().and_then(tokio::net::UnixStream::from_std).map_err(cannot_launch)
}

fn request(args: &RunArgs) -> Result<SubmitRequest> {
    Ok(SubmitRequest {
        name: args.name.as_ref().map(ToString::to_string),
        grace_ms: args.grace.map(millis),
        max_runtime_ms: args.max_runtime.map(millis),
        detach: args.detach,
        after: args.after.clone(),
        memory_bytes: args.memory,
        command: clip_words(args.command.iter().map(|word| word.to_string_lossy())),
        ..args.resources.request()?
    })
}
