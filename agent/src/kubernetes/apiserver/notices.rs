//! What is written to a waiting pod: Events for people, and an annotation for the kubelet.

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Failures, Notice, request};
use crate::pods::Sandbox;

/// Any change to a pod makes the kubelet look at it again.
const RETRY: &str = "holdover/retry";
const PARALLEL: usize = 16;
const MAX_MESSAGE_CHARS: usize = 1000;

pub async fn serve(
    client: &Client,
    node: &str,
    annotate: bool,
    notices: mpsc::Receiver<Notice>,
    failures: &Failures,
) {
    let deliver = async |notice| {
        let (pod, kind, reason, message) = match notice {
            Notice::Warn(pod, reason, why) => (pod, "Warning", format!("Holdover{reason:?}"), why),
            Notice::MayStart(pod) => {
                if annotate {
                    failures.note(
                        "tell the kubelet to retry a pod at once",
                        &nudge(client, &pod).await,
                    );
                }
                (
                    pod,
                    "Normal",
                    "HoldoverCleared".to_owned(),
                    "What it waited for is free".to_owned(),
                )
            }
        };
        let api = Api::namespaced(client.clone(), &pod.namespace);
        let event = event(node, pod, kind, &reason, &message);
        failures.note("write Events", &request(api.create(&PostParams::default(), &event)).await);
    };
    ReceiverStream::new(notices).for_each_concurrent(PARALLEL, deliver).await;
}

async fn nudge(client: &Client, pod: &Sandbox) -> Result<(), String> {
    let mut patch = json!({"metadata": {"annotations": {RETRY: Timestamp::now().to_string()}}});
    // So that it reaches no later pod of this name. A static pod's mirror has a UID of its own.
    if !pod.is_static {
        patch["metadata"]["uid"] = pod.uid.as_str().into();
    }
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let patched = async {
        match api.patch_metadata(&pod.name, &PatchParams::default(), &Patch::Merge(patch)).await {
            // It has been deleted or replaced meanwhile.
            Err(kube::Error::Api(status))
                if status.code == 404 || status.message.contains("metadata.uid") =>
            {
                Ok(())
            }
            patched => patched.map(drop),
        }
    };
    request(patched).await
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
        message: Some(
            crate::util::text::printable(message).chars().take(MAX_MESSAGE_CHARS).collect(),
        ),
        source: Some(EventSource { component: some("holdover"), host: some(node) }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..Event::default()
    }
}
