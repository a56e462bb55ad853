//! Reads back the cpusets that the agent has written. systemd puts a unit's cpuset and quota back as they were
//! when it reloads, and no event tells of that.

use std::time::Duration;

use super::exclusive::pods_with_cpus;
use super::{Host, Mode, PodManager};
use crate::Ledger;

const RESYNC_PERIOD: Duration = Duration::from_secs(5);

impl<H: Host> PodManager<H> {
    pub(super) fn schedule_resync(&mut self, ledger: &Ledger) {
        let drains = |id| ledger.hold(id).is_some_and(|hold| hold.drain().is_some());
        let is_needed = match self.mode {
            Mode::Observe => false,
            // The kubelet does the same for the pods that it remembers.
            Mode::Guard => self.pods.active().any(|(id, _)| drains(id)),
            Mode::Manage => pods_with_cpus(ledger).next().is_some(),
        };
        self.next_resync =
            is_needed.then(|| self.next_resync.unwrap_or(self.host.now() + RESYNC_PERIOD));
    }

    /// Corrects whatever else has changed the containers' cgroups.
    pub(super) fn resync_cpusets(&mut self, ledger: &Ledger) {
        for (id, container) in self.all_ids(|container| !container.pending) {
            self.apply_cpuset(ledger, id, &container);
        }
    }
}
