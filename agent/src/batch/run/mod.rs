//! The bare-metal adapter: jobs that `holdover run` launches, each in a cgroup of its own.
//!
//! A job is two processes. The launcher submits it, and its exit orphans the job. The main process,
//! its child, is moved into the cgroup while it waits, and execs when it is told to start.
//!
//! The engine hands this adapter its [`Event`]s and the ledger's effects, and takes from it inputs
//! for the ledger and the ids of records to store.

mod chores;
mod cpus;
mod drain;
mod entry;
mod memory;
mod progress;
mod recovery;
mod remains;
mod start;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use holdover_api::v1::{self, Mechanism, Source};
use holdover_ebpf::CgroupId;
use resource_manager::{
    Cause, Change, CpuSet, DeviceNode, Effect, Hold, HoldId, Input, Ledger, Outcome, Phase, UserId,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tracing::warn;

use self::entry::Placed;
pub use self::entry::{Caller, Refusal};
pub use self::progress::{NEWS_DELAY, Progress, start as start_of};
pub use self::remains::Remains;
use crate::devices::{Inventory, ScanContext};
use crate::enforce::devices::{DeviceGuard, Owners};
use crate::engine::Later;
use crate::linux;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::partition::Partitions;
use crate::linux::process::{Process, ProcessId};
use crate::linux::task_watch::TaskWatch;
use crate::state::journal::Record;

/// How soon to ask again when the kernel gave no clear answer and will send no event.
pub const RETRY: Duration = Duration::from_millis(250);

/// How often to look at a draining job all the same. The kernel can skip a probe, and does not always say so.
pub const SWEEP: Duration = Duration::from_secs(2);

/// What is stored of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// Absent for a job that only the kernel remembers. It ends when its cgroup is empty.
    launcher: Option<ProcessId>,
    main: Option<ProcessId>,
    /// It was let run. Until then its main process is only holdover, waiting.
    started: bool,
    /// It has had its SIGTERM. Many programs take a second one as an order to stop uncleanly.
    terminated: bool,
    /// Its main process left others behind, which had to be signalled.
    untidy: bool,
    /// What it runs, for people to read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    command: Vec<String>,
}

pub enum Event {
    LauncherExited(HoldId),
    MainExited(HoldId),
    /// The main process is in the cgroup, or could not be put there.
    Placed(HoldId, linux::Result<Box<Placed>>),
    /// These processes were still there when the main one had gone.
    Untidy(HoldId, String),
    Terminated(HoldId),
    MaybeEmpty(Vec<HoldId>),
    Retry,
    /// With the holds of any events that were waiting.
    Sweep(Vec<HoldId>),
    News,
    Remeasure,
}

struct Job {
    user: UserId,
    record: JobRecord,
    cgroup: Cgroup,
    progress: watch::Sender<Progress>,
    /// A finished job is kept for as long as its launcher could still ask about it.
    launcher_lives: bool,
    main: Option<Arc<Process>>,
    placing: Option<JoinHandle<Cgroup>>,
    /// The engine has checked its grant, and it may start.
    cleared: bool,
    /// There once the main process is in the cgroup.
    occupancy: Option<Occupancy>,
    /// Where its tasks may run, from its start until they are gone.
    pinned: Option<CpuSet>,
    /// The last try to move it failed.
    misplaced: bool,
    /// Why it could not be started.
    failure: Option<String>,
    /// What its main process left behind.
    left: Option<String>,
    /// The cgroup that the file probes record for its processes.
    probed_as: Option<CgroupId>,
}

pub struct Jobs {
    root: Cgroup,
    jobs: BTreeMap<HoldId, Job>,
    watch: TaskWatch,
    partitioning: Partitions,
    guard: DeviceGuard,
    /// The partitions that held disks were last seen to have.
    partitions: BTreeMap<DeviceNode, BTreeSet<DeviceNode>>,
    /// What the guard enforces, or why that is out of date.
    guarded: Result<Owners, Option<String>>,
    events: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    inputs: VecDeque<Input>,
    changed: BTreeSet<HoldId>,
    /// Jobs to look at again.
    doubts: Later,
    /// Draining jobs of whose end an event should tell, to be looked at without one.
    awaited: Later,
    /// Waiters whose reasons have changed.
    news: Later,
    /// Waiters for memory that is in files. No event tells when those are removed.
    crowded: Later,
    chores: chores::Chores,
}

