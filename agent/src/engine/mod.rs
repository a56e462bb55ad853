//! The one task that owns the ledger.
//!
//! Intent and evidence come in from the [`Workload`]s, the scans, the clock and [`Command`]s. Each input's
//! effects are stored and carried out before anything else runs, so no reply can precede its record.

mod commands;
mod deferred;
mod handle;
mod history;
mod preflight;
mod progress;
mod scans;
mod waits;
mod workload;

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use holdover_ebpf::CgroupId;
use resource_manager::{
    Change, Effect, Grant, Hold, HoldId, Input, Ledger, Moment, Node, Obstacle,
};
use tracing::warn;

pub use self::commands::{Abandon, AbandonError, Configure, Cordon, Follow, RestoreJournal};
pub use self::deferred::Deferred;
use self::deferred::sleep_until;
pub use self::handle::{Command, Handle, Inbox};
pub use self::history::History;
use self::preflight::Preflight;
pub use self::progress::{Granted, Progress, Reporter, Updates};
pub use self::scans::ScanLoop;
pub use self::waits::Waits;
pub use self::workload::{Clearance, Details, Hotplugged, Workload};
use crate::devices::ScanContext;
use crate::linux::hotplug::Hotplug;
use crate::linux::task_watch::{TaskWatch, Woken};
use crate::linux::{malloc, now, topology};
use crate::state::Record;
use crate::state::history::Source;
use crate::state::journal::Journal;

/// Longer than it takes from a holder's exit to its successor's first instruction.
/// What would take a CPU from that job is deferred for so long.
pub const HEAD_START: Duration = Duration::from_millis(5);
/// Fewer holds than this leave no memory that is worth giving back.
const MANY_HOLDS: usize = 32;

/// What the engine stores to, and what wakes it.
pub struct Io {
    pub journal: Journal,
    pub history: History,
    pub scans: ScanLoop,
    pub watch: TaskWatch,
    pub hotplug: Hotplug,
    pub inbox: Inbox,
}

pub struct Engine {
    ledger: Ledger,
    workloads: Vec<Box<dyn Workload>>,
    io: Io,
    waits: Waits,
    preflight: Preflight,
    /// Inputs for the ledger that come from the engine itself.
    inputs: VecDeque<Input>,
    /// What set off the step under way.
    source: Source,
    /// When to give freed memory back, and how many holds there were when that was last planned.
    trim: (Option<Moment>, usize),
}

impl Engine {
    /// Opens the ledger with the holds that the workloads have recovered.
    pub fn open(node: Node, holds: Vec<Hold>, workloads: Vec<Box<dyn Workload>>, io: Io) -> Self {
        let (ledger, effects) = Ledger::open(node, holds, now());
        let (waits, preflight, inputs, trim) = Default::default();
        let source = Source::None;
        let mut engine = Self { ledger, workloads, io, waits, preflight, inputs, source, trim };
        engine.source = engine.task_evidence();
        engine.io.history.recovered(&engine.ledger);
        // In case a mark could not be erased at its grant.
        for hold in engine.ledger.resource_holders().filter(|hold| !hold.is_vacated()) {
            engine.io.scans.mark_dirty(hold);
        }
        if let Some(tracker) = engine.io.scans.write_tracker() {
            let engine = &engine;
            tracker
                .resume(engine.ledger.granted().map(|hold| (hold, || engine.cgroup_id(hold.id))));
        }
        engine.for_each_workload(Workload::resume);
        engine.carry_out(effects);
        engine.settle();
        engine
    }

