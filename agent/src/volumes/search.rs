//! One search for a volume's writers: whose files count, and who is excused. Every method can block.
//!
//! The probes say who opened each file, and procfs says where the file lies and who has it now.
//! Procfs alone cannot tell that an older process has been sent a file.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use fnv::FnvHashSet;
use holdover_ebpf::WrittenFile;
use resource_manager::{Extent, FileWriter, KeptVolume, VolumeUse};

use super::pipelines::{self, slurm_job};
use crate::devices::{ScanContext, Users};
use crate::linux::family::lineage;
use crate::linux::listing::{Coverage, Listed, has_wrapped};
use crate::linux::process::{Membership, born_since, comm};
use crate::linux::stalls::Position;
use crate::linux::written::{Place, Written, files_of};
use crate::linux::{self, During, numbered};

pub struct Search<'a> {
    users: &'a Users,
    context: &'a ScanContext,
    /// Processes on which an earlier search still hangs. Only their descriptors are read.
    hung: &'a BTreeSet<u32>,
    position: &'a Position,
    files: HashMap<u32, Rc<[Written]>>,
    /// The processes, and the Slurm jobs, that wait for any command of holdover's.
    waiting: OnceCell<(BTreeSet<u32>, BTreeSet<PathBuf>)>,
}

/// What procfs shows of a file on the probes' list. A later kind says more than an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shown {
    Nowhere,
    OutsideVolume,
    /// This process has it.
    InVolume(u32),
}

impl<'a> Search<'a> {
    pub fn new(
        users: &'a Users,
        context: &'a ScanContext,
        hung: &'a BTreeSet<u32>,
        position: &'a Position,
    ) -> Self {
        Self { users, context, hung, position, files: HashMap::new(), waiting: OnceCell::new() }
    }

    /// `listed` is the probes' list. If that is trusted, only the processes on it are looked at.
    pub fn writers(
        &mut self,
        kept: &KeptVolume,
        listed: &[WrittenFile],
        is_trusted: bool,
    ) -> Option<VolumeUse> {
        let mut search = || -> linux::Result<_> {
            let mut writers = BTreeSet::new();
            for file in listed {
                // After a missed release, a file that no process shows may be closed.
                writers.extend(
                    self.writer_of(kept, file)?.filter(|writer| is_trusted || !writer.unseen),
                );
            }
            if !is_trusted && !kept.is_shared {
                writers.extend(self.young_writers(kept)?);
            }
            Ok(writers)
        };
        match search() {
            Ok(writers) if writers.is_empty() => None,
            Ok(writers) => Some(VolumeUse::Written(writers.into_iter().collect())),
            Err(error) => Some(VolumeUse::Unknown(error.to_string())),
        }
    }

    /// Without the probes.
    fn young_writers(&mut self, kept: &KeptVolume) -> linux::Result<Vec<FileWriter>> {
        let (mut writers, mut visited) = (Vec::new(), FnvHashSet::default());
        let coverage = self.users.listing.visit_all(|Listed { pid, details }| {
            visited.insert(pid);
            let may_be_young = details.is_none_or(|process| process.born >= kept.granted.0);
            if may_be_young
                && !self.context.waiters.contains(&pid)
                && self.is_young_writer(kept, pid)
            {
                writers.push(seen(pid));
            }
        })?;
        match coverage {
            Coverage::Outrun { last_pid } if writers.is_empty() => {
                self.unvisited_writers(kept, &visited, last_pid)
            }
            _ => Ok(writers),
        }
    }

    /// A writer that keeps forking and exiting is gone at each visit. Its file is one that no visited process has.
    fn unvisited_writers(
        &self,
        kept: &KeptVolume,
        visited: &FnvHashSet<u32>,
        last_pid: u32,
    ) -> linux::Result<Vec<FileWriter>> {
        let Some(mut files) = self.users.listing.written(self.hung, self.position)? else {
            return Ok(Vec::new());
        };
        if has_wrapped(last_pid)? {
            return Err(io::Error::other("the pids wrapped around")).during("list", "/proc");
        }
        files.retain(|file| may_be_in(kept, file));
        let judged = files.iter().filter(|file| visited.contains(&file.pid));
        let judged = HashSet::<_>::from_iter(judged.map(|file| (file.filesystem, file.inode)));
        let others = files.iter().filter(|file| !judged.contains(&(file.filesystem, file.inode)));
        let pids = others.map(|file| file.pid).filter(|pid| !self.is_excused(*pid));
        Ok(pids.map(seen).collect())
    }

