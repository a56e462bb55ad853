//! Processes, known by a pidfd and never by a bare pid. `nix` has no calls for pidfds.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::ClockId;
use procfs::process::Stat;
use procfs::{FromRead, ProcError};
use resource_manager::{ExitStatus, Moment};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use super::hierarchy::Hierarchy;
use super::readiness::Readiness;
use super::{During, field, is_gone, read};
use crate::util::deadline::{Kind, run_with_deadline};

/// One incarnation of a pid, in a form that can be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// Clock ticks after boot.
    pub started: u64,
}

/// A process that may have exited, but is never mistaken for another.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    fd: OwnedFd,
    /// Its pid was stored, and may have been reused since. It is waited for, and never signalled.
    pub is_unverified: bool,
}

impl Process {
    /// Whichever process has this pid now.
    pub fn open(pid: u32) -> io::Result<Self> {
        let raw = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(rustix::io::Errno::SRCH)?;
        Ok(Self::from_pidfd(pid, pidfd_open(raw, PidfdFlags::empty())?))
    }

    pub fn from_pidfd(pid: u32, fd: OwnedFd) -> Self {
        Self { pid, fd, is_unverified: false }
    }

    /// The stored process, unless it is known to have exited.
    pub async fn reopen(id: ProcessId) -> super::Result<Option<Self>> {
        let opened = Self::open_unless_gone(id.pid).during("watch", format!("pid {}", id.pid))?;
        let Some(process) = opened else { return Ok(None) };
        let started = run_with_deadline(Kind::Process, id.pid, move || started(id.pid)).await;
        Ok(process.checked(id, started.ok().flatten()))
    }

    /// [`Self::reopen`] for many, on one thread. It leaves out those that fail, and all if one hangs.
    pub async fn reopen_all(ids: Vec<ProcessId>) -> HashMap<ProcessId, Option<Self>> {
        let reopen = |id: ProcessId| {
            let process = Self::open_unless_gone(id.pid).ok()?;
            Some((id, process.and_then(|process| process.checked(id, started(id.pid)))))
        };
        let all = move || ids.into_iter().filter_map(reopen).collect();
        run_with_deadline(Kind::Process, "stored", all).await.unwrap_or_default()
    }

