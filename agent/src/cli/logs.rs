//! `holdover logs`, and the files that have detached jobs' output.
//!
//! The user's own processes make and read them, in the user's home. The agent never opens one.

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdover_api::Client;
use nix::unistd::geteuid;
use resource_manager::HoldId;

use super::stdout::write_out;
use super::{Failure, Result};
use crate::util::failure::refuse;
use crate::util::text::{label, reason};

/// A home is often on NFS, which tells of no change.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_LINKS: usize = 8;

pub struct LogDir(PathBuf);

impl LogDir {
    fn own() -> Result<Self> {
        let state =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let Some(dir) = state.filter(|dir| dir.is_absolute()).map(|dir| dir.join("holdover"))
        else {
            refuse!("you have no home for a detached job's output; set XDG_STATE_HOME")
        };
        // As under `sudo -E`. That user could have a link lead root anywhere.
        if geteuid().is_root()
            && let Some(theirs) = first_not_roots(&dir, MAX_LINKS)
        {
            refuse!(
                "{} is not root's, so root keeps no output there; set XDG_STATE_HOME",
                theirs.display()
            );
        }
        Ok(Self(dir))
    }

    /// Makes it, if need be.
    pub fn create() -> Result<Self> {
        let Self(dir) = Self::own()?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.map_err(|error| {
            Failure::cannot(format_args!("make {}", dir.display()), reason(&error))
        })?;
        Ok(Self(dir))
    }

    fn path(&self, id: HoldId) -> PathBuf {
        self.0.join(format!("{id}.log"))
    }

    pub fn create_file(&self, id: HoldId) -> Result<File> {
        let path = self.path(id);
        let made = File::options().append(true).create_new(true).mode(0o600).open(&path);
        made.map_err(|error| {
            Failure::cannot(format_args!("make {}", path.display()), reason(&error))
        })
    }
}

/// A part of the way to `path`, through links too, that is not root's.
fn first_not_roots(path: &Path, links: usize) -> Option<PathBuf> {
    path.ancestors().find_map(|part| {
        let found = part.symlink_metadata().ok()?;
        if found.uid() != 0 || links == 0 {
            return Some(part.to_owned());
        }
        first_not_roots(&part.parent()?.join(part.read_link().ok()?), links - 1)
    })
}

pub async fn run(client: &Client, word: &str, follow: bool) -> Result {
    let dir = LogDir::own()?;
    // A file outlasts what the agent knows of its job.
    let id = match word.parse() {
        Ok(id) if dir.path(id).exists() => id,
        _ => own_detached(client, word).await?,
    };
    let path = dir.path(id);
    let failed = |error| Failure::cannot(format_args!("read {}", path.display()), reason(&error));
    let mut file = File::open(&path).map_err(failed)?;
    let mut copy = || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            match file.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(len) => write_out(&buffer[..len])?,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(failed(error)),
            }
        }
    };
    copy()?;
    if !follow {
        return Ok(());
    }
    let id = id.to_string();
    let mut finished = std::pin::pin!(client.wait_finished(client.connect().await.ok(), &id));
    while tokio::time::timeout(POLL_INTERVAL, &mut finished).await.is_err() {
        copy()?;
    }
    copy()
}

async fn own_detached(client: &Client, word: &str) -> Result<HoldId> {
    let job = client.job(word).await?;
    let shown = label(&job.name, &job.id);
    if job.uid != geteuid().as_raw() {
        refuse!("{shown} is another user's, and its output is theirs alone");
    }
    if !job.detached {
        refuse!("{shown} was not detached, so its output went where its caller's did");
    }
    Ok(job.id.parse()?)
}
