//! The ledger: every unfinished hold, and the transitions between phases.

mod assigned;
mod preferred;
mod queue;
mod serve;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

pub use self::preferred::DeviceQuery;
use self::serve::{Depth, Reasons};
use crate::admission::{FairShare, admit, admit_members};
use crate::model::{Holds, Scans};
use crate::{
    Allocator, Cause, Change, CpuRequest, CpuSet, Device, DeviceState, Drain, Effect, Grant, Hold,
    HoldId, Input, Inventory, Memory, Moment, Node, Obstacle, Outcome, Phase, Request, Scan, Stage,
    Suspension, Volume, VolumeUse,
};

/// Zero grace is not force: every workload gets this long to stop.
const MIN_GRACE: Duration = Duration::from_secs(1);

/// The node's holds and its queue.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub(crate) node: Node,
    pub(crate) holds: Holds,
    next_seq: u64,
    pub(crate) reasons: Reasons,
    /// The waiters that could not start, and why. The agent finds them again after a restart.
    pub(crate) suspended: BTreeMap<HoldId, Suspension>,
    /// The waiters that are to run after other jobs.
    dependents: BTreeSet<HoldId>,
    fair_share: FairShare,
    /// When to walk the whole queue, if the last walk was cut short.
    pub(crate) catch_up: Option<Moment>,
    pub(crate) scans: Scans,
    /// The CPUs that shared workloads were last told to use.
    pub(crate) shared: CpuSet,
    /// The time and the output of the step under way.
    pub(crate) now: Moment,
    pub(crate) effects: Vec<Effect>,
}

impl Ledger {
    /// Opens a ledger with the holds that were stored, none for a new one.
    ///
    /// The effects repeat whatever a crash may have cut short.
    pub fn open(node: Node, stored: Vec<Hold>, now: Moment) -> (Self, Vec<Effect>) {
        let mut ledger = Self { node, now, ..Self::default() };
        for mut hold in stored {
            // How its claims are shared has to be read again.
            if hold.request.allocator == Allocator::KubeletConfirmed {
                hold.request.allocator = Allocator::Kubelet;
            }
            ledger.next_seq = ledger.next_seq.max(hold.seq.saturating_add(1));
            ledger.dependents.extend((!hold.request.after.is_empty()).then_some(hold.id));
            ledger.holds.insert(hold);
        }
        ledger.holds.reindex();
        ledger.scans.is_due = true;
        ledger.repin_shared();
        let unfinished = ledger.holds.values().filter_map(|hold| match hold.stage() {
            None if matches!(hold.phase, Phase::Reserved(_)) => Some(Effect::Start(hold.id)),
            Some(Stage::Terminating { .. }) => Some(Effect::Terminate(hold.id)),
            Some(Stage::Killed { .. } | Stage::Stuck | Stage::Abandoned) => {
                Some(Effect::Kill(hold.id))
            }
            None | Some(Stage::Vacated { .. } | Stage::Leaked) => None,
        });
        ledger.effects.extend(unfinished);
        let effects = ledger.apply(now, Input::Tick);
        (ledger, effects)
    }

    pub fn apply(&mut self, now: Moment, input: Input) -> Vec<Effect> {
        self.step(now, input, Depth::Whole)
    }

    /// The same, but a handover does not wait for a long queue. Those far back in it may get their reasons,
    /// or a grant, only at the next [`Input::Tick`], which is then due within milliseconds, or about when a scan ends. None loses its turn.
    pub fn apply_fast(&mut self, now: Moment, input: Input) -> Vec<Effect> {
        let is_waiting = |id| self.hold(id).is_some_and(|hold| hold.phase == Phase::Waiting);
        let is_scanned = |id| self.hold(id).and_then(Hold::grant).is_some_and(Grant::needs_scan);
        let depth = match &input {
            Input::Exited(id, _) | Input::Drain { id, .. } | Input::Vacated(id)
                if is_scanned(*id) =>
            {
                Depth::Front
            }
            Input::Started(_) | Input::Exited(..) => Depth::None,
            Input::Drain { id, .. } if !is_waiting(*id) => Depth::None,
            Input::Vacated(_) => Depth::FirstGrant,
            // A free device counts only in the step of its scan, so none must be left for those further back.
            Input::Scanned(scan) if scan.states.len() <= 1 && !self.node.has_conditions => {
                Depth::FirstGrant
            }
            _ => Depth::Whole,
        };
        self.step(now, input, depth)
    }

