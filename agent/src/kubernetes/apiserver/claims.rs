//! Reads the claims of this node's pods, one by one: a watch would send every node all of the cluster's.

use std::collections::BTreeSet;
use std::sync::Mutex;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client};
use resource_manager::pods::{ApiEvent, Claim, ClaimName, SHARING};
use tokio::sync::Notify;

use super::client::{Error, backoff, pause, request};
use crate::engine::Handle;
use crate::kubernetes::Health;
use crate::util::lock;

const PARALLEL: usize = 8;
const FORBIDDEN: u16 = 403;

#[derive(Default)]
pub struct Queue {
    names: Mutex<BTreeSet<ClaimName>>,
    added: Notify,
}

impl Queue {
    pub fn add(&self, names: Vec<ClaimName>) {
        if !names.is_empty() {
            lock(&self.names).extend(names);
            self.added.notify_one();
        }
    }
}

/// Never returns.
pub async fn serve(client: &Client, queue: &Queue, engine: &Handle, health: &Health) {
    // Gives the name back if it is to be tried again. A claim that the agent may not read is as one that says nothing.
    let deliver = async |name: ClaimName| {
        let claim = read(client, &name).await;
        health.record("cannot read the access modes of claims", &claim);
        if claim.as_ref().is_err_and(|error| !matches!(error, Error::Refused(FORBIDDEN, _))) {
            return Some(name);
        }
        engine.send(ApiEvent::Claim(name, claim.unwrap_or_default())).await;
        None
    };
    let mut pauses = backoff();
    loop {
        queue.added.notified().await;
        let names = std::mem::take(&mut *lock(&queue.names));
        let outcomes = stream::iter(names).map(deliver).buffer_unordered(PARALLEL);
        let unread: Vec<_> = outcomes.filter_map(std::future::ready).collect().await;
        if unread.is_empty() {
            pauses = backoff();
        } else {
            pause(&mut pauses).await;
            queue.add(unread);
        }
    }
}

async fn read(client: &Client, ClaimName { namespace, name }: &ClaimName) -> Result<Claim, Error> {
    let api = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let PersistentVolumeClaim { metadata, spec, .. } =
        request(api.get_opt(name)).await?.unwrap_or_default();
    let spec = spec.unwrap_or_default();
    Ok(Claim {
        volume: spec.volume_name,
        annotation: metadata.annotations.and_then(|mut all| all.remove(SHARING)),
        access_modes: spec.access_modes.unwrap_or_default(),
    })
}
