//! `holdover run`, which stands between the caller and the job as `env` or `timeout` would.
//!
//! It forks at once. The child waits for the grant and then execs the command, so the job has all
//! that the caller had. The parent, the launcher, passes on signals and exits as the job did.

mod child;
mod command;
mod follow;
mod group;
mod helpers;
mod parent;
mod signals;

use std::convert::Infallible;
use std::io;
use std::os::unix::net::UnixStream;

use holdover_api::v1::SubmitRequest;
use nix::unistd::{ForkResult, fork};

use crate::cli::RunArgs;
use crate::cli::client::Client;
use crate::util::failure::Failure;
use crate::util::text::{clip_words, reason};
use crate::util::units::millis;

/// Returns only on a failure of holdover's own, in either process.
pub fn run(client: &Client, args: &RunArgs) -> Result<Infallible, Failure> {
    let request = request(args)?;
    args.command.first().map_or(Ok(()), |program| command::check(program))?;
    let inherited = signals::Inherited::take_over().map_err(cannot_launch)?;
    // The launcher sends the job's id down it. The child sends one byte back when it is about to exec.
    let (ours, theirs) = UnixStream::pair().map_err(cannot_launch)?;
    // SAFETY: no thread has been started, so the child may do anything that the parent could.
    match unsafe { fork() }.map_err(cannot_launch)? {
        ForkResult::Child => {
            drop(ours);
            child::run(client, args, &request, &inherited, theirs)
        }
        ForkResult::Parent { child } => {
            drop(theirs);
            parent::run(client, request, child, ours)
        }
    }
}

fn cannot_launch(error: impl Into<io::Error>) -> Failure {
    Failure::refused(format!(
        "cannot launch the job: {}; check your ulimits",
        reason(&error.into())
    ))
}

fn asynchronous(link: &UnixStream) -> Result<tokio::net::UnixStream, Failure> {
    link.set_nonblocking(true).map_err(cannot_launch)?;
    link.try_clone().and_then(tokio::net::UnixStream::from_std).map_err(cannot_launch)
}

fn request(args: &RunArgs) -> Result<SubmitRequest, Failure> {
    Ok(SubmitRequest {
        name: args.name.as_ref().map(ToString::to_string),
        grace_ms: args.grace.map(millis),
        max_runtime_ms: args.max_runtime.map(millis),
        memory_bytes: args.memory,
        command: clip_words(args.command.iter().map(|word| word.to_string_lossy())),
        ..args.wants.request()?
    })
}
