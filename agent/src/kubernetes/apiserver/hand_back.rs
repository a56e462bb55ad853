//! Deletes a pod that has waited too long, so that its controller makes one which can go elsewhere.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, Client};
use resource_manager::pods::Sandbox;
use tokio::sync::mpsc;

use super::client::{Error, request};
use super::events::Notice;
use crate::engine::{Engine, Handle};
use crate::kubernetes::{Health, Pods};
use crate::util::units::brief;

const PERIOD: Duration = Duration::from_secs(5);

/// Never returns.
pub async fn serve(
    client: &Client,
    limit: Duration,
    engine: &Handle,
    notices: &mpsc::Sender<Notice>,
    health: &Health,
) {
    let overdue = move |engine: &Engine| {
        Some(Vec::from_iter(engine.get::<Pods>()?.manager.overdue(engine.ledger(), limit).cloned()))
    };
    loop {
        tokio::time::sleep(PERIOD).await;
        for pod in engine.query(overdue).await.flatten().unwrap_or_default() {
            let outcome = delete(client, &pod).await;
            health.record("cannot hand a waiting pod back to its controller", &outcome);
            if outcome.is_ok() {
                let message = format!(
                    "It has waited for {}, so it is deleted for its controller to replace",
                    brief(limit)
                );
                let _ = notices.try_send(Notice::Warning(pod, "HoldoverHandedBack", message));
            }
        }
    }
}

async fn delete(client: &Client, pod: &Sandbox) -> Result<(), Error> {
    let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    match request(api.delete_opt(&pod.name, &DeleteParams::default().preconditions(same_pod))).await
    {
        Err(error) if error.is_conflict() => Ok(()),
        deleted => deleted.map(drop),
    }
}
