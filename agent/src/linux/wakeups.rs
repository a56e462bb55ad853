//! Hints that something a waiter needs may have changed: a device, a process, a link, a mount.
//!
//! Whoever waits has a timer too, so each may fail.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{
    AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket,
};
use tokio::io::Interest;
use tokio::task::JoinSet;

use super::process::Process;
use super::readiness::Readiness;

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
    /// Processes that keep a device until they exit, at the latest.
    pub exiting: BTreeSet<u32>,
}

/// The descriptors, before they are tied to the runtime.
pub struct Sources {
    files: Option<OwnedFd>,
    links: Option<OwnedFd>,
    mounts: Option<OwnedFd>,
    processes: Vec<Process>,
}

impl Sources {
    /// Can block.
    pub fn open(interests: &Interests) -> Self {
        Self {
            files: watch_files(interests),
            links: interests.links.then(watch_links).flatten(),
            mounts: interests
                .mounts
                .then(|| File::open(format!("/proc/{}/mountinfo", super::host::process())).ok())
                .flatten()
                .map(OwnedFd::from),
            processes: interests
                .exiting
                .iter()
                .take(MAX_PROCESSES)
                .filter_map(|pid| Process::open(*pid).ok())
                .collect(),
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
        let tie = |fd: Option<OwnedFd>, interest| Readiness::new(fd?, interest).ok();
        Self {
            files: tie(sources.files, Interest::READABLE),
            links: tie(sources.links, Interest::READABLE),
            mounts: tie(sources.mounts, Interest::PRIORITY),
            exits: sources
                .processes
                .into_iter()
                .map(|it| async move { it.exited().await })
                .collect(),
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
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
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

fn watch_links() -> Option<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd =
        socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute).ok()?;
    bind(fd.as_raw_fd(), &NetlinkAddr::new(0, libc::RTMGRP_LINK.cast_unsigned())).ok()?;
    Some(fd)
}
