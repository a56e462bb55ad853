//! The ledger and the kernel, as the API shows them.

use std::collections::{BTreeMap, BTreeSet};

use holdover_api::v1;
use resource_manager::pods::{Gap, Sandbox};
use resource_manager::{
    ClassName, CpuSet, Device, DeviceState, Grant, Hold, Memory, Phase, Stage, VolumeUse,
};
use tokio::task::JoinSet;

use super::{convert, cordon};
use crate::engine::{Engine, Progress};
use crate::explain::{self, Viewer};
use crate::kubernetes::{Gate, Pods};
use crate::linux::cgroups::Cgroup;
use crate::linux::process::ProcessInfo;
use crate::linux::{self, now};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::lock;
use crate::util::text::label;
use crate::util::units::millis;

const MAX_BLOCKERS: usize = 32;
/// The most holds whose blockers are read at once.
const PARALLEL: usize = 16;

/// A hold as the engine knows it. Its blockers are still to be read, which can block.
pub struct HoldView {
    pub hold: v1::Hold,
    pub grant: Grant,
    cgroups: Vec<Cgroup>,
    pids: Vec<u32>,
}

impl HoldView {
    pub fn label(&self) -> String {
        label(&self.hold.name, &self.hold.id)
    }
}

/// All of the node's status that the engine knows, but the holds.
pub fn node(engine: &Engine, files: v1::Source) -> v1::StatusResponse {
    let ledger = engine.ledger();
    let (node, shared) = (ledger.node(), ledger.shared_cpus());
    let free = &(&node.online_pool() - &ledger.held_cpus()) - &node.cordons.cpu_set();
    let held = ledger.granted().filter_map(Hold::grant).flat_map(|grant| grant.memory.iter());
    let core = |(numa, cpus): (_, CpuSet)| v1::Core { numa, cpus: cpus.to_string() };
    v1::StatusResponse {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        evidence: Some(v1::Evidence {
            tasks: engine.task_evidence() as i32,
            files: files.into(),
            lost_events: engine.lost_events(),
        }),
        caveats: engine.caveats().collect(),
        cpus: Some(v1::Cpus {
            online: node.topology.online().to_string(),
            pool: node.pool.to_string(),
            free: free.to_string(),
            shared: shared.to_string(),
            isolated_pool: node.isolated_pool.to_string(),
            cores: node.topology.cores().map(core).collect(),
        }),
        node: linux::host_name().unwrap_or_default(),
        memory_pool: Some((&node.memory).into()),
        memory_held: Some((&held.collect::<Memory>()).into()),
        cordons: cordon::shown(&node.cordons),
        kubernetes: engine.get::<Pods>().map(kubernetes),
        ..v1::StatusResponse::default()
    }
}

fn kubernetes(pods: &Pods) -> v1::Kubernetes {
    let (gate, stats) = (lock(&pods.health.gate).clone(), pods.manager.stats());
    let gate_connected = gate.is_some();
    let Gate { runtime, fails_closed } = gate.unwrap_or_default();
    let count = |gap| stats.unguarded.get(&gap).copied().unwrap_or(0);
    v1::Kubernetes {
        mode: pods.manager.mode().name().to_owned(),
        node: pods.outbox.node_name.clone(),
        gate_connected,
        runtime,
        fails_closed,
        restarts: pods.health.restarts,
        api_connected: pods.health.is_watching(),
        overlaps_stopped: stats.overlaps_stopped,
        overlaps_seen: stats.overlaps_seen,
        overlap_ms: millis(stats.overlap_time(now())),
        unguarded: Gap::ALL.map(|(gap, name)| (name.to_owned(), count(gap))).into(),
    }
}

pub fn class(
    (name, members): (ClassName, Vec<Device>),
    holds: &[HoldView],
    states: &BTreeMap<Device, v1::Member>,
) -> v1::Class {
    let holder = |member: &Device| {
        let has = |grant: &Grant| grant.devices.iter().any(|held| held.conflicts_with(member));
        let holder = holds.iter().find(|view| has(&view.grant));
        holder.map_or(String::new(), |view| view.hold.id.clone())
    };
    let (ids, holders) =
        members.iter().map(|member| (member.id().to_owned(), holder(member))).unzip();
    let devices = members.iter().map(|member| member.path.clone()).collect();
    let members = members.iter().filter_map(|member| states.get(member).cloned()).collect();
    v1::Class { name: name.0, devices, ids, holders, members }
}

