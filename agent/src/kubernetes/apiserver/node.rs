//! What is written to the node: its condition and its two taints.

use std::sync::atomic::Ordering;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::client::{Error, request, retry};
use super::objects::Objects;
use super::spec::thousandths;
use super::taint_slot::TaintSlot;
use crate::config::Kubernetes;
use crate::kubernetes::Health;

pub const CONDITION: &str = "HoldoverStuck";
/// The key of the hard taint.
pub const STUCK: &str = "holdover/stuck";
/// The key of the soft one, and of those on DRA devices.
pub const DRAINING: &str = "holdover/draining";
/// Anybody can change a node, and reading it now and then costs less than a watch, which has each of the kubelet's reports.
const READ_AGAIN: Duration = Duration::from_secs(60);
const READ_AGAIN_WHILE_MARKED: Duration = Duration::from_secs(10);

/// What the node is to show.
#[derive(Clone, Default, PartialEq)]
pub struct Marks {
    /// The stuck pods, in words.
    pub stuck: String,
    /// New pods should go elsewhere if they can.
    pub avoid: bool,
}

/// Keeps the node as `marks` says. With no `config`, it only reads the node. Never returns.
pub async fn serve(
    objects: &Objects,
    config: Option<&Kubernetes>,
    mut marks: watch::Receiver<Marks>,
    health: &Health,
) {
    let api = Api::all(objects.client.clone());
    let mut slot = TaintSlot::new(objects, config.map_or(0, |config| config.max_tainted_nodes));
    loop {
        let update = async || {
            let wanted = marks.borrow_and_update().clone();
            let node = read(&api, objects, health).await?;
            if let Some(config) = config {
                publish(&api, node, config, &wanted, &mut slot).await?;
            }
            Ok(if wanted == Marks::default() { READ_AGAIN } else { READ_AGAIN_WHILE_MARKED })
        };
        let period = retry(health, "cannot update the node", update).await;
        let _ = tokio::time::timeout(period, marks.changed()).await;
    }
}

async fn read(api: &Api<Node>, objects: &Objects, health: &Health) -> Result<Node, Error> {
    let node = request(api.get(&objects.node)).await?;
    if let Some(info) = node.status.as_ref().and_then(|status| status.node_info.as_ref())
        && !info.boot_id.is_empty()
        && crate::linux::boot_id()? != info.boot_id
    {
        return Err(Error::OtherMachine(objects.node.clone()));
    }
    crate::util::publish(&objects.node_uid, node.uid());
    health.allocatable_cpus.store(allocatable(&node, "cpu"), Ordering::Relaxed);
    Ok(node)
}

async fn publish(
    api: &Api<Node>,
    node: Node,
    config: &Kubernetes,
    marks: &Marks,
    slot: &mut TaintSlot<'_>,
) -> Result<(), Error> {
    let (soft, hard) = (config.soft_taint && marks.avoid, config.taint && !marks.stuck.is_empty());
    // First, because the scheduler may be about to place a holdover's replacement.
    let had_hard = has_taint(&node, STUCK);
    let tainted = set_taints(api, node.clone(), soft, hard && had_hard).await;
    let node = set_condition(api, tainted.as_ref().cloned().unwrap_or(node), &marks.stuck).await?;
    tainted?;
    if hard {
        set_taints(api, node, soft, slot.acquire().await?).await?;
    } else if config.taint {
        slot.release().await?;
    }
    Ok(())
}

async fn set_condition(api: &Api<Node>, node: Node, stuck: &str) -> Result<Node, Error> {
    let (status, reason, message) = match stuck {
        "" => ("False", "NothingStuck", "No deleted pod is stuck on anything that it holds"),
        _ => ("True", "PodStuck", stuck),
    };
    let old = condition(&node).filter(|old| old.status == status);
    if old.is_some_and(|old| old.message.as_deref() == Some(message)) {
        return Ok(node);
    }
    let now = Time(Timestamp::now());
    let since = old.and_then(|old| old.last_transition_time.clone()).unwrap_or(now.clone());
    let condition = json!({
        "type": CONDITION, "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now, "lastTransitionTime": since,
    });
    patch_status(api, &node.name_any(), json!({ "conditions": [condition] })).await
}

/// The whole units of a resource that the node offers to the scheduler.
pub fn allocatable(node: &Node, resource: &str) -> usize {
    let all = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    let millis = all.and_then(|all| thousandths(&all.get(resource)?.0)).unwrap_or(0);
    usize::try_from(millis / 1000).unwrap_or(0)
}

pub fn condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == CONDITION)
}

pub async fn patch_status(api: &Api<Node>, name: &str, status: Value) -> Result<Node, Error> {
    let patch = Patch::Strategic(json!({ "status": status }));
    request(api.patch_status(name, &PatchParams::default(), &patch)).await
}

pub fn has_taint(node: &Node, key: &str) -> bool {
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|taint| taint.key == key)
}

/// One that is not wanted is taken off, since it may be left from when it was.
pub async fn set_taints(
    api: &Api<Node>,
    node: Node,
    soft: bool,
    hard: bool,
) -> Result<Node, Error> {
    let ours = [(DRAINING, "PreferNoSchedule", soft), (STUCK, "NoSchedule", hard)];
    if ours.iter().all(|(key, _, wanted)| has_taint(&node, key) == *wanted) {
        return Ok(node);
    }
    let mut taints =
        node.spec.iter().flat_map(|spec| spec.taints.clone()).flatten().collect::<Vec<_>>();
    for (key, effect, wanted) in ours {
        taints.retain(|taint| taint.key != key);
        taints.extend(wanted.then(|| Taint {
            key: key.into(),
            effect: effect.into(),
            ..Taint::default()
        }));
    }
    // The list is replaced whole, so the patch must fail if another has changed it since.
    let patch = json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}});
    request(api.patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch))).await
}
