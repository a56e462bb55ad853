//! A timer for a set of holds. All are due together, a delay after the first was added.

use std::collections::BTreeSet;
use std::time::Duration;

use resource_manager::{HoldId, Moment};

use crate::linux::now;

#[derive(Default)]
pub struct Deferred {
    at: Moment,
    ids: BTreeSet<HoldId>,
}

impl Deferred {
    pub fn add(&mut self, id: HoldId, delay: Duration) {
        if self.ids.is_empty() {
            self.at = now() + delay;
        }
        self.ids.insert(id);
    }

    pub fn remove(&mut self, id: HoldId) {
        self.ids.remove(&id);
    }

    pub fn deadline(&self) -> Option<Moment> {
        (!self.ids.is_empty()).then_some(self.at)
    }

    /// All of them if their time has come, else none.
    pub fn take_due(&mut self) -> BTreeSet<HoldId> {
        if self.at <= now() { std::mem::take(&mut self.ids) } else { BTreeSet::new() }
    }
}

/// Sleeps for ever if there is no deadline, so that an idle agent has no timer.
pub async fn sleep_until(deadline: Option<Moment>) {
    match deadline.map(|at| at.since(now())) {
        // A new timer is never ready at once, so a busy loop would pass over it at every turn.
        Some(Duration::ZERO) => tokio::task::coop::consume_budget().await,
        Some(left) => tokio::time::sleep(left).await,
        None => std::future::pending().await,
    }
}
