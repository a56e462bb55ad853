//! A node's holdovers and waiting pods, in a Lease that `kubectl holdover` reads. It is written only when they change.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use resource_manager::{Hold, HoldId, Moment, Stage};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::client::retry;
use super::objects::{Kind, Objects};
use crate::engine::{Engine, Handle};
use crate::kubernetes::{Health, Pods};
use crate::linux::cgroups::Cgroup;
use crate::linux::process::ProcessInfo;
use crate::util::deadline::{self, run_with_deadline};
use crate::util::text::clip;
use crate::{explain, linux, util};

/// The status is read, and so written, at most this often.
const PERIOD: Duration = Duration::from_secs(1);
/// These keep a Lease within the 256 KiB that annotations may have.
const MAX_LISTED: usize = 48;
const MAX_TEXT_CHARS: usize = 512;
const MAX_ITEMS: usize = 4;

/// This is a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub mode: String,
    pub holdovers: Vec<Holdover>,
    pub waiters: Vec<Waiter>,
    /// How many more of either there are.
    pub omitted: usize,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Holdover {
    pub id: String,
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub uid: String,
    /// As `holdover status` has it.
    pub stage: String,
    pub since: Option<Timestamp>,
    pub holds: String,
    /// Its tasks in uninterruptible sleep, once it is stuck.
    pub processes: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub pod: String,
    pub since: Option<Timestamp>,
    /// As the pod's Event has it, so it names no pod of another namespace.
    pub reason: String,
    /// The ids of the holds that it waits for, or for those of other nodes, their pods' UIDs.
    pub holders: Vec<String>,
}

/// Publishes the status after each `step` of the engine's. `has_holdovers` follows it. Never returns.
pub async fn serve(
    objects: &Objects,
    engine: &Handle,
    step: &Notify,
    has_holdovers: &watch::Sender<bool>,
    health: &Health,
) {
    // Fixed once, or each status would differ from the last.
    let boot =
        Timestamp::now().saturating_sub(linux::now().since(Moment::default())).unwrap_or_default();
    let (mut node_uid, mut published) = (objects.node_uid.subscribe(), None);
    objects.node_is_read().await;
    loop {
        let publish = async || {
            let uid = node_uid.borrow_and_update().clone();
            let Some(status) = read(engine, boot).await else { return Ok(()) };
            util::publish(has_holdovers, !status.holdovers.is_empty());
            let current = (uid, status);
            if published.take().as_ref() != Some(&current) {
                objects
                    .write(objects.lease(Kind::Status, Kind::Status.of(&objects.node))?, &current.1)
                    .await?;
            }
            published = Some(current);
            Ok(())
        };
        retry(health, "cannot publish the node's status", publish).await;
        tokio::select! {
            () = step.notified() => tokio::time::sleep(PERIOD).await,
            _ = node_uid.changed() => {}
        }
    }
}

async fn read(engine: &Handle, boot: Timestamp) -> Option<NodeStatus> {
    let (mut status, stuck) = engine.query(move |engine| snapshot(engine, boot)).await??;
    for (holdover, cgroups) in
        status.holdovers.iter_mut().zip(stuck).filter(|(_, all)| !all.is_empty())
    {
        let read = run_with_deadline(deadline::Kind::ProcessInfo, &holdover.id, move || {
            blocked_tasks(&cgroups)
        });
        holdover.processes = read.await.unwrap_or_default();
    }
    Some(status)
}

/// With the cgroups of each holdover, if it is stuck.
fn snapshot(engine: &Engine, boot: Timestamp) -> Option<(NodeStatus, Vec<Vec<Cgroup>>)> {
    let (pods, ledger) = (&engine.get::<Pods>()?.manager, engine.ledger());
    let time = |at: Moment| boot.checked_add(at.since(Moment::default())).ok();
    let awaited = pods.waiters(ledger).flat_map(|waiter| waiter.refusal.holders());
    let awaited = awaited
        .filter(|id| ledger.hold(*id).is_some_and(|hold| hold.is_pod() && hold.drain().is_some()));
    let ids: BTreeSet<HoldId> = pods.holdovers(ledger).map(|hold| hold.id).chain(awaited).collect();
    let (mut holdovers, mut stuck) = (Vec::new(), Vec::new());
    for hold in ids.iter().take(MAX_LISTED).filter_map(|id| ledger.hold(*id)) {
        let details = engine.describe(hold.id);
        holdovers.push(Holdover {
            id: hold.id.to_string(),
            pod: details.sandbox.as_ref()?.label(),
            uid: details.sandbox?.uid,
            stage: stage(hold).to_owned(),
            since: time(hold.since),
            holds: clip(&hold.grant().map(explain::grant).unwrap_or_default(), MAX_TEXT_CHARS),
            processes: Vec::new(),
        });
        stuck.push(if hold.drain()?.stage == Stage::Stuck { details.cgroups } else { Vec::new() });
    }
    let waiters = pods.waiters(ledger).take(MAX_LISTED).map(|waiter| {
        let others = waiter.refusal.other_writers().iter().map(|other| other.writer.uid.clone());
        let holders: BTreeSet<_> =
            waiter.refusal.holders().map(|id| id.to_string()).chain(others).collect();
        Waiter {
            pod: waiter.pod.label(),
            since: time(waiter.since),
            reason: clip(&explain::refusal(ledger, waiter.id, waiter.refusal), MAX_TEXT_CHARS),
            holders: holders.into_iter().take(MAX_ITEMS).collect(),
        }
    });
    let status = NodeStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        mode: pods.mode().name().to_owned(),
        holdovers,
        waiters: waiters.collect(),
        omitted: ids.len().saturating_sub(MAX_LISTED)
            + pods.waiters(ledger).count().saturating_sub(MAX_LISTED),
    };
    Some((status, stuck))
}

fn stage(hold: &Hold) -> &'static str {
    match hold.drain().map(|drain| drain.stage) {
        None | Some(Stage::Terminating { .. }) => "terminating",
        Some(Stage::Killed { .. }) => "killed",
        Some(Stage::Stuck) => "stuck",
        Some(Stage::Vacated { .. }) => "vacated",
        Some(Stage::Leaked) => "leaked",
        Some(Stage::Abandoned) => "abandoned",
    }
}

/// Can block.
fn blocked_tasks(cgroups: &[Cgroup]) -> Vec<String> {
    let blocked = cgroups.iter().flat_map(Cgroup::processes).flatten().filter_map(|pid| {
        let ProcessInfo { comm, wchan, .. } =
            ProcessInfo::of(pid).ok().filter(|info| info.state == 'D')?;
        Some(format!("pid {pid} ({comm}) in {wchan}"))
    });
    blocked.take(MAX_ITEMS).collect()
}
