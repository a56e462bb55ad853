//! Hints that something a waiter needs may have changed: a device, a process, a link, a mount.
//!
//! Whoever waits has a timer too, so each may fail.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use nix::sys::inotify::AddWatchFlags;
use nix::sys::socket::SockProtocol;
use tokio::io::Interest;
use tokio::task::JoinSet;

use super::process::Process;
use super::readiness::{Readiness, inotify, netlink};

const MAX_PROCESSES: usize = 64;

/// What to be woken by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interests {
    /// Device nodes that somebody must close.
    pub closing: BTreeSet<PathBuf>,
    /// Directories in which a device node may appear.
    pub appearing: BTreeSet<PathBuf>,
    pub links: bool,
    pub mounts: bool,
    /// Processes that keep a device or a volume until they exit, at the latest.
    pub exiting: BTreeSet<u32>,
}

/// The descriptors, before they are registered with the runtime.
pub struct Sources {
    files: Option<OwnedFd>,
    links: Option<OwnedFd>,
    mounts: Option<File>,
    processes: Vec<Process>,
}

impl Sources {
    /// Can block.
    pub fn open(interests: &Interests) -> Self {
        let links = || netlink(SockProtocol::NetlinkRoute, libc::RTMGRP_LINK.cast_unsigned());
        let mountinfo = format!("/proc/{}/mountinfo", super::host::process());
        let pids = interests.exiting.iter().take(MAX_PROCESSES);
        Self {
            files: watch_files(interests),
            links: if interests.links { links().ok() } else { None },
            mounts: if interests.mounts { File::open(mountinfo).ok() } else { None },
            processes: pids.filter_map(|pid| Process::open(*pid).ok()).collect(),
        }
    }
}

pub struct Wakeups {
    files: Option<Readiness>,
    links: Option<Readiness>,
    mounts: Option<Readiness>,
    exits: JoinSet<()>,
}

impl Wakeups {
    pub fn new(sources: Sources) -> Self {
        let register = |fd: Option<OwnedFd>, interest| Readiness::new(fd?, interest).ok();
        let exited = |process: Process| async move { process.exited().await };
        Self {
            files: register(sources.files, Interest::READABLE),
            links: register(sources.links, Interest::READABLE),
            mounts: register(sources.mounts.map(OwnedFd::from), Interest::PRIORITY),
            exits: sources.processes.into_iter().map(exited).collect(),
        }
    }

    pub async fn next(&mut self) {
        tokio::select! {
            Some(fd) = edge(&self.files) => drain(fd),
            Some(fd) = edge(&self.links) => drain(fd),
            Some(_) = edge(&self.mounts) => {}
            Some(_) = self.exits.join_next() => {}
            else => std::future::pending().await,
        }
    }
}

impl Drop for Wakeups {
    /// Closing an inotify descriptor waits for an RCU grace period, which a handover should not.
    fn drop(&mut self) {
        let files = self.files.take();
        tokio::task::spawn_blocking(move || drop(files));
    }
}

async fn edge(source: &Option<Readiness>) -> Option<&Readiness> {
    source.as_ref()?.edge().await;
    source.as_ref()
}

fn drain(fd: &Readiness) {
    while matches!(nix::unistd::read(fd, &mut [0; 4096]), Ok(1..) | Err(nix::Error::ENOBUFS)) {}
}

fn watch_files(interests: &Interests) -> Option<OwnedFd> {
    let inotify = inotify().ok()?;
    for path in &interests.closing {
        let _ = inotify.add_watch(path, AddWatchFlags::IN_CLOSE | AddWatchFlags::IN_DELETE_SELF);
    }
    let appears = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONLYDIR;
    for dir in &interests.appearing {
        // The directory itself may be yet to come.
        dir.ancestors().any(|dir| inotify.add_watch(dir, appears).is_ok());
    }
    inotify.as_fd().try_clone_to_owned().ok()
}
