//! What is written to the node: its condition, and if wanted its taint.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::spec::thousandths;
use super::{Backoff, Failures, request};

const CONDITION: &str = "HoldoverStuck";
const TAINT: &str = "holdover/stuck";
const READ_AGAIN: Duration = Duration::from_secs(600);

/// Keeps the node as `stuck` says, and `allocatable` at its whole CPUs. Never returns.
pub async fn serve(
    client: &Client,
    name: &str,
    taint: bool,
    mut stuck: watch::Receiver<String>,
    allocatable: Option<&AtomicUsize>,
    failures: &Failures,
) {
    let (api, mut backoff) = (Api::all(client.clone()), Backoff::default());
    loop {
        let text = stuck.borrow_and_update().clone();
        let outcome = publish(&api, name, taint, &text).await;
        failures.note("update the node", &outcome);
        let Ok(cpus) = outcome else {
            backoff.pause().await;
            continue;
        };
        allocatable.inspect(|it| it.store(cpus, Ordering::Relaxed));
        backoff = Backoff::default();
        tokio::select! {
            Ok(()) = stuck.changed() => {}
            () = tokio::time::sleep(READ_AGAIN), if allocatable.is_some() => {}
            else => std::future::pending().await,
        }
    }
}

/// Removes the condition and the taint.
pub async fn clear(name: &str) -> Result<(), String> {
    let api = Api::all(super::client().await?);
    let node = patch_conditions(&api, name, json!({"type": CONDITION, "$patch": "delete"})).await?;
    set_taint(&api, name, node, false).await
}

/// Returns its allocatable CPUs.
async fn publish(api: &Api<Node>, name: &str, taint: bool, stuck: &str) -> Result<usize, String> {
    let (status, reason, message) = match stuck {
        "" => ("False", "NothingStuck", "No deleted pod is stuck on anything that it holds"),
        _ => ("True", "PodStuck", stuck),
    };
    // An empty patch reads the node, which spares the agent the right to read every node.
    let mut node =
        request(api.patch_status(name, &PatchParams::default(), &Patch::Strategic(json!({}))))
            .await?;
    let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let old =
        conditions.into_iter().find(|it| it.type_ == CONDITION).filter(|it| it.status == status);
    if old.is_none_or(|old| old.message.as_deref() != Some(message)) {
        let now = Time(Timestamp::now());
        let since = old.and_then(|old| old.last_transition_time.clone()).unwrap_or(now.clone());
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now, "lastTransitionTime": since,
        });
        node = patch_conditions(api, name, condition).await?;
    }
    let cpus =
        node.status.as_ref().and_then(|it| thousandths(&it.allocatable.as_ref()?.get("cpu")?.0));
    // Also when it is not wanted any more: it may be left from when it was.
    set_taint(api, name, node, taint && !stuck.is_empty()).await?;
    Ok(cpus.and_then(|it| usize::try_from(it / 1000).ok()).unwrap_or(0))
}

async fn patch_conditions(api: &Api<Node>, name: &str, condition: Value) -> Result<Node, String> {
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    request(api.patch_status(name, &PatchParams::default(), &patch)).await
}

async fn set_taint(api: &Api<Node>, name: &str, node: Node, wanted: bool) -> Result<(), String> {
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    if taints.iter().any(|taint| taint.key == TAINT) == wanted {
        return Ok(());
    }
    taints.retain(|taint| taint.key != TAINT);
    taints.extend(wanted.then(|| Taint {
        key: TAINT.into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    }));
    // The list is replaced whole, so the patch must fail if another has changed it since.
    let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
    request(api.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}
