//! The memory in files that finished jobs have left behind, as in `/dev/shm`. It stays charged to the root.

use std::time::Duration;

use resource_manager::{Hold, HoldId, Input, Ledger, Memory, Obstacle, Pages};
use tracing::warn;

use super::Jobs;
use crate::linux::{self, memory};

const REMEASURE: Duration = Duration::from_secs(1);

impl Jobs {
    /// Tells the ledger how much memory is left over. The files of `ending`, whose tasks have just gone, count too.
    pub fn measure_leftover(&mut self, ledger: &Ledger, ending: Option<&Hold>) {
        let leftover = match self.leftover(ledger, ending.map(|hold| hold.id)) {
            Ok(bytes) if bytes < memory::NEGLIGIBLE => Memory::default(),
            Ok(bytes) => Memory::normal(bytes),
            Err(error) => {
                warn!("{error}");
                let Some(ending) = ending else { return };
                ledger.leftover().plus(&ending.request.memory)
            }
        };
        if leftover != *ledger.leftover() {
            self.inputs.push_back(Input::Leftover(leftover));
        }
    }

    fn leftover(&self, ledger: &Ledger, ending: Option<HoldId>) -> linux::Result<u64> {
        let all = memory::in_files(&self.root, Pages::Normal)?;
        if all < memory::NEGLIGIBLE {
            return Ok(all);
        }
        let others = ledger.granted().filter(|hold| Some(hold.id) != ending);
        let others = others.filter_map(|hold| self.jobs.get(&hold.id));
        others.filter(|job| job.pinned.is_some()).try_fold(all, |left, job| {
            Ok(left.saturating_sub(memory::in_files(&job.cgroup, Pages::Normal)?))
        })
    }

    /// Has leftover memory measured again for as long as it is in a waiter's way.
    pub fn follow_leftover(&mut self, ledger: &Ledger, id: HoldId) {
        if ledger.obstacles(id).iter().any(|obstacle| matches!(obstacle, Obstacle::Leftover(..))) {
            self.deferred.short_of_memory.add(id, REMEASURE);
        }
    }

    pub(super) fn remeasure_if_due(&mut self, ledger: &Ledger) {
        let waiters = self.deferred.short_of_memory.take_due();
        if !waiters.is_empty() {
            self.measure_leftover(ledger, None);
        }
        for id in waiters {
            self.follow_leftover(ledger, id);
        }
    }
}
