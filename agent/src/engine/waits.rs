//! How long workloads wait.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;
use resource_manager::{Cause, Change, Effect, HoldId, Ledger, Moment, Obstacle, Outcome};

use crate::linux::now;

const BUCKETS: [f64; 10] = [0.1, 0.5, 2.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 21600.0];

pub struct Waits {
    since: BTreeMap<HoldId, Moment>,
    /// In seconds, of those that ended in a grant.
    pub ended: Histogram,
    /// How many timed out. A request with a timeout of zero has not waited.
    pub given_up: u64,
}

impl Default for Waits {
    fn default() -> Self {
        Self { since: BTreeMap::new(), ended: Histogram::new(BUCKETS), given_up: 0 }
    }
}

impl Waits {
    pub fn oldest(&self) -> Duration {
        self.since.values().min().map(|since| now().since(*since)).unwrap_or_default()
    }

    pub(super) fn record(&mut self, ledger: &Ledger, effect: &Effect) {
        match effect {
            Effect::Explain(id) if ledger.obstacles(*id) != [Obstacle::Checking] => {
                let waiter = ledger.hold(*id).filter(|hold| hold.grant().is_none());
                self.since.entry(*id).or_insert(waiter.map_or_else(now, |hold| hold.submitted));
            }
            Effect::Changed(id, Change::Draining(_)) => drop(self.since.remove(id)),
            Effect::Changed(id, _) if ledger.obstacles(*id).is_empty() => {
                let Some(since) = self.since.remove(id) else { return };
                self.ended.observe(now().since(since).as_secs_f64());
            }
            Effect::Finished(hold, outcome) => {
                self.since.remove(&hold.id);
                let waited = hold.request.wait_timeout.is_some_and(|timeout| !timeout.is_zero());
                self.given_up += u64::from(waited && *outcome == Outcome::Cancelled(Cause::GaveUp));
            }
            _ => {}
        }
    }
}
