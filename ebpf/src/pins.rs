//! The directory in bpffs that keeps the file probes attached while no agent runs.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::{Error, during};

/// The layout and meaning of what is pinned.
const PIN_FORMAT: &str = "v1";
/// Pinned last, so if it exists, all the others do.
const LAST: &str = "file_opened_link";

pub(crate) struct Pins(PathBuf);

impl Pins {
    /// Keeps a whole set of this format that is in `dir`, and clears anything else.
    pub fn prepare(dir: &Path) -> Result<Self, Error> {
        let pins = Self(dir.join(PIN_FORMAT));
        if !pins.are_whole() {
            unpin(dir);
            let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&pins.0);
            created.map_err(during("making a directory in bpffs"))?;
        }
        Ok(pins)
    }

    pub fn are_whole(&self) -> bool {
        self.path(LAST).exists()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Where the link that attaches a program is.
    pub fn link(&self, program: &str) -> PathBuf {
        self.path(&format!("{program}_link"))
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if let Some(dir) = self.0.parent() {
            unpin_unattached(dir);
        }
    }
}

/// Removes what is pinned in `dir` if that is maps without programs, which are of no use to the next agent.
pub fn unpin_unattached(dir: &Path) {
    if !dir.join(PIN_FORMAT).join(LAST).exists() {
        unpin(dir);
    }
}

/// Removes all that is pinned in `dir`, which detaches it once no agent has it open.
pub fn unpin(dir: &Path) {
    let _ = fs::remove_dir_all(dir);
}