impl Jobs {
    pub fn new(
        root: Cgroup,
        watch: TaskWatch,
        guard: DeviceGuard,
        partitioning: Partitions,
    ) -> Self {
        Self {
            root,
            jobs: BTreeMap::new(),
            watch,
            partitioning,
            guard,
            partitions: BTreeMap::new(),
            guarded: Err(None),
            events: mpsc::unbounded_channel(),
            inputs: VecDeque::new(),
            changed: BTreeSet::new(),
            doubts: Later::by(RETRY),
            awaited: Later::by(SWEEP),
            news: Later::by(NEWS_DELAY),
            crowded: Later::by(memory::REMEASURE),
            chores: Default::default(),
        }
    }

    pub async fn next(&mut self) -> Event {
        tokio::select! {
            biased;
            // First, so that a signal is known of before the exit that it causes.
            Some(event) = self.events.1.recv() => event,
            ids = self.watch.next() => Event::MaybeEmpty(ids),
            () = self.doubts.due() => Event::Retry,
            () = self.awaited.due() => Event::Sweep(self.watch.take()),
            () = self.news.due() => Event::News,
            () = self.crowded.due() => Event::Remeasure,
        }
    }

    /// Returns what brought the event.
    pub fn handle(&mut self, ledger: &Ledger, inventory: &Inventory, event: Event) -> Source {
        match event {
            Event::LauncherExited(id) => self.launcher_exited(ledger, id),
            Event::MainExited(id) => {
                self.inputs.push_back(Input::drain(id, Cause::Exited));
                self.look(ledger, id);
            }
            Event::Placed(id, placed) => self.placed(ledger, inventory, id, placed),
            Event::Remeasure => self.remeasure(ledger),
            Event::Untidy(id, left) => {
                self.jobs
                    .entry(id)
                    .and_modify(|job| (job.record.untidy, job.left) = (true, Some(left)));
                self.changed.insert(id);
            }
            Event::Terminated(id) => {
                self.jobs.entry(id).and_modify(|job| job.record.terminated = true);
                self.changed.insert(id);
            }
            Event::MaybeEmpty(ids) => {
                for id in ids {
                    self.look(ledger, id);
                }
                return self.evidence();
            }
            Event::News => {
                let ids = self.news.take().into_iter();
                let waits =
                    |id: &HoldId| ledger.hold(*id).is_some_and(|it| it.phase == Phase::Waiting);
                ids.filter(waits).for_each(|id| self.publish(ledger, id));
            }
            Event::Retry => {
                for id in self.doubts.take() {
                    self.start(ledger, inventory, id);
                    self.look(ledger, id);
                }
                return Source::Cgroupfs;
            }
            Event::Sweep(told) => {
                self.sweep(ledger, &told);
                return Source::Cgroupfs;
            }
        }
        Source::Pidfd
    }

