//! Signals a draining job, and confirms with the kernel that its tasks are gone.

use std::collections::BTreeSet;
use std::sync::Arc;

use resource_manager::enforcement::{self, Cpuset};
use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Pages, Partition, Stage};
use rustix::process::Signal;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{Event, Job, Jobs, RETRY};
use crate::batch::RECHECK_PERIOD;
use crate::enforce::cpuset;
use crate::explain;
use crate::linux::cgroups::{Cgroup, Tasks};
use crate::linux::process::{Process, comm, exit_status};
use crate::linux::{self, partition, unless_gone};
use crate::util::text;

/// The most pidfds open at once while signalling.
const BATCH: usize = 512;

impl Jobs {
    /// Tells the ledger if a draining job has no task left. Returns whether it may still have one.
    pub(super) fn check(&mut self, ledger: &Ledger, id: HoldId) -> bool {
        self.deferred.rechecks.remove(id);
        let Some((hold, job)) = ledger.hold(id).zip(self.jobs.get_mut(&id)) else { return false };
        let ownerless = job.record.launcher.is_none();
        if hold.is_vacated() || (hold.drain().is_none() && !ownerless) {
            return false;
        }
        // One that never started has run nothing, and is not on its resources.
        if job.record.started {
            // As root its main process can leave the cgroup. Its exit then causes another check.
            let (has_events, tasks) = match &job.watched {
                _ if job.live_main().is_some() => (true, Ok(Tasks::Some)),
                Some(watched) => {
                    // Before the read, or an exit between the two would wake nobody.
                    watched.listen();
                    (watched.has_events(), watched.occupancy.tasks())
                }
                None => (false, Ok(Tasks::None)),
            };
            if has_events && matches!(tasks, Ok(Tasks::Some)) {
                self.deferred.rechecks.add(id, RECHECK_PERIOD);
                return true;
            } else if !matches!(tasks, Ok(Tasks::None)) {
                self.deferred.retries.add(id, RETRY);
                return true;
            } else if job.has_strays(id, &self.engine) {
                self.deferred.rechecks.add(id, RECHECK_PERIOD);
                return true;
            }
        }
        // An empty cgroup can still own its CPUs, or spoil the next job's partition by naming them.
        let mut cleared = partition::undo(&job.cgroup);
        let is_partition = |hold| enforcement::partition(ledger, hold) != Partition::Member;
        if ledger.node().partitions.supported
            && job.watched.is_some()
            && (!hold.devices().is_empty() || ledger.unsorted().any(is_partition))
        {
            cleared = cleared.and_then(|()| cpuset::apply(&job.cgroup, &Cpuset::idle(ledger)));
        }
        if let Err(error) = unless_gone(cleared) {
            if !std::mem::replace(&mut job.misplaced, true) {
                warn!("job {id} keeps its CPUs: {error}");
            }
            self.deferred.retries.add(id, RETRY);
            return false;
        }
        (job.pinned, job.record.vacated) = (None, Some(linux::now()));
        self.inputs.extend(job.exit(hold));
        if hold.grant().is_some_and(|grant| !grant.memory.is_empty()) {
            self.measure_leftover(ledger, Some(hold));
        }
        if ownerless {
            self.inputs.push_back(Input::drain(id, Cause::Exited));
        }
        self.inputs.push_back(Input::Vacated(id));
        false
    }

