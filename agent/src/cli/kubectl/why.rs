//! `kubectl holdover why`: the part of the fleet that concerns one pod, claim or node.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::Api;
use resource_manager::pods::{OtherWriter, WriterState};
use serde::Serialize;

use super::cluster::{Cluster, cannot, is_name};
use super::fleet::{Detail, Fleet, OnNode};
use crate::kubernetes::apiserver::client::request;
use crate::kubernetes::apiserver::objects::label_value;
use crate::kubernetes::apiserver::status::{Holdover, Waiter};
use crate::kubernetes::apiserver::writers::{POD, volume_label};
use crate::util::failure::{Result, refuse};
use crate::util::text::{count, quoted};

#[derive(Serialize)]
pub struct Answer {
    /// Such as `pod/db-0`.
    pub subject: String,
    pub summary: String,
    #[serde(flatten)]
    pub fleet: Fleet,
    /// The pods that have a Lease on the claim.
    pub writers: Vec<Writer>,
    /// What can be done.
    pub next: Vec<String>,
}

#[derive(Serialize)]
pub struct Writer {
    pub node: String,
    pub pod: String,
    pub state: String,
}

/// What the caller's word may name.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pod,
    Claim,
    Node,
}

/// What [`Answer`] is to be narrowed to.
struct Found {
    subject: String,
    summary: String,
    holdovers: Vec<OnNode<Holdover>>,
    waiters: Vec<OnNode<Waiter>>,
    writers: Vec<OtherWriter>,
    node: Option<String>,
}

pub async fn ask(cluster: &Cluster, word: &str) -> Result<Answer> {
    let (mut namespace, mut name) = (&*cluster.namespace, word.trim());
    let mut kinds = &[Kind::Pod, Kind::Claim, Kind::Node][..];
    if let Some((first, rest)) = name.split_once('/') {
        name = rest;
        kinds = match &*first.to_lowercase() {
            "po" | "pod" | "pods" => &[Kind::Pod],
            "pvc" | "persistentvolumeclaim" | "persistentvolumeclaims" => &[Kind::Claim],
            "no" | "node" | "nodes" => &[Kind::Node],
            _ => {
                namespace = first;
                &[Kind::Pod, Kind::Claim]
            }
        };
    }
    if !is_name(namespace) || !is_name(name) {
        refuse!("{word:?} is not a name; write pod/NAME, pvc/NAME or node/NAME");
    }
    let (mut fleet, mut failure) = (Fleet::read(cluster).await?, None);
    for kind in kinds {
        let found = match kind {
            Kind::Pod => pod(cluster, &mut fleet, namespace, name).await,
            Kind::Claim => claim(cluster, &mut fleet, namespace, name).await,
            Kind::Node => Ok(node(&fleet, name)),
        };
        match found {
            Ok(Some(found)) => return answer(cluster, fleet, found).await,
            // The caller may lack the right for one kind, and mean the next.
            other => failure = failure.or(other.err()),
        }
    }
    failure.map_or(Ok(()), Err)?;
    let notes: String = fleet.notes.iter().map(|note| format!("; {note}")).collect();
    refuse!("nothing is known as {word}, in the namespace {namespace} or among the nodes{notes}")
}

async fn pod(
    cluster: &Cluster,
    fleet: &mut Fleet,
    namespace: &str,
    name: &str,
) -> Result<Option<Found>> {
    let api = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    let object = request(api.get_opt(name)).await.map_err(cannot("read the pod"))?;
    let label = format!("{namespace}/{name}");
    fleet.add_writers_with(cluster, POD, [label_value(&label)].into()).await?;
    let holdovers = matching(&fleet.holdovers, |holdover| holdover.it.pod == label);
    let waiters = matching(&fleet.waiters, |waiter| waiter.it.pod == label);
    let summary = match (waiters.first(), holdovers.first(), &object) {
        (Some(OnNode { node, .. }), ..) => format!("{label} waits on {node}"),
        (_, Some(OnNode { node, .. }), _) => format!("{label} has a holdover on {node}"),
        (.., Some(_)) => format!("{label} does not wait for a holdover"),
        _ => return Ok(None),
    };
    let node = object.and_then(|pod| pod.spec?.node_name);
    Ok(Some(Found {
        subject: format!("pod/{name}"),
        summary,
        holdovers,
        waiters,
        writers: Vec::new(),
        node,
    }))
}

