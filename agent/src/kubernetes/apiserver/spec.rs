//! The few fields of a pod that the agent reads. The rest is dropped as it is parsed.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::PersistentVolumeClaimVolumeSource;
use kube::api::ObjectMeta;
use resource_manager::pods::{
    ANNOTATION_PREFIX, ApiPod, ClaimMount, ClaimName, PodContainer, PodSpec,
};
use resource_manager::{Memory, Pages};
use serde::Deserialize;

use super::mounts::Mounts;

/// The controllers that replace a deleted pod and count no failure. A Job counts one, and a DaemonSet's pod would come back here.
const REPLACING: [(&str, &str); 3] =
    [("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet"), ("v1", "ReplicationController")];
const MIRROR: &str = "kubernetes.io/config.mirror";

type Requests = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    spec: RawSpec,
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawSpec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    resources: Resources,
    overhead: Requests,
    volumes: Vec<PodVolume>,
    resource_claims: Vec<ResourceClaim>,
    node_name: String,
}

/// In a spec or in a status.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceClaim {
    resource_claim_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    qos_class: String,
    start_time: Option<String>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
    resource_claim_statuses: Vec<ResourceClaim>,
    extended_resource_claim_status: ResourceClaim,
}

/// In a spec or in a status.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: String,
    resources: Resources,
    allocated_resources: Option<Requests>,
    #[serde(rename = "containerID")]
    container_id: String,
    #[serde(flatten)]
    mounts: Mounts,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Requests,
}

impl k8s_openapi::Resource for Pod {
    const API_VERSION: &str = "v1";
    const GROUP: &str = "";
    const KIND: &str = "Pod";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "pods";
    type Scope = NamespaceResourceScope;
}

impl k8s_openapi::Metadata for Pod {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl Pod {
    pub fn to_api_pod(&self) -> ApiPod {
        let ObjectMeta { uid, deletion_timestamp, deletion_grace_period_seconds, .. } =
            &self.metadata;
        let grace = deletion_grace_period_seconds.and_then(|secs| u64::try_from(secs).ok());
        ApiPod {
            uid: uid.clone().unwrap_or_default(),
            mirrors: self.metadata.annotations.as_ref().and_then(|all| all.get(MIRROR).cloned()),
            deleting: deletion_timestamp.as_ref().map(|_| Duration::from_secs(grace.unwrap_or(0))),
            spec: self.spec(),
        }
    }

    /// Adds requests up as the scheduler does.
    fn spec(&self) -> PodSpec {
        let Self { spec, status, metadata } = self;
        // The kubelet gives no exclusive CPUs to a pod that has resources of its own.
        let has_pod_resources = !spec.resources.requests.is_empty();
        let exclusive = status.qos_class == "Guaranteed" && !has_pod_resources;
        let (mut lasting, mut peak) = (Memory::default(), Memory::default());
        let (mut containers, mut extended) = (Vec::new(), Vec::new());
        let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses);
        for (at, container) in spec.init_containers.iter().chain(&spec.containers).enumerate() {
            let mut requests = container.resources.requests.clone();
            extended.extend(requests.keys().filter(|name| name.contains('/')).cloned());
            // A resize that the kubelet has put off is in the spec, and counts for nothing.
            let own = statuses().find(|status| status.name == container.name);
            requests
                .extend(own.and_then(|own| own.allocated_resources.clone()).unwrap_or_default());

            let is_init = at < spec.init_containers.len() && container.restart_policy != "Always";
            let now = lasting.plus(&memory(&requests));
            peak = peak.at_least(&now);
            lasting = if is_init { lasting } else { now };
            let millis = requests.get("cpu").and_then(|text| thousandths(text)).unwrap_or(0);
            let is_whole = exclusive && millis > 0 && millis % 1000 == 0;
            let cpus = usize::try_from(millis / 1000).ok().filter(|_| is_whole);
            containers.push(PodContainer { name: container.name.clone(), is_init, cpus });
        }
        let mut annotations = metadata.annotations.clone().unwrap_or_default();
        annotations.retain(|key, _| key.starts_with(ANNOTATION_PREFIX));
        let claims =
            spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        let resource_claims = spec.resource_claims.iter().chain(&status.resource_claim_statuses);
        let resource_claims = resource_claims.chain([&status.extended_resource_claim_status]);
        let mut owners = metadata.owner_references.iter().flatten();
        PodSpec {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
            is_finished: matches!(&*status.phase, "Succeeded" | "Failed"),
            is_replaceable: statuses().all(|status| status.container_id.is_empty())
                && owners.any(|owner| {
                    owner.controller == Some(true)
                        && REPLACING.contains(&(&owner.api_version, &owner.kind))
                }),
            claims: claims.map(|claim| self.claim(&claim.claim_name)).collect(),
            mounts: self.mounts(),
            resource_claims: resource_claims
                .flat_map(|claim| &claim.resource_claim_name)
                .map(|name| self.claim(name))
                .collect(),
            containers,
            has_pod_resources,
            has_exact_limits: exclusive,
            has_extended_resources: !extended.is_empty(),
            awaited: if status.start_time.is_none() { extended } else { Vec::new() },
            memory: peak.at_least(&memory(&spec.resources.requests)).plus(&memory(&spec.overhead)),
            annotations,
        }
    }

