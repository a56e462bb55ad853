//! What each user's jobs had in each week. These types are a stored format.

use std::collections::BTreeMap;

use resource_manager::{ClassName, UserId};
use serde::{Deserialize, Serialize};

use super::job::JobEntry;

const DAY_US: u64 = 24 * 3600 * 1_000_000;
const WEEK_US: u64 = 7 * DAY_US;
/// 1970 began on a Thursday.
const FIRST_MONDAY_US: u64 = 4 * DAY_US;
/// The most that are kept, of all users together, and the most weeks over which one job is spread.
const MAX_ROWS: usize = 10_000;
const MAX_WEEKS: usize = 520;

/// From one Monday to the next, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Week(pub u32);

impl Week {
    pub fn of(time_us: u64) -> Self {
        Self((time_us.saturating_sub(FIRST_MONDAY_US) / WEEK_US) as u32)
    }

    pub fn start_us(self) -> u64 {
        u64::from(self.0).saturating_mul(WEEK_US).saturating_add(FIRST_MONDAY_US)
    }

    /// How much of the time between two moments is in this week.
    fn seconds(self, from_us: u64, to_us: u64) -> f64 {
        let end_us = self.start_us().saturating_add(WEEK_US);
        to_us.min(end_us).saturating_sub(from_us.max(self.start_us())) as f64 / 1e6
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Those that started in this week, and their waits.
    pub jobs: u64,
    pub wait_seconds: f64,
    pub longest_wait_seconds: f64,
    pub held: ResourceSeconds,
    /// The part of that in which the jobs were draining.
    pub held_over: ResourceSeconds,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceSeconds {
    pub cpus: f64,
    pub devices: BTreeMap<ClassName, f64>,
}

impl ResourceSeconds {
    fn add(&mut self, job: &JobEntry, week: Week, from_us: u64) {
        self.cpus +=
            f64::from(job.cpus) * week.seconds(from_us, job.vacated_us.unwrap_or(job.until_us));
        for (class, count) in &job.devices {
            *self.devices.entry(class.clone()).or_default() +=
                f64::from(*count) * week.seconds(from_us, job.until_us);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weeks(pub BTreeMap<(Week, UserId), Usage>);

impl Weeks {
    pub fn add(&mut self, job: &JobEntry) {
        let Some(started_us) = job.started_us else { return };
        let first = Week::of(started_us);
        let usage = self.0.entry((first, job.user)).or_default();
        let waited = started_us.saturating_sub(job.submitted_us) as f64 / 1e6;
        usage.jobs = usage.jobs.saturating_add(1);
        usage.wait_seconds += waited;
        usage.longest_wait_seconds = usage.longest_wait_seconds.max(waited);

        for week in (first.0..=Week::of(job.until_us).0).take(MAX_WEEKS).map(Week) {
            let usage = self.0.entry((week, job.user)).or_default();
            usage.held.add(job, week, started_us);
            usage.held_over.add(job, week, job.ended_us.unwrap_or(job.until_us));
        }
        while self.0.len() > MAX_ROWS {
            self.0.pop_first();
        }
    }
}
