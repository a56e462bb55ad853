//! The kernel's own list of the open files of chosen devices.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use aya::maps::{HashMap, MapData, MapError, RingBuf};

use crate::hooks::{FileHooks, comm};
use crate::object::FILE_PROGRAMS;
use crate::{CgroupId, DeviceNumber, Error, Probes, abi, during};

/// What a missed run of each means.
const MISSES: [Doubt; 2] = [Doubt::MissedClose, Doubt::MissedOpen];

// SAFETY: it is `repr(C)` with no padding, and any bytes are valid for its integers.
unsafe impl aya::Pod for abi::OpenFile {}

/// A reason why the list may be wrong about a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// No scan has yet checked for files that were open before the node was followed.
    Unchecked = 1,
    /// A file was open before the node was followed.
    OpenedBefore = 2,
    /// A file of the node did not fit in the map.
    Overflow = 4,
    /// The kernel skipped the probe for some open, as it does while a preempted run is unfinished.
    MissedOpen = 8,
    /// The kernel skipped the probe for some release, so a file on the list may be closed.
    MissedClose = 16,
}

impl Doubt {
    const ALL: [Self; 5] =
        [Self::Unchecked, Self::OpenedBefore, Self::Overflow, Self::MissedOpen, Self::MissedClose];
}

/// An open file of a followed node, and who opened it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenFile {
    pub node: DeviceNumber,
    /// The opener's pid, which may have passed to another process since.
    pub pid: u32,
    pub comm: String,
    /// The opener's cgroup at the depth of a job's.
    pub job: CgroupId,
    /// When, on `CLOCK_BOOTTIME`.
    pub at: Duration,
}

/// Keeps the list. It attaches nothing until it has a node to follow.
pub struct FileProbe {
    hooks: FileHooks,
    followed: HashMap<MapData, u64, u64>,
    files: HashMap<MapData, u64, abi::OpenFile>,
    /// Each node's doubts, and under 0 and 1 the missed runs of each hook that they account for.
    notes: HashMap<MapData, u64, u64>,
}

/// Reports each final release of a file. Its descriptor is readable when there is one.
pub struct Closes(RingBuf<MapData>);

impl FileProbe {
    /// Takes over the probes that an earlier agent pinned, or loads new ones.
    pub fn load(probes: &mut Probes) -> Result<(Self, Closes), Error> {
        let pins = probes.file_pins.take();
        let probe = Self {
            hooks: FileHooks::load(probes, FILE_PROGRAMS, pins)?,
            followed: probes.take_map("FOLLOWED")?,
            files: probes.take_map("FILES")?,
            notes: probes.take_map("NOTES")?,
        };
        Ok((probe, Closes(probes.take_map("CLOSES")?)))
    }

    /// Whether the list is kept up while no agent runs.
    pub fn is_pinned(&self) -> bool {
        self.hooks.is_pinned()
    }

    pub fn attach(&mut self) -> Result<(), Error> {
        self.hooks.attach()
    }

    /// Starts to list a node's files, with [`Doubt::Unchecked`]. Does nothing if it has started.
    pub fn follow(&mut self, node: DeviceNumber) -> Result<(), Error> {
        self.attach()?;
        if self.followed.get(&node.key(), 0).is_ok() {
            return Ok(());
        }
        // Runs missed so far are nothing to do with this node.
        self.count_misses()?;
        let flagged = self.notes.insert(node.key(), Doubt::Unchecked as u64, 0);
        let followed = flagged.and_then(|()| self.followed.insert(node.key(), 0, 0));
        followed.map_err(during("following a device"))
    }

    pub fn forget(&mut self, node: DeviceNumber) {
        // Each fails only for a node that was not followed.
        let _ = (self.followed.remove(&node.key()), self.notes.remove(&node.key()));
    }

    pub fn nodes(&self) -> Result<Vec<DeviceNumber>, Error> {
        let nodes = self.followed.keys().map(|key| key.map(DeviceNumber::from_key));
        nodes.collect::<Result<_, _>>().map_err(during("listing devices"))
    }

    pub fn files(&self) -> Result<Vec<OpenFile>, Error> {
        let mut files = Vec::new();
        for entry in self.files.iter() {
            let open = match entry {
                // It was released between two calls.
                Err(MapError::KeyNotFound) => continue,
                entry => entry.map_err(during("listing open files"))?.1,
            };
            files.push(OpenFile {
                node: DeviceNumber::from_key(open.node),
                pid: open.pid as u32,
                comm: comm(&open.comm),
                job: CgroupId(open.job),
                at: Duration::from_nanos(open.at),
            });
        }
        Ok(files)
    }

    /// Why the list may be wrong about a followed node, as of the last [`Self::count_misses`].
    pub fn doubts(&self, node: DeviceNumber) -> Result<BTreeSet<Doubt>, Error> {
        let read = |map: &HashMap<_, _, u64>| {
            map.get(&node.key(), 0).map_err(during("reading about a device"))
        };
        let bits = read(&self.notes)? | (read(&self.followed)? * Doubt::Overflow as u64);
        Ok(Doubt::ALL.into_iter().filter(|doubt| bits & *doubt as u64 != 0).collect())
    }

    /// Raises or lifts a doubt about a followed node.
    pub fn set_doubt(&mut self, node: DeviceNumber, doubt: Doubt, on: bool) -> Result<(), Error> {
        let bits = self.notes.get(&node.key(), 0).map_err(during("reading about a device"))?;
        let bits = if on { bits | doubt as u64 } else { bits & !(doubt as u64) };
        self.notes.insert(node.key(), bits, 0).map_err(during("noting a doubt"))
    }

    /// Raises a doubt about every node if a probe has missed a run since the last call.
    pub fn count_misses(&mut self) -> Result<(), Error> {
        for ((count, doubt), key) in self.hooks.missed_runs()?.into_iter().zip(MISSES).zip(0..) {
            if count != self.notes.get(&key, 0).unwrap_or(0) {
                for node in self.nodes()? {
                    self.set_doubt(node, doubt, true)?;
                }
                self.notes.insert(key, count, 0).map_err(during("noting missed runs"))?;
            }
        }
        Ok(())
    }
}

impl Closes {
    /// The nodes that have had a file released since the last call.
    pub fn read(&mut self) -> Vec<DeviceNumber> {
        let mut nodes = Vec::new();
        while let Some(item) = self.0.next() {
            if let Some(key) = item.first_chunk() {
                nodes.push(DeviceNumber::from_key(u64::from_ne_bytes(*key)));
            }
        }
        nodes
    }
}

impl AsFd for Closes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
