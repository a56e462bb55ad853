//! Removes what agents have written to the API server.

use std::collections::BTreeSet;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::client::{Error, connect, request};
use super::dra;
use super::node::{CONDITION, DRAINING, STUCK, condition, has_taint, patch_status, set_taints};
use super::objects::{self, NODE, Objects, holder};

const PAGE: u32 = 100;

/// Removes a node's condition, taints, Leases and DeviceTaintRules.
pub async fn clear(name: &str) -> Result<(), Error> {
    let own = Objects::new(connect().await?, name.to_owned());
    unmark(&Api::all(own.client.clone()), name).await?;
    let leases = objects::list(&own.leases, &own.selector()).await?;
    for lease in leases.iter().filter(|lease| holder(lease) == name) {
        objects::delete(&own.leases, lease).await?;
    }
    dra::publish(&own, &BTreeSet::new()).await
}

/// The same for every node. Returns how many had the condition or a taint.
pub async fn clear_all(keep_leases: bool) -> Result<usize, Error> {
    let client = connect().await?;
    let api = Api::<Node>::all(client.clone());
    let is_marked = |node: &Node| {
        has_taint(node, STUCK) || has_taint(node, DRAINING) || condition(node).is_some()
    };
    let (mut params, mut names) = (ListParams::default().limit(PAGE), Vec::new());
    loop {
        let page = request(api.list(&params)).await?;
        names.extend(page.items.into_iter().filter(is_marked).map(|node| node.name_any()));
        let Some(token) = page.metadata.continue_.filter(|token| !token.is_empty()) else { break };
        params = params.continue_token(&token);
    }
    for name in &names {
        unmark(&api, name).await?;
    }
    let (params, ours) = (DeleteParams::default(), ListParams::default().labels(NODE));
    if let Some((rules, _)) = dra::rules(&client).await? {
        request(rules.delete_collection(&params, &ours)).await?;
    }
    if !keep_leases {
        request(Api::<Lease>::default_namespaced(client).delete_collection(&params, &ours)).await?;
    }
    Ok(names.len())
}

async fn unmark(api: &Api<Node>, name: &str) -> Result<(), Error> {
    let node =
        patch_status(api, name, json!({"conditions": [{"type": CONDITION, "$patch": "delete"}]}))
            .await?;
    set_taints(api, node, false, false).await.map(drop)
}

/// Whether the agent's account or its rights are gone, as they are from the start of an uninstall.
pub async fn is_uninstalled() -> bool {
    let list = async {
        let leases = Api::<Lease>::default_namespaced(connect().await?);
        request(leases.list_metadata(&ListParams::default().limit(1))).await
    };
    matches!(list.await, Err(Error::Refused(401 | 403, _)))
}
