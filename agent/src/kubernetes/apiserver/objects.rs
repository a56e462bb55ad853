//! The Leases that agents keep in their namespace: their names, their labels and what they carry.
//!
//! Each is one node's, and is owned by that Node, so it is collected with it. None is renewed, and none expires.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, Preconditions, VersionMatch,
};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::client::{Error, request};
use crate::linux::digest;

pub const KIND: &str = "holdover/kind";
pub const NODE: &str = "holdover/node";
/// The annotation with a Lease's content, as JSON. Its name has the format's version.
const CONTENT: &str = "holdover/v1";

/// What a Lease is for.
#[derive(Clone, Copy)]
pub enum Kind {
    Writer,
    /// A copy of another node's writer, which says that the original has ended.
    Ended,
    Status,
    Report,
    /// The right to carry the hard taint.
    Taint,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Writer => "writer",
            Self::Ended => "ended",
            Self::Status => "status",
            Self::Report => "report",
            Self::Taint => "taint",
        }
    }

    pub fn is(self, lease: &Lease) -> bool {
        lease.labels().get(KIND).is_some_and(|kind| kind == self.name())
    }

    pub fn selector(self) -> String {
        format!("{KIND}={}", self.name())
    }

    /// The name of a node's one Lease of this kind.
    pub fn of(self, node: &str) -> String {
        format!("{}.{node}", self.name())
    }
}

/// An operator's override, as the value of an annotation.
#[derive(Default, Serialize, Deserialize)]
pub struct Override {
    pub by: String,
    pub reason: String,
}

/// A name can be too long for a label.
pub fn label_value(name: &str) -> String {
    format!("{:016x}", digest(name))
}

pub fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

pub fn content<T: DeserializeOwned>(lease: &Lease) -> Result<T, Error> {
    let text = lease.annotations().get(CONTENT).map_or("", String::as_str);
    serde_json::from_str(text).map_err(|error| Error::Unreadable(lease.name_any(), error))
}

pub async fn list(api: &Api<Lease>, selector: &str) -> Result<Vec<Lease>, Error> {
    Ok(request(api.list(&ListParams::default().labels(selector))).await?.items)
}

/// From the API server's cache, and no older than `version`. Labels have no index, so etcd would send every Lease.
pub async fn list_cached(
    api: &Api<Lease>,
    selector: &str,
    version: Option<&str>,
) -> Result<Vec<Lease>, Error> {
    let params = ListParams::default().labels(selector).at(version.unwrap_or("0"));
    Ok(request(api.list(&params.matching(VersionMatch::NotOlderThan))).await?.items)
}

/// Sets an annotation, or with `None` removes it.
pub async fn annotate(
    api: &Api<Lease>,
    name: &str,
    key: &str,
    value: Option<String>,
) -> Result<(), Error> {
    let patch = Patch::Merge(serde_json::json!({"metadata": {"annotations": {key: value}}}));
    request(api.patch_metadata(name, &PatchParams::default(), &patch)).await.map(drop)
}

/// Deletes a Lease as it was read. Were the request held up, it could else delete a later one.
pub async fn delete(api: &Api<Lease>, lease: &Lease) -> Result<(), Error> {
    let unchanged = Preconditions { resource_version: lease.resource_version(), uid: lease.uid() };
    let params = DeleteParams::default().preconditions(unchanged);
    request(api.delete_opt(&lease.name_any(), &params)).await.map(drop)
}

/// This node's objects.
pub struct Objects {
    pub client: Client,
    pub leases: Api<Lease>,
    pub node: String,
    /// The Node's UID, once the Node has shown this boot's id. Before that, others would take a Lease for an earlier boot's.
    pub node_uid: watch::Sender<Option<String>>,
}

impl Objects {
    pub fn new(client: Client, node: String) -> Self {
        let leases = Api::default_namespaced(client.clone());
        Self { client, leases, node, node_uid: watch::Sender::new(None) }
    }

    pub async fn node_is_read(&self) {
        let _ = self.node_uid.subscribe().wait_for(Option::is_some).await;
    }

    pub fn selector(&self) -> String {
        format!("{NODE}={}", label_value(&self.node))
    }

    /// For any object of this node's.
    pub fn metadata(&self, name: String) -> Result<ObjectMeta, Error> {
        let owner = OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.node.clone(),
            uid: self.node_uid.borrow().clone().ok_or(Error::NodeUnknown)?,
            ..OwnerReference::default()
        };
        Ok(ObjectMeta {
            name: Some(name),
            labels: Some([(NODE.to_owned(), label_value(&self.node))].into()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        })
    }

    /// Its time makes each write a change, and so gives it a new resource version.
    pub fn lease(&self, kind: Kind, name: String) -> Result<Lease, Error> {
        let spec = LeaseSpec {
            holder_identity: Some(self.node.clone()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let mut lease = Lease { metadata: self.metadata(name)?, spec: Some(spec) };
        lease.labels_mut().insert(KIND.to_owned(), kind.name().to_owned());
        Ok(lease)
    }

    /// Creates or updates a Lease. What an operator has added to it stays.
    pub async fn write(&self, mut lease: Lease, content: &impl Serialize) -> Result<Lease, Error> {
        let text = serde_json::json!(content).to_string();
        lease.metadata.annotations = Some(BTreeMap::from([(CONTENT.to_owned(), text)]));
        let params = PatchParams::apply("holdover").force();
        request(self.leases.patch(&lease.name_any(), &params, &Patch::Apply(&lease))).await
    }
}
