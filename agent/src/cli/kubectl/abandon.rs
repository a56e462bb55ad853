//! `kubectl holdover abandon`: an override on the pod's Lease, for other nodes, and a request to its own.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::cluster::{Cluster, cannot, if_allowed};
use super::fleet::{Detail, Fleet, OnNode};
use crate::engine::Abandon;
use crate::kubernetes::apiserver::abandon::PREFIX;
use crate::kubernetes::apiserver::client::request;
use crate::kubernetes::apiserver::objects::{Kind, Override, annotate, label_value};
use crate::kubernetes::apiserver::status::Holdover;
use crate::kubernetes::apiserver::writers::{ABANDONED, POD, UID, lease_name};
use crate::util::failure::{Result, refuse};
use crate::util::text::list;

/// How long to wait for the node's agent.
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(200);

#[derive(Serialize)]
pub struct Abandoned {
    #[serde(flatten)]
    pub holdover: OnNode<Holdover>,
    #[serde(flatten)]
    pub record: Override,
    /// Its node's agent has freed what it held there. Other nodes do not wait for that.
    pub confirmed: bool,
}

pub async fn run(cluster: &Cluster, word: &str, reason: &str) -> Result<Abandoned> {
    let (word, reason, most) = (word.trim(), reason.trim().to_owned(), Abandon::MAX_REASON_CHARS);
    if !(1..=most).contains(&reason.chars().count()) {
        refuse!("give a reason of 1 to {most} characters, for the record");
    }
    let (mut fleet, holdover) = find(cluster, word).await?;
    let OnNode { node, it: Holdover { id, uid, .. } } = &holdover;
    // A live pod can have a holdover of an earlier sandbox, and its Lease must go on counting.
    let writers = fleet.add_writers(cluster, &format!("{UID}={uid}"), Detail::Forgotten).await?;
    let has_lease = writers.iter().any(|writer| writer.is_forgotten);
    let review = request(
        Api::all(cluster.client.clone())
            .create(&PostParams::default(), &SelfSubjectReview::default()),
    )
    .await;
    let by = review
        .map_err(cannot("find out who you are"))?
        .status
        .and_then(|status| status.user_info?.username);
    let record = Override { by: by.unwrap_or_default(), reason };

    let (status, key) = (Kind::Status.of(node), format!("{PREFIX}{id}"));
    let for_other_nodes = has_lease.then(|| (lease_name(uid, node), ABANDONED));
    for (lease, key) in for_other_nodes.into_iter().chain([(status.clone(), &*key)]) {
        let outcome =
            annotate(&cluster.leases, &lease, key, Some(serde_json::to_string(&record)?)).await;
        let is_gone = outcome.as_ref().is_err_and(|error| error.is_not_found());
        if !is_gone && if_allowed("record it", outcome)?.is_none() {
            refuse!("you may not abandon a pod: {}", cluster.needs_role("operator"));
        }
    }
    let is_taken = async {
        while request(cluster.leases.get_metadata(&status))
            .await
            .ok()?
            .annotations()
            .contains_key(&key)
        {
            tokio::time::sleep(POLL_PERIOD).await;
        }
        Some(())
    };
    let confirmed =
        !fleet.is_silent(node) && tokio::time::timeout(TIMEOUT, is_taken).await == Ok(Some(()));
    Ok(Abandoned { holdover, record, confirmed })
}

async fn find(cluster: &Cluster, word: &str) -> Result<(Fleet, OnNode<Holdover>)> {
    let name = word.strip_prefix("pod/").unwrap_or(word);
    let label =
        if name.contains('/') { name.to_owned() } else { format!("{}/{name}", cluster.namespace) };
    let mut fleet = Fleet::read(cluster).await?;
    if fleet.nodes.is_empty() {
        refuse!("you may not abandon a pod: {}", cluster.needs_role("operator"));
    }
    fleet.add_writers_with(cluster, POD, [label_value(&label)].into()).await?;
    fleet.add_writers_with(cluster, UID, [word.to_owned()].into()).await?;
    let fleet = fleet.redact(cluster).await?;
    let is_named = |OnNode { it, .. }: &&OnNode<Holdover>| {
        it.pod == label || it.id == word || (it.uid == word && !word.is_empty())
    };
    let found = match Vec::from_iter(fleet.holdovers.iter().filter(is_named))[..] {
        [] => refuse!(
            "{word} is no holdover in a namespace whose pods you may list. A pod that still exists must be force-deleted first"
        ),
        [one] if one.it.pod.is_empty() => {
            refuse!("{word} is in a namespace whose pods you may not list")
        }
        [one] => one.clone(),
        ref all => {
            let each = list(all.iter().map(|OnNode { node, it }| format!("{} on {node}", it.id)));
            refuse!("{word} is several holdovers; give the id of one: {each}")
        }
    };
    Ok((fleet, found))
}