    /// Whether [`Self::apply_fast`] has left some waiters' obstacles out of date.
    pub fn is_behind(&self) -> bool {
        self.catch_up.is_some()
    }

    fn step(&mut self, now: Moment, input: Input, depth: Depth) -> Vec<Effect> {
        self.now = now;
        let mut fresh = false;
        match input {
            Input::Submit(id, request) => self.submit(id, request),
            Input::Assign(id, request) => self.assign(id, request),
            Input::Occupy(id, request) => self.occupy(id, request),
            Input::RequestCpus(id, policy, wanted) => self.request_cpus(id, policy, wanted),
            Input::SetMemory(id, memory) => self.set_memory(id, memory),
            Input::SetSharing(id, sharing) => self.set_sharing(id, sharing),
            Input::Suspend(id, reason) => self.suspend(id, reason),
            Input::Requeue(id, volumes) => self.requeue(id, volumes),
            Input::Confirm(id) => self.confirm(id),
            Input::ReleaseCpus(id, cpus) => self.release_cpus(id, &cpus),
            Input::Started(id) => self.start(id),
            Input::Drain { id, cause, grace, force } => self.drain(id, cause, grace, force),
            Input::Delete { ids, grace, force } => {
                ids.into_iter().for_each(|id| self.drain(id, Cause::Deleted, grace, force));
            }
            Input::Exited(id, status) => {
                self.holds.get_mut(&id).into_iter().for_each(|hold| hold.exit = Some(status));
            }
            Input::Prioritize(ids, priority) => {
                ids.into_iter().for_each(|id| self.prioritize(id, priority));
            }
            Input::Abandon(id) => self.abandon(id),
            Input::Vacated(id) => self.vacate(id, &Memory::default()),
            Input::VacatedExcept(id, memory) => self.vacate(id, &memory),
            Input::Scanned(scan) => fresh = self.scanned(scan),
            Input::Rescan => self.scans.is_due = true,
            Input::Topology(topology) => self.node.topology = topology,
            Input::Capacity(memory) => self.node.memory = memory,
            Input::Leftover(memory) => self.scans.leftover = memory,
            Input::Configure(node) => (self.node, self.scans.is_due) = (*node, true),
            Input::Cordon(cordons) => (self.node.cordons, self.scans.is_due) = (cordons, true),
            Input::PastUse(all) => {
                all.into_iter().for_each(|past| self.fair_share.add(past, &self.holds, now))
            }
            Input::Tick => self.escalate(),
        }
        self.serve_queue(fresh, depth);
        let scan = self.scans.request(&self.holds, self.next_seq, &self.node.cordons);
        self.effects.extend(scan.map(Effect::Scan));
        take(&mut self.effects)
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn hold(&self, id: HoldId) -> Option<&Hold> {
        self.holds.get(&id)
    }

    /// Every unfinished hold, in order of arrival.
    pub fn holds(&self) -> Vec<&Hold> {
        let mut holds: Vec<_> = self.holds.values().collect();
        holds.sort_by_key(|hold| hold.seq);
        holds
    }

    /// The holds that have been granted, in no order.
    pub fn granted(&self) -> impl Iterator<Item = &Hold> {
        self.holds.granted()
    }

    /// Those of them that drain, or have more than memory.
    pub fn resource_holders(&self) -> impl Iterator<Item = &Hold> {
        self.holds.resource_holders()
    }

    /// Those that have a device, or a part of it.
    pub fn holders_of(&self, device: &Device) -> impl Iterator<Item = &Hold> {
        self.resource_holders()
            .filter(|hold| hold.devices().iter().any(|held| held.conflicts_with(device)))
    }

    pub fn queue_length(&self) -> usize {
        self.holds.queue_length()
    }

    /// Every unfinished hold, in no order.
    pub fn unsorted(&self) -> impl ExactSizeIterator<Item = &Hold> {
        self.holds.values()
    }

    /// Why a hold waits. For one that gave up in the last step, why it waited.
    pub fn obstacles(&self, id: HoldId) -> &[Obstacle] {
        self.reasons.of(id)
    }

    /// The waiters that [`Input::Suspend`] has suspended.
    pub fn suspended(&self) -> impl Iterator<Item = HoldId> {
        self.suspended.keys().copied()
    }

    /// The memory in files that finished holds have left behind.
    pub fn leftover(&self) -> &Memory {
        &self.scans.leftover
    }

    /// The online CPUs that are not isolated or cordoned, and that no hold has to itself. With strict reservation,
    /// only those in the pool, while there are any.
    pub fn shared_cpus(&self) -> CpuSet {
        let all = &(self.node.topology.online() - &self.node.isolated) - &self.held_cpus();
        let in_service = &all - &self.node.cordons.cpu_set();
        let all = if in_service.is_empty() { all } else { in_service };
        let strict = self.node.strict_reservation && all.intersects(&self.node.pool);
        if strict { &all & &self.node.pool } else { all }
    }

    /// The CPUs that some hold has to itself.
    pub fn held_cpus(&self) -> CpuSet {
        let grants = self.holds.resource_holders().filter_map(Hold::grant);
        let grants = grants.filter(|grant| !grant.cpus.is_empty());
        grants.fold(CpuSet::default(), |held, grant| &held | &grant.cpus)
    }

    /// The CPUs that a granted hold runs on.
    pub fn cpus_of(&self, hold: &Hold) -> Option<CpuSet> {
        let grant = hold.grant()?;
        let shared = hold.request.cpus == CpuRequest::Shared;
        Some(if shared { self.shared_cpus() } else { grant.cpus.clone() })
    }

    /// The members of each class, as last scanned.
    pub fn inventory(&self) -> &Inventory {
        &self.scans.latest.inventory
    }

    /// What the last scan found of a device, if it checked that one.
    pub fn device_state(&self, device: &Device) -> Option<&DeviceState> {
        self.scans.latest.states.get(device)
    }

    /// What the last scan found on a volume that a hold keeps, if that is not free.
    pub fn volume_use(&self, hold: HoldId, volume: &Volume) -> Option<&VolumeUse> {
        self.scans.volume_use(hold, volume)
    }

    /// Whether some hold waits on a device, a writer or a condition, so that [`Input::Rescan`] is due when that changes.
    pub fn needs_rescan(&self) -> bool {
        let keeps =
            |hold: &Hold| !(hold.kept_devices().is_empty() && hold.kept_volumes().is_empty());
        self.holds.resource_holders().any(keeps) || self.reasons.any_needs_rescan()
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let decided =
            self.holds.deadlines().find(|(_, id)| self.obstacles(*id) != [Obstacle::Checking]);
        decided.map(|(at, _)| at).into_iter().chain(self.catch_up).min()
    }

    fn submit(&mut self, id: HoldId, request: Request) {
        if self.hold(id).is_some() {
            return;
        }
        match admit(&request, &self.node, self.inventory(), self.holds.values()) {
            Ok(()) => self.insert(id, request),
            Err(rejection) => {
                let hold = Hold::new(id, self.next_seq, request, self.now);
                self.effects.push(Effect::Finished(hold.into(), Outcome::Rejected(rejection)));
            }
        }
    }

    pub(crate) fn insert(&mut self, id: HoldId, request: Request) {
        self.dependents.extend((!request.after.is_empty()).then_some(id));
        self.holds.insert(Hold::new(id, self.next_seq, request, self.now));
        self.next_seq = self.next_seq.saturating_add(1);
        self.effects.push(Effect::Changed(id, Change::Submitted));
    }

    fn start(&mut self, id: HoldId) {
        if let Some(Hold { phase: Phase::Reserved(grant), .. }) = self.holds.get(&id) {
            self.enter(id, Phase::Running(grant.clone()), Change::Running);
        }
    }

    fn suspend(&mut self, id: HoldId, reason: Suspension) {
        if self.return_to_queue(id).is_some() {
            self.suspended.insert(id, reason);
        }
    }

    fn requeue(&mut self, id: HoldId, volumes: Vec<Volume>) {
        self.suspended.remove(&id);
        if let Some(hold) = self.return_to_queue(id)
            && hold.request.volumes != volumes
        {
            hold.request.volumes = volumes;
            self.effects.push(Effect::Changed(id, Change::Amended));
        }
    }

    /// Takes back the grant of a queued hold that has not started. Returns the hold, if it now waits.
    fn return_to_queue(&mut self, id: HoldId) -> Option<&mut Hold> {
        match self.hold(id).filter(|hold| !hold.is_pod())?.phase {
            Phase::Waiting => {}
            Phase::Reserved(_) => self.enter(id, Phase::Waiting, Change::Amended),
            Phase::Running(_) | Phase::Draining(..) => return None,
        }
        self.holds.get_mut(&id)
    }

    fn drain(&mut self, id: HoldId, cause: Cause, grace: Option<Duration>, force: bool) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let grace = grace.map(|asked| asked.min(hold.longest_grace(self.now)));
        let deadline = self.now + grace.unwrap_or(hold.request.grace).max(MIN_GRACE);
        let forget = force && !hold.forgotten;
        hold.forgotten |= force;
        match &mut hold.phase {
            Phase::Waiting => return self.finish(id, Outcome::Cancelled(cause)),
            Phase::Reserved(grant) | Phase::Running(grant) => {
                let drain = Drain { cause, stage: Stage::Terminating { kill_at: deadline } };
                let phase = Phase::Draining(take(grant), drain);
                self.enter(id, phase, Change::Draining(cause));
                self.effects.push(Effect::Terminate(id));
            }
            Phase::Draining(_, Drain { stage: Stage::Terminating { kill_at }, .. })
                if grace.is_some() && deadline < *kill_at =>
            {
                *kill_at = deadline;
                self.effects.push(Effect::Changed(id, Change::GraceShortened));
            }
            Phase::Draining(..) => {}
        }
        if forget {
            self.effects.push(Effect::Changed(id, Change::Forgotten));
        }
    }

