//! What a job's launcher and main process are told.

use std::time::Duration;

use holdover_api::v1;
use resource_manager::{Cause, Grant, Hold, HoldId, Ledger, Outcome, Phase};

use super::Jobs;
use crate::explain;
use crate::explain::Viewer;

/// Each handover changes every waiter's reason. Told at once, they would delay the start.
pub const NEWS_DELAY: Duration = Duration::from_millis(500);
const NEWS_EACH: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Waiting(Vec<v1::Obstacle>),
    Running(v1::Start),
    Draining(v1::Over),
    Finished(v1::Over),
    Rejected(String),
}

impl Progress {
    /// Where an unfinished hold stands. `failure` is why it could not be started.
    pub fn of(ledger: &Ledger, hold: &Hold, failure: Option<String>) -> Self {
        match &hold.phase {
            Phase::Waiting | Phase::Reserved(_) => Self::Waiting(obstacles(ledger, hold)),
            Phase::Running(grant) => Self::Running(start(ledger, hold, grant)),
            Phase::Draining(_, drain) => Self::Draining(over(drain.cause, failure)),
        }
    }

    pub fn finished(
        ledger: &Ledger,
        hold: &Hold,
        outcome: Outcome,
        failure: Option<String>,
    ) -> Self {
        match outcome {
            Outcome::Cancelled(cause @ Cause::GaveUp) => {
                let reasons: Vec<_> =
                    obstacles(ledger, hold).into_iter().map(|it| it.reason).collect();
                Self::Finished(over(cause, Some(reasons.join("; "))))
            }
            Outcome::Released(cause) | Outcome::Cancelled(cause) | Outcome::Abandoned(cause) => {
                Self::Finished(over(cause, failure))
            }
            Outcome::Rejected(rejection) => Self::Rejected(rejection.to_string()),
        }
    }
}

impl Jobs {
    /// Tells a waiter its first reason now, and a later one soon.
    pub(super) fn explain(&mut self, ledger: &Ledger, id: HoldId) {
        if self
            .jobs
            .get(&id)
            .is_some_and(|job| *job.progress.borrow() == Progress::Waiting(Vec::new()))
        {
            return self.publish(ledger, id);
        }
        // Each waiter that is told wakes up, so a long queue is told less often.
        self.news.add_within(id, NEWS_DELAY.max(NEWS_EACH * ledger.queue_length() as u32));
    }

    /// Tells the job's processes where its hold stands.
    pub(super) fn publish(&self, ledger: &Ledger, id: HoldId) {
        let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get(&id)) else { return };
        job.progress.send_replace(Progress::of(ledger, hold, job.failure.clone()));
    }
}

/// What a granted hold is told that it has.
pub fn start(ledger: &Ledger, hold: &Hold, grant: &Grant) -> v1::Start {
    v1::Start {
        cpus: ledger.cpus_of(hold).unwrap_or_default().to_string(),
        exclusive: !grant.cpus.is_empty(),
        devices: grant.devices.iter().map(|device| device.path.clone()).collect(),
        device_ids: grant.devices.iter().filter_map(|it| it.names.first().cloned()).collect(),
        id: hold.id.to_string(),
        name: hold.request.name.to_string(),
        cgroup: None,
    }
}

fn obstacles(ledger: &Ledger, hold: &Hold) -> Vec<v1::Obstacle> {
    explain::obstacles(ledger, &Viewer::of(hold.request.user), hold)
}

fn over(cause: Cause, detail: Option<String>) -> v1::Over {
    v1::Over { cause: v1::Cause::from(cause).into(), detail: detail.unwrap_or_default() }
}