    fn open_unless_gone(pid: u32) -> io::Result<Option<Self>> {
        match Self::open(pid) {
            // The pid has passed to a thread.
            Err(error) if is_gone(&error) || error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// `started` must have been read after this was opened.
    fn checked(self, id: ProcessId, started: Option<u64>) -> Option<Self> {
        let another = started.is_some_and(|started| started != id.started);
        (!another && !self.has_exited())
            .then_some(Self { is_unverified: started.is_none(), ..self })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether its last thread has exited. An error means no.
    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub async fn exited(&self) {
        while !self.has_exited() {
            match Readiness::new(&self.fd, Interest::READABLE) {
                Ok(readiness) => readiness.edge().await,
                // Out of descriptors or epoll watches: poll instead.
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// One that has exited needs no signal, so failure is not reported.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.fd, signal);
    }
}

/// `/proc/PID/stat`. Can block.
pub fn stat(pid: u32) -> Result<Stat, ProcError> {
    // The line is far shorter than this, and the kernel gives it whole.
    let mut line = [0; 4096];
    let len = std::fs::File::open(format!("/proc/{pid}/stat"))?.read(&mut line)?;
    Stat::from_read(&line[..len])
}

fn started(pid: u32) -> Option<u64> {
    Some(stat(pid).ok()?.starttime)
}

/// The first word of a field of `/proc/PID/status`. Unlike `stat`, that waits for no exec.
pub(super) fn status_field(pid: u32, key: &str) -> Option<String> {
    let status = read(format!("/proc/{pid}/status")).ok()?;
    field(&status, key)?.split_whitespace().next().map(str::to_owned)
}

pub fn real_user(pid: u32) -> Option<u32> {
    status_field(pid, "Uid:")?.parse().ok()
}

/// Whether a signal has stopped it, as after Ctrl-Z.
pub fn is_stopped(pid: u32) -> bool {
    status_field(pid, "State:").is_some_and(|state| state == "T")
}

/// The signals that have been sent to it and not taken, one bit for each from signal 1.
pub fn pending_signals(pid: u32) -> u64 {
    status_field(pid, "ShdPnd:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
}

/// Who logged in to start its session, if the kernel knows. `sudo` does not change that. Can block.
pub fn login_user(pid: u32) -> Option<u32> {
    read(format!("/proc/{pid}/loginuid")).ok()?.parse().ok().filter(|uid| *uid != u32::MAX)
}

/// Its command name, or nothing if it has gone.
pub fn comm(pid: u32) -> String {
    read(format!("/proc/{pid}/comm")).unwrap_or_default()
}

fn since_boot(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / procfs::ticks_per_second().max(1))
}

/// Whether the process that has this pid had it already at a time on `CLOCK_BOOTTIME`. Can block.
pub fn started_by(pid: u32, time: Duration) -> bool {
    stat(pid).is_ok_and(|stat| since_boot(stat.starttime) <= time && stat.state != 'Z')
}

/// Whether a process was started in the clock tick of `moment`, or later. Can block.
pub fn born_since(pid: u32, moment: Moment) -> bool {
    // Unlike a moment, its start counts the time for which the machine was suspended.
    let uptime = ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from);
    let then = uptime.saturating_sub(super::now().since(moment));
    started(pid).is_some_and(|ticks| since_boot(ticks + 1) > then)
}

/// How a process has ended. Once it has been reaped, that is not known.
pub fn exit_status(id: ProcessId) -> Option<ExitStatus> {
    // Reading the `stat` of a zombie cannot block.
    let is_zombie = status_field(id.pid, "State:").is_some_and(|state| state == "Z");
    let stat = is_zombie.then(|| stat(id.pid))?.ok().filter(|stat| stat.starttime == id.started)?;
    let status = std::process::ExitStatus::from_raw(stat.exit_code?);
    status.code().map(ExitStatus::Code).or(status.signal().map(ExitStatus::Signal))
}

#[derive(Debug, thiserror::Error)]
pub enum NoWorkload {
    #[error("it is in no cgroup v2; mount that")]
    NoUnified,
    #[error("Slurm keeps its jobs in cgroup v1; set CgroupPlugin=cgroup/v2")]
    SlurmV1,
    #[error("it is in the root cgroup, which is never empty; start it in a cgroup of its own")]
    Root,
}

/// A process's cgroup in each hierarchy: the text of `/proc/PID/cgroup`.
pub struct Membership(pub String);

impl Membership {
    pub fn of(pid: u32) -> super::Result<Self> {
        read(format!("/proc/{pid}/cgroup")).map(Self)
    }

    pub fn unified(&self) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix("0::"))
    }

    /// Its path in the v1 hierarchy of a controller.
    pub fn v1(&self, controller: &str) -> Option<&str> {
        let mut lines = self.0.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        Some(lines.find(|(names, _)| names.split(',').any(|name| name == controller))?.1)
    }

    /// The cgroup v2 of the whole workload that it is part of: a Slurm job, a systemd unit, or else its own.
    pub fn workload(&self) -> Result<&Path, NoWorkload> {
        let own = Path::new(self.unified().ok_or(NoWorkload::NoUnified)?);
        let whole = match slurm_job(own) {
            Some(job) => job,
            None if self.is_in_slurm_job() => return Err(NoWorkload::SlurmV1),
            // Where systemd puts the ExecStartPre= of a unit that has Delegate=.
            None if own.ends_with(".control") => own.parent().unwrap_or(own),
            None => own,
        };
        if whole.parent().is_some() { Ok(whole) } else { Err(NoWorkload::Root) }
    }

    pub fn is_in_slurm_job(&self) -> bool {
        self.paths().any(|path| slurm_job(Path::new(path)).is_some())
    }

    /// Whether it is where Slurm keeps `slurmstepd`, beside a step's tasks or before it has a step.
    pub fn is_slurm_step_daemon(&self) -> bool {
        let path = Path::new(self.unified().unwrap_or_default());
        let parent = path.parent().unwrap_or(path);
        let is_step = parent.parent().is_some_and(|job| slurm_job(parent) == Some(job));
        (is_step && path.ends_with("slurm"))
            || (path.ends_with("system") && parent.to_string_lossy().ends_with("slurmstepd.scope"))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(|line| line.splitn(3, ':').nth(2))
    }
}

/// Releases of Slurm differ in what they call a job's cgroup, but it has one for each step beneath it.
fn slurm_job(path: &Path) -> Option<&Path> {
    let starts = |dir: &Path, prefix: &[u8]| {
        dir.file_name().unwrap_or_default().as_bytes().starts_with(prefix)
    };
    let mut dirs: Vec<_> = path.ancestors().collect();
    dirs.retain(|dir| dir.parent().is_some_and(|above| above.to_string_lossy().contains("slurm")));
    let outermost = dirs.into_iter().rfind(|dir| starts(dir, b"step_") || starts(dir, b"job_"))?;
    if starts(outermost, b"step_") { outermost.parent() } else { Some(outermost) }
}

/// What an operator needs to know of a process that does not exit.
pub struct ProcessInfo {
    pub comm: String,
    pub age: Duration,
    /// A thread in uninterruptible sleep if there is one, else a live one.
    pub tid: u32,
    pub state: char,
    pub wchan: String,
    pub tracer: Option<u32>,
    /// The cgroup v1 freezer that has frozen it. One of cgroup v2 lets a killed process go.
    pub freezer: Option<PathBuf>,
}

impl ProcessInfo {
    /// Can block.
    pub fn of(pid: u32) -> Result<Self, ProcError> {
        let process = procfs::process::Process::new(pid.cast_signed())?;
        let main = process.stat()?;
        let threads = process.tasks()?.filter_map(|task| task.ok()?.stat().ok());
        let thread = threads.min_by_key(|thread| (thread.state != 'D', thread.state == 'Z'));
        let &Stat { pid: tid, state, .. } = thread.as_ref().unwrap_or(&main);
        let wchan = read(format!("/proc/{pid}/task/{tid}/wchan")).ok();
        let tracer = status_field(tid.cast_unsigned(), "TracerPid:");
        let uptime = ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from);
        Ok(Self {
            comm: main.comm,
            age: uptime.saturating_sub(since_boot(main.starttime)),
            tid: tid.cast_unsigned(),
            state,
            wchan: wchan.filter(|name| name != "0").unwrap_or_default(),
            tracer: tracer.and_then(|pid| pid.parse().ok()).filter(|pid| *pid != 0),
            freezer: freezer(pid),
        })
    }
}

fn freezer(pid: u32) -> Option<PathBuf> {
    let membership = Membership::of(pid).ok()?;
    let path = Path::new(membership.v1("freezer")?).strip_prefix("/").ok()?;
    let top = Hierarchy::discover().ok()?.freezer_v1?;
    let freezes = |dir: &PathBuf| read(dir.join("freezer.self_freezing")).is_ok_and(|on| on == "1");
    path.ancestors().map(|path| top.join(path)).find(freezes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_stands_for_its_whole_job_or_unit() {
        let scope = "/system.slice/slurmstepd.scope";
        for (listed, whole) in [
            (format!("0::{scope}/job_7/step_batch/user/task_0"), Some(format!("{scope}/job_7"))),
            (format!("0::{scope}/s5K1Q0T/step_extern/slurm"), Some(format!("{scope}/s5K1Q0T"))),
            (format!("0::{scope}/job_7/step_0/user/job_9/step_1"), Some(format!("{scope}/job_7"))),
            ("0::/system.slice/a.service/.control".into(), Some("/system.slice/a.service".into())),
            ("0::/batch/step_1".into(), Some("/batch/step_1".into())),
            ("7:freezer:/slurm/uid_1/job_7/step_0\n0::/system.slice/slurmd.service".into(), None),
            ("0::/".into(), None),
        ] {
            let membership = Membership(listed.clone());
            assert_eq!(membership.workload().ok(), whole.as_deref().map(Path::new), "{listed}");
        }
    }
}
