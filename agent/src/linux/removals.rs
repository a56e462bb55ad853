//! Tells when something may have been removed from a directory.

use std::io;
use std::path::Path;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, Inotify};
use tokio::io::Interest;

use super::readiness::{Readiness, inotify};

/// An `rm -r` fails if a file comes back while it is at work.
const SETTLE: Duration = Duration::from_millis(200);

pub struct Removals {
    inotify: Inotify,
    readiness: Readiness,
}

impl Removals {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify()?;
        Ok(Self { readiness: Readiness::new(&inotify, Interest::READABLE)?, inotify })
    }

    /// Returns whether it could. A directory that is made again has to be watched again.
    pub fn watch(&self, dir: &Path) -> bool {
        let events =
            AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVED_FROM | AddWatchFlags::IN_MOVE_SELF;
        self.inotify.add_watch(dir, events).is_ok()
    }

    pub async fn next(&self) {
        self.readiness.edge().await;
        tokio::time::sleep(SETTLE).await;
        while self.inotify.read_events().is_ok() {}
    }
}
