//! Lists the node's processes: through the kernel's iterators where those load, and else from procfs.

use std::collections::BTreeSet;
use std::io;

use fnv::FnvHashSet;
use holdover_ebpf::{NodeUse, Process, TaskIterators, WrittenFile};
use procfs::{Current, CurrentSI, KernelStats, LoadAverage};

use super::stalls::Position;
use super::{During, Result, numbered};

/// A process can fork and exit behind a listing, so they may have to be repeated.
const MAX_ROUNDS: usize = 16;

#[derive(Clone, Copy)]
pub struct Listed {
    pub pid: u32,
    /// What only the iterators tell.
    pub details: Option<Process>,
}

impl Listed {
    /// With the iterators, this tells it from a later process that has its pid.
    pub fn identity(&self) -> (u32, Option<u64>) {
        (self.pid, self.details.map(|process| process.born))
    }
}

pub struct Listing(Option<TaskIterators>);

/// Whether the listings have come to every process.
#[must_use]
pub enum Coverage {
    Whole,
    /// New ones were still appearing. Each that was left out got its pid later than this one.
    Outrun {
        last_pid: u32,
    },
}

impl Listing {
    pub fn new(iterators: Option<TaskIterators>) -> Self {
        Self(iterators)
    }

    /// Shows all processes but the agent, and does so again until none can be missing: nothing has forked meanwhile,
    /// or there is no new one among them.
    pub fn repeat(&self, mut round: impl FnMut(&[Listed]) -> Result<()>) -> Result<Coverage> {
        let (last_pid, own, mut seen) = (last_pid()?, std::process::id(), FnvHashSet::default());
        let (mut before, forks) = (last_pid, forks()?);
        for _ in 0..MAX_ROUNDS {
            let mut listed = self.list().during("list", "/proc")?;
            listed.retain(|process| process.pid != own);
            round(&listed)?;
            let (after, known) = (self::last_pid()?, seen.len());
            // The pid first: the count costs more, the more CPUs there are.
            if after == last_pid && self::forks()? == forks {
                return Ok(Coverage::Whole);
            }
            seen.extend(listed.iter().map(Listed::identity));
            let has_wrapped = after < std::mem::replace(&mut before, after);
            if seen.len() == known && !has_wrapped {
                return Ok(Coverage::Whole);
            }
        }
        Ok(Coverage::Outrun { last_pid })
    }

    /// Visits each process but the agent once, those that start meanwhile too.
    pub fn visit_all(&self, mut visit: impl FnMut(Listed)) -> Result<Coverage> {
        let mut seen = FnvHashSet::default();
        self.repeat(|listed| {
            listed.iter().filter(|one| seen.insert(one.identity())).for_each(|one| visit(*one));
            Ok(())
        })
    }

    /// Every use of a device, as the kernel lists them. Can block.
    pub fn node_uses(&self, skip: &BTreeSet<u32>, at: &Position) -> Result<Option<Vec<NodeUse>>> {
        self.walk(skip, at, |iterators| iterators.node_uses(|| at.step()))
    }

    /// The same for files that are open for writing.
    pub fn written(&self, skip: &BTreeSet<u32>, at: &Position) -> Result<Option<Vec<WrittenFile>>> {
        self.walk(skip, at, |iterators| iterators.written_files(|| at.step()))
    }

    /// `None` without the iterators, or if a process must be skipped, which the kernel's walk cannot do.
    fn walk<T>(
        &self,
        skip: &BTreeSet<u32>,
        position: &Position,
        walk: impl FnOnce(&TaskIterators) -> std::result::Result<T, holdover_ebpf::Error>,
    ) -> Result<Option<T>> {
        let Some(iterators) = self.0.as_ref().filter(|_| skip.is_empty()) else { return Ok(None) };
        // If it hangs, that is put down to the agent, and the next scan finds the process through procfs.
        position.enter(std::process::id());
        walk(iterators).map(Some).map_err(io::Error::other).during("list the files in", "/proc")
    }

    fn list(&self) -> io::Result<Vec<Listed>> {
        let Some(iterators) = &self.0 else {
            let bare = |pid| Listed { pid, details: None };
            return Ok(numbered("/proc")?.into_iter().map(bare).collect());
        };
        let listed = |process: Process| Listed { pid: process.pid, details: Some(process) };
        Ok(iterators.processes().map_err(io::Error::other)?.into_iter().map(listed).collect())
    }
}

/// Until then a new process has a higher pid than a parent that is new too, so a walk by rising pid comes to it.
pub fn has_wrapped(since: u32) -> Result<bool> {
    Ok(last_pid()? < since)
}

/// The pid that the kernel gave out last.
fn last_pid() -> Result<u32> {
    Ok(LoadAverage::current().map_err(io::Error::other).during("read", "/proc/loadavg")?.latest_pid)
}

/// How many tasks the kernel has started. Each counts from when it can be listed, whereas its pid is taken earlier.
fn forks() -> Result<u64> {
    Ok(KernelStats::current().map_err(io::Error::other).during("read", "/proc/stat")?.processes)
}
