//! Dynamic Resource Allocation: what a ResourceClaim was given, and a DeviceTaintRule for each device of a holdover's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, PostParams,
};
use kube::{Api, Client, ResourceExt};
use resource_manager::pods::{Allocation, ClaimName, DraDevice};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;

use super::client::{AFTER_FAILURE, Error, request, retry};
use super::node::DRAINING;
use super::objects::{Objects, label_value};
use crate::kubernetes::Health;

const GROUP: &str = "resource.k8s.io";
/// Those in which an allocation has the form that is read here.
const CLAIM_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Allocated {
    #[serde(flatten)]
    device: DraDevice,
    #[serde(default)]
    admin_access: bool,
}

pub async fn read(client: &Client, claim: &ClaimName) -> Result<Allocation, Error> {
    for version in CLAIM_VERSIONS {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, "ResourceClaim"));
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), &claim.namespace, &kind);
        let found = match request(api.get(&claim.name)).await {
            Err(error) if error.is_not_found() => continue,
            found => found?,
        };
        let results = &found.data["status"]["allocation"]["devices"]["results"];
        let mut all = Vec::<Allocated>::deserialize(results).unwrap_or_default();
        let has_any = !all.is_empty();
        all.retain(|one| !one.admin_access);
        let is_admin = has_any && all.is_empty();
        return Ok(Allocation {
            devices: all.into_iter().map(|one| one.device).collect(),
            is_admin,
        });
    }
    Ok(Allocation::default())
}

/// The cluster's DeviceTaintRules, in whichever version it has them, if it does.
pub async fn rules(client: &Client) -> Result<Option<(Api<DynamicObject>, ApiResource)>, Error> {
    let group = match request(kube::discovery::group(client, GROUP)).await {
        Err(Error::Transport(error)) if matches!(*error, kube::Error::Discovery(_)) => {
            return Ok(None);
        }
        group => group?,
    };
    let mut kinds = group.resources_by_stability().into_iter().map(|(kind, _)| kind);
    let kind = kinds.find(|kind| kind.kind == "DeviceTaintRule");
    Ok(kind.map(|kind| (Api::all_with(client.clone(), &kind), kind)))
}

/// Keeps a rule for each of the `held` devices, and no other of this node's. Never returns.
pub async fn serve(
    objects: &Objects,
    mut held: watch::Receiver<BTreeSet<DraDevice>>,
    health: &Health,
) {
    let mut has_changed = true;
    loop {
        let publish = async || {
            let devices = held.borrow_and_update().clone();
            publish(objects, &devices).await
        };
        retry(health, "cannot taint the DRA devices of holdovers", publish).await;
        // Once more after the last change, for a write that took effect late.
        let period = if has_changed { AFTER_FAILURE } else { Duration::MAX };
        has_changed = tokio::time::timeout(period, held.changed()).await.is_ok();
    }
}

pub async fn publish(objects: &Objects, devices: &BTreeSet<DraDevice>) -> Result<(), Error> {
    let Some((api, kind)) = rules(&objects.client).await? else { return Ok(()) };
    let name = |DraDevice { driver, pool, device }: &DraDevice| {
        format!("holdover-{}.{}", label_value(&format!("{driver}/{pool}/{device}")), objects.node)
    };
    let mut missing: BTreeMap<_, _> = devices.iter().map(|device| (name(device), device)).collect();
    for rule in
        request(api.list_metadata(&ListParams::default().labels(&objects.selector()))).await?
    {
        if missing.remove(&rule.name_any()).is_none() {
            request(api.delete_opt(&rule.name_any(), &DeleteParams::default())).await?;
        }
    }
    for (name, device) in missing {
        let spec =
            json!({"deviceSelector": device, "taint": {"key": DRAINING, "effect": "NoSchedule"}});
        let mut rule = DynamicObject::new(&name, &kind).data(json!({ "spec": spec }));
        rule.metadata = objects.metadata(name)?;
        request(api.create(&PostParams::default(), &rule)).await?;
    }
    Ok(())
}
