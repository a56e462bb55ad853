//! Confines a job, and confirms that all others are out of its way, before it may run.

use std::error::Error;

use resource_manager::enforcement::{self, Cpuset};
use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Obstacle, Phase};
use tracing::warn;

use super::{Jobs, RETRY};
use crate::enforce::cpuset;
use crate::linux::memory;

impl Jobs {
    /// Does nothing unless the job is reserved, cleared and in its cgroup.
    pub(super) fn start(&mut self, ledger: &Ledger, id: HoldId) {
        let Some(hold @ Hold { phase: Phase::Reserved(_), .. }) = ledger.hold(id) else { return };
        let Some(job) = self.jobs.get(&id).filter(|job| job.cleared) else { return };
        if job.watched.is_none() {
            // What it waited for in the queue is no longer true.
            return job.reporter.publish(ledger, hold);
        }
        let confined = self.confine(ledger, hold);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Err(obstacle) = confined {
            job.pinned = None;
            return self.postpone(ledger, hold, *obstacle);
        }
        job.record.started = true;
        self.deferred.cleanup.defer();
        self.inputs.push_back(Input::Started(id));
    }

    fn confine(&mut self, ledger: &Ledger, hold: &Hold) -> Result<(), Box<Obstacle>> {
        let own = hold.cpus();
        if let Some(obstacle) = self.job_on(ledger, &own) {
            return Err(obstacle.into());
        }
        let target = Cpuset::of_job(ledger, hold);
        if !own.is_subset(target.cpus()) {
            return Err(Obstacle::CpusLost(&own - target.cpus()).into());
        }
        let not_enforced = |error: &dyn Error| Box::new(Obstacle::NotEnforced(error.to_string()));
        if let Some(job) = self.jobs.get_mut(&hold.id) {
            // Memory is bound only now, when there is next to nothing for the kernel to move.
            let mems = enforcement::mems(ledger, hold, &own, memory::of_numa_node);
            cpuset::bind_memory(&job.cgroup, &mems).map_err(|error| not_enforced(&error))?;
            cpuset::apply(&job.cgroup, &target).map_err(|error| not_enforced(&error))?;
            job.pinned = Some(target.cpus().clone());
        }
        self.device_rules.invalidate();
        self.apply_device_rules(ledger);
        self.device_rules.failure().map_or(Ok(()), |error| Err(not_enforced(error)))
    }

    pub(super) fn postpone(&mut self, ledger: &Ledger, hold: &Hold, obstacle: Obstacle) {
        if let Some(job) = self.jobs.get_mut(&hold.id) {
            self.inputs.extend(job.reporter.postpone(ledger, hold, obstacle));
            self.deferred.retries.add(hold.id, RETRY);
        }
    }

    pub(super) fn fail(&mut self, id: HoldId, error: &dyn Error) {
        warn!("job {id} cannot start: {error}");
        if let Some(job) = self.jobs.get_mut(&id) {
            job.reporter.failure = Some(error.to_string());
        }
        self.inputs.push_back(Input::drain(id, Cause::Failed));
    }

    pub(super) fn apply_device_rules(&mut self, ledger: &Ledger) {
        let running = ledger.granted().filter_map(|hold| {
            let job = self.jobs.get(&hold.id).filter(|job| job.pinned.is_some())?;
            Some((hold.id, job.watched.as_ref()?.occupancy.id))
        });
        self.device_rules.apply(&self.root, ledger, &self.inventory.borrow(), running);
    }
}
