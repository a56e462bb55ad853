//! Reads the claims of this node's pods, one by one: a watch would send every node all of the cluster's.

use std::collections::BTreeSet;
use std::sync::Mutex;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{
    NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::{Api, Client};
use resource_manager::pods::{Claim, ClaimName, Reach, SHARING};
use tokio::sync::Notify;

use super::client::{Error, backoff, pause, request};
use super::objects::Objects;
use crate::config::Kubernetes;
use crate::kubernetes::Health;
use crate::util::lock;

const PARALLEL: usize = 8;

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

    /// Calls `deliver` for each name until it succeeds. Never returns.
    pub async fn serve(&self, deliver: impl AsyncFn(ClaimName) -> Result<(), Error>) {
        let try_once = async |name: ClaimName| deliver(name.clone()).await.err().map(|_| name);
        let mut pauses = backoff();
        loop {
            self.added.notified().await;
            let names = std::mem::take(&mut *lock(&self.names));
            let outcomes = stream::iter(names).map(try_once).buffer_unordered(PARALLEL);
            let unread: Vec<_> = outcomes.filter_map(std::future::ready).collect().await;
            if unread.is_empty() {
                pauses = backoff();
            } else {
                // A new pod does not wait for another's claim.
                tokio::select! {
                    () = pause(&mut pauses) => {}
                    () = self.added.notified() => {}
                }
                self.add(unread);
            }
        }
    }
}

/// What the agent may not read is as if it said nothing, and is a caveat.
pub fn unless_forbidden<T: Default>(
    health: &Health,
    problem: &str,
    read: Result<T, Error>,
) -> Result<T, Error> {
    health.record(problem, &read);
    read.or_else(|error| if error.is_forbidden() { Ok(T::default()) } else { Err(error) })
}

pub async fn read(
    objects: &Objects,
    config: &Kubernetes,
    name: &ClaimName,
    health: &Health,
) -> Result<Claim, Error> {
    let claim = read_claim(&objects.client, name).await;
    let mut claim = unless_forbidden(health, "cannot read the access modes of claims", claim)?;
    if let Some(volume) = &claim.volume {
        let problem = "cannot read persistent volumes, so none is guarded across nodes";
        claim.reach = unless_forbidden(health, problem, read_reach(objects, config, volume).await)?;
    }
    Ok(claim)
}

async fn read_claim(
    client: &Client,
    ClaimName { namespace, name }: &ClaimName,
) -> Result<Claim, Error> {
    let api = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let PersistentVolumeClaim { metadata, spec, .. } =
        request(api.get_opt(name)).await?.unwrap_or_default();
    let spec = spec.unwrap_or_default();
    Ok(Claim {
        is_pending: spec.volume_name.is_none(),
        volume: spec.volume_name,
        annotation: metadata.annotations.and_then(|mut all| all.remove(SHARING)),
        access_modes: spec.access_modes.unwrap_or_default(),
        reach: None,
    })
}

async fn read_reach(
    objects: &Objects,
    config: &Kubernetes,
    volume: &str,
) -> Result<Option<Reach>, Error> {
    let Objects { client, node, .. } = objects;
    let volume = request(Api::<PersistentVolume>::all(client.clone()).get_opt(volume)).await?;
    let Some(spec) = volume.and_then(|volume| volume.spec) else { return Ok(None) };
    let driver =
        match spec.csi.as_ref().filter(|csi| !config.self_fencing_drivers.contains(&csi.driver)) {
            Some(csi) => request(Api::all(client.clone()).get_opt(&csi.driver)).await?,
            None => None,
        };
    Ok(Some(reach(&spec, driver.as_ref(), node)))
}

fn reach(spec: &PersistentVolumeSpec, driver: Option<&CSIDriver>, node: &str) -> Reach {
    let is_only_here = |term: &NodeSelectorTerm| {
        let mut all = term.match_expressions.iter().chain(&term.match_fields).flatten();
        all.any(|one| {
            one.operator == "In" && one.values.as_deref().is_some_and(|values| values == [node])
        })
    };
    let mut affinity = spec.node_affinity.iter().flat_map(|affinity| &affinity.required);
    let is_network = spec.nfs.is_some()
        || spec.cephfs.is_some()
        || spec.glusterfs.is_some()
        || spec.azure_file.is_some();
    if affinity.any(|required| required.node_selector_terms.iter().all(is_only_here)) {
        Reach::OneNode
    } else if is_network || driver.is_some_and(|driver| driver.spec.attach_required == Some(false))
    {
        Reach::AnyNode
    } else {
        Reach::OnRequest
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_volume_that_needs_no_attaching_and_is_not_tied_to_this_node_is_leased_unasked() {
        let on = |values| {
            let terms = json!([{"matchExpressions": [{"key": "topology", "operator": "In", "values": values}]}]);
            json!({"csi": {}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})
        };
        for (spec, attaches, expected) in [
            (json!({"nfs": {}}), None, Reach::AnyNode),
            (json!({"csi": {}}), Some(false), Reach::AnyNode),
            (on(json!(["zone-a"])), Some(false), Reach::AnyNode),
            (on(json!(["here", "there"])), Some(false), Reach::AnyNode),
            (on(json!(["here"])), Some(false), Reach::OneNode),
            (json!({"csi": {}}), Some(true), Reach::OnRequest),
            (json!({"csi": {}}), None, Reach::OnRequest),
            (json!({"hostPath": {}}), None, Reach::OnRequest),
        ] {
            let driver =
                attaches.map(|it| from_value(json!({"spec": {"attachRequired": it}})).unwrap());
            assert_eq!(
                reach(&from_value(spec.clone()).unwrap(), driver.as_ref(), "here"),
                expected,
                "{spec}"
            );
        }
    }
}
