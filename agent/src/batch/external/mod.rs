//! The adapter for workloads that another manager runs, such as Slurm's jobs and systemd's services.
//!
//! `acquire` reserves, and later binds the hold to the manager's cgroup. The hold is unwanted when it
//! is released or that cgroup is removed, and gone when the cgroup is empty. The agent only reads the
//! cgroup, and signals nothing in it.

mod bound;
mod notes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use holdover_api::v1;
use resource_manager::{Cause, Change, Effect, Hold, HoldId, Input, Ledger, Phase, Request};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::bound::Bound;
pub use self::notes::merge_notes;
use crate::batch::run::{Caller, Jobs, NEWS_DELAY, Progress, RETRY, SWEEP, start_of};
use crate::devices::ScanContext;
use crate::engine::Later;
use crate::linux::cgroups::Cgroup;
use crate::linux::process::{Process, ProcessId};
use crate::linux::task_watch::TaskWatch;

/// Who answers for a hold. This is what is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Custody {
    /// These processes wait for it, or have yet to accept it. It ends with the last, or it would be nobody's for ever.
    Awaited(Vec<ProcessId>),
    /// Its manager has it, and must release it.
    Handed,
    Bound(Bound),
}

pub enum Event {
    CallerExited(HoldId, ProcessId),
    Retry,
    Sweep,
    News,
}

struct Entry {
    custody: Custody,
    /// It is granted, nothing is in its way, and its callers have been told so.
    offered: bool,
    /// Why it cannot be granted.
    failure: Option<String>,
    progress: watch::Sender<Progress>,
}

pub struct Acquired {
    root: Cgroup,
    watch: TaskWatch,
    entries: BTreeMap<HoldId, Entry>,
    exits: JoinSet<Event>,
    inputs: VecDeque<Input>,
    changed: BTreeSet<HoldId>,
    /// Those that are granted, and cannot be handed over yet.
    postponed: Later,
    /// Those of whose cgroup no event may tell.
    doubts: Later,
    /// Waiters whose reasons have changed.
    news: Later,
}

impl Acquired {
    pub fn new(root: Cgroup, watch: TaskWatch) -> Self {
        Self {
            root,
            watch,
            entries: BTreeMap::new(),
            exits: JoinSet::new(),
            inputs: VecDeque::new(),
            changed: BTreeSet::new(),
            postponed: Later::by(RETRY),
            doubts: Later::by(SWEEP),
            news: Later::by(NEWS_DELAY),
        }
    }

    pub async fn next(&mut self) -> Event {
        tokio::select! {
            Some(Ok(event)) = self.exits.join_next() => event,
            () = self.postponed.due() => Event::Retry,
            () = self.doubts.due() => Event::Sweep,
            () = self.news.due() => Event::News,
        }
    }

    pub fn handle(&mut self, ledger: &Ledger, jobs: &mut Jobs, event: Event) {
        match event {
            Event::CallerExited(id, caller) => {
                if let Some(Entry { custody: Custody::Awaited(callers), .. }) =
                    self.entries.get_mut(&id)
                {
                    callers.retain(|other| *other != caller);
                    self.inputs.extend(callers.is_empty().then(|| orphan(id)));
                    self.changed.insert(id);
                }
            }
            Event::Retry => {
                self.postponed.take().into_iter().for_each(|id| self.hand(ledger, jobs, id))
            }
            Event::Sweep => self.doubts.take().into_iter().for_each(|id| self.look(ledger, id)),
            Event::News => self.news.take().into_iter().for_each(|id| self.publish(ledger, id)),
        }
    }

