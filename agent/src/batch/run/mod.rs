//! The jobs that `holdover run` launches, each in a cgroup of its own.
//!
//! A job is two processes. The launcher submits it, and its exit orphans the job. The main process,
//! its child, is moved into the cgroup while it waits, and execs when it is told to start.

mod account;
mod changes;
mod cleanup;
mod commands;
mod cpus;
mod detach;
mod drain;
mod memory;
mod place;
mod recovery;
mod selection;
mod start;
mod strays;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use holdover_ebpf::CgroupId;
use resource_manager::{
    Cause, CpuSet, Effect, Grant, Hold, HoldId, Input, Inventory, Ledger, Moment, Obstacle, Phase,
    UserId,
};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tracing::warn;

pub use self::account::RestoreUse;
pub use self::commands::{Enter, JobError, Submit, find_job};
pub use self::detach::Detach;
pub use self::recovery::Survivors;
pub use self::selection::{Delete, Prioritize, Priority, Selection, Whose};
use crate::devices::ScanContext;
use crate::enforce::cpuset;
use crate::enforce::devices::DeviceRules;
use crate::engine::{
    Clearance, Command, Deferred, Details, Engine, Handle, Hotplugged, Reporter, Workload,
};
use crate::linux;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::process::Process;
use crate::linux::task_watch::{TaskWatch, Watched};
use crate::state::accounting::Accounting;
use crate::state::history::Source;
use crate::state::{JobRecord, Owner};

/// How soon to ask again when the kernel gave no clear answer and will send no event.
const RETRY: Duration = Duration::from_millis(250);

/// The cgroup that a main process has been moved to.
type Placed = linux::Result<Box<(Cgroup, Occupancy)>>;

/// What a job's own tasks and threads report.
enum Event {
    LauncherExited,
    MainExited,
    /// These processes of it were found outside its cgroup.
    Strays(Vec<Arc<Process>>),
    StrayExited,
    Placed(Placed),
    /// The job's cgroup, whether its launcher is now beside that, and who waits to know.
    Detached(Box<(Cgroup, linux::Result<()>, detach::Moved)>),
    /// These processes were still there when the main one had gone.
    LeftBehind(String),
    /// It has had its SIGTERM.
    Terminated,
}

struct Job {
    user: UserId,
    record: JobRecord,
    cgroup: Cgroup,
    reporter: Reporter,
    /// A finished job is kept for as long as its launcher could still ask about it.
    launcher_lives: bool,
    main: Option<Arc<Process>>,
    strays: Vec<Arc<Process>>,
    placing: Option<JoinHandle<Cgroup>>,
    /// The engine has checked its grant, and it may start.
    cleared: bool,
    /// Set once the main process is in the cgroup.
    watched: Option<Watched>,
    /// Where its tasks may run, from its start until they are gone.
    pinned: Option<CpuSet>,
    /// The last try to move it failed.
    misplaced: bool,
    /// What its main process left behind.
    left_behind: Option<String>,
    /// The cgroup that the file probes record for its processes.
    probed_as: Option<CgroupId>,
}

pub struct Jobs {
    root: Cgroup,
    jobs: BTreeMap<HoldId, Job>,
    engine: Handle,
    watch: TaskWatch,
    device_rules: DeviceRules,
    inventory: watch::Receiver<Inventory>,
    accounting: Accounting,
    inputs: VecDeque<Input>,
    changed: BTreeSet<HoldId>,
    deferred: DeferredWork,
}

#[derive(Default)]
struct DeferredWork {
    /// Jobs to try again to start, or to check again.
    retries: Deferred,
    /// Draining jobs of whose end an event should tell, to be checked without one.
    rechecks: Deferred,
    /// Waiters whose reasons have changed.
    reports: Deferred,
    /// Waiters for memory that is in files. No event tells when those are removed.
    short_of_memory: Deferred,
    cleanup: cleanup::Cleanup,
    /// Jobs that have been submitted or started, of which the accounts do not know yet.
    unaccounted: Deferred,
    /// When to bring the accounts of running jobs up to date.
    checkpoint: Option<Moment>,
}

impl Job {
    /// Call once its main process is in its cgroup.
    fn follow(&mut self, watched: Watched, root: &Cgroup) {
        let is_child = self.cgroup.path().parent() == Some(root.path());
        self.probed_as = if is_child {
            Some(watched.occupancy.id)
        } else {
            root.child_towards(self.cgroup.path())
        };
        self.watched = Some(watched);
    }

    fn live_main(&self) -> Option<&Process> {
        self.main.as_deref().filter(|main| !main.has_exited())
    }
}

impl Command for (HoldId, Event) {
    type Reply = ();

