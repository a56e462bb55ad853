//! Lowers what the node offers of an extended resource, ahead of the kubelet.

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::json;

use super::client::{Error, request};
use super::node::{allocatable, patch_status};
use super::objects::Objects;

/// Returns whether the node offered no more than `most` already.
pub async fn lower(objects: &Objects, resource: &str, most: usize) -> Result<bool, Error> {
    let api = Api::<Node>::all(objects.client.clone());
    if allocatable(&request(api.get(&objects.node)).await?, resource) <= most {
        return Ok(true);
    }
    patch_status(&api, &objects.node, json!({"allocatable": {resource: most.to_string()}})).await?;
    Ok(false)
}
