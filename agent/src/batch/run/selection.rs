//! The commands that act on several jobs in one step: delete them, or move them in the queue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use glob::Pattern;
use resource_manager::{Hold, HoldId, Input, Ledger, Name, Phase, UserId};

use super::{JobError, Jobs};
use crate::engine::{Command, Engine};
use crate::util::text::list;

#[derive(Clone, Copy, PartialEq)]
pub enum Whose {
    /// But root reaches anybody's job by its id.
    Caller,
    User(UserId),
    Anybody,
}

/// The jobs for which all of this holds.
pub struct Selection {
    pub caller: UserId,
    pub owner: Whose,
    /// Names or ids. With none, every job of the owner's is meant.
    pub jobs: Vec<String>,
    pub pattern: Option<Pattern>,
    pub is_waiting: bool,
}

/// Drains jobs. Replies with each, and with why each other one that was named is left alone.
pub struct Delete {
    pub selection: Selection,
    pub grace: Option<Duration>,
    pub force: bool,
}

impl Command for Delete {
    type Reply = (Vec<(HoldId, Name)>, Vec<JobError>);

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        let Self { selection, grace, force } = self;
        engine.step(|jobs: &mut Jobs, ledger| {
            let (holds, errors) = jobs.select(ledger, &selection);
            let ids = holds.iter().map(|hold| hold.id).collect();
            jobs.inputs.push_back(Input::Delete { ids, grace, force });
            (holds.iter().map(|hold| (hold.id, hold.request.name.clone())).collect(), errors)
        })
    }
}

#[derive(Clone, Copy)]
pub enum Priority {
    Exactly(i32),
    Top,
    Bottom,
}

/// Gives those of the jobs that wait a priority. Replies with them, and with that.
pub struct Prioritize(pub Selection, pub Priority);

impl Command for Prioritize {
    type Reply = Result<(Vec<HoldId>, i32), JobError>;

    fn execute(self, engine: &mut Engine) -> Self::Reply {
        engine.step(|jobs: &mut Jobs, ledger| {
            let (holds, mut errors) = jobs.select(ledger, &self.0);
            errors.pop().map_or(Ok(()), Err)?;
            let waiting = holds.into_iter().filter(|hold| hold.phase == Phase::Waiting);
            let ids = BTreeSet::from_iter(waiting.map(|hold| hold.id));
            // Later jobs come with 0.
            let others =
                ledger.queue().filter(|hold| !ids.contains(&hold.id)).map(|hold| hold.priority);
            let priority = match self.1 {
                Priority::Exactly(priority) => priority,
                Priority::Top => others.fold(0, i32::max).saturating_add(1),
                Priority::Bottom => others.fold(0, i32::min).saturating_sub(1),
            };
            let ids = Vec::from_iter(ids);
            jobs.inputs.push_back(Input::Prioritize(ids.clone(), priority));
            Ok((ids, priority))
        })
    }
}

impl Jobs {
    /// In order of arrival.
    fn select<'a>(
        &self,
        ledger: &'a Ledger,
        selection: &Selection,
    ) -> (Vec<&'a Hold>, Vec<JobError>) {
        let Selection { caller, owner, jobs, pattern, is_waiting } = selection;
        let is_owned = |hold: &Hold| match owner {
            Whose::Caller => hold.request.user == *caller,
            Whose::User(user) => hold.request.user == *user,
            Whose::Anybody => true,
        };
        let owned = ledger.unsorted().filter(|hold| is_owned(hold));
        let (mut holds, mut errors) = (Vec::new(), Vec::new());
        if jobs.is_empty() {
            holds.extend(owned.filter(|hold| self.jobs.contains_key(&hold.id)));
        } else {
            let named = owned.filter_map(|hold| Some((hold.current_name()?, hold)));
            let named = BTreeMap::from_iter(named);
            for word in jobs {
                let by_id = word.parse().ok().and_then(|id| ledger.hold(id));
                match by_id.or(named.get(word.as_str()).copied()) {
                    None => errors.push(not_found(ledger, word.clone())),
                    Some(hold) if hold.is_pod() => errors.push(JobError::Pod(word.clone())),
                    Some(hold) if !self.jobs.contains_key(&hold.id) => {
                        errors.push(JobError::External(word.clone()))
                    }
                    Some(hold) if hold.request.user != *caller && !caller.is_root() => {
                        errors.push(JobError::NotYours(word.clone()))
                    }
                    Some(hold) => holds.push(hold),
                }
            }
        }
        let has_started =
            |hold: &Hold| self.jobs.get(&hold.id).is_some_and(|job| job.record.started);
        let matches = |hold: &Hold| {
            pattern.as_ref().is_none_or(|glob| glob.matches(hold.request.name.as_str()))
        };
        holds.retain(|hold| matches(hold) && !(*is_waiting && has_started(hold)));
        holds.retain(|hold| *owner == Whose::Caller || is_owned(hold));
        holds.sort_by_key(|hold| (hold.seq, hold.id));
        holds.dedup_by_key(|hold| hold.id);
        (holds, errors)
    }
}

fn not_found(ledger: &Ledger, job: String) -> JobError {
    let named = ledger.unsorted().filter(|hold| hold.request.name.as_str() == job);
    let others = list(named.map(|Hold { id, forgotten, request, .. }| match forgotten {
        true => format!("{id} (force-deleted)"),
        false => format!("{id} (uid {})", request.user.0),
    }));
    if others.is_empty() { JobError::NoSuchJob(job) } else { JobError::OnlyNamesakes(job, others) }
}
