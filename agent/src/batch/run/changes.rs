//! What follows from a change to a job's hold: its xattr, its accounts, and what its processes are told.

use resource_manager::{Cause, Change, Hold, HoldId, Ledger, Outcome};
use tracing::warn;

use super::{Jobs, account};
use crate::linux;
use crate::linux::cgroups::Cgroup;
use crate::state::accounting::{JobEntry, JobState};
use crate::state::{JobRecord, Owner, Record};

impl Jobs {
    /// Tells the job's processes where its hold stands.
    pub(super) fn publish(&self, ledger: &Ledger, id: HoldId) {
        if let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get(&id)) {
            job.reporter.publish(ledger, hold);
        }
    }

    pub(super) fn on_change(&mut self, ledger: &Ledger, id: HoldId, change: &Change) {
        let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get(&id)) else { return };
        // The xattr outlasts a lost journal. An exit needs none: the kernel shows that itself.
        let needs_xattr = match change {
            Change::Draining(cause) => *cause != Cause::Exited,
            Change::Running | Change::Forgotten | Change::GraceShortened | Change::Abandoned => {
                true
            }
            _ => false,
        };
        if needs_xattr && job.record.started {
            write_xattr(&job.cgroup, hold, &job.record);
        }
        match change {
            Change::Running => {
                job.reporter.publish(ledger, hold);
                self.deferred.unaccounted.add(id, account::ENTRY_DELAY);
                self.plan_checkpoint(ledger, std::iter::once(hold));
            }
            Change::Reserved => self.deferred.cleanup.defer(),
            Change::Submitted => self.deferred.unaccounted.add(id, account::ENTRY_DELAY),
            // From now on only the accounts know it by its name.
            Change::Forgotten => {
                self.accounting.put(job.entry(ledger, hold));
                self.deferred.unaccounted.add(id, account::ENTRY_DELAY);
            }
            Change::Draining(_) => job.reporter.publish(ledger, hold),
            Change::Abandoned => self.repin(ledger, id),
            _ => {}
        }
    }

    pub(super) fn finished(&mut self, ledger: &Ledger, hold: &Hold, outcome: Outcome) {
        let Some(job) = self.jobs.get_mut(&hold.id) else { return };
        // A crash can leave a cgroup of which its record knows nothing.
        if !matches!(outcome, Outcome::Rejected(_)) || job.record.main.is_some() {
            self.deferred.cleanup.remove_cgroup(job);
        }
        self.deferred.unaccounted.remove(hold.id);
        let is_accounted = || self.accounting.read(|book| book.unfinished(hold.id).is_some());
        let cause = match outcome {
            Outcome::Released(cause) | Outcome::Cancelled(cause) | Outcome::Abandoned(cause) => {
                Some(cause)
            }
            // A waiter can be rejected once its class's members are known.
            Outcome::Rejected(_) => {
                (job.record.detached || is_accounted()).then_some(Cause::Failed)
            }
        };
        if let Some(cause) = cause {
            let ran_in = Some(&job.cgroup).filter(|_| job.record.started);
            let oom_kills = ran_in.map_or(0, linux::memory::oom_kills);
            let (state, peak_bytes) =
                (JobState::Finished(cause), ran_in.and_then(linux::memory::peak));
            self.accounting.put(JobEntry {
                state,
                oom_kills,
                peak_bytes,
                ..job.entry(ledger, hold)
            });
            job.reporter.failure =
                job.reporter.failure.take().or_else(|| job.kills(hold, oom_kills));
        }
        let last = job.reporter.last(ledger, hold, outcome);
        self.deferred.cleanup.report(job.reporter.clone(), last);
        (job.watched, job.pinned) = (None, None);
        self.deferred.checkpoint.take_if(|_| ledger.granted().next().is_none());
        if !job.launcher_lives {
            self.jobs.remove(&hold.id);
        }
    }
}

pub(super) fn write_xattr(cgroup: &Cgroup, hold: &Hold, job: &JobRecord) {
    let record = Record { hold: hold.clone(), owner: Owner::Job(job.clone()) };
    cgroup.set_xattr(&record.into_xattr()).unwrap_or_else(|error| warn!("{error}"));
}
