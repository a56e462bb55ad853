//! Whether the job's command can be run, so that a mistake does not wait in the queue.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess};

use crate::cli::{Exit, Failure, Result};

/// Where `execvp` searches if `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Searches as `execvp` will.
pub fn check(program: &OsStr) -> Result {
    let check_executable = |file: &Path| {
        eaccess(file, AccessFlags::X_OK)?;
        if file.is_dir() { Err(Errno::EACCES) } else { Ok(()) }
    };
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return check_executable(Path::new(program)).map_err(|error| cannot_run(program, error));
    }
    let mut cause = Errno::ENOENT;
    for dir in std::env::split_paths(&std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into())) {
        match check_executable(&dir.join(program)) {
            Ok(()) => return Ok(()),
            Err(Errno::EACCES) if dir.join(program).exists() => cause = Errno::EACCES,
            Err(_) => {}
        }
    }
    Err(cannot_run(program, cause))
}

pub fn cannot_run(program: &OsStr, error: Errno) -> Failure {
    let (exit, remedy) = match error {
        Errno::ENOENT => (Exit::NotFound, "check its name and your PATH"),
        _ => (Exit::NotExecutable, "check that it is an executable file"),
    };
    Failure::new(exit, format!("cannot run {}: {}; {remedy}", program.display(), error.desc()))
}
