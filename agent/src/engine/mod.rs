//! The one task that owns the ledger.
//!
//! Intent and evidence come in from the adapter, the surveys, the clock and the API. Each input's
//! effects are stored and carried out before anything else runs, so no reply can precede its record.

mod calls;
mod entry;
mod history;
mod later;
mod outside;
mod pods;
mod preflight;
pub mod trim;
mod waits;

use std::collections::VecDeque;
use std::time::Duration;

use holdover_api::v1::Source;
use resource_manager::{Cause, Change, Effect, HoldId, Input, Ledger, Moment, Node};
use tokio::sync::watch;
use tracing::warn;

use self::calls::Calls;
pub use self::calls::{Handle, Handles};
pub use self::entry::{Entry, timestamp};
pub use self::history::History;
pub use self::later::Later;
pub use self::outside::ScanLoop;
use self::preflight::Preflight;
use self::trim::Trim;
use self::waits::Waits;
use crate::batch::external::Acquired;
use crate::batch::run::{self, Jobs, Progress, Remains};
use crate::devices::ScanContext;
use crate::linux::hotplug::Hotplug;
use crate::linux::{now, topology};
use crate::pods::{Pods, Site};
use crate::state::history::HistoryLog;
use crate::state::journal::{Owner, Record, Store};

/// About as long as it takes a job to reach its first instruction, once it is told to start.
pub const HEAD_START: Duration = Duration::from_millis(2);

pub struct Engine {
    ledger: Ledger,
    jobs: Jobs,
    acquired: Acquired,
    pods: Option<Pods>,
    store: Store,
    history: History,
    waits: Waits,
    outside: ScanLoop,
    preflight: Preflight,
    /// The engine's own, for the ledger.
    inputs: VecDeque<Input>,
    hotplug: Hotplug,
    calls: Calls,
    trim: Trim,
    /// When to do what was put off so as not to compete with a start.
    chores_at: Option<Moment>,
}

impl Engine {
    /// Takes up the stored holds, and any that only the kernel remembers.
    pub async fn open(
        node: Node,
        (mut store, stored, remains): (Store, Vec<Record>, Remains),
        archive: HistoryLog,
        mut jobs: Jobs,
        mut acquired: Acquired,
        mut pods: Option<Pods>,
        outside: ScanLoop,
    ) -> Result<(Self, Handles), String> {
        let (mut holds, mut of_jobs) = (Vec::new(), Vec::new());
        for Record { mut hold, owner } in stored {
            match (owner, &mut pods) {
                (Owner::Job(record), _) => of_jobs.push((hold, record)),
                (Owner::Acquired(custody), _) => {
                    acquired.recover(hold.id, custody).await?;
                    hold.request.open_ended = true;
                    holds.push(hold);
                }
                (Owner::Pod(record), Some(pods)) => {
                    pods.recover(&hold, record);
                    holds.push(hold);
                }
                (Owner::Pod(_), None) => {
                    warn!("without --kubernetes, the pod {} is no longer held", hold.request.name);
                    store.remove(hold.id);
                }
            }
        }
        let known: Vec<_> = of_jobs.iter().map(|(hold, _)| hold.id).collect();
        holds.extend(jobs.recover(of_jobs, remains, &node.pool).await?);
        known.into_iter().filter(|id| jobs.record(*id).is_none()).for_each(|id| store.remove(id));
        let (ledger, effects) = Ledger::open(node, holds, now());
        let (handles, calls) = calls::open();
        let (history, (waits, trim)) = (History::new(archive), Default::default());
        let hotplug = Hotplug::listen().map_err(|it| format!("cannot listen for hotplug: {it}"))?;
        let mut engine = Self {
            ledger,
            jobs,
            acquired,
            pods,
            store,
            history,
            waits,
            outside,
            preflight: Preflight::new(),
            inputs: VecDeque::new(),
            hotplug,
            calls,
            trim,
            chores_at: None,
        };
        for hold in engine.ledger.holds() {
            engine.history.recovered(&engine.ledger, hold);
            // In case a mark could not be erased at its grant.
            engine.outside.mark_dirty(Some(hold).filter(|hold| !hold.is_vacated()));
            engine.jobs.resume(&engine.ledger, hold.id);
            engine.acquired.resume(&engine.ledger, hold.id);
        }
        engine.jobs.measure_leftover(&engine.ledger, None);
        engine.jobs.follow_cpus(&engine.ledger);
        engine.jobs.follow_devices(&engine.ledger);
        // Rules for devices that are about to be freed must be known, or they would never be lifted.
        engine.jobs.guard_devices(&engine.ledger, engine.outside.inventory());
        engine.carry_out(effects, engine.jobs.evidence());
        engine.settle(engine.jobs.evidence());
        Ok((engine, handles))
    }

