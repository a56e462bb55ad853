//! A job's processes that have left its cgroup, as under `systemd-run --scope`. They stay the job's until they exit.
//!
//! The launcher is a subreaper, so they stay its descendants. The probe tells of each move as well, which keeps
//! one known after the launcher's death.

use std::collections::BTreeSet;
use std::sync::Arc;

use resource_manager::HoldId;

use super::{Event, Job, Jobs};
use crate::engine::Handle;
use crate::linux::cgroups::Cgroup;
use crate::linux::family::{children, descendants, lineage};
use crate::linux::process::{Membership, Process};

/// The most that are watched at once for one job. The launcher still has the others, for when these have gone.
const MAX_STRAYS: usize = 64;
/// How often the launcher's children are listed, while each time some have come and gone.
const MAX_ROUNDS: usize = 16;

/// Where a job's processes descend from.
pub(super) struct Family {
    /// Those that are known, and live.
    known: Vec<u32>,
    /// The pids of a launcher that lives, and of its main process.
    launcher: Option<(u32, u32)>,
}

impl Family {
    /// The job's processes that the launcher has inherited.
    fn orphans(&self) -> Vec<u32> {
        let Some((launcher, main)) = self.launcher else { return Vec::new() };
        let mut later = Vec::from_iter(
            children(launcher).into_iter().flatten().skip_while(|pid| *pid != main).skip(1),
        );
        // What is still in the launcher's own cgroup is a helper, or comes of its caller's children.
        let cgroups = |pid| Membership::of(pid).ok().map(|own| own.0);
        later.retain(|pid| cgroups(*pid) != cgroups(launcher));
        later
    }

    fn tops(&self) -> Vec<u32> {
        [self.known.clone(), self.orphans()].concat()
    }

    /// Its processes that are in no job's cgroup under `root`, and are not `listed`. Can block.
    pub fn strays(&self, root: &Cgroup, listed: &BTreeSet<u32>) -> Vec<Arc<Process>> {
        let tops = self.tops();
        let outside =
            descendants(&tops).filter(|pid| !listed.contains(pid) && is_outside(root, *pid));
        let mut opened: Vec<_> =
            outside.filter_map(|pid| Process::open(pid).ok()).map(Arc::new).collect();
        // The pid may have passed to another before it was opened.
        opened.retain(|process| {
            lineage(process.pid()).any(|pid| tops.contains(&pid)) && !process.has_exited()
        });
        opened
    }
}

fn is_outside(root: &Cgroup, pid: u32) -> bool {
    Membership::of(pid).is_ok_and(|own| root.hold_of(&own).is_none())
}

impl Jobs {
    /// Takes a process that was moved for a job's, if it descends from that job.
    pub(super) fn follow_move(&mut self, pid: u32) {
        if self.jobs.values().all(|job| !job.record.started) || !is_outside(&self.root, pid) {
            return;
        }
        let lineage = Vec::from_iter(lineage(pid));
        let launches = |job: &Job, pid| {
            job.launcher_lives && job.record.launcher.is_some_and(|own| own.pid == pid)
        };
        for pair in lineage.windows(2) {
            if let Some((id, job)) = self.jobs.iter_mut().find(|(_, job)| launches(job, pair[1])) {
                if job.record.started && job.family().tops().contains(&pair[0]) {
                    job.add_strays(*id, Process::open(pid).map(Arc::new), &self.engine);
                }
                return;
            }
        }
    }
}

impl Job {
    /// Whether a process of the job is left. Call once its main process has exited and its cgroup is empty.
    pub(super) fn has_strays(&mut self, id: HoldId, engine: &Handle) -> bool {
        let mut seen = BTreeSet::new();
        // One that exits behind the listing passes its children to the launcher.
        for _ in 0..MAX_ROUNDS {
            self.strays.retain(|stray| !stray.has_exited());
            let mut fresh = self.family().orphans();
            fresh.retain(|pid| seen.insert(*pid));
            let opened = fresh.iter().filter_map(|pid| Process::open(*pid).ok());
            self.add_strays(id, opened.map(Arc::new), engine);
            if fresh.is_empty() || !self.strays.is_empty() {
                return !self.strays.is_empty();
            }
        }
        true
    }

    pub(super) fn add_strays(
        &mut self,
        id: HoldId,
        found: impl IntoIterator<Item = Arc<Process>>,
        engine: &Handle,
    ) {
        self.strays.retain(|stray| !stray.has_exited());
        let known = self.family().known;
        let new = found
            .into_iter()
            .filter(|process| !known.contains(&process.pid()) && !process.has_exited());
        for process in new.take(MAX_STRAYS - self.strays.len()) {
            engine.notify_on_exit(process.clone(), (id, Event::StrayExited));
            self.strays.push(process);
        }
    }

    pub(super) fn family(&self) -> Family {
        let processes = self.main.iter().chain(&self.strays);
        let known = processes.filter(|process| !process.is_unverified && !process.has_exited());
        let launcher = self.record.launcher.filter(|_| self.launcher_lives).zip(self.record.main);
        Family {
            known: known.map(|process| process.pid()).collect(),
            launcher: launcher.map(|(launcher, main)| (launcher.pid, main.pid)),
        }
    }
}
