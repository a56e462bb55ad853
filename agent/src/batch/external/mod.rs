//! Holds for workloads that another manager runs, such as Slurm's jobs and systemd's services.
//!
//! `acquire` reserves, and later binds the hold to the manager's cgroup. The hold drains when it
//! is released or that cgroup is removed, and ends when the cgroup is empty. The agent only reads the
//! cgroup, and signals nothing in it.

mod bound;
mod commands;
mod xattr;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use resource_manager::{
    Cause, Change, Effect, Hold, HoldId, Input, Ledger, Moment, Obstacle, Phase,
};
use tracing::warn;

pub use self::bound::is_kept;
use self::commands::CallerExited;
pub use self::commands::{Accept, Acquire, AcquireError, Bind, Release};
pub use self::xattr::merge_xattrs;
use super::RECHECK_PERIOD;
use crate::devices::ScanContext;
use crate::engine::{Clearance, Deferred, Details, Handle, Reporter, Workload};
use crate::linux;
use crate::linux::cgroups::Cgroup;
use crate::linux::process::Process;
use crate::linux::task_watch::{TaskWatch, Watched};
use crate::state::{Bound, Custody, Owner};

struct Entry {
    custody: Custody,
    /// It is granted, nothing is in its way, and its callers have been told so.
    offered: bool,
    reporter: Reporter,
    watched: Option<Watched>,
}

pub struct ExternalHolds {
    root: Cgroup,
    engine: Handle,
    watch: TaskWatch,
    entries: BTreeMap<HoldId, Entry>,
    inputs: VecDeque<Input>,
    changed: BTreeSet<HoldId>,
    /// Holds of whose cgroup no event may tell.
    rechecks: Deferred,
    /// Waiters whose reasons have changed.
    reports: Deferred,
}

impl ExternalHolds {
    pub fn new(root: Cgroup, engine: Handle, watch: TaskWatch) -> Self {
        let (entries, inputs, changed, rechecks, reports) = Default::default();
        Self { root, engine, watch, entries, inputs, changed, rechecks, reports }
    }

    /// Resumes a stored hold, with those of its callers that still run.
    pub async fn recover(&mut self, hold: &mut Hold, mut custody: Custody) -> linux::Result<()> {
        hold.request.open_ended = true;
        if let Custody::Awaited(callers) = &mut custody {
            for caller in std::mem::take(callers) {
                if let Some(process) = Process::reopen(caller).await? {
                    callers.push(caller);
                    self.engine.notify_on_exit(process.into(), CallerExited(hold.id, caller));
                }
            }
        }
        self.insert(hold.id, custody);
        Ok(())
    }

    fn insert(&mut self, id: HoldId, custody: Custody) {
        let offered = !matches!(custody, Custody::Awaited(_));
        let entry = Entry { custody, offered, reporter: Reporter::new(), watched: None };
        self.entries.insert(id, entry);
    }

    fn bound(&self, id: HoldId) -> Option<&Bound> {
        if let Custody::Bound(bound) = &self.entries.get(&id)?.custody { Some(bound) } else { None }
    }

    /// Tells a hold's callers where it stands.
    fn publish(&self, ledger: &Ledger, id: HoldId) {
        let (Some(hold), Some(entry)) = (ledger.hold(id), self.entries.get(&id)) else { return };
        if entry.offered && matches!(hold.phase, Phase::Reserved(_) | Phase::Running(_)) {
            entry.reporter.publish_grant(ledger, hold, self.bound(id).map(Bound::to_string));
        } else {
            entry.reporter.publish(ledger, hold);
        }
    }
}

impl Workload for ExternalHolds {
    fn has(&self, id: HoldId) -> bool {
        self.entries.contains_key(&id)
    }

    /// The xattr is written first, because a restart believes it over the journal.
    fn save(&self, hold: &Hold) -> Option<Owner> {
        let custody = &self.entries.get(&hold.id)?.custody;
        self.write_xattr(hold, custody).unwrap_or_else(|error| warn!("{error}"));
        Some(Owner::Acquired(custody.clone()))
    }

    fn describe(&self, _: &Ledger, id: HoldId) -> Option<Details> {
        let progress = Some(self.entries.get(&id)?.reporter.subscribe());
        let cgroups =
            Vec::from_iter(self.bound(id).map(|to| bound::cgroup(to, self.root.hierarchy())));
        Some(Details { progress, cgroups, is_external: true, ..Details::default() })
    }

