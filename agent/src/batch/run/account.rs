//! Keeps the accounts of jobs: at their end, and now and then before it, since a reboot tells of no end.

use std::time::Duration;

use resource_manager::{Hold, Input, Ledger, PastUse};

use super::{Job, Jobs};
use crate::engine::{Command, Engine};
use crate::linux::{now, wall_micros, wall_micros_at};
use crate::state::accounting::{Book, JobEntry, JobState};

/// The most of a running job's use that a crash of the machine can lose.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(600);
/// A job that lasts longer is stored before its end. A crash would otherwise leave its name to an earlier job.
pub(super) const ENTRY_DELAY: Duration = Duration::from_millis(200);
/// The longest that a slow disk delays the agent's stop.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Tells the queue what the jobs of earlier agents had.
pub struct RestoreUse(Vec<PastUse>);

impl RestoreUse {
    pub fn of(stored: &Book) -> Self {
        let between =
            |from_us: u64, to_us: u64| Duration::from_micros(to_us.saturating_sub(from_us));
        let past = |job: &JobEntry| {
            let (lasted, ago) =
                (between(job.started_us?, job.until_us), between(job.until_us, wall_micros()));
            Some(PastUse {
                user: job.user,
                shares: job.shares.clone(),
                lasted,
                ago,
                passed: job.passed,
            })
        };
        Self(stored.finished().filter_map(|job| past(job)).collect())
    }
}

impl Command for RestoreUse {
    type Reply = ();

    fn execute(self, engine: &mut Engine) {
        engine.step(|jobs: &mut Jobs, _| jobs.inputs.push_back(Input::PastUse(self.0)));
    }
}

impl Job {
    /// As it stands now, and as if it were unfinished.
    pub(super) fn entry(&self, ledger: &Ledger, hold: &Hold) -> JobEntry {
        let (request, inventory) = (&hold.request, ledger.inventory());
        let counts = inventory
            .keys()
            .map(|class| (class.clone(), request.count_of(class, inventory) as u32));
        JobEntry {
            id: hold.id,
            name: request.name.to_string(),
            user: request.user,
            command: self.record.command.clone(),
            detached: self.record.detached,
            cpus: request.cpu_count() as u32,
            devices: counts.filter(|(_, count)| *count > 0).collect(),
            shares: ledger.shares_of(hold),
            passed: hold.passed,
            submitted_us: wall_micros_at(hold.submitted),
            started_us: self.record.started.then(|| wall_micros_at(hold.granted_at())),
            ended_us: hold.drain().map(|_| wall_micros_at(hold.since)),
            vacated_us: self.record.vacated.map(wall_micros_at),
            until_us: wall_micros(),
            state: JobState::Unfinished,
            exit: hold.exit,
            oom_kills: 0,
            peak_bytes: None,
        }
    }
}

impl Jobs {
    /// The entry of a job that has not finished.
    pub fn entry(&self, ledger: &Ledger, hold: &Hold) -> Option<JobEntry> {
        Some(self.jobs.get(&hold.id)?.entry(ledger, hold))
    }

    /// The accounts, with every unfinished job as it stands now.
    pub fn book(&self, ledger: &Ledger) -> Book {
        let mut book = self.accounting.read(Book::clone);
        let unfinished = ledger.unsorted().filter_map(|hold| self.entry(ledger, hold));
        unfinished.for_each(|job| book.add(job.into()));
        book
    }

    /// Stores every unfinished job as it stands now.
    pub(super) fn checkpoint(&self, ledger: &Ledger) {
        self.store_entries(ledger, ledger.unsorted());
    }

    fn store_entries<'a>(&self, ledger: &Ledger, holds: impl IntoIterator<Item = &'a Hold>) {
        let entries = holds.into_iter().filter_map(|hold| self.entry(ledger, hold));
        entries.for_each(|job| self.accounting.put(job));
        self.accounting.flush();
    }

    pub(super) fn account_if_due(&mut self, ledger: &Ledger) {
        let new = self.deferred.unaccounted.take_due();
        if self.deferred.checkpoint.take_if(|at| *at <= now()).is_some() {
            self.checkpoint(ledger);
            self.plan_checkpoint(ledger, ledger.granted());
        } else if !new.is_empty() {
            self.store_entries(ledger, new.into_iter().filter_map(|id| ledger.hold(id)));
        }
    }

    pub(super) fn close_accounts(&self, ledger: &Ledger) {
        self.checkpoint(ledger);
        self.accounting.close(CLOSE_TIMEOUT);
    }

    /// Jobs that have nothing to count do not wake the agent.
    pub(super) fn plan_checkpoint<'a>(
        &mut self,
        ledger: &Ledger,
        mut running: impl Iterator<Item = &'a Hold>,
    ) {
        let counts =
            |hold: &Hold| self.jobs.contains_key(&hold.id) && !ledger.shares_of(hold).0.is_empty();
        if self.deferred.checkpoint.is_none() && running.any(counts) {
            self.deferred.checkpoint = Some(now() + CHECKPOINT_PERIOD);
        }
    }
}