async fn claim(
    cluster: &Cluster,
    fleet: &mut Fleet,
    namespace: &str,
    name: &str,
) -> Result<Option<Found>> {
    let api = Api::<PersistentVolumeClaim>::namespaced(cluster.client.clone(), namespace);
    let Some(claim) = request(api.get_opt(name)).await.map_err(cannot("read the claim"))? else {
        return Ok(None);
    };
    let Some(volume) = claim.spec.and_then(|spec| spec.volume_name) else {
        refuse!("the claim {name} is not bound, so no pod has its volume");
    };
    let writers = fleet.add_writers(cluster, &volume_label(&volume), Detail::All).await?;
    let is_named = |text: &str| {
        let mut paths = text
            .split([' ', ',', ';'])
            .filter_map(|word| word.trim_end_matches('.').strip_prefix("pv/"));
        paths.any(|path| path.split('/').next() == Some(&volume))
    };
    let holdovers = matching(&fleet.holdovers, |holdover| is_named(&holdover.it.holds));
    let waiters = matching(&fleet.waiters, |waiter| is_named(&waiter.it.reason));
    let summary =
        format!("{namespace}/{name} is pv/{volume}, with {}", tally(&holdovers, &waiters));
    Ok(Some(Found {
        subject: format!("pvc/{name}"),
        summary,
        holdovers,
        waiters,
        writers,
        node: None,
    }))
}

fn node(fleet: &Fleet, name: &str) -> Option<Found> {
    fleet.nodes.iter().find(|node| node.name == name)?;
    let holdovers = matching(&fleet.holdovers, |holdover| holdover.node == name);
    let waiters = matching(&fleet.waiters, |waiter| waiter.node == name);
    let summary = format!("{name} has {}", tally(&holdovers, &waiters));
    Some(Found {
        subject: format!("node/{name}"),
        summary,
        holdovers,
        waiters,
        writers: Vec::new(),
        node: Some(name.into()),
    })
}

fn matching<T: Clone>(all: &[T], matches: impl Fn(&T) -> bool) -> Vec<T> {
    all.iter().filter(|one| matches(one)).cloned().collect()
}

fn tally(holdovers: &[OnNode<Holdover>], waiters: &[OnNode<Waiter>]) -> String {
    format!("{} and {}", count(holdovers.len(), "holdover"), count(waiters.len(), "waiting pod"))
}

/// Adds those that the subject's waiters wait for, and those that wait for its holdovers.
async fn answer(cluster: &Cluster, mut fleet: Fleet, found: Found) -> Result<Answer> {
    let Found { subject, summary, holdovers, waiters, writers, node } = found;
    let awaits = |waiter: &OnNode<Waiter>, OnNode { it, .. }: &OnNode<Holdover>| {
        waiter.it.holders.iter().any(|holder| [&it.id, &it.uid].contains(&holder))
    };
    fleet.holdovers.retain(|one| {
        holdovers.iter().any(|own| own.it.id == one.it.id)
            || waiters.iter().any(|own| awaits(own, one))
    });
    fleet.waiters.retain(|one| {
        waiters.iter().any(|own| own.it.pod == one.it.pod)
            || holdovers.iter().any(|own| awaits(one, own))
    });
    let concerned: Vec<_> = fleet.holdovers.iter().map(|one| &one.node).chain(&node).collect();
    fleet.nodes.retain(|row| concerned.contains(&&row.name));
    let fleet = fleet.redact(cluster).await?;
    let next = fleet.holdovers.iter().flat_map(|holdover| next(&fleet, holdover)).collect();
    Ok(Answer { subject, summary, fleet, writers: writers.into_iter().map(writer).collect(), next })
}

fn writer(OtherWriter { writer, node, is_forgotten, state }: OtherWriter) -> Writer {
    let state = match state {
        WriterState::Held if is_forgotten => "deleted",
        WriterState::Held => "live",
        WriterState::Unreachable => "unreachable",
        WriterState::Rebooted => "rebooted",
        WriterState::OutOfService => "out_of_service",
        WriterState::NodeDeleted => "node_deleted",
        WriterState::Abandoned(_) => "abandoned",
    };
    Writer { node, pod: writer.label(), state: state.to_owned() }
}

fn next(fleet: &Fleet, OnNode { node, it }: &OnNode<Holdover>) -> Vec<String> {
    let abandon = format!(
        "To free what it holds unconfirmed: kubectl holdover abandon {} --reason TEXT",
        quoted(&it.id)
    );
    if it.id == it.uid || fleet.is_silent(node) {
        let taint = format!(
            "kubectl taint node {} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute",
            quoted(node)
        );
        vec![
            format!("The agent on {node} is down or cut off. If the machine is off: {taint}"),
            abandon,
        ]
    } else if matches!(&*it.stage, "stuck" | "leaked") {
        vec![format!("It ends when the kernel on {node} lets go, or that node reboots"), abandon]
    } else {
        Vec::new()
    }
}
