//! Runs root's reset command in a cgroup of its own, so that nothing of it is left when it has ended.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};
use resource_manager::Device;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::linux::{self, cgroups, devices, host};
use crate::util::text::reason;
use crate::util::units::brief;

/// The end of a command's output is kept, up to this much.
const MAX_OUTPUT: usize = 1024;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Why a device was not reset. The bytes are the end of the command's output.
#[derive(Debug, thiserror::Error)]
pub enum ResetError {
    #[error("no path leads to it")]
    NoPath,
    #[error("its reset command ended with {0}{output}", output = saying(.1))]
    Failed(ExitStatus, Vec<u8>),
    #[error("its reset command timed out after {}{}", brief(*.0), saying(.1))]
    TimedOut(Duration, Vec<u8>),
    #[error("its reset command, {0}, could not run: {why}{output}", why = reason(.1), output = saying(.2))]
    Io(String, io::Error, Vec<u8>),
}

fn saying(output: &[u8]) -> String {
    match String::from_utf8_lossy(output).trim() {
        "" => String::new(),
        text => format!(", saying: {text}"),
    }
}

/// Whether a program is on a reset's `PATH`. A link is not followed, since it would lead into the agent's own filesystem.
pub fn exists(program: &str) -> bool {
    PATH.split(':').any(|dir| host::path(Path::new(dir).join(program)).symlink_metadata().is_ok())
}

/// Blocks until the command and all its children are gone, which for a stuck one is never.
pub fn run(
    cgroup: &Path,
    command: &[String],
    device: &Device,
    timeout: Duration,
) -> Result<(), ResetError> {
    let device = devices::reachable(device).ok_or(ResetError::NoPath)?;
    end(cgroup);
    let mut output = Vec::new();
    let outcome = spawn(cgroup, command, &device).and_then(|(mut child, pipe)| {
        let in_time = follow(&child, pipe, timeout, &mut output);
        end(cgroup);
        let status = child.wait()?;
        Ok(in_time?.then_some(status))
    });
    end(cgroup);
    Err(match outcome {
        Ok(Some(status)) if status.success() => return Ok(()),
        Ok(Some(status)) => ResetError::Failed(status, output),
        Ok(None) => ResetError::TimedOut(timeout, output),
        Err(error) => ResetError::Io(command.first().cloned().unwrap_or_default(), error, output),
    })
}

fn spawn(cgroup: &Path, args: &[String], device: &Device) -> io::Result<(Child, PipeReader)> {
    let id = device.names.first().unwrap_or(&device.path);
    // Only whole arguments, so that a name never becomes part of a script.
    let mut args = args.iter().map(|arg| match arg.as_str() {
        "{device}" => &device.path,
        "{id}" => id,
        _ => arg,
    });
    let mut command = Command::new(args.next().ok_or(io::ErrorKind::InvalidInput)?);
    command.args(args).env_clear().current_dir("/");
    command.envs([("PATH", PATH), ("HOLDOVER_DEVICE", &device.path), ("HOLDOVER_DEVICE_ID", id)]);
    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    fs::create_dir_all(cgroup)?;
    let procs = File::options().write(true).open(cgroup.join("cgroup.procs"))?;
    // The agent's own image has no programs.
    let mounts = host::mount_namespace()?;
    let enter = move || {
        (&procs).write_all(b"0")?;
        Ok(mounts.iter().try_for_each(|namespace| setns(namespace, CloneFlags::CLONE_NEWNS))?)
    };
    // SAFETY: between fork and exec it makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(enter) };
    Ok((command.spawn()?, reader))
}

/// Collects output until the command exits. Returns whether that was in time.
fn follow(
    child: &Child,
    mut pipe: PipeReader,
    timeout: Duration,
    output: &mut Vec<u8>,
) -> io::Result<bool> {
    let (pidfd, began) = (pidfd_open(Pid::from_child(child), PidfdFlags::empty())?, Instant::now());
    let (mut pipe_is_open, mut bytes) = (true, vec![0; 64 << 10]);
    while let Some(left) = timeout.checked_sub(began.elapsed()) {
        let mut fds = [PollFd::new(&pidfd, PollFlags::IN), PollFd::new(&pipe, PollFlags::IN)];
        let _ =
            poll(&mut fds[..1 + usize::from(pipe_is_open)], Timespec::try_from(left).ok().as_ref());
        let [exited, readable] = fds.map(|fd| !fd.revents().is_empty());
        if readable {
            let len = pipe.read(&mut bytes)?;
            pipe_is_open = len > 0;
            output.extend(&bytes[..len]);
            output.drain(..output.len().saturating_sub(MAX_OUTPUT));
        }
        if exited {
            return Ok(true);
        }
        // A command that prints without end must not take a CPU with it.
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(false)
}

/// Kills all in a command's cgroup, waits until it is empty, and removes it.
fn end(cgroup: &Path) {
    let _ = linux::write(cgroup.join("cgroup.kill"), "1");
    while let Ok(events) = File::open(cgroup.join("cgroup.events"))
        && io::read_to_string(&events).is_ok_and(|text| text.contains("populated 1"))
    {
        // No timeout: a stuck command can last for days.
        let _ = poll(&mut [PollFd::new(&events, PollFlags::PRI)], None);
    }
    let _ = fs::remove_dir(cgroup);
}

/// Kills every command under `parent`. One that is stuck is waited for before its device's next reset.
pub fn end_all(parent: &Path) {
    let _ = linux::write(parent.join("cgroup.kill"), "1");
    let began = Instant::now();
    while parent.exists() && began.elapsed() < Duration::from_millis(500) {
        let dirs = cgroups::subtree(parent.to_owned()).unwrap_or_default();
        dirs.iter().rev().for_each(|dir| drop(fs::remove_dir(dir)));
        std::thread::sleep(Duration::from_millis(1));
    }
}
