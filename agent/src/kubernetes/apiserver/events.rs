//! What is written to a waiting pod: Events for people, and an annotation for the kubelet.
//!
//! `kube`'s `Recorder` would fold Events of one reason into the first, and so lose the name of a new holder.

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use resource_manager::pods::{Refusal, Sandbox, Warning};
use resource_manager::{Fits, HoldId, Ledger, Obstacle};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::client::{Error, request};
use crate::explain;
use crate::kubernetes::Health;
use crate::util::text::printable;

/// Any change to a pod makes the kubelet sync it again.
const RETRY: &str = "holdover/retry";
const PARALLEL: usize = 16;
const MAX_MESSAGE_CHARS: usize = 1000;

pub enum Notice {
    /// With the Event's reason and message.
    Warning(Sandbox, &'static str, String),
    /// What the pod waited for is free.
    Cleared(Sandbox),
}

impl Notice {
    pub fn refused(ledger: &Ledger, id: HoldId, pod: Sandbox, refusal: &Refusal) -> Self {
        let never_fits =
            |obstacle: &Obstacle| matches!(obstacle, Obstacle::NoFit { fits: Fits::Never, .. });
        let reason = match refusal {
            Refusal::Obstacles(obstacles) if obstacles.iter().any(never_fits) => {
                "HoldoverCannotFit"
            }
            Refusal::BadAnnotation(_) => "HoldoverBadAnnotation",
            _ => "HoldoverWaiting",
        };
        Self::Warning(pod, reason, explain::refusal(ledger, id, refusal))
    }

    /// It goes into the agent's log too.
    pub fn warned(ledger: &Ledger, id: HoldId, pod: Sandbox, warning: &Warning) -> Self {
        let reason = match warning {
            Warning::BadAnnotation(_) => "HoldoverBadAnnotation",
            Warning::Resize(_) => "HoldoverResizeWaiting",
            Warning::Abandoned(_) => "HoldoverAbandoned",
            _ => "HoldoverWeakened",
        };
        let message = explain::warning(ledger, id, warning);
        tracing::warn!("{}: {message}", pod.label());
        Self::Warning(pod, reason, message)
    }
}

/// With `annotate`, a pod that is cleared is retried at once.
pub async fn serve(
    client: &Client,
    node: &str,
    annotate: bool,
    notices: mpsc::Receiver<Notice>,
    health: &Health,
) {
    let deliver = async |notice| {
        let (pod, kind, reason, message) = match notice {
            Notice::Warning(pod, reason, message) => (pod, "Warning", reason, message),
            Notice::Cleared(pod) => {
                if annotate {
                    let outcome = request_retry(client, &pod).await;
                    record(health, "cannot tell the kubelet to retry a pod at once", outcome);
                }
                (pod, "Normal", "HoldoverCleared", "What it waited for is free".to_owned())
            }
        };
        let api = Api::namespaced(client.clone(), &pod.namespace);
        let event = event(node, pod, kind, reason, &message);
        let outcome = request(api.create(&PostParams::default(), &event)).await;
        record(health, "cannot write Events", outcome.map(drop));
    };
    ReceiverStream::new(notices).for_each_concurrent(PARALLEL, deliver).await;
}

/// Nothing here is tried again, so an outage would stay a caveat after its end. The pod watch reports those.
fn record(health: &Health, problem: &str, outcome: Result<(), Error>) {
    if matches!(outcome, Ok(()) | Err(Error::Refused(..500, _))) {
        health.record(problem, &outcome);
    }
}

async fn request_retry(client: &Client, pod: &Sandbox) -> Result<(), Error> {
    let mut patch = json!({"metadata": {"annotations": {RETRY: Timestamp::now().to_string()}}});
    // So that it reaches no later pod of this name. A static pod's mirror has a UID of its own.
    if !pod.is_static {
        patch["metadata"]["uid"] = pod.uid.as_str().into();
    }
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    match request(api.patch_metadata(&pod.name, &params, &patch)).await {
        // It has been deleted or replaced meanwhile.
        Err(Error::Refused(code, text)) if code == 404 || text.contains("metadata.uid") => Ok(()),
        patched => patched.map(drop),
    }
}

fn event(node: &str, pod: Sandbox, kind: &str, reason: &str, message: &str) -> Event {
    let (now, some) = (Some(Time(Timestamp::now())), |text: &str| Some(text.to_owned()));
    // A name has at most 253 characters.
    let stem: String = pod.name.chars().take(200).collect();
    let name = format!("{}.{}", stem.trim_end_matches(['-', '.']), crate::linux::new_id());
    Event {
        metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: some("v1"),
            kind: some("Pod"),
            namespace: Some(pod.namespace),
            name: Some(pod.name),
            uid: Some(pod.uid),
            ..ObjectReference::default()
        },
        type_: some(kind),
        reason: some(reason),
        message: Some(printable(message).chars().take(MAX_MESSAGE_CHARS).collect()),
        source: Some(EventSource { component: some("holdover"), host: some(node) }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..Event::default()
    }
}
