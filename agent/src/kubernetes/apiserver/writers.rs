//! Reads the Leases of pods that write, and what has become of those pods and their nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use resource_manager::pods::{OtherWriter, Writer, WriterState};
use serde::{Deserialize, Serialize};

use super::client::{Error, request};
use super::node::has_taint;
use super::objects::{KIND, Kind, Override, content, holder, label_value};

/// The labels with the pod's namespace and name, and with its UID.
pub const POD: &str = "holdover/pod";
pub const UID: &str = "holdover/uid";
/// The annotation with an [`Override`].
pub const ABANDONED: &str = "holdover/abandoned";
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// For more pods than this, one list of their namespace replaces a request for each.
const MAX_BY_NAME: usize = 8;
const PARALLEL: usize = 8;

/// The content of a writer's Lease.
#[derive(Default, Serialize, Deserialize)]
pub struct Content {
    #[serde(flatten)]
    pub writer: Writer,
    pub boot_id: String,
}

pub fn lease_name(uid: &str, node: &str) -> String {
    format!("writer-{uid}.{node}")
}

/// The label that each Lease on a persistent volume has.
pub fn volume_label(volume: &str) -> String {
    format!("volume.holdover/{}", label_value(volume))
}

/// Selects what [`describe`] takes.
pub fn selector() -> String {
    format!("{KIND} in ({},{})", Kind::Writer.name(), Kind::Ended.name())
}

/// The writers that these Leases name. Nodes are read for those that `matters` picks, until `enough` of them count.
pub async fn describe(
    client: &Client,
    leases: &[Lease],
    matters: impl Fn(&OtherWriter) -> bool,
    mut enough: usize,
) -> Result<Vec<OtherWriter>, Error> {
    let writers = || leases.iter().filter(|lease| Kind::Writer.is(lease));
    let contents: Vec<Content> = writers().map(content).collect::<Result<_, _>>()?;
    let live = live_pods(client, contents.iter().map(|content| &content.writer)).await?;
    let (mut all, mut by_node) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (lease, Content { writer, boot_id }) in writers().zip(contents) {
        let (node, is_forgotten) = (holder(lease).to_owned(), !live.contains(&writer.uid));
        let state = recorded_end(lease, leases).filter(|_| is_forgotten).unwrap_or_default();
        let other = OtherWriter { writer, node, is_forgotten, state };
        if other.counts() && matters(&other) {
            by_node.entry(holder(lease)).or_default().push((all.len(), lease, boot_id));
        }
        all.push(other);
    }
    let api = Api::<Node>::all(client.clone());
    let read = async |(name, leases)| Ok::<_, Error>((request(api.get_opt(name)).await?, leases));
    let mut nodes = pin!(stream::iter(by_node).map(read).buffered(PARALLEL.min(enough)));
    while enough > 0
        && let Some((node, leases)) = nodes.try_next().await?
    {
        for (at, lease, boot_id) in leases {
            all[at].state = state(lease, &boot_id, node.as_ref());
            enough = enough.saturating_sub(usize::from(all[at].counts()));
        }
    }
    Ok(all)
}

fn recorded_end(lease: &Lease, all: &[Lease]) -> Option<WriterState> {
    let Some(text) = lease.annotations().get(ABANDONED) else {
        return has_ended(lease, all).then_some(WriterState::OutOfService);
    };
    let known = |Override { by, reason }| format!("{by}: {reason}");
    Some(WriterState::Abandoned(serde_json::from_str(text).map_or(text.clone(), known)))
}

pub fn is_out_of_service(node: &Node) -> bool {
    has_taint(node, "node.kubernetes.io/out-of-service")
}

/// Whether one of `all` is this Lease's [`Kind::Ended`].
pub fn has_ended(lease: &Lease, all: &[Lease]) -> bool {
    let mut owners =
        all.iter().filter(|other| Kind::Ended.is(other)).flat_map(|other| other.owner_references());
    owners.any(|owner| lease.metadata.uid.as_ref() == Some(&owner.uid))
}

/// The UIDs of those that Kubernetes has not forgotten.
async fn live_pods(
    client: &Client,
    writers: impl Iterator<Item = &Writer>,
) -> Result<BTreeSet<String>, Error> {
    let mut names = BTreeMap::<_, BTreeSet<_>>::new();
    for Writer { namespace, name, .. } in writers {
        names.entry(namespace).or_default().insert(name);
    }
    let mut lists = Vec::new();
    for (namespace, names) in names {
        if names.len() > MAX_BY_NAME {
            lists.push((namespace, UNFINISHED.to_owned()));
        } else {
            lists.extend(
                names.iter().map(|name| (namespace, format!("{UNFINISHED},metadata.name={name}"))),
            );
        }
    }
    let list = async |(namespace, fields): (&String, String)| {
        let api = Api::<Pod>::namespaced(client.clone(), namespace);
        let pods = request(api.list_metadata(&ListParams::default().fields(&fields))).await?;
        Ok(Vec::from_iter(pods.iter().filter_map(ResourceExt::uid)))
    };
    let uids = stream::iter(lists).map(list).buffer_unordered(PARALLEL).try_concat().await;
    uids.map(BTreeSet::from_iter)
}

/// `node` must have been read after `lease`, or a new boot's Lease could pass for an old one's.
fn state(lease: &Lease, boot_id: &str, node: Option<&Node>) -> WriterState {
    let is_owner = |node: &&Node| {
        lease.owner_references().iter().any(|owner| node.uid().as_ref() == Some(&owner.uid))
    };
    let Some(node @ Node { status, .. }) = node.filter(is_owner) else {
        return WriterState::NodeDeleted;
    };
    let mut boots = status.iter().flat_map(|status| &status.node_info).map(|info| &info.boot_id);
    let mut conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
    if is_out_of_service(node) {
        WriterState::OutOfService
    } else if boots.any(|current| !current.is_empty() && current != boot_id) {
        WriterState::Rebooted
    } else if conditions.any(|one| one.type_ == "Ready" && one.status == "True") {
        WriterState::Held
    } else {
        WriterState::Unreachable
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_lease_ends_in_four_ways_and_not_because_its_node_is_unreachable() {
        let node = |uid, boot, ready, taint| -> Node {
            let status = json!({"nodeInfo": {"bootID": boot}, "conditions": [{"type": "Ready", "status": ready}]});
            let spec = json!({"taints": [{"key": taint, "effect": "NoExecute"}]});
            from_value(json!({"metadata": {"uid": uid}, "spec": spec, "status": status})).unwrap()
        };
        let mut lease: Lease =
            from_value(json!({"metadata": {"ownerReferences": [{"uid": "u"}]}})).unwrap();
        for (node, expected) in [
            (Some(node("u", "b", "True", "other")), WriterState::Held),
            (
                Some(node("u", "", "Unknown", "node.kubernetes.io/unreachable")),
                WriterState::Unreachable,
            ),
            (
                Some(node("u", "b", "Unknown", "node.kubernetes.io/out-of-service")),
                WriterState::OutOfService,
            ),
            (Some(node("u", "later", "False", "other")), WriterState::Rebooted),
            (Some(node("successor", "b", "True", "other")), WriterState::NodeDeleted),
            (None, WriterState::NodeDeleted),
        ] {
            assert_eq!(state(&lease, "b", node.as_ref()), expected);
        }
        lease.annotations_mut().insert(ABANDONED.into(), r#"{"by":"root","reason":"off"}"#.into());
        assert_eq!(recorded_end(&lease, &[]), Some(WriterState::Abandoned("root: off".into())));
    }
}
