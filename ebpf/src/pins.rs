//! The directories in bpffs that keep programs attached while no agent runs.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::{Error, during};

/// The layout and meaning of what is pinned.
const PIN_FORMAT: &str = "v1";
const LINK: &str = "_link";

/// A directory for each set of programs. One that has none ends with the agent.
#[derive(Clone, Debug, Default)]
pub struct PinDirs {
    pub files: Option<PathBuf>,
    pub writes: Option<PathBuf>,
    pub fence: Option<PathBuf>,
}

impl PinDirs {
    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        [&self.files, &self.writes, &self.fence].into_iter().filter_map(Option::as_deref)
    }
}

pub(crate) struct Pins {
    dir: PathBuf,
    /// The program whose link is pinned last, so that if that exists, all else does.
    last: &'static str,
}

impl Pins {
    /// Keeps a whole set of this format that is in `dir`, and clears anything else.
    pub fn prepare(dir: &Path, last: &'static str) -> Result<Self, Error> {
        let pins = Self { dir: dir.join(PIN_FORMAT), last };
        if !pins.are_whole() {
            unpin(dir);
            let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&pins.dir);
            created.map_err(during("making a directory in bpffs"))?;
        }
        Ok(pins)
    }

    pub fn are_whole(&self) -> bool {
        self.link(self.last).exists()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Where the link that attaches a program is.
    pub fn link(&self, program: &str) -> PathBuf {
        self.path(&format!("{program}{LINK}"))
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if let Some(dir) = self.dir.parent() {
            unpin_unattached(dir);
        }
    }
}

/// Removes what is pinned in `dir` if that is maps without programs, which are of no use to the next agent.
pub fn unpin_unattached(dir: &Path) {
    let mut pinned = fs::read_dir(dir.join(PIN_FORMAT)).into_iter().flatten().flatten();
    if !pinned.any(|entry| entry.file_name().to_string_lossy().ends_with(LINK)) {
        unpin(dir);
    }
}

/// Removes all that is pinned in `dir`, which detaches it once no agent has it open.
pub fn unpin(dir: &Path) {
    let _ = fs::remove_dir_all(dir);
}
