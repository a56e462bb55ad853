//! The last checks between a queued hold's grant and its start.
//!
//! A wait can be long. Meanwhile the waiter can be stopped, and a volume's path can come to mean another
//! directory or none. Whoever cannot start gives its grant back and keeps its place.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use resource_manager::{
    Hold, HoldId, HolderState, Input, Moment, Obstacle, Phase, Suspension, Volume,
};
use tokio::task::JoinSet;

use super::{Clearance, Deferred, Engine, owner};
use crate::linux::paths::{self, Caller, PathError, Target, View};
use crate::linux::process::is_stopped;
use crate::util::text::list;

/// No event tells of another's child that is stopped or continued.
const POLL: Duration = Duration::from_secs(1);

type Resolved = Result<Vec<Volume>, PathError>;

#[derive(Default)]
pub(super) struct Preflight {
    /// The processes with whose credentials and mounts a waiter's volumes can be resolved.
    callers: BTreeMap<HoldId, Vec<Caller>>,
    tasks: JoinSet<(HoldId, Resolved)>,
    resolving: BTreeSet<HoldId>,
    /// Granted, and not yet cleared to start.
    pending: BTreeSet<HoldId>,
    polled: Deferred,
}

impl Preflight {
    pub async fn next(&mut self) -> Option<(HoldId, Resolved)> {
        self.tasks.join_next().await?.ok()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.polled.deadline()
    }

    pub fn forget(&mut self, id: HoldId) {
        self.callers.remove(&id);
        self.pending.remove(&id);
        self.polled.remove(id);
    }

    /// A waiter that is stopped must not stay ahead of another.
    pub fn poll_those_ahead(&mut self, obstacles: &[Obstacle]) {
        for obstacle in obstacles {
            if let Obstacle::Hold { by, state: HolderState::Ahead, .. } = obstacle {
                self.polled.add(*by, POLL);
            }
        }
    }

    /// After a restart there is no caller until one has connected again.
    fn resolve_volumes(&mut self, hold: &Hold) {
        let id = hold.id;
        let callers = self.callers.get(&id).into_iter().flatten();
        let mut live = callers.filter(|caller| !caller.process.has_exited());
        let Some(caller) = live.next().cloned() else { return };
        if !self.resolving.insert(id) {
            return;
        }
        let paths: Vec<_> = hold.request.volumes.iter().map(|volume| volume.path.clone()).collect();
        let shown = list(&paths);
        let resolve = move |view: View| {
            let volume = |path: String| match view.resolve(&path)? {
                Target::Volume(volume) => Ok(volume),
                _ => Err(PathError::NoLongerDirectory(path)),
            };
            paths.into_iter().map(volume).collect()
        };
        self.tasks.spawn(async move {
            (id, paths::as_process(caller.process, caller.credentials, &shown, resolve).await)
        });
    }
}

impl Engine {
    /// For a [`Command`](super::Command): a process waits for a hold.
    pub fn add_caller(&mut self, id: HoldId, caller: Caller) {
        let is_pending = self.preflight.pending.contains(&id);
        let waiter = self.ledger.hold(id).filter(|hold| is_pending || hold.grant().is_none());
        if waiter.is_some_and(|hold| !hold.request.volumes.is_empty()) {
            let callers = self.preflight.callers.entry(id).or_default();
            callers.retain(|known| known.id != caller.id && !known.process.has_exited());
            callers.push(caller);
        }
        if is_pending {
            self.check_waiter(id);
            self.settle();
        }
    }

    pub(super) fn begin_preflight(&mut self, id: HoldId) {
        self.preflight.pending.insert(id);
        self.check_waiter(id);
    }

    pub(super) fn poll_waiters(&mut self) {
        let due = self.preflight.polled.take_due();
        if due.is_empty() {
            return;
        }
        for id in due {
            self.check_waiter(id);
        }
        for hold in self.ledger.unsorted() {
            self.preflight.poll_those_ahead(self.ledger.obstacles(hold.id));
        }
    }

    /// Checks a waiter that is granted, suspended, or ahead of another.
    fn check_waiter(&mut self, id: HoldId) {
        let Some(hold) = self.ledger.hold(id).filter(|hold| !hold.is_pod()) else { return };
        let is_granted = match hold.phase {
            Phase::Waiting => false,
            Phase::Reserved(_) if self.preflight.pending.contains(&id) => true,
            _ => return,
        };
        let waiters: Vec<_> = self.workloads.iter().flat_map(|kind| kind.waiters(id)).collect();
        if !waiters.is_empty() && waiters.iter().copied().all(is_stopped) {
            return self.suspend(id, Suspension::Stopped);
        }
        if !is_granted && self.ledger.suspended().all(|other| other != id) {
            return;
        }
        // The volumes of one that was granted as it came have just been resolved. One with no waiter is its manager's.
        let never_waited = is_granted && hold.since == hold.submitted;
        if hold.request.volumes.is_empty() || waiters.is_empty() || never_waited {
            return self.start_or_requeue(id, hold.request.volumes.clone());
        }
        self.preflight.resolve_volumes(hold);
        self.preflight.polled.add(id, POLL);
    }

    pub(super) fn on_volumes_resolved(&mut self, id: HoldId, resolved: Resolved) {
        self.preflight.resolving.remove(&id);
        match resolved {
            Ok(volumes) => self.start_or_requeue(id, volumes),
            Err(PathError::Hangs(_) | PathError::Hidden(_) | PathError::Exited) => {
                self.suspend(id, Suspension::VolumeHangs)
            }
            Err(error) => self.end_preflight(id, Clearance::Failed(error)),
        }
        self.settle();
    }

    fn suspend(&mut self, id: HoldId, cause: Suspension) {
        self.preflight.pending.remove(&id);
        self.preflight.polled.add(id, POLL);
        self.inputs.push_back(Input::Suspend(id, cause));
    }

    /// Starts a hold that was granted these very volumes. Any other goes back to its place.
    fn start_or_requeue(&mut self, id: HoldId, volumes: Vec<Volume>) {
        let Some(hold) = self.ledger.hold(id) else { return };
        let (Phase::Reserved(grant), true) = (&hold.phase, hold.request.volumes == volumes) else {
            self.preflight.pending.remove(&id);
            return self.inputs.push_back(Input::Requeue(id, volumes));
        };
        if let Some(obstacle) = self.in_the_way(id, &grant.clone()) {
            self.preflight.polled.add(id, POLL);
            self.end_preflight(id, Clearance::Blocked(obstacle));
        } else {
            self.preflight.forget(id);
            self.end_preflight(id, Clearance::Passed);
        }
    }

    fn end_preflight(&mut self, id: HoldId, clearance: Clearance) {
        if let Some((hold, workload)) = self.ledger.hold(id).zip(owner(&mut self.workloads, id)) {
            workload.after_preflight(&self.ledger, hold, clearance);
        }
    }
}
