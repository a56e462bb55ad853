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
use crate::linux::process::{Membership, Process, comm};

/// The most that are watched at once for one job. The launcher still has the others, for when these have gone.
const MAX_STRAYS: usize = 64;
/// How often the launcher's children are listed, while each time some have come and gone.
const MAX_ROUNDS: usize = 16;

impl Jobs {
    /// Takes a process that was moved for a job's, if it descends from that job.
    pub(super) fn follow_move(&mut self, pid: u32) {
        if self.jobs.values().all(|job| !job.record.started) {
            return;
        }
        let lineage = Vec::from_iter(lineage(pid));
        let launches = |job: &Job, pid| {
            job.launcher_lives && job.record.launcher.is_some_and(|own| own.pid == pid)
        };
        for pair in lineage.windows(2) {
            if let Some((id, job)) = self.jobs.iter_mut().find(|(_, job)| launches(job, pair[1])) {
                if job.record.started && job.tops().contains(&pair[0]) {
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
            let mut fresh = self.orphans();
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
        for process in found {
            let is_known = self
                .live_main()
                .into_iter()
                .chain(self.strays.iter().map(Arc::as_ref))
                .any(|known| known.pid() == process.pid());
            if self.strays.len() == MAX_STRAYS {
                break;
            } else if !is_known && !process.has_exited() {
                engine.notify_on_exit(process.clone(), (id, Event::StrayExited));
                self.strays.push(process);
            }
        }
    }

    /// The processes from which all of the job's descend.
    pub(super) fn tops(&self) -> Vec<u32> {
        let known = self
            .live_main()
            .filter(|main| !main.is_unverified)
            .into_iter()
            .chain(self.strays.iter().map(Arc::as_ref));
        known
            .filter(|process| !process.has_exited())
            .map(Process::pid)
            .chain(self.orphans())
            .collect()
    }

    /// The job's processes that the launcher has inherited. Its children from before the job are its caller's.
    fn orphans(&self) -> Vec<u32> {
        let (true, Some(launcher), Some(main)) =
            (self.launcher_lives, self.record.launcher, self.record.main)
        else {
            return Vec::new();
        };
        let later =
            children(launcher.pid).into_iter().flatten().skip_while(|pid| *pid != main.pid).skip(1);
        // Its own helpers have its name.
        later.filter(|pid| comm(*pid) != comm(launcher.pid)).collect()
    }
}

/// The descendants of `tops` that are in no job's cgroup under `root`, and are not `listed`. Can block.
pub(super) fn find(root: &Cgroup, tops: &[u32], listed: &BTreeSet<u32>) -> Vec<Arc<Process>> {
    let is_outside = |pid: &u32| Membership::of(*pid).is_ok_and(|own| root.hold_of(&own).is_none());
    let outside = descendants(tops).filter(|pid| !listed.contains(pid)).filter(is_outside);
    let mut opened: Vec<_> =
        outside.filter_map(|pid| Process::open(pid).ok()).map(Arc::new).collect();
    // The pid may have passed to another before it was opened.
    opened.retain(|process| {
        lineage(process.pid()).any(|pid| tops.contains(&pid)) && !process.has_exited()
    });
    opened
}
