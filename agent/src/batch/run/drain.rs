//! A job's way out: signals, the kernel's word that it is gone, and the removal of its cgroup.

use std::collections::BTreeSet;
use std::sync::Arc;

use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Pages};
use rustix::process::Signal;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{info, warn};

use super::{Event, Job, Jobs, cpus};
use crate::enforce::limits;
use crate::explain;
use crate::linux::cgroups::{Cgroup, Tasks};
use crate::linux::partition::{self, Partition};
use crate::linux::process::{Process, comm};
use crate::linux::{self, is_gone};
use crate::util::text;

/// The most pidfds open at once while signalling.
const BATCH: usize = 512;

impl Jobs {
    /// Tells the ledger if a draining job has no task left. Returns whether it may still have one.
    pub(super) fn look(&mut self, ledger: &Ledger, id: HoldId) -> bool {
        self.awaited.remove(id);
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
                self.awaited.add(id);
                return true;
            }
            match job.occupancy.as_ref().map(|occupancy| occupancy.tasks()) {
                None | Some(Ok(Tasks::None)) => {}
                Some(Ok(Tasks::Some)) if self.watch.is_watching(id) => {
                    self.awaited.add(id);
                    return true;
                }
                Some(Ok(Tasks::Some | Tasks::Strayed) | Err(_)) => {
                    self.doubt(id);
                    return true;
                }
            }
        }
        // An empty cgroup can still own its CPUs, or spoil the next job's partition by naming them.
        let mut cleared = partition::undo(&job.cgroup);
        let is_partition = |hold: &Hold| {
            self.partitioning.resolve(hold.request.policy.partition).0 != Partition::None
        };
        let lasts =
            self.partitioning.supported && hold.grant().is_some_and(|it| !it.devices.is_empty());
        let spoils = || self.partitioning.supported && ledger.unsorted().any(is_partition);
        if (lasts || spoils()) && job.occupancy.is_some() {
            cleared = cleared.and_then(|()| job.cgroup.confine(&cpus::parking(ledger)));
        }
        if let Some(error) = cleared.err().filter(|error| !is_gone(&error.source)) {
            if !std::mem::replace(&mut job.misplaced, true) {
                warn!("job {id} keeps its CPUs: {error}");
            }
            self.doubt(id);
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

    pub(super) fn sweep(&mut self, ledger: &Ledger, told: &[HoldId]) {
        let awaited = self.awaited.take();
        for id in awaited.union(&told.iter().copied().collect()) {
            if !self.look(ledger, *id) && !told.contains(id) && self.watch.uses_probe() {
                warn!("job {id} was found gone before any event had told of it");
            }
        }
    }

    pub(super) fn terminate(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.look(ledger, id);
        let Some(job) = self.jobs.get(&id).filter(|job| occupied && !job.record.terminated) else {
            return;
        };
        let (cgroup, main, events) = (job.cgroup.clone(), job.main.clone(), self.events.0.clone());
        spawn_blocking(move || {
            let is_main = |pid: &u32| main.as_ref().is_some_and(|main| main.pid() == *pid);
            let others = cgroup
                .processes()
                .map(|pids| Vec::from_iter(pids.into_iter().filter(|pid| !is_main(pid))));
            if !others.as_ref().is_ok_and(Vec::is_empty) {
                let named = explain::some_of(&others.unwrap_or_default(), |pid| {
                    format!("pid {pid} ({})", comm(*pid))
                });
                let _ = events.send(Event::Untidy(id, named));
            }
            // A stopped process acts on SIGTERM only once it goes on.
            match signal_all(&cgroup, main, &[Signal::TERM, Signal::CONT]) {
                Ok(()) => drop(events.send(Event::Terminated(id))),
                Err(error) => warn!("{error}"),
            }
        });
    }

    pub(super) fn kill(&mut self, ledger: &Ledger, id: HoldId) {
        let occupied = self.look(ledger, id);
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
    pub(super) fn casualties(&self, hold: &Hold) -> Option<String> {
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
        let left = self.left.as_ref().filter(|left| exited && !left.is_empty());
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

/// Removes a finished job's cgroup. A main process that never started is still in it, for a moment.
pub(super) async fn remove(
    mut cgroup: Cgroup,
    main: Option<Arc<Process>>,
    placing: Option<JoinHandle<Cgroup>>,
) {
    if let Some(placing) = placing {
        cgroup = placing.await.unwrap_or(cgroup);
    }
    if let Some(main) = main {
        main.exited().await;
    }
    while let Ok(Some(tenant)) = {
        let cgroup = cgroup.clone();
        spawn_blocking(move || remove_unless_occupied(&cgroup)).await
    } {
        tenant.exited().await;
    }
}

/// Returns a process to wait for before the next try. A crash can leave a waiting one that no record names.
fn remove_unless_occupied(cgroup: &Cgroup) -> Option<Process> {
    let remove = || {
        partition::undo(cgroup)
            .and_then(|()| cgroup.remove())
            .map(|()| limits::remove_above(cgroup))
    };
    remove().err()?;
    let pids = cgroup.tenants().unwrap_or_default().into_iter();
    let tenant = pids.filter_map(|pid| Process::open(pid).ok()).find(|it| !it.has_exited());
    match &tenant {
        Some(it) => info!("{} stays until pid {} has exited", cgroup.unified().display(), it.pid()),
        // It may have left since the first try.
        None => remove().unwrap_or_else(|error| warn!("{error}")),
    }
    tenant
}
