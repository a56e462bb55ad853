//! Lists the node's processes: through the kernel's iterators where those load, and else from procfs.

use std::collections::HashSet;
use std::io;

use holdover_ebpf::{NodeUse, Process, TaskIterators};
use procfs::{Current, LoadAverage};

use super::{During, Result, numbered};

/// A process can fork and exit behind a listing, so they are repeated until one has nothing new.
const MAX_ROUNDS: usize = 16;

#[derive(Clone, Copy)]
pub struct Listed {
    pub pid: u32,
    /// What only the iterators tell.
    pub details: Option<Process>,
}

pub struct Listing(Option<TaskIterators>);

/// Whether [`Listing::visit_all`] has come to every process.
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

    /// Visits each process but the agent once, those that start meanwhile too.
    pub fn visit_all(&self, mut visit: impl FnMut(Listed) -> Result<()>) -> Result<Coverage> {
        let (last_pid, mut seen) = (last_pid()?, HashSet::from([std::process::id()]));
        for _ in 0..MAX_ROUNDS {
            let mut fresh = self.list().during("list", "/proc")?;
            fresh.retain(|process| seen.insert(process.pid));
            if fresh.is_empty() {
                return Ok(Coverage::Whole);
            }
            fresh.into_iter().try_for_each(&mut visit)?;
        }
        Ok(Coverage::Outrun { last_pid })
    }

    /// The uses of devices by all processes that are younger than pid `since`, however fast they fork. Can block.
    ///
    /// A child has a higher pid than its parent, so a walk by rising pid comes to it. `None` if the pids have wrapped
    /// around, or there are no iterators.
    pub fn node_uses(&self, since: u32, on_progress: impl Fn()) -> Result<Option<Vec<NodeUse>>> {
        let Some(iterators) = &self.0 else { return Ok(None) };
        let uses = iterators.node_uses(on_progress).map_err(io::Error::other);
        let uses = uses.during("list the open devices in", "/proc")?;
        Ok((last_pid()? >= since).then_some(uses))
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

/// The pid that the kernel gave out last.
fn last_pid() -> Result<u32> {
    Ok(LoadAverage::current().map_err(io::Error::other).during("read", "/proc/loadavg")?.latest_pid)
}