pub fn hold_view(engine: &Engine, viewer: &Viewer, hold: &Hold) -> HoldView {
    let (ledger, details, now) = (engine.ledger(), engine.describe(hold.id), now());
    let grant = viewer.grant(hold, hold.grant());
    let assignments = hold.request.assignments.iter();
    let bound = details.cgroups.first().filter(|_| details.is_external);
    let pod =
        |Sandbox { id, uid, namespace, name, .. }| v1::Pod { namespace, name, uid, sandbox: id };
    let mut shown = v1::Hold {
        id: hold.id.to_string(),
        name: hold.request.name.to_string(),
        uid: hold.request.user.0,
        cpus: grant.cpus.to_string(),
        devices: grant.devices.iter().map(|device| device.path.clone()).collect(),
        volumes: grant.volumes.iter().map(|volume| volume.path.clone()).collect(),
        memory: Some((&grant.memory).into()),
        ports: grant.ports.iter().map(ToString::to_string).collect(),
        policy: hold.request.policy.to_string(),
        containers: assignments.map(|own| (own.name.clone(), own.cpus.to_string())).collect(),
        obstacles: convert::obstacles(explain::obstacles(ledger, viewer, hold)),
        request: explain::request(&viewer.request(hold)),
        forgotten: hold.forgotten,
        age_ms: millis(now.since(hold.submitted)),
        phase_age_ms: millis(now.since(hold.since)),
        pid: details.pid,
        command: viewer.command(hold.request.user, &details.command),
        priority: hold.priority,
        after: hold.request.after.iter().map(ToString::to_string).collect(),
        max_runtime_ms: hold.request.max_runtime.map(millis),
        acquired: details.is_external,
        cgroup: bound.map(|cgroup| format!("/{}", cgroup.path().display())),
        pod: details.sandbox.map(pod),
        ..v1::Hold::default()
    };
    // Only its kind of workload knows what keeps a pod from what it has been granted.
    let refusal = details.refusal.as_deref().filter(|_| hold.is_live_pod());
    if let Some(reason) = refusal.filter(|_| shown.obstacles.is_empty()) {
        let reason = if viewer.is_root() { reason } else { "the gate has refused it" };
        shown.obstacles.push(v1::Obstacle { reason: reason.to_owned(), ..v1::Obstacle::default() });
    }
    let is_dirty = |device| {
        matches!(ledger.device_state(device), Some(DeviceState::Resetting | DeviceState::Dirty(_)))
    };
    let is_resetting = !hold.kept_devices().is_empty() && hold.kept_devices().iter().all(is_dirty);
    // One of a pod's containers waits, whatever the others do.
    let waits = refusal.is_some() || !hold.outstanding().is_empty() || hold.needs_cpus();
    shown.set_phase(match hold.phase {
        Phase::Reserved(_) if !waits => v1::Phase::Reserved,
        Phase::Running(_) if !waits => v1::Phase::Running,
        Phase::Draining(..) if is_resetting => v1::Phase::Resetting,
        Phase::Draining(..) => v1::Phase::Draining,
        _ => v1::Phase::Waiting,
    });
    // Only its kind of workload knows what keeps a reserved job from starting.
    if let (Phase::Reserved(_), Some(progress)) = (&hold.phase, &details.progress)
        && let Progress::Waiting(obstacles) = &*progress.borrow()
    {
        shown.obstacles = convert::obstacles(obstacles.clone());
    }
    let Some(drain) = hold.drain() else {
        let cgroups = if details.is_external { details.cgroups } else { Vec::new() };
        return HoldView { hold: shown, grant, cgroups, pids: Vec::new() };
    };

    shown.cause = drain.cause as i32;
    shown.set_stage(match drain.stage {
        Stage::Terminating { .. } => v1::Stage::Terminating,
        Stage::Killed { .. } => v1::Stage::Killed,
        Stage::Stuck => v1::Stage::Stuck,
        Stage::Vacated { .. } => v1::Stage::Vacated,
        Stage::Leaked => v1::Stage::Leaked,
        Stage::Abandoned => v1::Stage::Abandoned,
    });
    if let (Stage::Terminating { kill_at }, false) = (drain.stage, shown.acquired) {
        shown.kill_in_ms = Some(millis(kill_at.since(now)));
    }
    let mut pids = Vec::from_iter(shown.pid.into_iter().chain(details.strays));
    for volume in hold.kept_volumes() {
        if let Some(VolumeUse::Written(writers)) = ledger.volume_use(hold.id, volume) {
            pids.extend(writers.iter().filter(|writer| !writer.unseen).map(|writer| writer.pid));
        }
    }
    for device in hold.kept_devices() {
        if let Some(DeviceState::Used(users)) = ledger.device_state(device) {
            let users = explain::in_the_way(ledger, users).into_iter();
            pids.extend(users.filter(|user| !user.unseen).map(|user| user.pid));
        }
    }
    let cgroups = if hold.is_vacated() { Vec::new() } else { details.cgroups };
    HoldView { hold: shown, grant, cgroups, pids }
}