    pub fn carry_out(&mut self, ledger: &Ledger, jobs: &mut Jobs, effect: Effect) {
        match effect {
            Effect::Explain(id) if self.is_untold(id) => self.publish(ledger, id),
            Effect::Explain(id) => self.news.add(id),
            Effect::Start(id) => self.hand(ledger, jobs, id),
            Effect::Changed(id, Change::Running | Change::Draining(_)) => self.publish(ledger, id),
            Effect::Terminate(id) | Effect::Kill(id) => self.look(ledger, id),
            Effect::Finished(hold, outcome) => {
                self.watch.unwatch(hold.id);
                if let Some(entry) = self.entries.remove(&hold.id) {
                    self.root.acquired(hold.id).remove_if_unused();
                    entry.progress.send_replace(Progress::finished(
                        ledger,
                        &hold,
                        outcome,
                        entry.failure,
                    ));
                }
            }
            _ => {}
        }
    }

    /// The hold with this id, or the one that has this name now.
    pub fn find<'a>(&self, ledger: &'a Ledger, word: &str) -> Option<&'a Hold> {
        let mut holds = self.entries.keys().filter_map(|id| ledger.hold(*id));
        holds.find(|hold| {
            word.parse() == Ok(hold.id) || (!hold.forgotten && hold.request.name.as_str() == word)
        })
    }

    /// Queues a new hold.
    pub fn submit(&mut self, id: HoldId, request: Request) {
        self.adopt(id, Custody::Awaited(Vec::new()));
        self.inputs.push_back(Input::Submit(id, Request { open_ended: true, ..request }));
    }

    /// Has `caller` wait for a hold, unless it has been handed over.
    pub fn attend(&mut self, id: HoldId, caller: Caller) -> Option<watch::Receiver<Progress>> {
        let entry = self.entries.get_mut(&id)?;
        let progress = entry.progress.subscribe();
        if let Custody::Awaited(callers) = &mut entry.custody
            && !callers.contains(&caller.id)
        {
            callers.push(caller.id);
            self.changed.insert(id);
            self.on_exit(id, caller.id, caller.process);
        }
        Some(progress)
    }

    /// A caller has heard of the grant, so the hold is its manager's.
    pub fn accept(&mut self, ledger: &Ledger, id: HoldId) -> Result<(), String> {
        let wanted = ledger.hold(id).filter(|hold| hold.drain().is_none());
        match wanted.zip(self.entries.get(&id).filter(|entry| entry.offered)) {
            Some((hold, Entry { custody: Custody::Awaited(_), .. })) => {
                self.entrust(hold, Custody::Handed)
            }
            Some(_) => Ok(()),
            None => {
                Err(format!("the hold {id} is not granted, or has been released; acquire it again"))
            }
        }
    }

    /// The hold of this name that drains until a process in this cgroup has gone.
    pub fn waiting_for<'a>(
        &self,
        ledger: &'a Ledger,
        name: &str,
        cgroup: &Path,
    ) -> Option<&'a Hold> {
        let mut draining = ledger
            .resource_holders()
            .filter(|it| it.drain().is_some() && !it.is_vacated() && !it.is_abandoned());
        draining.find(|hold| {
            hold.request.name.as_str() == name
                && self.bound(hold.id).is_some_and(|it| cgroup.starts_with(&it.path))
        })
    }

    /// Takes up a stored hold.
    pub async fn recover(&mut self, id: HoldId, mut custody: Custody) -> Result<(), String> {
        if let Custody::Awaited(callers) = &mut custody {
            for caller in std::mem::take(callers) {
                let process = Process::reopen(caller).await;
                let process =
                    process.map_err(|it| format!("cannot watch pid {}: {it}", caller.pid))?;
                callers.extend(process.is_some().then_some(caller));
                process.into_iter().for_each(|it| self.on_exit(id, caller, it.into()));
            }
        }
        self.adopt(id, custody);
        Ok(())
    }

    /// Catches up on what became of a recovered hold while the agent was down.
    pub fn resume(&mut self, ledger: &Ledger, id: HoldId) {
        match self.custody(id) {
            None => return,
            Some(Custody::Awaited(callers)) if callers.is_empty() => {
                self.inputs.push_back(orphan(id))
            }
            Some(Custody::Bound(_)) => self.inputs.push_back(Input::Started(id)),
            Some(_) => {}
        }
        self.changed.insert(id);
        self.look(ledger, id);
        self.publish(ledger, id);
    }

    /// The processes that wait for a hold.
    pub fn waiters(&self, id: HoldId) -> Vec<u32> {
        match self.custody(id) {
            Some(Custody::Awaited(callers)) => callers.iter().map(|caller| caller.pid).collect(),
            _ => Vec::new(),
        }
    }

    pub fn fail(&mut self, id: HoldId, cause: String) {
        self.entries.entry(id).and_modify(|entry| entry.failure = Some(cause));
        self.inputs.push_back(Input::drain(id, Cause::Failed));
    }

    /// Tells the callers of a granted hold what they still wait for.
    pub fn postpone(&self, id: HoldId, obstacle: v1::Obstacle) {
        if let Some(entry) = self.entries.get(&id) {
            entry.progress.send_replace(Progress::Waiting(vec![obstacle]));
        }
    }

    pub fn has(&self, id: HoldId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn custody(&self, id: HoldId) -> Option<&Custody> {
        self.entries.get(&id).map(|entry| &entry.custody)
    }

    pub fn progress(&self, id: HoldId) -> Option<watch::Receiver<Progress>> {
        self.entries.get(&id).map(|entry| entry.progress.subscribe())
    }

    pub fn take_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    pub fn take_changed(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.changed)
    }

    /// Adds what a survey needs to know of these holds.
    pub fn add_context(&self, ledger: &Ledger, context: &mut ScanContext) {
        for hold in self.entries.keys().filter_map(|id| ledger.hold(*id)) {
            context.add_devices(hold);
            // Whatever is in its cgroup after that is another's.
            let bound = self.bound(hold.id).filter(|_| !hold.is_vacated());
            context.containers.extend(bound.map(|it| (it.path.clone(), hold.id)));
        }
    }

    fn adopt(&mut self, id: HoldId, custody: Custody) {
        let progress = watch::Sender::new(Progress::Waiting(Vec::new()));
        let offered = !matches!(custody, Custody::Awaited(_));
        self.entries.insert(id, Entry { custody, offered, failure: None, progress });
    }

    fn on_exit(&mut self, id: HoldId, caller: ProcessId, process: Arc<Process>) {
        self.exits.spawn(async move {
            process.exited().await;
            Event::CallerExited(id, caller)
        });
    }

    /// Tells the callers of a granted hold, once the agent's own jobs have left its CPUs.
    fn hand(&mut self, ledger: &Ledger, jobs: &mut Jobs, id: HoldId) {
        let (Some(Hold { phase: Phase::Reserved(grant), .. }), Some(entry)) =
            (ledger.hold(id), self.entries.get_mut(&id))
        else {
            return;
        };
        if !matches!(&entry.custody, Custody::Awaited(callers) if !callers.is_empty()) {
            return;
        }
        if let Some(obstacle) = jobs.lodger(ledger, &grant.cpus) {
            self.postpone(id, obstacle);
            return self.postponed.add(id);
        }
        entry.offered = true;
        self.publish(ledger, id);
    }

    fn is_untold(&self, id: HoldId) -> bool {
        self.entries
            .get(&id)
            .is_some_and(|it| *it.progress.borrow() == Progress::Waiting(Vec::new()))
    }

    /// Tells a hold's callers where it stands. A change of its custody must be stored first.
    pub fn publish(&self, ledger: &Ledger, id: HoldId) {
        let (Some(hold), Some(entry)) = (ledger.hold(id), self.entries.get(&id)) else { return };
        entry.progress.send_replace(match &hold.phase {
            Phase::Reserved(grant) | Phase::Running(grant) if entry.offered => {
                let cgroup = self.bound(id).map(Bound::to_string);
                Progress::Running(v1::Start { cgroup, ..start_of(ledger, hold, grant) })
            }
            _ => Progress::of(ledger, hold, entry.failure.clone()),
        });
    }
}

fn orphan(id: HoldId) -> Input {
    Input::Drain { id, cause: Cause::Orphaned, grace: None, force: true }
}
