//! One search for a volume's writers: whose files count, and who is excused. Every method can block.
//!
//! The probes say who opened each file, and procfs says where the file lies and who has it now.
//! Procfs alone cannot tell that an older process has been sent a file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use holdover_ebpf::WrittenFile;
use resource_manager::{FileWriter, KeptVolume, VolumeUse};

use crate::devices::{ScanContext, Users};
use crate::linux::family::{descendants, lineage};
use crate::linux::openers::{MAX_ROUNDS, numbered};
use crate::linux::process::{Membership, born_since, comm};
use crate::linux::stalls::Position;
use crate::linux::written::{Place, Written, files_of, is_piped};
use crate::linux::{self, During};

pub struct Search<'a> {
    users: &'a Users,
    context: &'a ScanContext,
    /// Processes on which an earlier search still hangs. Only their descriptors are read.
    hung: &'a BTreeSet<u32>,
    position: &'a Position,
    files: HashMap<u32, Rc<[Written]>>,
}

impl<'a> Search<'a> {
    pub fn new(
        users: &'a Users,
        context: &'a ScanContext,
        hung: &'a BTreeSet<u32>,
        position: &'a Position,
    ) -> Self {
        Self { users, context, hung, position, files: HashMap::new() }
    }

    /// `listed` is the probes' list. If that is whole, only the processes on it are looked at.
    pub fn writers(
        &mut self,
        kept: &KeptVolume,
        listed: &[WrittenFile],
        is_whole: bool,
    ) -> Option<VolumeUse> {
        let mut search = || -> linux::Result<_> {
            let mut writers = BTreeSet::new();
            for file in listed {
                // After a missed release, a file that no process shows may be closed.
                writers.extend(
                    self.writer_of(kept, file)?.filter(|writer| is_whole || !writer.unseen),
                );
            }
            if !is_whole && !kept.is_shared {
                self.each_process(|search, pid| {
                    writers.extend(search.is_young_writer(kept, pid).then(|| seen(pid)));
                    false
                })?;
            }
            Ok(writers)
        };
        match search() {
            Ok(writers) if writers.is_empty() => None,
            Ok(writers) => Some(VolumeUse::Written(writers.into_iter().collect())),
            Err(error) => Some(VolumeUse::Unknown(error.to_string())),
        }
    }

    /// Who keeps the volume through a file on the probes' list, if that file does.
    fn writer_of(
        &mut self,
        kept: &KeptVolume,
        file: &WrittenFile,
    ) -> linux::Result<Option<FileWriter>> {
        let is_holders = file.hold == Some(kept.hold.0);
        let is_young = !kept.is_shared && file.born >= kept.started.0;
        let is_near = kept.volume.extents.iter().any(|tree| tree.filesystem == file.filesystem);
        if !is_near || !(is_holders || is_young && !self.is_allowed(file.pid)) {
            return Ok(None);
        }
        let (mut is_shown, mut writer) = (false, None);
        let mut look = |search: &mut Self, pid| {
            let files = search.files(pid);
            let is_it = |own: &&Written| {
                own.inode == file.inode
                    && !matches!(&own.place, Place::At(at) if at.filesystem != file.filesystem)
            };
            let counts = |own: &Written| {
                own.is_in(&kept.volume) || (is_holders && own.place == Place::Unknown)
            };
            is_shown |= files.iter().any(|own| is_it(&own));
            writer = files.iter().filter(is_it).any(counts).then_some(pid);
            is_shown
        };
        if !look(self, file.pid) {
            self.each_process(look)?;
        }
        Ok(match writer {
            // What the holder opened is a leak, whoever has it now.
            Some(pid) if is_holders => Some(seen(pid)),
            Some(pid) => {
                let is_excused = [file.pid, pid].into_iter().any(|pid| self.is_excused(kept, pid));
                (!is_excused).then(|| seen(pid))
            }
            None => (is_holders && !is_shown).then(|| FileWriter {
                pid: file.pid,
                comm: file.comm.clone(),
                unseen: true,
            }),
        })
    }

    /// By procfs alone. A file that a process shares with its parent counts as the parent's.
    fn is_young_writer(&mut self, kept: &KeptVolume, pid: u32) -> bool {
        if !self.is_young(kept, pid) || self.is_allowed(pid) {
            return false;
        }
        self.files(pid).iter().filter(|file| file.is_in(&kept.volume)).any(|file| {
            let opener = lineage(pid).take_while(|pid| self.files(*pid).contains(file)).last();
            opener
                .is_some_and(|opener| self.is_young(kept, opener) && !self.is_excused(kept, opener))
        })
    }

    fn is_young(&self, kept: &KeptVolume, pid: u32) -> bool {
        self.position.enter(pid);
        self.hung.contains(&pid) || born_since(pid, kept.started)
    }

    fn is_excused(&self, kept: &KeptVolume, pid: u32) -> bool {
        self.is_allowed(pid) || self.waits_for_holdover(kept, pid)
    }

    /// Whether it is the agent, is on the allow-list, or belongs to a live pod or a waiter.
    fn is_allowed(&self, pid: u32) -> bool {
        self.position.enter(pid);
        pid == std::process::id()
            || self.users.hold_of(pid, self.context).is_some_and(|id| self.context.is_excused(id))
            || (!self.hung.contains(&pid)
                && self.users.allow.get().has(pid, Membership::of(pid).ok().as_ref()))
    }

    /// Whether it is a command of holdover's, has started one, or is in a pipeline with one. It would end
    /// only after that command, which may be waiting for the volume.
    fn waits_for_holdover(&self, kept: &KeptVolume, pid: u32) -> bool {
        let is_ours = |pid: u32| {
            self.context.launchers.contains_key(&pid) || comm(pid) == env!("CARGO_PKG_NAME")
        };
        let lineage = Vec::from_iter(lineage(pid));
        let young = lineage.windows(2).take_while(|pair| self.is_young(kept, pair[0]));
        let shell = young.filter(|pair| is_piped(pair[0])).last().map(|pair| pair[1]);
        descendants(&[shell.unwrap_or(pid)]).inspect(|_| self.position.step()).any(is_ours)
    }

    fn files(&mut self, pid: u32) -> Rc<[Written]> {
        self.position.enter(pid);
        let read = || files_of(pid, !self.hung.contains(&pid), self.position).into();
        self.files.entry(pid).or_insert_with(read).clone()
    }

    /// Until `is_done` says so. A writer can fork and exit behind the search, so new processes are looked at too.
    fn each_process(
        &mut self,
        mut is_done: impl FnMut(&mut Self, u32) -> bool,
    ) -> linux::Result<()> {
        let mut seen = HashSet::new();
        for _ in 0..MAX_ROUNDS {
            let mut fresh = numbered("/proc").during("list", "/proc")?;
            fresh.retain(|pid| seen.insert(*pid));
            if fresh.is_empty() || fresh.into_iter().any(|pid| is_done(self, pid)) {
                break;
            }
        }
        Ok(())
    }
}

fn seen(pid: u32) -> FileWriter {
    FileWriter { pid, comm: comm(pid), unseen: false }
}