/// Gives each of these holds that waits its place among all that do.
pub fn number(engine: &Engine, views: &mut [HoldView]) {
    let ledger = engine.ledger();
    let waits = |hold: &&Hold| hold.grant().is_none() || !ledger.obstacles(hold.id).is_empty();
    // One that is to run after another holds up nobody.
    let (ready, later): (Vec<_>, Vec<_>) =
        ledger.queue().partition(|hold| hold.request.after.is_empty());
    let mut queue = ready.into_iter().chain(later).map(|hold| hold.id);
    let queued = BTreeSet::from_iter(queue.clone());
    // Those outside the queue keep their places by arrival, and the queue fills the others.
    let ids = ledger.holds().into_iter().filter(|hold| queued.contains(&hold.id) || waits(hold));
    let ids =
        ids.filter_map(|hold| if queued.contains(&hold.id) { queue.next() } else { Some(hold.id) });
    let places: BTreeMap<_, _> = ids.zip(1..).collect();
    for HoldView { hold, .. } in views {
        hold.position = hold.id.parse().ok().and_then(|id| places.get(&id).copied());
    }
}

/// Adds each draining hold's blockers and, with `live`, the processes of others that a kill would not end.
pub async fn complete(views: Vec<HoldView>, live: bool) -> Vec<v1::Hold> {
    let (mut holds, mut reading, mut read) = (Vec::new(), JoinSet::new(), Vec::new());
    for (index, HoldView { hold, cgroups, pids, .. }) in views.into_iter().enumerate() {
        let drains = hold.stage() != v1::Stage::Unspecified;
        holds.push(hold);
        if (drains || live) && (!cgroups.is_empty() || !pids.is_empty()) {
            reading.spawn(async move { (index, blockers(cgroups, pids).await) });
        }
        if reading.len() >= PARALLEL {
            read.extend(reading.join_next().await.and_then(Result::ok));
        }
    }
    for (index, blockers) in read.into_iter().chain(reading.join_all().await) {
        let drains = holds[index].stage() != v1::Stage::Unspecified;
        holds[index].blockers =
            blockers.into_iter().filter(|task| drains || task.state == "D").collect();
    }
    holds
}

async fn blockers(cgroups: Vec<Cgroup>, known: Vec<u32>) -> Vec<v1::Process> {
    let list = move || cgroups.iter().flat_map(Cgroup::processes).flatten().collect();
    let listed = run_with_deadline(Kind::ProcessInfo, "cgroups", list);
    let mut pids: BTreeSet<_> = listed.await.unwrap_or_default();
    pids.extend(known);
    let infos = pids.into_iter().take(MAX_BLOCKERS).map(process);
    futures_util::future::join_all(infos).await.into_iter().flatten().collect()
}

/// `None` if it has just exited.
async fn process(pid: u32) -> Option<v1::Process> {
    let Ok(info) = run_with_deadline(Kind::ProcessInfo, pid, move || ProcessInfo::of(pid)).await
    else {
        return Some(v1::Process {
            pid,
            tid: pid,
            state: "?".to_owned(),
            ..v1::Process::default()
        });
    };
    let ProcessInfo { comm, age, tid, state, wchan, tracer, freezer } = info.ok()?;
    let (state, freezer) = (state.to_string(), freezer.map(|dir| dir.display().to_string()));
    Some(v1::Process { pid, comm, state, tid, wchan, age_ms: millis(age), tracer, freezer })
}
