//! What is written to the node: its condition, and if wanted its taint.

use std::sync::atomic::Ordering;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::client::{Error, backoff, connect, pause, request};
use super::spec::thousandths;
use crate::kubernetes::Health;

const CONDITION: &str = "HoldoverStuck";
const TAINT: &str = "holdover/stuck";
/// Anybody can change a node, and a watch on it would take the right to read every node.
const READ_AGAIN: Duration = Duration::from_secs(60);
const READ_AGAIN_WHILE_STUCK: Duration = Duration::from_secs(10);
const PAGE: u32 = 100;

/// Keeps the node as `stuck` says. Never returns.
pub async fn serve(
    client: &Client,
    name: &str,
    taint: bool,
    mut stuck: watch::Receiver<String>,
    health: &Health,
) {
    let api = Api::all(client.clone());
    let mut pauses = backoff();
    loop {
        let text = stuck.borrow_and_update().clone();
        let outcome = publish(&api, name, taint, &text).await;
        health.record("cannot update the node", &outcome);
        let Ok(cpus) = outcome else {
            pause(&mut pauses).await;
            continue;
        };
        health.allocatable_cpus.store(cpus, Ordering::Relaxed);
        pauses = backoff();
        tokio::select! {
            Ok(()) = stuck.changed() => {}
            () = tokio::time::sleep(if text.is_empty() { READ_AGAIN } else { READ_AGAIN_WHILE_STUCK }) => {}
        }
    }
}

/// Removes the condition and the taint.
pub async fn clear(name: &str) -> Result<(), Error> {
    unmark(&Api::all(connect().await?), name).await
}

/// The same for every node that has either. Returns how many those were.
pub async fn clear_all() -> Result<usize, Error> {
    let api = Api::<Node>::all(connect().await?);
    let is_marked = |node: &Node| {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        taints.any(|taint| taint.key == TAINT) || condition(node).is_some()
    };
    let (mut params, mut names) = (ListParams::default().limit(PAGE), Vec::new());
    loop {
        let page = request(api.list(&params)).await?;
        names
            .extend(page.items.into_iter().filter(is_marked).filter_map(|node| node.metadata.name));
        let Some(token) = page.metadata.continue_.filter(|token| !token.is_empty()) else { break };
        params = params.continue_token(&token);
    }
    for name in &names {
        unmark(&api, name).await?;
    }
    Ok(names.len())
}

async fn unmark(api: &Api<Node>, name: &str) -> Result<(), Error> {
    let patch = json!({"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}});
    set_taint(api, name, patch_status(api, name, patch).await?, false).await
}

/// Returns its allocatable CPUs.
async fn publish(api: &Api<Node>, name: &str, taint: bool, stuck: &str) -> Result<usize, Error> {
    let (status, reason, message) = match stuck {
        "" => ("False", "NothingStuck", "No deleted pod is stuck on anything that it holds"),
        _ => ("True", "PodStuck", stuck),
    };
    // An empty patch reads the node, which spares the agent the right to read every node.
    let mut node = patch_status(api, name, json!({})).await?;
    if let Some(info) = node.status.as_ref().and_then(|status| status.node_info.as_ref())
        && !info.boot_id.is_empty()
        && crate::linux::boot_id().is_ok_and(|ours| ours != info.boot_id)
    {
        return Err(Error::OtherMachine(name.to_owned()));
    }
    let old = condition(&node).filter(|old| old.status == status);
    if old.is_none_or(|old| old.message.as_deref() != Some(message)) {
        let now = Time(Timestamp::now());
        let since = old.and_then(|old| old.last_transition_time.clone()).unwrap_or(now.clone());
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now, "lastTransitionTime": since,
        });
        node = patch_status(api, name, json!({"status": {"conditions": [condition]}})).await?;
    }
    let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    let millis = allocatable.and_then(|all| thousandths(&all.get("cpu")?.0)).unwrap_or(0);
    // Also when it is not wanted any more: it may be left from when it was.
    set_taint(api, name, node, taint && !stuck.is_empty()).await?;
    Ok(usize::try_from(millis / 1000).unwrap_or(0))
}

fn condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == CONDITION)
}

async fn patch_status(api: &Api<Node>, name: &str, patch: Value) -> Result<Node, Error> {
    request(api.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch))).await
}

async fn set_taint(api: &Api<Node>, name: &str, node: Node, wanted: bool) -> Result<(), Error> {
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    if taints.iter().any(|taint| taint.key == TAINT) == wanted {
        return Ok(());
    }
    taints.retain(|taint| taint.key != TAINT);
    if wanted {
        taints.push(Taint { key: TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() });
    }
    // The list is replaced whole, so the patch must fail if another has changed it since.
    let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
    request(api.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}
