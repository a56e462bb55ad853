//! Lowers what the node offers of an extended resource, ahead of the kubelet.

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::json;

use super::client::{Error, request};
use super::node::patch_status;
use super::objects::Objects;
use super::spec::thousandths;

/// Returns whether the node offered no more than `most` already.
pub async fn lower(objects: &Objects, resource: &str, most: usize) -> Result<bool, Error> {
    let api = Api::<Node>::all(objects.client.clone());
    let all = request(api.get(&objects.node)).await?.status.and_then(|status| status.allocatable);
    let offered = all.and_then(|all| thousandths(&all.get(resource)?.0)).unwrap_or(0) / 1000;
    if offered <= most as u128 {
        return Ok(true);
    }
    patch_status(&api, &objects.node, json!({"allocatable": {resource: most.to_string()}})).await?;
    Ok(false)
}
