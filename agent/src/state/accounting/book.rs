//! The accounts in memory, and as lines of the file.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use resource_manager::{HoldId, MAX_HOLDS, UserId};
use serde::{Deserialize, Serialize};

use super::job::{JobEntry, JobState};
use super::weeks::{Usage, Week, Weeks};

/// How many finished jobs are kept one by one.
pub const KEPT: usize = MAX_HOLDS;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// It replaces an earlier line of the same job.
    Job(Arc<JobEntry>),
    Week(Week, UserId, Usage),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Book {
    unfinished: BTreeMap<HoldId, Arc<JobEntry>>,
    /// The latest last.
    finished: VecDeque<Arc<JobEntry>>,
    /// How many of those are each user's.
    counts: BTreeMap<UserId, usize>,
    /// The use of the jobs that have left `finished`.
    earlier: Weeks,
}

impl Book {
    /// A line that a crash or a full disk has cut short is left out.
    pub fn parse(text: &[u8]) -> Self {
        let mut book = Self::default();
        for line in text.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice) {
            match line {
                Line::Job(job) => book.add(job),
                Line::Week(week, user, usage) => drop(book.earlier.0.insert((week, user), usage)),
            }
        }
        book
    }

    pub fn lines(&self) -> impl Iterator<Item = Line> {
        let weeks = self.earlier.0.iter();
        let weeks = weeks.map(|(&(week, user), usage)| Line::Week(week, user, usage.clone()));
        weeks.chain(self.jobs().cloned().map(Line::Job))
    }

    pub fn add(&mut self, mut job: Arc<JobEntry>) {
        // An agent that has just started does not yet know the members of any class.
        let knew_more = |earlier: &Arc<JobEntry>| earlier.devices.len() > job.devices.len();
        if let Some(earlier) = self.unfinished.remove(&job.id).filter(knew_more) {
            let job = Arc::make_mut(&mut job);
            job.devices.clone_from(&earlier.devices);
            job.shares.clone_from(&earlier.shares);
        }
        if job.state == JobState::Unfinished {
            return drop(self.unfinished.insert(job.id, job));
        }
        *self.counts.entry(job.user).or_default() += 1;
        self.finished.push_back(job);
        if self.finished.len() > KEPT {
            self.evict();
        }
    }

    /// The oldest job of the user with the most goes, so that one user's sweep leaves the others theirs.
    fn evict(&mut self) -> Option<()> {
        let (user, count) = self.counts.iter_mut().max_by_key(|(_, count)| **count)?;
        let oldest =
            self.finished.remove(self.finished.iter().position(|job| job.user == *user)?)?;
        *count -= 1;
        self.earlier.add(&oldest);
        Some(())
    }

    /// Marks as lost each unfinished job that `newer` does not know.
    pub fn lose_all_but(&mut self, newer: &Self) {
        let known = BTreeSet::from_iter(newer.jobs().map(|job| job.id));
        let gone = self.unfinished.values().filter(|job| !known.contains(&job.id));
        let lost = gone.map(|job| JobEntry { state: JobState::Lost, ..JobEntry::clone(job) });
        Vec::from_iter(lost).into_iter().for_each(|job| self.add(job.into()));
    }

    /// Adds what has happened since this was stored.
    pub fn merge(&mut self, newer: &Self) {
        newer.jobs().for_each(|job| self.add(job.clone()));
    }

    pub fn unfinished(&self, id: HoldId) -> Option<&JobEntry> {
        self.unfinished.get(&id).map(Arc::as_ref)
    }

    pub fn finished(&self) -> impl DoubleEndedIterator<Item = &Arc<JobEntry>> {
        self.finished.iter()
    }

    /// The job with this id, else the one that the user last submitted with this name.
    pub fn find(&self, user: UserId, word: &str) -> Option<&Arc<JobEntry>> {
        let by_id = word.parse().ok().and_then(|id| self.jobs().find(|job| job.id == id));
        let named = self.jobs().filter(|job| job.user == user && job.name == word);
        by_id.or_else(|| named.max_by_key(|job| job.submitted_us))
    }

    pub fn weeks(&self) -> Weeks {
        let mut weeks = self.earlier.clone();
        self.jobs().for_each(|job| weeks.add(job));
        weeks
    }

    fn jobs(&self) -> impl Iterator<Item = &Arc<JobEntry>> {
        self.finished.iter().chain(self.unfinished.values())
    }
}

#[cfg(test)]
pub mod tests {
    use resource_manager::ClassName;

    use super::*;
    use crate::state::files::line;

    pub const FORMAT_1: &[u8] =
        include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/accounting-1.jsonl"));

    fn text(book: &Book) -> Vec<u8> {
        book.lines().flat_map(|next| line(&next)).collect()
    }

    #[test]
    fn accounts_of_format_1_open_whole() {
        assert_eq!(str::from_utf8(&text(&Book::parse(FORMAT_1))), str::from_utf8(FORMAT_1));
    }

    /// It has 2 GPUs and 4 CPUs from 22:00 on Sunday, is deleted at 01:00, is gone at 01:30, and is released at 02:00.
    #[test]
    fn a_job_counts_in_each_week_for_what_it_had_there() {
        let mut weeks = Weeks::default();
        weeks.add(Book::parse(FORMAT_1).find(UserId(1000), "train").unwrap());
        let hours = |usage: &Usage| {
            let both = [&usage.held, &usage.held_over];
            let both = both.map(|had| {
                [had.cpus, had.devices[&ClassName("gpu".into())]].map(|secs| secs / 3600.0)
            });
            (usage.jobs, usage.wait_seconds, both)
        };
        assert_eq!(
            Vec::from_iter(weeks.0.values().map(hours)),
            [(1, 600.0, [[8.0, 4.0], [0.0, 0.0]]), (0, 0.0, [[6.0, 4.0], [2.0, 2.0]])]
        );
        let monday = weeks.0.keys().last().unwrap().0.start_us();
        assert!(crate::linux::timestamp(monday).starts_with("2026-12-28T00:00:00"));
    }

    #[test]
    fn old_jobs_leave_the_list_and_stay_in_the_totals() {
        let job = Book::parse(FORMAT_1).find(UserId(1000), "train").unwrap().clone();
        let mut book = Book::default();
        book.add(JobEntry { user: UserId(7), started_us: None, ..(*job).clone() }.into());
        (0..2 * KEPT as u64)
            .for_each(|id| book.add(JobEntry { id: HoldId(id), ..(*job).clone() }.into()));
        let again = Book::parse(&text(&book));
        assert!(again.find(UserId(7), "train").is_some());
        assert_eq!(again.lines().count(), KEPT + 2);
        assert_eq!(again.weeks().0.values().map(|usage| usage.jobs).sum::<u64>(), 2 * KEPT as u64);
    }
}