    /// Never returns. It can be dropped between any two steps.
    pub async fn run(&mut self) {
        loop {
            self.source = self.task_evidence();
            let timers = [self.preflight.deadline(), self.io.history.deadline(), self.trim.0];
            let deadlines = self.workloads.iter().map(|workload| workload.next_deadline());
            let deadline = deadlines.chain(timers).flatten().min();
            tokio::select! {
                Some(event) = self.io.inbox.events.recv() => event(self),
                woken = self.io.watch.next() => self.check_cgroups(woken),
                Some((id, volumes)) = self.preflight.next() => self.on_volumes_resolved(id, volumes),
                (input, source) = self.io.scans.next() => {
                    self.source = source;
                    self.apply(input);
                    self.io.history.scanned(&self.ledger);
                }
                () = self.io.hotplug.next() => {
                    self.refresh_topology();
                    self.on_hotplug(Hotplugged::Devices);
                    self.apply(Input::Rescan);
                }
                () = sleep_until(self.ledger.next_deadline()) => self.apply(Input::Tick),
                () = sleep_until(deadline) => self.tick(),
                Some(request) = self.io.inbox.requests.next() => {
                    request(self);
                    // The kernel's events are read only when this task lets go of the thread.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    /// Leaves every workload as it is.
    pub fn shutdown(&mut self) {
        self.io.history.close();
        self.for_each_workload(Workload::shutdown);
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn history(&self) -> &History {
        &self.io.history
    }

    pub fn waits(&self) -> &Waits {
        &self.waits
    }

    pub fn scans(&self) -> &ScanLoop {
        &self.io.scans
    }

    /// How the agent learns that a cgroup is empty.
    pub fn task_evidence(&self) -> Source {
        if self.io.watch.uses_probe() { Source::Ebpf } else { Source::Cgroupfs }
    }

    pub fn lost_events(&self) -> u64 {
        self.io.watch.lost()
    }

    /// The workloads of one kind, if this agent has that kind.
    pub fn get<W: Workload>(&self) -> Option<&W> {
        self.workloads.iter().find_map(|workload| (&**workload as &dyn Any).downcast_ref())
    }

    pub fn describe(&self, id: HoldId) -> Details {
        let mut workloads = self.workloads.iter();
        workloads.find_map(|workload| workload.describe(&self.ledger, id)).unwrap_or_default()
    }

    pub fn scan_context(&self) -> Arc<ScanContext> {
        let mut context = ScanContext::default();
        for workload in &self.workloads {
            workload.add_to_scan(&self.ledger, &mut context);
        }
        context.into()
    }

    /// Each way in which the guarantee is weaker now than at the start.
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let of_workloads =
            self.workloads.iter().flat_map(|workload| workload.caveats(&self.ledger));
        self.io.journal.caveat().into_iter().chain(of_workloads)
    }

    /// For a [`Command`]: lets its kind of workload act, and then applies all that follows.
    pub fn step<W: Workload, T>(&mut self, act: impl FnOnce(&mut W, &Ledger) -> T) -> T {
        let mut kinds = self.workloads.iter_mut().map(|workload| &mut **workload as &mut dyn Any);
        let workload = kinds.find_map(|kind| kind.downcast_mut());
        #[expect(clippy::expect_used, reason = "a kind's senders are started only with that kind")]
        let result = act(workload.expect("a command for a missing kind of workload"), &self.ledger);
        self.settle();
        result
    }

    /// For a [`Command`]: says what evidence the history is to name for what it frees.
    pub fn set_source(&mut self, source: Source) {
        self.source = source;
    }

    /// A workload of any kind that the kernel still shows on what a hold has been granted.
    pub fn in_the_way(&mut self, id: HoldId, grant: &Grant) -> Option<Obstacle> {
        self.workloads.iter_mut().find_map(|workload| workload.in_the_way(&self.ledger, id, grant))
    }

    /// Notices CPUs that have come or gone.
    pub fn refresh_topology(&mut self) {
        if topology::online().is_ok_and(|online| online != *self.ledger.node().topology.online()) {
            let Ok(topology) = topology::read().inspect_err(|error| warn!("{error}")) else {
                return;
            };
            self.on_hotplug(Hotplugged::CpusChanging);
            self.apply(Input::Topology(topology));
            self.on_hotplug(Hotplugged::CpusChanged);
        }
    }

    fn on_hotplug(&mut self, what: Hotplugged) {
        self.for_each_workload(|workload, ledger| workload.on_hotplug(ledger, what));
    }

    fn for_each_workload(&mut self, act: impl Fn(&mut dyn Workload, &Ledger)) {
        for workload in &mut self.workloads {
            act(&mut **workload, &self.ledger);
        }
    }

    fn check_cgroups(&mut self, Woken { by_probe, by_file, moved }: Woken) {
        for pid in moved {
            self.for_each_workload(|workload, _| workload.on_moved(pid));
        }
        // A job's signal must be known of before the exit that it causes.
        while let Ok(event) = self.io.inbox.events.try_recv() {
            event(self);
        }
        for (ids, source) in [(by_probe, Source::Ebpf), (by_file, Source::Cgroupfs)] {
            for &id in &ids {
                if let Some(workload) = owner(&mut self.workloads, id) {
                    workload.check_cgroups(&self.ledger, id);
                }
            }
            if !ids.is_empty() {
                self.source = source;
                self.settle();
            }
        }
    }

    fn tick(&mut self) {
        // First, so that a periodic check finds only what no event has told of.
        self.check_cgroups(self.io.watch.take());
        self.source = Source::Cgroupfs;
        self.for_each_workload(Workload::tick);
        self.poll_waiters();
        self.settle();
        if self.io.history.deadline().is_some_and(|at| at <= now()) {
            self.io.history.flush();
        }
        if self.trim.0.take_if(|at| *at <= now()).is_some() {
            malloc::trim();
        }
    }

    /// Does all deferred work, so that what a query shows is up to date.
    fn catch_up(&mut self) {
        self.refresh_topology();
        self.io.journal.retry();
        if self.ledger.is_behind() {
            self.apply(Input::Tick);
        }
        self.io.history.flush();
    }

    fn apply(&mut self, input: Input) {
        self.inputs.push_back(input);
        self.settle();
    }

    /// Applies inputs until nobody has any left.
    fn settle(&mut self) {
        loop {
            let mut input = self.take_input();
            if input.is_none() {
                self.for_each_workload(Workload::reconcile);
                input = self.take_input();
            }
            let changed = self.workloads.iter_mut().flat_map(|workload| workload.take_changed());
            for id in changed.collect::<Vec<_>>() {
                self.save(id);
            }
            let Some(input) = input else { break };
            let effects = self.ledger.apply_fast(now(), input);
            self.carry_out(effects);
        }
        self.io.scans.follow(&self.ledger);
        let holds = self.ledger.unsorted().len();
        if holds.abs_diff(self.trim.1) >= MANY_HOLDS.max(self.trim.1 / 8) {
            self.trim = (Some(now() + Duration::from_secs(1)), holds);
        }
    }

    fn take_input(&mut self) -> Option<Input> {
        let mut workloads = self.workloads.iter_mut();
        self.inputs.pop_front().or_else(|| workloads.find_map(|workload| workload.take_input()))
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in &effects {
            self.store(effect);
        }
        for effect in effects {
            self.io.history.record(&self.ledger, &effect, self.source);
            self.waits.record(&self.ledger, &effect);
            if let Effect::Explain(id) = effect {
                self.preflight.poll_those_ahead(self.ledger.obstacles(id));
                self.for_each_workload(|workload, ledger| workload.on_wait(ledger.obstacles(id)));
            }
            if let Effect::Scan(request) = effect {
                self.io.scans.start(request, self.scan_context());
            } else if let Effect::Start(id) = effect {
                self.begin_preflight(id);
            } else if let Some(owner) = effect.hold().and_then(|id| owner(&mut self.workloads, id))
            {
                owner.on_effect(&self.ledger, effect);
            }
        }
    }

    fn store(&mut self, effect: &Effect) {
        match effect {
            Effect::Changed(id, change) => {
                // A pod that only names a device does not keep it from being reset meanwhile.
                if matches!(change, Change::Reserved | Change::Extended(_) | Change::Draining(_))
                    && let Some(hold) = self.ledger.hold(*id)
                {
                    self.io.scans.mark_dirty(hold);
                }
                self.save(*id);
            }
            Effect::Finished(hold, _) => {
                self.io.journal.remove(hold.id);
                self.preflight.forget(hold.id);
                self.io.scans.write_tracker().inspect(|tracker| tracker.forget(hold.id));
            }
            _ => {}
        }
    }

    fn save(&mut self, id: HoldId) {
        if let Some(hold) = self.ledger.hold(id)
            && let Some(owner) = self.workloads.iter().find_map(|workload| workload.save(hold))
        {
            self.io.journal.put(Record { hold: hold.clone(), owner });
            if let Some(tracker) = self.io.scans.write_tracker() {
                tracker.follow(hold, || self.cgroup_id(id));
            }
        }
    }

    fn cgroup_id(&self, id: HoldId) -> Option<CgroupId> {
        self.workloads.iter().find_map(|workload| workload.cgroup(id))?.id().ok()
    }
}

fn owner(workloads: &mut [Box<dyn Workload>], id: HoldId) -> Option<&mut Box<dyn Workload>> {
    workloads.iter_mut().find(|workload| workload.has(id))
}
