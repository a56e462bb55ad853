//! `Jobs` and `Usage`: what became of jobs, and what each user's had.

use holdover_api::v1;
use resource_manager::{ExitStatus, UserId};
use tonic::Code;

use super::Service;
use super::error::{Result, not_found, refuse};
use crate::batch::run::{Jobs, find_job};
use crate::engine::Engine;
use crate::explain::Viewer;
use crate::linux::{timestamp, wall_micros};
use crate::state::accounting::{JobEntry, JobState, ResourceSeconds, Week};

impl Service {
    /// Waits until the accounts of earlier agents have been read.
    pub(super) async fn await_accounts(&self) -> Result<()> {
        let problem = "the accounts of finished jobs cannot be read; see the agent's log";
        self.accounting
            .loaded()
            .await
            .then_some(())
            .ok_or_else(|| refuse(Code::FailedPrecondition, problem))
    }

    pub(super) async fn list_jobs(
        self,
        user: UserId,
        request: v1::JobsRequest,
    ) -> Result<v1::JobsResponse> {
        let shown = |entry: &JobEntry| job(entry, user);
        let Some(word) = request.job else {
            self.await_accounts().await?;
            let mut all = self.accounting.read(|book| Vec::from_iter(book.finished().cloned()));
            all.retain(|entry| request.uid.is_none_or(|uid| entry.user.0 == uid));
            return Ok(v1::JobsResponse { jobs: all.iter().map(|entry| shown(entry)).collect() });
        };
        let asked = word.clone();
        let unfinished = move |engine: &Engine| {
            engine.get::<Jobs>()?.entry(engine.ledger(), find_job(engine.ledger(), user, &asked)?)
        };
        if let Some(entry) = self.query(unfinished).await? {
            return Ok(v1::JobsResponse { jobs: vec![shown(&entry)] });
        }
        self.await_accounts().await?;
        let unknown =
            || not_found(format!("you have no job {word}; see holdover status --finished"));
        let entry =
            self.accounting.read(|book| book.find(user, &word).cloned()).ok_or_else(unknown)?;
        Ok(v1::JobsResponse { jobs: vec![shown(&entry)] })
    }

    pub(super) async fn add_up(self, request: v1::UsageRequest) -> Result<v1::UsageResponse> {
        self.await_accounts().await?;
        let current = |engine: &Engine| Some(engine.get::<Jobs>()?.book(engine.ledger()));
        let book = self.query(current).await?.unwrap_or_default();
        let first =
            request.weeks.map_or(0, |weeks| (Week::of(wall_micros()).0 + 1).saturating_sub(weeks));
        let mut rows = Vec::new();
        for ((week, UserId(uid)), usage) in book.weeks().0 {
            if week.0 >= first && request.uid.is_none_or(|asked| asked == uid) {
                rows.push(v1::Usage {
                    week: timestamp(week.start_us()).chars().take_while(|c| *c != 'T').collect(),
                    uid,
                    jobs: usage.jobs,
                    wait_seconds: usage.wait_seconds,
                    longest_wait_seconds: usage.longest_wait_seconds,
                    held: Some(seconds(usage.held)),
                    held_over: Some(seconds(usage.held_over)),
                });
            }
        }
        Ok(v1::UsageResponse { rows })
    }
}

fn seconds(ResourceSeconds { cpus, devices }: ResourceSeconds) -> v1::ResourceSeconds {
    let devices = devices.into_iter().map(|(class, seconds)| (class.0, seconds)).collect();
    v1::ResourceSeconds { cpus, devices }
}

pub fn job(entry: &JobEntry, reader: UserId) -> v1::Job {
    let (outcome, cause) = match entry.state {
        JobState::Unfinished => (v1::Outcome::Unspecified, 0),
        JobState::Lost => (v1::Outcome::Lost, 0),
        JobState::Finished(cause) if entry.has_succeeded() => {
            (v1::Outcome::Succeeded, cause as i32)
        }
        JobState::Finished(cause) if entry.started_us.is_some() => {
            (v1::Outcome::Failed, cause as i32)
        }
        JobState::Finished(cause) => (v1::Outcome::Cancelled, cause as i32),
    };
    let (exit_code, signal) = match entry.exit {
        Some(ExitStatus::Code(code)) => (Some(code), None),
        Some(ExitStatus::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    let ms = |from_us: u64, to_us: Option<u64>| {
        to_us.unwrap_or(entry.until_us).saturating_sub(from_us) / 1000
    };
    v1::Job {
        id: entry.id.to_string(),
        name: entry.name.clone(),
        uid: entry.user.0,
        command: Viewer::of(reader).command(entry.user, &entry.command),
        detached: entry.detached,
        outcome: outcome.into(),
        cause,
        exit_code,
        signal,
        oom_kills: entry.oom_kills,
        peak_memory_bytes: entry.peak_bytes,
        submitted: timestamp(entry.submitted_us),
        started: entry.started_us.map(timestamp),
        ended: entry.ended_us.map(timestamp),
        released: matches!(entry.state, JobState::Finished(_)).then(|| timestamp(entry.until_us)),
        wait_ms: ms(entry.submitted_us, entry.started_us),
        run_ms: entry.started_us.map_or(0, |started_us| ms(started_us, entry.ended_us)),
        cpus: entry.cpus,
        devices: entry.devices.iter().map(|(class, count)| (class.0.clone(), *count)).collect(),
    }
}