    fn cgroup(&self, id: HoldId) -> Option<Cgroup> {
        Some(bound::cgroup(self.bound(id)?, self.root.hierarchy()))
    }

    fn add_to_scan(&self, ledger: &Ledger, context: &mut ScanContext) {
        for hold in self.entries.keys().filter_map(|id| ledger.hold(*id)) {
            context.add_devices(hold);
            // Once it is vacated, whatever is in its cgroup is another's.
            if !hold.is_vacated()
                && let Some(bound) = self.bound(hold.id)
            {
                context.containers.insert(bound.path.clone(), hold.id);
            }
        }
    }

    fn take_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    fn take_changed(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.changed)
    }

    fn on_effect(&mut self, ledger: &Ledger, effect: Effect) {
        match effect {
            Effect::Explain(id) => {
                if let (Some(hold), Some(entry)) = (ledger.hold(id), self.entries.get(&id)) {
                    entry.reporter.explain(ledger, hold, &mut self.reports);
                }
            }
            Effect::Changed(id, Change::Running | Change::Draining(_)) => self.publish(ledger, id),
            Effect::Terminate(id) | Effect::Kill(id) => self.check(ledger, id),
            Effect::Finished(hold, outcome) => {
                if let Some(Entry { reporter, .. }) = self.entries.remove(&hold.id) {
                    self.root.acquired(hold.id).remove_if_unused();
                    reporter.send(reporter.last(ledger, &hold, outcome));
                }
            }
            _ => {}
        }
    }

    /// Checks the holds that are in a waiter's way, in case the kernel's event for them was lost.
    fn on_wait(&mut self, obstacles: &[Obstacle]) {
        for holder in obstacles.iter().filter_map(Obstacle::holder) {
            if self.bound(holder).is_some() {
                self.rechecks.add(holder, RECHECK_PERIOD);
            }
        }
    }

    fn check_cgroups(&mut self, ledger: &Ledger, id: HoldId) {
        self.check(ledger, id);
    }

    fn next_deadline(&self) -> Option<Moment> {
        self.rechecks.deadline().into_iter().chain(self.reports.deadline()).min()
    }

    fn tick(&mut self, ledger: &Ledger) {
        for id in self.rechecks.take_due() {
            self.check(ledger, id);
        }
        for id in self.reports.take_due() {
            self.publish(ledger, id);
        }
    }

    fn resume(&mut self, ledger: &Ledger) {
        for id in ledger.holds().into_iter().map(|hold| hold.id) {
            match self.entries.get(&id).map(|entry| &entry.custody) {
                None => continue,
                Some(Custody::Awaited(callers)) if callers.is_empty() => {
                    self.inputs.push_back(orphan(id))
                }
                Some(Custody::Bound(_)) => self.inputs.push_back(Input::Started(id)),
                Some(_) => {}
            }
            self.changed.insert(id);
            self.check(ledger, id);
            self.publish(ledger, id);
        }
    }

    fn waiters(&self, id: HoldId) -> Vec<u32> {
        match self.entries.get(&id).map(|entry| &entry.custody) {
            Some(Custody::Awaited(callers)) => callers.iter().map(|caller| caller.pid).collect(),
            _ => Vec::new(),
        }
    }

    fn after_preflight(&mut self, ledger: &Ledger, hold: &Hold, clearance: Clearance) {
        let is_awaited = !self.waiters(hold.id).is_empty();
        let (true, Some(entry)) = (is_awaited, self.entries.get_mut(&hold.id)) else { return };
        match clearance {
            Clearance::Passed => {
                entry.offered = true;
                self.publish(ledger, hold.id);
            }
            Clearance::Blocked(obstacle) => {
                self.inputs.extend(entry.reporter.postpone(ledger, hold, obstacle))
            }
            Clearance::Failed(error) => {
                entry.reporter.failure = Some(error.to_string());
                self.inputs.push_back(Input::drain(hold.id, Cause::Failed));
            }
        }
    }
}

fn orphan(id: HoldId) -> Input {
    Input::Drain { id, cause: Cause::Orphaned, grace: None, force: true }
}