    pub fn carry_out(&mut self, ledger: &Ledger, inventory: &Inventory, effect: Effect) {
        match effect {
            Effect::Explain(id) => {
                self.follow_leftover(ledger, id);
                self.explain(ledger, id)
            }
            Effect::Changed(id, Change::Running | Change::Draining(_)) => {
                self.publish(ledger, id);
            }
            // As most are after a restart.
            Effect::Repin(id, cpus) if self.is_on(id, &cpus) => {}
            Effect::Repin(id, _) | Effect::Changed(id, Change::Abandoned) => {
                self.reseat(ledger, id)
            }
            Effect::Start(id) => {
                self.jobs.entry(id).and_modify(|job| job.cleared = true);
                self.start(ledger, inventory, id)
            }
            Effect::Terminate(id) => self.terminate(ledger, id),
            Effect::Kill(id) => self.kill(ledger, id),
            Effect::Finished(hold, outcome) => self.finished(ledger, &hold, outcome),
            Effect::Changed(..) | Effect::Overlap(..) | Effect::Scan(_) => {}
        }
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn take_input(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    /// The jobs whose records changed with no change to their holds.
    pub fn take_changed(&mut self) -> BTreeSet<HoldId> {
        std::mem::take(&mut self.changed)
    }

    pub fn record(&self, id: HoldId) -> Option<JobRecord> {
        self.jobs.get(&id).map(|job| job.record.clone())
    }

    /// Leaves a started job's record with the kernel, in case the store is lost.
    pub fn stamp(&self, record: Record) {
        let started = self.jobs.get(&record.hold.id).filter(|job| job.record.started);
        if let Some(Err(error)) = started.map(|job| job.cgroup.stamp(&record.into_stamp())) {
            warn!("{error}");
        }
    }

    pub fn progress(&self, id: HoldId) -> Option<watch::Receiver<Progress>> {
        self.jobs.get(&id).map(|job| job.progress.subscribe())
    }

    pub fn command(&self, id: HoldId) -> &[String] {
        self.jobs.get(&id).map_or(&[], |job| &job.record.command)
    }

    pub fn main_pid(&self, id: HoldId) -> Option<u32> {
        Some(self.jobs.get(&id)?.main.as_ref().filter(|main| !main.has_exited())?.pid())
    }

    /// The process that waits for a job's start, or else its launcher.
    pub fn waiter(&self, id: HoldId) -> Option<u32> {
        let record = &self.jobs.get(&id)?.record;
        record.main.or(record.launcher).map(|process| process.pid)
    }

    pub fn cgroup(&self, id: HoldId) -> Option<Cgroup> {
        self.jobs.get(&id).map(|job| job.cgroup.clone())
    }

    pub fn set_partitioning(&mut self, partitioning: Partitions) {
        self.partitioning = partitioning;
    }

    /// What a survey needs to know of the jobs.
    pub fn context(&self, ledger: &Ledger) -> ScanContext {
        let mut context = ScanContext::default();
        for (&id, job) in &self.jobs {
            let launcher = job.record.launcher.filter(|_| job.launcher_lives);
            context.launchers.extend(launcher.map(|launcher| (launcher.pid, id)));
            let Some(hold) = ledger.hold(id) else { continue };
            if let Some(cgroup) = job.probed_as.filter(|_| job.record.started) {
                context.add_job(cgroup, hold);
            }
            context.add_devices(hold);
            let exited =
                hold.is_vacated() && hold.drain().is_some_and(|it| it.cause == Cause::Exited);
            if let Some(main) =
                job.record.main.filter(|_| exited && job.record.started && !job.record.untidy)
            {
                context
                    .exited
                    .extend(hold.kept_devices().iter().map(|device| (device.clone(), main)));
            }
        }
        context
    }

    /// How the agent learns that a cgroup is empty.
    pub fn evidence(&self) -> Source {
        if self.watch.uses_probe() { Source::Ebpf } else { Source::Cgroupfs }
    }

    pub fn lost_events(&self) -> u64 {
        self.watch.lost()
    }

    pub fn enforcement(&self) -> v1::Enforcement {
        let hybrid = self.root.hierarchy().cpuset_v1.is_some();
        let cpus = if hybrid { Mechanism::CgroupV1 } else { Mechanism::CgroupV2 };
        let devices = match self.guard {
            DeviceGuard::Lists(_) => Mechanism::CgroupV1,
            DeviceGuard::Filter { .. } => Mechanism::CgroupV2,
            DeviceGuard::Absent => Mechanism::None,
        };
        v1::Enforcement { cpus: cpus.into(), devices: devices.into() }
    }

    pub fn caveat(&self) -> Option<String> {
        self.guarded.as_ref().err()?.clone()
    }

    pub fn widen(&self) -> linux::Result<()> {
        self.root.widen()
    }

    fn adopt(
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
            progress: watch::Sender::new(Progress::Waiting(Vec::new())),
            launcher_lives: launcher.is_some(),
            main: None,
            placing: None,
            occupancy: None,
            pinned: None,
            misplaced: false,
            failure: None,
            cleared: false,
            left: None,
            probed_as: None,
        };
        launcher.into_iter().for_each(|it| self.on_exit(it, Event::LauncherExited(id)));
        self.jobs.entry(id).insert_entry(job).into_mut()
    }

    fn on_exit(&self, process: Arc<Process>, event: Event) {
        let events = self.events.0.clone();
        tokio::spawn(async move {
            process.exited().await;
            let _ = events.send(event);
        });
    }

    fn doubt(&mut self, id: HoldId) {
        self.doubts.add(id);
    }

    fn launcher_exited(&mut self, ledger: &Ledger, id: HoldId) {
        if ledger.hold(id).is_none() {
            self.jobs.remove(&id);
        } else {
            self.jobs.entry(id).and_modify(|job| job.launcher_lives = false);
            self.inputs.push_back(Input::drain(id, Cause::Orphaned));
        }
    }

    fn finished(&mut self, ledger: &Ledger, hold: &Hold, outcome: Outcome) {
        let Some(job) = self.jobs.get_mut(&hold.id) else { return };
        // A crash can leave a cgroup of which its record knows nothing.
        let may_have_cgroup = !matches!(outcome, Outcome::Rejected(_)) || job.record.main.is_some();
        let detail = job.failure.take().or_else(|| job.casualties(hold));
        let last = Progress::finished(ledger, hold, outcome, detail);
        self.chores.new.farewells.push((job.progress.clone(), last));
        self.watch.unwatch(hold.id);
        (job.occupancy, job.pinned) = (None, None);
        if may_have_cgroup {
            let (cgroup, main, placing) = (job.cgroup.clone(), job.main.take(), job.placing.take());
            self.chores.new.removals.push((cgroup, main, placing));
        }
        if !job.launcher_lives {
            self.jobs.remove(&hold.id);
        }
    }
}
