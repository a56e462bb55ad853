//! Reads the claims of this node's pods, one by one: a watch would send every node all of the cluster's.

use std::collections::BTreeSet;
use std::sync::Mutex;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client};
use tokio::sync::Notify;

use super::{Backoff, Failures, describe, request};
use crate::engine::Handle;
use crate::pods::{Claim, ClaimName, News, SHARING};
use crate::util::lock;

const PARALLEL: usize = 8;
const FORBIDDEN: u16 = 403;

/// The claims that are to be read.
#[derive(Default)]
pub struct Wanted {
    names: Mutex<BTreeSet<ClaimName>>,
    added: Notify,
}

impl Wanted {
    pub fn add(&self, names: &[ClaimName]) {
        if !names.is_empty() {
            lock(&self.names).extend(names.iter().cloned());
            self.added.notify_one();
        }
    }
}

/// Never returns.
pub async fn serve(client: &Client, wanted: &Wanted, engine: &Handle, failures: &Failures) {
    let tell = async |name: ClaimName| match read(client, &name, failures).await {
        Ok(claim) => engine
            .with_pods(|pods, ledger| pods.hear(ledger, News::Claim(name, claim)))
            .await
            .and(None),
        Err(_) => Some(name),
    };
    let mut backoff = Backoff::default();
    loop {
        wanted.added.notified().await;
        let names = std::mem::take(&mut *lock(&wanted.names));
        let outcomes: Vec<_> =
            futures_util::stream::iter(names).map(tell).buffer_unordered(PARALLEL).collect().await;
        let unread: Vec<_> = outcomes.into_iter().flatten().collect();
        if unread.is_empty() {
            backoff = Backoff::default();
        } else {
            backoff.pause().await;
            wanted.add(&unread);
        }
    }
}

/// An error may pass. A claim that is not there, or not the agent's to read, is as one that says nothing.
async fn read(
    client: &Client,
    ClaimName { namespace, name }: &ClaimName,
    failures: &Failures,
) -> Result<Claim, String> {
    let api = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let get = async {
        match api.get_opt(name).await {
            Err(error) if matches!(&error, kube::Error::Api(status) if status.code == FORBIDDEN) => {
                Ok(Err(describe(&error)))
            }
            found => found.map(Ok),
        }
    };
    let answer = request(get).await;
    failures.note("read the access modes of claims", &answer.clone().flatten());
    let PersistentVolumeClaim { metadata, spec, .. } = answer?.ok().flatten().unwrap_or_default();
    let spec = spec.unwrap_or_default();
    Ok(Claim {
        volume: spec.volume_name,
        annotation: metadata.annotations.and_then(|mut all| all.remove(SHARING)),
        access_modes: spec.access_modes.unwrap_or_default(),
    })
}