    fn execute(self, engine: &mut Engine) {
        engine.set_source(Source::Pidfd);
        engine.step(|jobs: &mut Jobs, ledger| jobs.on_event(ledger, self.0, self.1));
    }
}

impl Jobs {
    pub fn new(
        root: Cgroup,
        engine: Handle,
        watch: TaskWatch,
        device_rules: DeviceRules,
        inventory: watch::Receiver<Inventory>,
        accounting: Accounting,
    ) -> Self {
        let (jobs, inputs, changed, deferred) = Default::default();
        Self {
            root,
            jobs,
            engine,
            watch,
            device_rules,
            inventory,
            accounting,
            inputs,
            changed,
            deferred,
        }
    }

    fn on_event(&mut self, ledger: &Ledger, id: HoldId, event: Event) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match event {
            Event::LauncherExited if ledger.hold(id).is_none() => drop(self.jobs.remove(&id)),
            Event::LauncherExited => {
                job.launcher_lives = false;
                self.inputs.push_back(Input::drain(id, Cause::Orphaned));
            }
            Event::MainExited => {
                self.inputs.extend(ledger.hold(id).and_then(|hold| job.exit(hold)));
                self.inputs.push_back(Input::drain(id, Cause::Exited));
                self.check(ledger, id);
            }
            Event::Strays(found) => job.add_strays(id, found, &self.engine),
            // No kill of a cgroup reaches the children that it has left.
            Event::StrayExited if ledger.hold(id).is_some_and(drain::is_killed) => {
                self.kill(ledger, id)
            }
            Event::StrayExited => drop(self.check(ledger, id)),
            Event::Placed(placed) => self.placed(ledger, id, placed),
            Event::Detached(outcome) => self.detached(id, *outcome),
            Event::LeftBehind(processes) => {
                job.record.untidy = true;
                job.left_behind = Some(processes);
                self.changed.insert(id);
            }
            Event::Terminated => {
                job.record.terminated = true;
                self.changed.insert(id);
            }
        }
    }

    fn insert(
        &mut self,
        id: HoldId,
        user: UserId,
        record: JobRecord,
        launcher: Option<Arc<Process>>,
    ) -> &mut Job {
        let job = Job {
            user,
            record,
            cgroup: self.root.job(id),
            reporter: Reporter::new(),
            launcher_lives: launcher.is_some(),
            main: None,
            strays: Vec::new(),
            placing: None,
            cleared: false,
            watched: None,
            pinned: None,
            misplaced: false,
            left_behind: None,
            probed_as: None,
        };
        if let Some(launcher) = launcher {
            self.engine.notify_on_exit(launcher, (id, Event::LauncherExited));
        }
        self.jobs.entry(id).insert_entry(job).into_mut()
    }
}

impl Workload for Jobs {
    fn has(&self, id: HoldId) -> bool {
        self.jobs.contains_key(&id)
    }

    fn save(&self, hold: &Hold) -> Option<Owner> {
        Some(Owner::Job(self.jobs.get(&hold.id)?.record.clone()))
    }

    fn describe(&self, _: &Ledger, id: HoldId) -> Option<Details> {
        let job = self.jobs.get(&id)?;
        Some(Details {
            cgroups: vec![job.cgroup.clone()],
            progress: Some(job.reporter.subscribe()),
            pid: job.live_main().map(Process::pid),
            command: job.record.command.clone(),
            strays: job
                .strays
                .iter()
                .filter(|stray| !stray.has_exited())
                .map(|stray| stray.pid())
                .collect(),
            ..Details::default()
        })
    }

    fn cgroup(&self, id: HoldId) -> Option<Cgroup> {
        Some(self.jobs.get(&id)?.cgroup.clone())
    }

