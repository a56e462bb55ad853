//! A job's way out: signals, and the kernel's word that it is gone.

use std::collections::BTreeSet;
use std::sync::Arc;

use resource_manager::enforcement::{self, Cpuset};
use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Pages, Partition};
use rustix::process::Signal;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{Event, Job, Jobs, RETRY};
use crate::batch::SWEEP_PERIOD;
use crate::enforce::cpuset;
use crate::explain;
use crate::linux::cgroups::{Cgroup, Tasks};
use crate::linux::process::{Process, comm};
use crate::linux::{self, is_gone, partition};
use crate::util::text;

/// The most pidfds open at once while signalling.
const BATCH: usize = 512;

impl Jobs {
    /// Tells the ledger if a draining job has no task left. Returns whether it may still have one.
    pub(super) fn check(&mut self, ledger: &Ledger, id: HoldId) -> bool {
        self.sweep.remove(id);
        let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get_mut(&id)) else {
            return false;
        };
        let ownerless = job.record.launcher.is_none();
        if hold.is_vacated() || (hold.drain().is_none() && !ownerless) {
            return false;
        }
        // One that never started has run nothing, and is not on its resources.
        if job.record.started {
            // As root it can leave its cgroup. Its pidfd will bring us back here.
            if job.main.as_ref().is_some_and(|main| !main.has_exited()) {
                self.sweep.add(id, SWEEP_PERIOD);
                return true;
            }
            match job
                .watched
                .as_ref()
                .map(|watched| (watched.occupancy.tasks(), watched.has_events()))
            {
                None | Some((Ok(Tasks::None), _)) => {}
                Some((Ok(Tasks::Some), true)) => {
                    self.sweep.add(id, SWEEP_PERIOD);
                    return true;
                }
                Some(_) => {
                    self.retries.add(id, RETRY);
                    return true;
                }
            }
        }
        // An empty cgroup can still own its CPUs, or spoil the next job's partition by naming them.
        let mut cleared = partition::undo(&job.cgroup);
        let has_devices = hold.grant().is_some_and(|grant| !grant.devices.is_empty());
        let is_partition = |hold| enforcement::partition(ledger, hold) != Partition::Member;
        if ledger.node().partitions.supported
            && job.watched.is_some()
            && (has_devices || ledger.unsorted().any(is_partition))
        {
            cleared = cleared.and_then(|()| cpuset::apply(&job.cgroup, &Cpuset::idle(ledger)));
        }
        if let Some(error) = cleared.err().filter(|error| !is_gone(&error.source)) {
            if !std::mem::replace(&mut job.misplaced, true) {
                warn!("job {id} keeps its CPUs: {error}");
            }
            self.retries.add(id, RETRY);
            return false;
        }
        job.pinned = None;
        if hold.grant().is_some_and(|grant| !grant.memory.is_empty()) {
            self.measure_leftover(ledger, Some(hold));
        }
        self.inputs.extend(ownerless.then(|| Input::drain(id, Cause::Exited)));
        self.inputs.push_back(Input::Vacated(id));
        false
    }

    pub(super) fn terminate(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.check(ledger, id);
        let Some(job) = self.jobs.get(&id).filter(|job| occupied && !job.record.terminated) else {
            return;
        };
        let (cgroup, main, engine) = (job.cgroup.clone(), job.main.clone(), self.engine.clone());
        spawn_blocking(move || {
            let is_main = |pid: &u32| main.as_ref().is_some_and(|main| main.pid() == *pid);
            let others = cgroup
                .processes()
                .map(|pids| Vec::from_iter(pids.into_iter().filter(|pid| !is_main(pid))));
            if !others.as_ref().is_ok_and(Vec::is_empty) {
                let named = explain::some_of(&others.unwrap_or_default(), |pid| {
                    format!("pid {pid} ({})", comm(*pid))
                });
                engine.notify((id, Event::LeftBehind(named)));
            }
            // A stopped process acts on SIGTERM only once it goes on.
            match signal_all(&cgroup, main, &[Signal::TERM, Signal::CONT]) {
                Ok(()) => engine.notify((id, Event::Terminated)),
                Err(error) => warn!("{error}"),
            }
        });
    }

    pub(super) fn kill(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.check(ledger, id);
        let Some(job) = self.jobs.get(&id).filter(|_| occupied) else { return };
        let (cgroup, main) = (job.cgroup.clone(), job.main.clone());
        spawn_blocking(move || {
            // The second reaches what has left cgroup v2.
            for error in [cgroup.kill().err(), signal_all(&cgroup, main, &[Signal::KILL]).err()] {
                error.into_iter().filter(|it| !is_gone(&it.source)).for_each(|it| warn!("{it}"));
            }
        });
    }
}

impl Job {
    /// What was killed in a finished job, other than at somebody's order.
    pub(super) fn kills(&self, hold: &Hold) -> Option<String> {
        let kills = if self.record.started { linux::memory::oom_kills(&self.cgroup) } else { 0 };
        let starved = (kills > 0).then(|| {
            let limit = match hold.request.memory.of(Pages::Normal) {
                0 => String::new(),
                bytes => format!("; its --memory is {}", text::size(bytes)),
            };
            format!(
                "the job ran out of memory, and the kernel killed {kills} of its processes{limit}"
            )
        });
        let exited = hold.drain().is_some_and(|drain| drain.cause == Cause::Exited);
        let left = self.left_behind.as_ref().filter(|left| exited && !left.is_empty());
        let left =
            left.map(|left| format!("the job left {left} behind, which had to be terminated"));
        [starved, left].into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
    }
}

/// A pid is signalled only if the cgroup still lists it after its pidfd was opened.
fn signal_all(
    cgroup: &Cgroup,
    main: Option<Arc<Process>>,
    signals: &[Signal],
) -> linux::Result<()> {
    let send = |process: &Process| signals.iter().for_each(|signal| process.signal(*signal));
    // Listed before any signal, so that what a handler starts to clean up is left alone.
    let pids = cgroup.processes();
    let main = main.filter(|main| !main.has_exited() && !main.doubtful);
    main.as_deref().into_iter().for_each(send);
    let others =
        pids?.into_iter().filter(|pid| main.as_ref().is_none_or(|main| main.pid() != *pid));
    for batch in others.collect::<Vec<_>>().chunks(BATCH) {
        let opened: Vec<_> = batch.iter().filter_map(|pid| Process::open(*pid).ok()).collect();
        let listed: BTreeSet<_> = cgroup.processes()?;
        opened.iter().filter(|process| listed.contains(&process.pid())).for_each(send);
    }
    Ok(())
}