    /// Who keeps the volume through a file on the probes' list, if that file does.
    fn writer_of(
        &mut self,
        kept: &KeptVolume,
        file: &WrittenFile,
    ) -> linux::Result<Option<FileWriter>> {
        let is_holders = file.hold == Some(kept.hold.0);
        let is_young = !kept.is_shared && file.born >= kept.granted.0;
        if !may_be_in(kept, file) || !(is_holders || is_young && !self.is_allowed(file.pid)) {
            return Ok(None);
        }
        let mut shown = self.look(kept, file, file.pid);
        if shown == Shown::Nowhere {
            // If it is outrun, the file stays unplaced, and so counts.
            let _ = self.users.listing.visit_all(|process| {
                shown = shown.max(self.look(kept, file, process.pid));
            })?;
        }
        let writer = match shown {
            Shown::OutsideVolume => return Ok(None),
            Shown::InVolume(pid) => seen(pid),
            Shown::Nowhere => FileWriter { pid: file.pid, comm: file.comm.clone(), unseen: true },
        };
        // What the holder opened is a leak, whoever has it now.
        let is_excused =
            !is_holders && [file.pid, writer.pid].into_iter().any(|pid| self.is_excused(pid));
        Ok((!is_excused).then_some(writer))
    }

    fn look(&mut self, kept: &KeptVolume, file: &WrittenFile, pid: u32) -> Shown {
        let shown = |own: &Written| match &own.place {
            _ if own.inode != file.inode => Shown::Nowhere,
            Place::At(at) if at.filesystem != file.filesystem => Shown::Nowhere,
            Place::At(_) if own.is_in(&kept.volume) => Shown::InVolume(pid),
            Place::Unknown => Shown::InVolume(pid),
            Place::At(_) | Place::Unlinked => Shown::OutsideVolume,
        };
        self.files(pid).iter().map(shown).max().unwrap_or(Shown::Nowhere)
    }

    /// By procfs alone. A file that a process shares with its parent counts as the parent's.
    fn is_young_writer(&mut self, kept: &KeptVolume, pid: u32) -> bool {
        if !self.is_young(kept, pid) || self.is_allowed(pid) {
            return false;
        }
        self.files(pid).iter().filter(|file| file.is_in(&kept.volume)).any(|file| {
            let opener = lineage(pid).take_while(|pid| self.files(*pid).contains(file)).last();
            opener.is_some_and(|opener| self.is_young(kept, opener) && !self.is_excused(opener))
        })
    }

    fn is_young(&self, kept: &KeptVolume, pid: u32) -> bool {
        self.position.enter(pid);
        self.hung.contains(&pid) || born_since(pid, kept.granted)
    }

    fn is_excused(&self, pid: u32) -> bool {
        self.is_allowed(pid) || self.waits_for_holdover(pid)
    }

    /// Whether it is the agent, is on the allow-list, or belongs to a waiter or to a pod, which holds its own volumes.
    fn is_allowed(&self, pid: u32) -> bool {
        self.position.enter(pid);
        let is_excused = |id| self.context.waiting.contains(&id) || self.context.pods.contains(&id);
        pid == std::process::id()
            || self.users.hold_of(pid, self.context).is_some_and(is_excused)
            || (!self.hung.contains(&pid)
                && self.users.allow.get().has(pid, Membership::of(pid).ok().as_ref()))
    }

    fn waits_for_holdover(&self, pid: u32) -> bool {
        self.position.enter(0);
        // The usual pipeline has two stages, and needs no look at the node's other processes.
        let launchers = self.context.launchers.keys().copied().collect();
        if pipelines::around(&launchers, [pid].into_iter()).contains(&pid) {
            return true;
        }
        let (processes, jobs) = self.waiting.get_or_init(|| {
            let all = numbered("/proc").unwrap_or_default();
            let commands = all.iter().copied().filter(|pid| comm(*pid) == env!("CARGO_PKG_NAME"));
            let commands =
                commands.chain(launchers).filter(|pid| *pid != std::process::id()).collect();
            let processes = pipelines::around(&commands, all.into_iter());
            (processes, commands.into_iter().filter_map(slurm_job).collect())
        });
        processes.contains(&pid) || slurm_job(pid).is_some_and(|job| jobs.contains(&job))
    }

    fn files(&mut self, pid: u32) -> Rc<[Written]> {
        self.position.enter(pid);
        let read = || files_of(pid, !self.hung.contains(&pid), self.position).into();
        self.files.entry(pid).or_insert_with(read).clone()
    }
}

fn may_be_in(kept: &KeptVolume, file: &WrittenFile) -> bool {
    let may_have = |tree: &Extent| tree.filesystem == file.filesystem && file.may_be_in(&tree.root);
    kept.volume.extents.iter().any(may_have)
}

fn seen(pid: u32) -> FileWriter {
    FileWriter { pid, comm: comm(pid), unseen: false }
}
