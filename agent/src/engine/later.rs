//! Holds that are to be dealt with together, a while after the first of them was put off.

use std::collections::BTreeSet;
use std::time::Duration;

use resource_manager::{HoldId, Moment};

use super::sleep_until;
use crate::linux::now;

pub struct Later {
    delay: Duration,
    at: Moment,
    ids: BTreeSet<HoldId>,
}

impl Later {
    pub fn by(delay: Duration) -> Self {
        Self { delay, at: Moment::default(), ids: BTreeSet::new() }
    }

    pub fn add(&mut self, id: HoldId) {
        self.add_within(id, self.delay);
    }

    pub fn add_within(&mut self, id: HoldId, delay: Duration) {
        if self.ids.is_empty() {
            self.at = now() + delay;
        }
        self.ids.insert(id);
    }

    pub fn remove(&mut self, id: HoldId) {
        self.ids.remove(&id);
    }

    /// While it has none, this has no timer and never returns.
    pub async fn due(&self) {
        sleep_until((!self.ids.is_empty()).then_some(self.at)).await;
    }

    pub fn take(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.ids)
    }
}
