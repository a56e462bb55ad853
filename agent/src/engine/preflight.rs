//! The last checks between a queued hold's grant and its start.
//!
//! A wait can be long. Meanwhile the waiter can be stopped, and a volume's path can come to mean another
//! directory or none. Whoever cannot start gives its grant back and keeps its place.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use resource_manager::{Effect, Hold, HoldId, HolderState, Input, Obstacle, Phase, Volume};
use tokio::task::JoinSet;

use super::{Engine, Later};
use crate::batch::run::Caller;
use crate::linux::paths::{self, Target, View};
use crate::linux::process::is_stopped;
use crate::util::text::list;

/// No event tells of another's child that stops or goes on.
const POLL: Duration = Duration::from_secs(1);
const STOPPED: &str = "it is stopped, so others pass it until it is continued";

pub(super) struct Preflight {
    /// Those with whose rights and mounts a waiter's volumes can be looked at.
    callers: BTreeMap<HoldId, Vec<Caller>>,
    looks: JoinSet<(HoldId, Look)>,
    looking: BTreeSet<HoldId>,
    /// Granted, and not yet cleared to start.
    pending: BTreeSet<HoldId>,
    later: Later,
}

/// What a waiter's paths mean now.
pub(super) enum Look {
    Volumes(Vec<Volume>),
    Gone(String),
    Unknown(String),
}

pub(super) enum Event {
    Looked(HoldId, Look),
    Poll,
}

impl Preflight {
    pub fn new() -> Self {
        let (callers, looks, looking, pending) = Default::default();
        Self { callers, looks, looking, pending, later: Later::by(POLL) }
    }

    pub async fn next(&mut self) -> Event {
        tokio::select! {
            Some(Ok((id, look))) = self.looks.join_next() => Event::Looked(id, look),
            () = self.later.due() => Event::Poll,
        }
    }

    pub fn forget(&mut self, id: HoldId) {
        self.callers.remove(&id);
        self.pending.remove(&id);
        self.later.remove(id);
    }

    /// Follows the waiters that are ahead of another. One that is stopped must not be.
    pub fn follow_those_ahead(&mut self, obstacles: &[Obstacle]) {
        for obstacle in obstacles {
            if let Obstacle::Hold { by, state: HolderState::Ahead, .. } = obstacle {
                self.later.add(*by);
            }
        }
    }

    /// After a restart there is no caller until one has connected again.
    fn look(&mut self, hold: &Hold) {
        let mut callers = self.callers.get(&hold.id).into_iter().flatten();
        let Some(caller) = callers.find(|caller| !caller.process.has_exited()).cloned() else {
            return;
        };
        if !self.looking.insert(hold.id) {
            return;
        }
        let (id, paths) = (
            hold.id,
            Vec::from_iter(hold.request.volumes.iter().map(|volume| volume.path.clone())),
        );
        let shown = list(&paths);
        let resolve = move |view: View| {
            let volume = |path: &String| match view.resolve(path)? {
                Target::Volume(volume) => Ok(volume),
                _ => Err(format!("{path} is no longer a directory")),
            };
            paths
                .iter()
                .map(volume)
                .collect::<Result<_, _>>()
                .map_or_else(Look::Gone, Look::Volumes)
        };
        self.looks.spawn(async move {
            let look = paths::look_as(caller.process, caller.credentials, &shown, resolve).await;
            // The reason is shown to every user, so it has no path.
            (
                id,
                look.unwrap_or_else(|_| {
                    Look::Unknown("the filesystem of a volume does not answer".into())
                }),
            )
        });
    }
}

impl Engine {
    /// Tells the engine of a process that waits for a hold.
    pub fn attended_by(&mut self, id: HoldId, caller: Caller) {
        let is_pending = self.preflight.pending.contains(&id);
        let waiter = self.ledger.hold(id).filter(|hold| is_pending || hold.grant().is_none());
        if waiter.is_some_and(|hold| !hold.request.volumes.is_empty()) {
            let callers = self.preflight.callers.entry(id).or_default();
            callers.retain(|known| known.id != caller.id && !known.process.has_exited());
            callers.push(caller);
        }
        if is_pending {
            self.check(id);
            self.settle(self.jobs.evidence());
        }
    }

    /// Takes the ledger's order to start a hold.
    pub(super) fn prepare_start(&mut self, id: HoldId) {
        self.preflight.pending.insert(id);
        self.check(id);
    }

    pub(super) fn handle_preflight(&mut self, event: Event) {
        match event {
            Event::Looked(id, look) => self.looked(id, look),
            Event::Poll => {
                self.preflight.later.take().into_iter().for_each(|id| self.check(id));
                for hold in self.ledger.unsorted() {
                    self.preflight.follow_those_ahead(self.ledger.obstacles(hold.id));
                }
            }
        }
        self.settle(self.jobs.evidence());
    }

    /// Looks at a waiter that is granted, suspended, or ahead of another.
    fn check(&mut self, id: HoldId) {
        let Some(hold) = self.ledger.hold(id).filter(|hold| !hold.is_pod()) else { return };
        let is_granted = match hold.phase {
            Phase::Waiting => false,
            Phase::Reserved(_) if self.preflight.pending.contains(&id) => true,
            _ => return,
        };
        let waiters =
            Vec::from_iter(self.jobs.waiter(id).into_iter().chain(self.acquired.waiters(id)));
        if !waiters.is_empty() && waiters.iter().copied().all(is_stopped) {
            return self.suspend(id, STOPPED.to_owned());
        }
        if !is_granted && self.ledger.suspended().all(|other| other != id) {
            return;
        }
        // One that was granted as it came has just been looked at. One that has no waiter is its manager's.
        if hold.request.volumes.is_empty()
            || waiters.is_empty()
            || (is_granted && hold.since == hold.submitted)
        {
            return self.go_on(id, hold.request.volumes.clone());
        }
        self.preflight.look(hold);
        self.preflight.later.add(id);
    }

    fn looked(&mut self, id: HoldId, look: Look) {
        self.preflight.looking.remove(&id);
        match look {
            Look::Volumes(volumes) => self.go_on(id, volumes),
            Look::Unknown(reason) => self.suspend(id, reason),
            Look::Gone(cause) if self.acquired.has(id) => self.acquired.fail(id, cause),
            Look::Gone(cause) => self.jobs.fail(id, cause),
        }
    }

    fn suspend(&mut self, id: HoldId, reason: String) {
        self.preflight.pending.remove(&id);
        self.preflight.later.add(id);
        self.inputs.push_back(Input::Suspend(id, reason));
    }

    /// Starts a hold that was granted these very volumes. Any other goes back to its place.
    fn go_on(&mut self, id: HoldId, volumes: Vec<Volume>) {
        let Some(hold) = self.ledger.hold(id) else { return };
        let (Phase::Reserved(grant), true) = (&hold.phase, hold.request.volumes == volumes) else {
            self.preflight.pending.remove(&id);
            return self.inputs.push_back(Input::Requeue(id, volumes));
        };
        if let Some(obstacle) =
            self.pods.as_mut().and_then(|pods| pods.lodger(&self.ledger, &grant.cpus))
        {
            self.acquired.postpone(id, obstacle.clone());
            self.jobs.postpone(hold, obstacle);
            return self.preflight.later.add(id);
        }
        self.preflight.forget(id);
        if self.acquired.has(id) {
            self.acquired.carry_out(&self.ledger, &mut self.jobs, Effect::Start(id));
        } else {
            self.jobs.carry_out(&self.ledger, self.outside.inventory(), Effect::Start(id));
        }
    }
}