    /// Never returns. It can be dropped between any two steps.
    pub async fn run(&mut self) {
        loop {
            tokio::select! {
                event = self.jobs.next() => {
                    // The adapters share one watch on cgroups.
                    if let run::Event::MaybeEmpty(ids) | run::Event::Sweep(ids) = &event {
                        for id in ids {
                            self.acquired.look(&self.ledger, *id);
                            self.pods.iter_mut().for_each(|pods| pods.look(&self.ledger, *id));
                        }
                    }
                    let via = self.jobs.handle(&self.ledger, self.outside.inventory(), event);
                    self.settle(via);
                }
                event = self.acquired.next() => {
                    self.acquired.handle(&self.ledger, &mut self.jobs, event);
                    self.settle(Source::Cgroupfs);
                }
                event = self.preflight.next() => self.handle_preflight(event),
                (input, via) = self.outside.next() => {
                    self.apply(input, via);
                    self.history.surveyed(&self.ledger);
                    self.plan_chores();
                }
                () = sleep_until(self.ledger.next_deadline()) => self.tell(Input::Tick),
                () = sleep_until(self.pods.as_ref().and_then(Pods::next_tick)) => drop(self.with_pods(Pods::tick)),
                () = self.hotplug.next() => {
                    self.refresh_topology();
                    self.jobs.follow_devices(&self.ledger);
                    self.tell(Input::Rescan);
                }
                () = self.trim.due() => {}
                () = sleep_until(self.chores_at) => self.do_chores(),
                Some(call) = self.calls.next() => self.answer(call).await,
            }
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn acquired(&self) -> &Acquired {
        &self.acquired
    }

    /// Where a job or an acquired hold stands, now and as that changes.
    pub fn progress(&self, id: HoldId) -> Option<watch::Receiver<Progress>> {
        self.jobs.progress(id).or_else(|| self.acquired.progress(id))
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn waits(&self) -> &Waits {
        &self.waits
    }

    /// What a survey needs to know of the workloads.
    pub fn context(&self) -> ScanContext {
        let mut context = self.jobs.context(&self.ledger);
        self.acquired.add_context(&self.ledger, &mut context);
        self.pods.iter().for_each(|pods| pods.add_context(&self.ledger, &mut context));
        context
    }

    /// Each way in which the guarantee is weaker now than at the start.
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        [self.store.caveat(), self.jobs.caveat()]
            .into_iter()
            .flatten()
            .chain(self.pods.iter().flat_map(Pods::caveats))
    }

    /// Lets the adapter act on a request, and then acts on what it has to tell the ledger.
    pub fn with_jobs<T>(&mut self, act: impl FnOnce(&mut Jobs, &Ledger) -> T) -> T {
        let result = act(&mut self.jobs, &self.ledger);
        self.settle(self.jobs.evidence());
        result
    }

    /// The same for acquired holds.
    pub fn with_acquired<T>(&mut self, act: impl FnOnce(&mut Acquired, &Ledger) -> T) -> T {
        let result = act(&mut self.acquired, &self.ledger);
        self.settle(Source::Cgroupfs);
        result
    }

    /// Records who overrides the kernel and why, and then does.
    pub fn abandon(&mut self, id: HoldId, by: &str, reason: &str) {
        self.ledger.hold(id).into_iter().for_each(|hold| self.history.abandoned(hold, by, reason));
        self.history.pass_on();
        self.tell(Input::Abandon(id));
    }

    /// Gives the ledger an intent.
    pub fn tell(&mut self, input: Input) {
        self.apply(input, self.jobs.evidence());
    }

    /// Each of these wakes another thread or process, which would take a CPU from a job that is starting.
    pub fn do_chores(&mut self) {
        self.chores_at = None;
        self.jobs.do_chores();
        self.history.pass_on();
    }

    fn plan_chores(&mut self) {
        if self.history.has_chores() || self.jobs.has_chores() {
            self.chores_at.get_or_insert_with(|| now() + HEAD_START);
        }
    }

    /// Leaves nothing put off, so that what is shown is up to date.
    fn catch_up(&mut self) {
        if self.ledger.is_behind() {
            self.tell(Input::Tick);
        }
        self.history.pass_on();
    }

    /// Writes the store anew if the last write failed.
    pub fn retry_store(&mut self) {
        self.store.retry();
    }

    /// Makes the state directory again if it has been removed. Returns whether it had.
    pub fn restore_store(&mut self) -> bool {
        self.store.restore()
    }

    /// Takes up a new config. What is granted stays so.
    pub fn configure(&mut self, node: Node, site: Site) {
        self.jobs.set_partitioning(site.partitions);
        self.pods.iter_mut().for_each(|pods| pods.configure(site.clone()));
        self.outside.watch_classes();
        let topology = self.ledger.node().topology.clone();
        self.tell(Input::Configure(Node { topology, ..node }.into()));
    }

    /// Notices CPUs that have come or gone.
    pub fn refresh_topology(&mut self) {
        if topology::online().is_ok_and(|online| online != *self.ledger.node().topology.online()) {
            match self.jobs.widen().and_then(|()| topology::read()) {
                Ok(topology) => {
                    self.pods.iter_mut().for_each(Pods::cpus_changed);
                    self.tell(Input::Topology(topology));
                    self.jobs.follow_cpus(&self.ledger);
                }
                Err(error) => warn!("{error}"),
            }
        }
    }

    fn apply(&mut self, input: Input, via: Source) {
        let effects = self.ledger.apply_fast(now(), input);
        self.carry_out(effects, via);
        self.settle(via);
    }

    /// Goes on until the adapter has nothing more to tell. `via` is what set this off.
    fn settle(&mut self, via: Source) {
        loop {
            let input = self
                .inputs
                .pop_front()
                .or_else(|| self.jobs.take_input())
                .or_else(|| self.acquired.take_input())
                .or_else(|| {
                    let pods = self.pods.as_mut()?;
                    pods.take_input().or_else(|| {
                        pods.follow(&self.ledger);
                        pods.take_input()
                    })
                });
            let mut changed = self.jobs.take_changed();
            changed.extend(self.pods.iter_mut().flat_map(Pods::take_changed));
            changed.into_iter().for_each(|id| self.save(id));
            for id in self.acquired.take_changed() {
                self.save(id);
                self.acquired.publish(&self.ledger, id);
            }
            let Some(input) = input else { break };
            let effects = self.ledger.apply_fast(now(), input);
            self.carry_out(effects, via);
        }
        self.jobs.end_step();
        self.plan_chores();
        self.jobs.guard_devices(&self.ledger, self.outside.inventory());
        self.outside.follow(&self.ledger);
        self.trim.follow(self.jobs.len() + self.pods.as_ref().map_or(0, Pods::len));
    }

    fn carry_out(&mut self, effects: Vec<Effect>, via: Source) {
        for effect in &effects {
            match effect {
                Effect::Changed(id, change) => {
                    // A pod that only names a device does not keep it from being reset meanwhile.
                    let used = matches!(
                        change,
                        Change::Reserved | Change::Extended(_) | Change::Draining(_)
                    );
                    self.outside.mark_dirty(self.ledger.hold(*id).filter(|_| used));
                    self.save(*id);
                }
                Effect::Finished(hold, _) => {
                    self.store.remove(hold.id);
                    self.preflight.forget(hold.id);
                }
                _ => {}
            }
        }
        // Before any start that needs it.
        self.pods.iter_mut().for_each(|pods| pods.seat_shared(&self.ledger));
        for effect in effects {
            self.history.record(&self.ledger, &effect, via);
            self.waits.record(&self.ledger, &effect);
            if let Some(pods) =
                self.pods.as_mut().filter(|pods| effect.hold().is_some_and(|id| pods.has(id)))
            {
                pods.carry_out(&self.ledger, effect);
                continue;
            }
            if let Effect::Explain(id) = effect {
                self.acquired.check_holders(&self.ledger, id);
                self.preflight.follow_those_ahead(self.ledger.obstacles(id));
            }
            match effect {
                Effect::Start(id) => self.prepare_start(id),
                _ if effect.hold().is_some_and(|id| self.acquired.has(id)) => {
                    self.acquired.carry_out(&self.ledger, &mut self.jobs, effect)
                }
                Effect::Scan(order) => self.outside.order(order, self.context()),
                Effect::Changed(id, ref change) if outlasts_the_store(change) => {
                    if let Some(record) = self.record(id) {
                        self.jobs.stamp(record);
                    }
                    self.jobs.carry_out(&self.ledger, self.outside.inventory(), effect);
                }
                _ => self.jobs.carry_out(&self.ledger, self.outside.inventory(), effect),
            }
        }
    }

    fn record(&self, id: HoldId) -> Option<Record> {
        let acquired = || self.acquired.custody(id).cloned().map(Owner::Acquired);
        let pod = || self.pods.as_ref()?.record(id).cloned().map(Owner::Pod);
        let owner = self.jobs.record(id).map(Owner::Job).or_else(acquired).or_else(pod)?;
        Some(Record { hold: self.ledger.hold(id)?.clone(), owner })
    }

    fn save(&mut self, id: HoldId) {
        if let Some(record) = self.record(id) {
            if self.acquired.has(id) {
                self.acquired.note(record.clone()).unwrap_or_else(|error| warn!("{error}"));
            }
            self.store.put(record);
        }
    }
}

/// Whether a change is worth a note on the job's cgroup. An exit is not: the kernel shows that itself.
fn outlasts_the_store(change: &Change) -> bool {
    match change {
        Change::Draining(cause) => *cause != Cause::Exited,
        _ => matches!(
            change,
            Change::Running | Change::Forgotten | Change::GraceShortened | Change::Abandoned
        ),
    }
}

/// Sleeps for ever if there is no deadline, so that an idle agent has no timer.
pub async fn sleep_until(deadline: Option<Moment>) {
    match deadline.map(|it| it.since(now())) {
        // A new timer is never ready at once, so a busy loop would pass over it at every turn.
        Some(Duration::ZERO) => tokio::task::coop::consume_budget().await,
        Some(left) => tokio::time::sleep(left).await,
        None => std::future::pending().await,
    }
}