    fn claim(&self, name: &str) -> ClaimName {
        ClaimName {
            namespace: self.metadata.namespace.clone().unwrap_or_default(),
            name: name.to_owned(),
        }
    }

    fn mounts(&self) -> Vec<ClaimMount> {
        let RawSpec { init_containers, containers, volumes, node_name, .. } = &self.spec;
        let mut all = Vec::new();
        for container in init_containers.iter().chain(containers) {
            for (name, sub_path) in container.mounts.writable(&self.metadata, node_name) {
                let volume = volumes.iter().find(|volume| volume.name == name);
                let source = volume.and_then(|volume| volume.persistent_volume_claim.as_ref());
                if let Some(source) = source.filter(|source| source.read_only != Some(true)) {
                    let (container, claim) =
                        (container.name.clone(), self.claim(&source.claim_name));
                    all.push(ClaimMount { container, claim, sub_path });
                }
            }
        }
        all
    }
}

fn memory(requests: &Requests) -> Memory {
    let bytes = |text: &str| u64::try_from(thousandths(text)?.div_ceil(1000)).ok();
    let amount = |(name, quantity): (&String, &String)| match name.strip_prefix("hugepages-") {
        Some(size) => Some((Pages::Huge(bytes(size)?), bytes(quantity)?)),
        None => Some((Pages::Normal, bytes(quantity).filter(|_| name == "memory")?)),
    };
    requests.iter().filter_map(amount).collect()
}

/// A quantity such as `500m`, `1.5Gi` or `12e6`, in thousandths and rounded up. `k8s-openapi` keeps it as text.
pub fn thousandths(text: &str) -> Option<u128> {
    let (number, suffix) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let step = |names: &[&str]| i32::try_from(names.iter().position(|name| *name == suffix)?).ok();
    let (twos, tens) = match (
        step(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
        step(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]),
    ) {
        (Some(step), _) => (10 * (step + 1), 0),
        (_, Some(step)) => (0, 3 * (step - 3)),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let value = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << twos)?;
    let tens = tens.checked_add(3)?.checked_sub(i32::try_from(fraction.len()).ok()?)?;
    let scale = 10_u128.checked_pow(tens.unsigned_abs())?;
    if tens < 0 { Some(value.div_ceil(scale)) } else { value.checked_mul(scale) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_in_each_form() {
        for (text, value) in [
            ("2", 2000),
            ("1500m", 1500),
            ("0.5Ki", 512_000),
            ("3M", 3_000_000_000),
            ("12e2", 1_200_000),
            ("1u", 1),
        ] {
            assert_eq!(thousandths(text), Some(value), "{text}");
        }
        for text in ["", "-1", "Mi", "1Qi", "1e2147483647", "1e-2147483648", "1é"] {
            assert_eq!(thousandths(text), None, "{text}");
        }
    }

    #[test]
    fn requests_add_up_as_the_kubelet_has_allocated_them() {
        let container = |name: &str, cpu: &str, memory: &str, policy: &str| json!({"name": name, "restartPolicy": policy, "resources": {"requests": {"cpu": cpu, "memory": memory, "hugepages-2Mi": "2Mi"}}});
        let pod = json!({
            "spec": {
                "initContainers": [container("sidecar", "1", "10", "Always"), container("init", "500m", "50", "")],
                "containers": [container("main", "64", "1Ti", "")],
                "overhead": {"memory": "1"},
            },
            "status": {"qosClass": "Guaranteed", "containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "2", "memory": "20"}}]},
        });
        let spec = serde_json::from_value::<Pod>(pod).unwrap().spec();
        assert_eq!(
            spec.memory,
            [(Pages::Normal, 61), (Pages::Huge(2 << 20), 4 << 20)].into_iter().collect()
        );
        let containers: Vec<_> =
            spec.containers.iter().map(|container| (container.is_init, container.cpus)).collect();
        assert_eq!(containers, [(false, Some(1)), (true, None), (false, Some(2))]);
    }
}