    pub(super) fn terminate(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.check(ledger, id);
        let job = self.jobs.get(&id).filter(|job| occupied && !job.record.terminated);
        let Some(job) = job else { return };
        let (cgroup, main, engine) = (job.cgroup.clone(), job.main.clone(), self.engine.clone());
        let (root, family) = (self.root.clone(), job.family());
        spawn_blocking(move || {
            let listed = cgroup.processes();
            let mut strays = family.strays(&root, listed.as_ref().unwrap_or(&BTreeSet::new()));
            strays.retain(|stray| main.as_ref().is_none_or(|main| main.pid() != stray.pid()));
            engine.notify((id, Event::Strays(strays.clone())));
            let all = listed.map(|pids| {
                pids.into_iter().chain(strays.iter().map(|stray| stray.pid())).collect()
            });
            let others = all.map(|pids| without(pids, main.as_deref()));
            if !others.as_ref().is_ok_and(Vec::is_empty) {
                let name = |pid: &u32| format!("pid {pid} ({})", comm(*pid));
                let named = explain::some_of(&others.unwrap_or_default(), name);
                engine.notify((id, Event::LeftBehind(named)));
            }
            // A stopped process acts on SIGTERM only once it goes on.
            match signal_all(&cgroup, main.as_deref(), &strays, &[Signal::TERM, Signal::CONT]) {
                Ok(()) => engine.notify((id, Event::Terminated)),
                Err(error) => warn!("{error}"),
            }
        });
    }

    pub(super) fn kill(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.check(ledger, id);
        let (true, Some(job)) = (occupied, self.jobs.get(&id)) else { return };
        let (cgroup, main) = (job.cgroup.clone(), job.main.clone());
        let (root, family) = (self.root.clone(), job.family());
        spawn_blocking(move || {
            let strays = family.strays(&root, &BTreeSet::new());
            // The signals reach a process that has left the v2 cgroup.
            for killed in
                [cgroup.kill(), signal_all(&cgroup, main.as_deref(), &strays, &[Signal::KILL])]
            {
                unless_gone(killed).unwrap_or_else(|error| warn!("{error}"));
            }
        });
    }
}

impl Job {
    /// How its main process has ended, if that is news. Its launcher reaps it only after the release.
    pub(super) fn exit(&self, hold: &Hold) -> Option<Input> {
        let main = self.record.main.filter(|_| self.record.started && hold.exit.is_none())?;
        Some(Input::Exited(hold.id, exit_status(main)?))
    }

    /// What was killed in a finished job, other than at somebody's order.
    pub(super) fn kills(&self, hold: &Hold, oom_kills: u64) -> Option<String> {
        let mut all = Vec::new();
        if oom_kills > 0 {
            let limit = match hold.request.memory.of(Pages::Normal) {
                0 => String::new(),
                bytes => format!("; its --memory is {}", text::size(bytes)),
            };
            let killed = format!("the kernel killed {oom_kills} of its processes");
            all.push(format!("the job ran out of memory, and {killed}{limit}"));
        }
        let exited = hold.drain().is_some_and(|drain| drain.cause == Cause::Exited);
        if let Some(left) = self.left_behind.as_ref().filter(|left| exited && !left.is_empty()) {
            all.push(format!("the job left {left} behind, which had to be terminated"));
        }
        (!all.is_empty()).then(|| all.join("; "))
    }
}

/// Whether its grace period is over.
pub(super) fn is_killed(hold: &Hold) -> bool {
    hold.drain().is_some_and(|drain| !matches!(drain.stage, Stage::Terminating { .. }))
}

fn without(pids: BTreeSet<u32>, main: Option<&Process>) -> Vec<u32> {
    pids.into_iter().filter(|pid| main.is_none_or(|main| main.pid() != *pid)).collect()
}

/// A pid is signalled only if the cgroup still lists it after its pidfd was opened.
fn signal_all(
    cgroup: &Cgroup,
    main: Option<&Process>,
    strays: &[Arc<Process>],
    signals: &[Signal],
) -> linux::Result<()> {
    let send = |process: &Process| signals.iter().for_each(|signal| process.signal(*signal));
    // Listed before any signal, so that what a handler starts to clean up is left alone.
    let pids = cgroup.processes();
    let main = main.filter(|main| !main.has_exited() && !main.is_unverified);
    main.into_iter().chain(strays.iter().map(Arc::as_ref)).for_each(send);
    for batch in without(pids?, main).chunks(BATCH) {
        let opened: Vec<_> = batch.iter().filter_map(|pid| Process::open(*pid).ok()).collect();
        let listed = cgroup.processes()?;
        opened.iter().filter(|process| listed.contains(&process.pid())).for_each(send);
    }
    Ok(())
}