    fn add_to_scan(&self, ledger: &Ledger, context: &mut ScanContext) {
        context.launchers.reserve(self.jobs.len());
        context.waiting.reserve(ledger.queue_length());
        context.waiters.reserve(2 * ledger.queue_length());
        for (&id, Job { record, launcher_lives, probed_as, .. }) in &self.jobs {
            if *launcher_lives && let Some(launcher) = record.launcher {
                context.launchers.insert(launcher.pid, id);
            }
            let Some(hold) = ledger.hold(id) else { continue };
            context.add_devices(hold);
            if hold.grant().is_none() {
                context
                    .waiters
                    .extend([record.launcher, record.main].iter().flatten().map(|id| id.pid));
            }
            if record.started
                && let Some(cgroup) = probed_as
            {
                context.add_job(*cgroup, hold);
            }
            let has_exited = hold.drain().is_some_and(|drain| drain.cause == Cause::Exited);
            if has_exited
                && record.started
                && !record.untidy
                && let Some(main) = record.main
            {
                let devices = hold.kept_devices().iter().cloned();
                context.exited.extend(devices.map(|device| (device, main)));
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
                self.follow_leftover(ledger, id);
                if let (Some(hold), Some(job)) = (ledger.hold(id), self.jobs.get(&id)) {
                    job.reporter.explain(ledger, hold, &mut self.deferred.reports);
                }
            }
            Effect::Changed(id, change) => self.on_change(ledger, id, &change),
            // After a restart most jobs are where they belong.
            Effect::Repin(id, cpus) if !self.is_on(id, &cpus) => self.repin(ledger, id),
            Effect::Terminate(id) => self.terminate(ledger, id),
            Effect::Kill(id) => self.kill(ledger, id),
            Effect::Finished(hold, outcome) => self.finished(ledger, &hold, outcome),
            _ => {}
        }
    }

    fn check_cgroups(&mut self, ledger: &Ledger, id: HoldId) {
        self.check(ledger, id);
    }

    fn next_deadline(&self) -> Option<Moment> {
        let DeferredWork {
            retries,
            rechecks,
            reports,
            short_of_memory,
            cleanup,
            unaccounted,
            checkpoint,
        } = &self.deferred;
        let timers = [retries, rechecks, reports, short_of_memory, unaccounted];
        let others = [cleanup.deadline(), *checkpoint];
        timers.map(Deferred::deadline).into_iter().chain(others).flatten().min()
    }

    fn tick(&mut self, ledger: &Ledger) {
        for id in self.deferred.retries.take_due() {
            self.start(ledger, id);
            self.check(ledger, id);
        }
        for id in self.deferred.rechecks.take_due() {
            if !self.check(ledger, id) && self.watch.uses_probe() {
                warn!("job {id} was found gone before any event had told of it");
            }
        }
        for id in self.deferred.reports.take_due() {
            if ledger.hold(id).is_some_and(|hold| hold.phase == Phase::Waiting) {
                self.publish(ledger, id);
            }
        }
        self.remeasure_if_due(ledger);
        self.account_if_due(ledger);
    }

    fn resume(&mut self, ledger: &Ledger) {
        for hold in ledger.holds() {
            self.resume_job(ledger, hold);
        }
        self.checkpoint(ledger);
        self.plan_checkpoint(ledger, ledger.granted());
        self.measure_leftover(ledger, None);
        self.follow_cpus(ledger);
        self.device_rules.read_partitions(ledger);
        // Rules for devices that are about to be freed must be known, or they would never be lifted.
        self.apply_device_rules(ledger);
    }

    fn reconcile(&mut self, ledger: &Ledger) {
        if self.deferred.cleanup.end_step() {
            self.accounting.flush();
        }
        self.apply_device_rules(ledger);
    }

    fn on_moved(&mut self, pid: u32) {
        self.follow_move(pid);
    }

    fn on_hotplug(&mut self, ledger: &Ledger, what: Hotplugged) {
        match what {
            Hotplugged::CpusChanging => {
                cpuset::widen_root(&self.root).unwrap_or_else(|error| warn!("{error}"))
            }
            Hotplugged::CpusChanged => self.follow_cpus(ledger),
            Hotplugged::Devices => self.device_rules.read_partitions(ledger),
        }
    }

    fn shutdown(&mut self, ledger: &Ledger) {
        self.deferred.cleanup.run();
        self.remove_unused_cgroups(ledger);
        self.close_accounts(ledger);
    }

    fn caveats(&self, _: &Ledger) -> Vec<String> {
        self.device_rules.failure().iter().map(ToString::to_string).collect()
    }

    fn in_the_way(&mut self, ledger: &Ledger, _: HoldId, grant: &Grant) -> Option<Obstacle> {
        self.job_on(ledger, &grant.cpus)
    }

    /// The process that waits for a job's start, or else its launcher.
    fn waiters(&self, id: HoldId) -> Vec<u32> {
        let waiter = self.jobs.get(&id).and_then(|job| job.record.main.or(job.record.launcher));
        waiter.iter().map(|process| process.pid).collect()
    }

    fn after_preflight(&mut self, ledger: &Ledger, hold: &Hold, clearance: Clearance) {
        let Some(job) = self.jobs.get_mut(&hold.id) else { return };
        match clearance {
            Clearance::Passed => {
                job.cleared = true;
                self.start(ledger, hold.id);
            }
            Clearance::Blocked(obstacle) => self.postpone(ledger, hold, obstacle),
            Clearance::Failed(error) => self.fail(hold.id, &error),
        }
    }
}
