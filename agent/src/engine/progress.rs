//! What the processes that wait for a job or an external hold are told.

use std::time::Duration;

use resource_manager::{
    Cause, CpuSet, Grant, Hold, HoldId, Input, Ledger, Name, Obstacle, Outcome, Phase, Rejection,
};
use tokio::sync::watch;

use super::deferred::Deferred;
use crate::explain::{self, Reason, Viewer};
use crate::linux::now;

/// Each handover changes every waiter's reasons. Told at once, they would delay the start.
const REPORT_DELAY: Duration = Duration::from_millis(500);
/// Each waiter that is told wakes up, so a long queue is told less often.
const REPORT_DELAY_EACH: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Waiting(Vec<Reason>),
    Running(Box<Granted>),
    /// With the cause, and more about it if there is any.
    Draining(Cause, String),
    Finished(Cause, String),
    Rejected(Rejection),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Granted {
    pub id: HoldId,
    pub name: Name,
    /// Its own, or the shared ones.
    pub cpus: CpuSet,
    pub grant: Grant,
    /// The cgroup that an external hold is bound to.
    pub cgroup: Option<String>,
}

/// The receiving end of one hold's [`Progress`].
pub type Updates = watch::Receiver<Progress>;

/// The sending end of one hold's [`Progress`].
#[derive(Clone)]
pub struct Reporter {
    sender: watch::Sender<Progress>,
    /// Why the hold could not be started, or what went wrong in it.
    pub failure: Option<String>,
}

impl Reporter {
    pub fn new() -> Self {
        Self { sender: watch::Sender::new(Progress::Waiting(Vec::new())), failure: None }
    }

    pub fn subscribe(&self) -> Updates {
        self.sender.subscribe()
    }

    pub fn send(&self, progress: Progress) {
        self.sender.send_replace(progress);
    }

    /// Says where an unfinished hold stands.
    pub fn publish(&self, ledger: &Ledger, hold: &Hold) {
        let failure = || self.failure.clone().unwrap_or_default();
        match &hold.phase {
            Phase::Running(_) => self.publish_grant(ledger, hold, None),
            Phase::Draining(_, drain) => self.send(Progress::Draining(drain.cause, failure())),
            _ => self.send(Progress::Waiting(reasons(ledger, hold, ledger.obstacles(hold.id)))),
        }
    }

    pub fn publish_grant(&self, ledger: &Ledger, hold: &Hold, cgroup: Option<String>) {
        let (id, name) = (hold.id, hold.request.name.clone());
        let cpus = ledger.cpus_of(hold).unwrap_or_default();
        let grant = hold.grant().cloned().unwrap_or_default();
        self.send(Progress::Running(Granted { id, name, cpus, grant, cgroup }.into()));
    }

    /// Tells a waiter its first reasons now, and adds it to `later` for those that follow.
    pub fn explain(&self, ledger: &Ledger, hold: &Hold, later: &mut Deferred) {
        if *self.sender.borrow() == Progress::Waiting(Vec::new()) {
            self.publish(ledger, hold);
        } else {
            later.add(hold.id, REPORT_DELAY.max(REPORT_DELAY_EACH * ledger.queue_length() as u32));
        }
    }

    /// A granted hold cannot start yet. To its waiter that is more waiting, so this returns the input that ends
    /// the hold if its time is up.
    pub fn postpone(&mut self, ledger: &Ledger, hold: &Hold, obstacle: Obstacle) -> Option<Input> {
        let reasons = reasons(ledger, hold, &[obstacle]);
        if hold.request.wait_timeout.is_some_and(|timeout| hold.submitted + timeout <= now()) {
            self.failure = reasons.into_iter().next().map(|reason| reason.text);
            return Some(Input::drain(hold.id, Cause::GaveUp));
        }
        let waiting = Progress::Waiting(reasons);
        if *self.sender.borrow() != waiting {
            self.send(waiting);
        }
        None
    }

    /// The final report on a hold.
    pub fn last(&self, ledger: &Ledger, hold: &Hold, outcome: Outcome) -> Progress {
        match outcome {
            Outcome::Cancelled(Cause::GaveUp) => {
                let viewer = Viewer::of(hold.request.user);
                let why = explain::sentence(ledger, &viewer, hold, ledger.obstacles(hold.id));
                Progress::Finished(Cause::GaveUp, why)
            }
            Outcome::Released(cause) | Outcome::Cancelled(cause) | Outcome::Abandoned(cause) => {
                Progress::Finished(cause, self.failure.clone().unwrap_or_default())
            }
            Outcome::Rejected(rejection) => Progress::Rejected(rejection),
        }
    }
}

fn reasons(ledger: &Ledger, hold: &Hold, obstacles: &[Obstacle]) -> Vec<Reason> {
    explain::reasons(ledger, &Viewer::of(hold.request.user), hold, obstacles)
}
