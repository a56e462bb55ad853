//! The kernel's own list of the files that are open for writing on chosen filesystems.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya::maps::{HashMap, MapData, MapError};

use crate::hooks::{FileHooks, comm};
use crate::object::WRITE_PROGRAMS;
use crate::{CgroupId, Error, Probes, abi, during};

/// No filesystem has this key. Under it are the missed runs that the others' times account for.
const MISSES: u64 = u64::MAX;

// SAFETY: it is `repr(C)` with no padding, and any bytes are valid for its integers.
unsafe impl aya::Pod for abi::WrittenFile {}

/// Its major and minor number, as in mountinfo.
pub type Filesystem = (u32, u32);

fn key((major, minor): Filesystem) -> u64 {
    u64::from(major) << 20 | u64::from(minor)
}

/// Times are nanoseconds on `CLOCK_MONOTONIC`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrittenFile {
    pub filesystem: Filesystem,
    pub inode: u64,
    /// The hold in whose cgroup it was opened.
    pub hold: Option<u64>,
    /// The opener's pid, which may have passed to another process since.
    pub pid: u32,
    pub comm: String,
    /// When the opener was started.
    pub born: u64,
    above: abi::Names,
}

impl From<abi::WrittenFile> for WrittenFile {
    fn from(file: abi::WrittenFile) -> Self {
        Self {
            filesystem: (file.filesystem as u32 >> 20, file.filesystem as u32 & 0xf_ffff),
            inode: file.inode,
            hold: (file.hold != 0).then_some(file.hold),
            pid: file.pid as u32,
            comm: comm(&file.comm),
            born: file.born,
            above: file.above,
        }
    }
}

impl WrittenFile {
    /// Whether it can be at or below `root`, a path within its filesystem. Only a no is certain.
    pub fn may_be_in(&self, root: &Path) -> bool {
        let mut names = self.above;
        // A name that was not UTF-8 has been changed.
        for name in root
            .iter()
            .skip(1)
            .filter(|name| !name.to_string_lossy().contains(char::REPLACEMENT_CHARACTER))
        {
            let byte =
                |at: usize| name.as_bytes().get(at).copied().filter(|_| at < 31).unwrap_or(0);
            names.add(
                &[0, 8, 16, 24]
                    .map(|word| u64::from_ne_bytes(std::array::from_fn(|at| byte(word + at)))),
            );
        }
        self.above == abi::Names::ANY || names == self.above
    }
}

/// Reads the list, which can be long, without holding up what keeps it.
pub struct WrittenFiles(HashMap<MapData, u64, abi::WrittenFile>);

/// Keeps the list. It attaches nothing until it has a filesystem to follow.
pub struct WriteProbe {
    hooks: FileHooks,
    filesystems: HashMap<MapData, u64, u64>,
    holds: HashMap<MapData, u64, u64>,
}

impl WriteProbe {
    /// Takes over the probes that an earlier agent pinned, or loads new ones.
    pub fn load(probes: &mut Probes) -> Result<(Self, WrittenFiles), Error> {
        let pins = probes.write_pins.take();
        let probe = Self {
            hooks: FileHooks::load(probes, WRITE_PROGRAMS, pins)?,
            filesystems: probes.take_map("FILESYSTEMS")?,
            holds: probes.take_map("HOLDS")?,
        };
        Ok((probe, WrittenFiles(probes.take_map("WRITTEN")?)))
    }

    /// Starts to list a filesystem's files, unless it has started. None that matters was opened before `since`.
    pub fn follow(&mut self, filesystem: Filesystem, since: u64, now: u64) -> Result<(), Error> {
        self.hooks.attach()?;
        if self.filesystems.get(&key(filesystem), 0).is_ok() {
            return Ok(());
        }
        self.count_misses(now)?;
        self.filesystems.insert(key(filesystem), since, 0).map_err(during("following a filesystem"))
    }

    pub fn forget(&mut self, filesystem: Filesystem) {
        // It fails only for one that was not followed.
        let _ = self.filesystems.remove(&key(filesystem));
    }

    /// Has the files that are opened in and below a cgroup listed as this hold's.
    pub fn attribute(&mut self, cgroup: CgroupId, hold: u64) -> Result<(), Error> {
        self.holds.insert(cgroup.0, hold, 0).map_err(during("following a cgroup"))
    }

    /// Undoes that, unless the cgroup has passed to another hold.
    pub fn disown(&mut self, cgroup: CgroupId, hold: u64) {
        if self.holds.get(&cgroup.0, 0).is_ok_and(|owner| owner == hold) {
            let _ = self.holds.remove(&cgroup.0);
        }
    }

    /// Forgets what an earlier agent has left, except for these.
    pub fn retain(&mut self, filesystems: &BTreeSet<Filesystem>, cgroups: &BTreeSet<CgroupId>) {
        let keys: BTreeSet<_> = filesystems.iter().copied().map(key).chain([MISSES]).collect();
        crate::retain(&mut self.filesystems, |key| keys.contains(&key));
        crate::retain(&mut self.holds, |id| cgroups.contains(&CgroupId(id)));
    }

    /// Since when the list has been right about a filesystem, as of the last [`Self::count_misses`].
    pub fn right_since(&self, filesystem: Filesystem) -> Option<u64> {
        self.filesystems.get(&key(filesystem), 0).ok()
    }

    /// If a probe has missed a run since the last call, the list is right only from `now` on.
    pub fn count_misses(&mut self, now: u64) -> Result<(), Error> {
        let count: u64 = self.hooks.missed_runs()?.into_iter().sum();
        if count != self.filesystems.get(&MISSES, 0).unwrap_or(0) {
            let followed = Vec::from_iter(self.filesystems.keys().flatten().map(|key| (key, now)));
            for (key, value) in followed.into_iter().chain([(MISSES, count)]) {
                self.filesystems.insert(key, value, 0).map_err(during("noting missed runs"))?;
            }
        }
        Ok(())
    }
}

impl WrittenFiles {
    pub fn read(&self) -> Result<Vec<WrittenFile>, Error> {
        // The key is missing if the file was released between two calls.
        let entries = self.0.iter().filter(|entry| !matches!(entry, Err(MapError::KeyNotFound)));
        let file = |(_, file): (u64, abi::WrittenFile)| file.into();
        entries.map(|entry| entry.map(file).map_err(during("listing open files"))).collect()
    }
}