    fn abandon(&mut self, id: HoldId) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let Phase::Draining(grant, drain) = &mut hold.phase else { return };
        match drain.stage {
            Stage::Abandoned => {}
            Stage::Vacated { .. } | Stage::Leaked => {
                let outcome = Outcome::Abandoned(drain.cause);
                self.finish(id, outcome);
            }
            Stage::Terminating { .. } | Stage::Killed { .. } | Stage::Stuck => {
                (*grant, drain.stage, hold.forgotten) = (Grant::default(), Stage::Abandoned, true);
                self.effects.extend([Effect::Changed(id, Change::Abandoned), Effect::Kill(id)]);
            }
        }
    }

    /// Moves on every granted hold whose time has come. Frees nothing.
    fn escalate(&mut self) {
        let due: Vec<_> = self.holds.deadlines().take_while(|(at, _)| *at <= self.now).collect();
        for (_, id) in due {
            match self.holds.get_mut(&id).map(|hold| &mut hold.phase) {
                Some(Phase::Running(_)) => self.drain(id, Cause::Overran, None, false),
                Some(Phase::Draining(_, drain))
                    if matches!(drain.stage, Stage::Terminating { .. }) =>
                {
                    drain.stage = Stage::Killed { stuck_at: self.now + self.node.stuck_after };
                    self.effects.extend([Effect::Changed(id, Change::Killed), Effect::Kill(id)]);
                }
                Some(Phase::Draining(_, drain)) => {
                    let is_vacated = matches!(drain.stage, Stage::Vacated { .. });
                    drain.stage = if is_vacated { Stage::Leaked } else { Stage::Stuck };
                    self.effects.push(Effect::Changed(id, Change::Stuck));
                }
                _ => {}
            }
        }
    }

    /// An empty cgroup frees nothing while the hold is live: its tasks may be about to restart.
    fn vacate(&mut self, id: HoldId, in_files: &Memory) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let Phase::Draining(grant, drain) = &mut hold.phase else { return };
        let (cpus, ports) = (grant.cpus.clone(), grant.ports.clone());
        let freed = Grant { cpus, ports, memory: grant.memory.minus(in_files), ..Grant::default() };
        if !matches!(drain.stage, Stage::Vacated { .. } | Stage::Leaked) {
            drain.stage = Stage::Vacated { leaked_at: self.now + self.node.stuck_after };
            self.scans.is_due |= grant.needs_scan();
        } else if freed.is_empty() {
            return;
        }
        self.free(id, freed);
    }

    /// Frees the devices and volumes that the scan shows unused. Returns whether it was the one requested.
    fn scanned(&mut self, scan: Scan) -> bool {
        let is_first = self.inventory().is_empty();
        let Some(pending) = self.scans.accept(scan) else { return false };
        if is_first {
            self.admit_again();
        }
        for id in pending.vacated {
            let Some(hold) = self.hold(id) else { continue };
            let is_unused = |state: &DeviceState| state.is_unused(|user| self.ignores(hold, user));
            let mut devices = hold.kept_devices().to_vec();
            devices.retain(|device| self.device_state(device).is_some_and(is_unused));
            let mut volumes = hold.kept_volumes().to_vec();
            volumes.retain(|volume| self.volume_use(id, volume).is_none());
            if !(devices.is_empty() && volumes.is_empty()) {
                self.free(id, Grant { devices, volumes, ..Grant::default() });
            }
        }
        true
    }

    /// Checks again the waiters that came before any class's members were known.
    fn admit_again(&mut self) {
        let waiters = self.holds.values().filter(|hold| hold.grant().is_none() && !hold.is_pod());
        let no_fit = |hold: &Hold| {
            Some((hold.id, admit_members(&hold.request, &self.node, self.inventory()).err()?))
        };
        for (id, rejection) in waiters.filter_map(no_fit).collect::<Vec<_>>() {
            self.finish(id, Outcome::Rejected(rejection));
        }
    }

    /// Whether `user`'s having a device open is in nobody's way, as far as `hold` is concerned.
    pub(crate) fn ignores(&self, hold: &Hold, user: HoldId) -> bool {
        // A waiter that inherited the device has not run yet; blocking on it would be a deadlock.
        let harmless =
            |user: &Hold| user.phase == Phase::Waiting || (hold.is_pod() && user.is_live_pod());
        self.hold(user).is_some_and(harmless)
    }

    /// Takes `freed` from a vacated hold, and finishes the hold with its last resource.
    pub(crate) fn free(&mut self, id: HoldId, freed: Grant) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let Phase::Draining(grant, drain) = &mut hold.phase else { return };
        if *grant == freed {
            let cause = drain.cause;
            return self.finish(id, Outcome::Released(cause));
        }
        grant.cpus = &grant.cpus - &freed.cpus;
        grant.devices.retain(|device| !freed.devices.contains(device));
        grant.volumes.retain(|volume| !freed.volumes.contains(volume));
        grant.memory = grant.memory.minus(&freed.memory);
        grant.ports.retain(|port| !freed.ports.contains(port));
        self.effects.push(Effect::Changed(id, Change::Freed(freed)));
    }

    pub(crate) fn enter(&mut self, id: HoldId, phase: Phase, change: Change) {
        if let Some(hold) = self.holds.get_mut(&id) {
            if matches!(phase, Phase::Reserved(_)) {
                hold.granted = Some(self.now);
            }
            (hold.phase, hold.since) = (phase, self.now);
            self.effects.push(Effect::Changed(id, change));
        }
    }

    pub(crate) fn finish(&mut self, id: HoldId, outcome: Outcome) {
        self.suspended.remove(&id);
        let Some(hold) = self.holds.remove(&id) else { return };
        if hold.grant().is_some() {
            self.fair_share.charge(&hold, self.shares_of(&hold), &self.holds, self.now);
        }
        if hold.exit.zip(hold.drain()).is_some_and(|(exit, drain)| exit.is_success(drain.cause)) {
            self.release_dependents(id);
        }
        self.effects.push(Effect::Finished(hold.into(), outcome));
    }
}
