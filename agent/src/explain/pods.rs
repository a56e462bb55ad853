//! What a pod is told. Whoever can read its Events knows only of its own namespace.

use std::collections::BTreeSet;

use resource_manager::pods::{OtherWriter, Refusal, SHARING, Warning, Writer, WriterState};
use resource_manager::{Hold, HoldId, HolderState, Ledger, Obstacle, Resource, Sharing};

use super::Viewer;
use super::waits::{resource, sentence, some_of};
use crate::util::text::{count, cpus};

const SURGE: &str =
    "A rollout that surges cannot finish: set maxSurge to 0, or the strategy to Recreate";

pub fn refusal(ledger: &Ledger, id: HoldId, refusal: &Refusal) -> String {
    let waiter = ledger.hold(id);
    let cause = |obstacles| match waiter {
        Some(hold) => sentence(ledger, &Viewer::tenant(hold), hold, obstacles),
        None => String::new(),
    };
    match refusal {
        Refusal::Obstacles(obstacles) if obstacles == &[Obstacle::Checking] => {
            "its devices are being checked".to_owned()
        }
        Refusal::Obstacles(obstacles) => {
            match obstacles.iter().find_map(|obstacle| advice(ledger, waiter?, obstacle)) {
                Some(advice) => format!("{}. {advice}", cause(obstacles)),
                None => cause(obstacles),
            }
        }
        Refusal::OtherNode(writer, others) => other_nodes(writer, others),
        Refusal::NoLease(cause) => {
            let cause = cause.as_deref().unwrap_or("the API server has yet to answer");
            format!(
                "it is not known yet whether a pod on another node writes to its volumes: {cause}"
            )
        }
        Refusal::Terminating => "this pod is terminating, so it is given nothing more".to_owned(),
        Refusal::Unread => "the node's files did not answer in time".to_owned(),
        Refusal::BadAnnotation(error) => error.to_string(),
        Refusal::Resize { container, cpus: wanted, obstacles } => {
            let what = wanted.map_or("more memory".to_owned(), |wanted| count(wanted, "CPU"));
            let cause = Some(cause(obstacles)).filter(|_| !obstacles.is_empty());
            let cause = cause.as_deref().unwrap_or("it could not be moved");
            format!("{container} cannot have {what} yet: {cause}")
        }
    }
}

pub fn warning(ledger: &Ledger, id: HoldId, warning: &Warning) -> String {
    match warning {
        Warning::BadAnnotation(error) => error.to_string(),
        Warning::Resize(refused) => refusal(ledger, id, refused),
        Warning::MemoryNotBound(container) => {
            format!("{container} got its CPUs after its start, so its memory is not bound to them")
        }
        Warning::Partition(fallback) => fallback.to_string(),
        Warning::Cgroup(error) => error.clone(),
        Warning::Abandoned(OtherWriter { node, state, .. }) => {
            let by = if let WriterState::Abandoned(by) = state { by } else { "an operator" };
            format!(
                "it does not wait for a pod on {node} that may still be writing, which was abandoned by {by}"
            )
        }
        Warning::Overlap(obstacle) => {
            let cause = refusal(ledger, id, &Refusal::Obstacles(vec![obstacle.clone()]));
            format!("it went ahead without the gate: {cause}")
        }
    }
}

/// The resources that a refusal is about, as root is shown them.
pub fn contested(refusal: &Refusal) -> BTreeSet<String> {
    if let Refusal::OtherNode(writer, others) = refusal {
        let mounts = others.iter().filter_map(|other| other.conflict(writer));
        return mounts.map(|mount| mount.path()).collect();
    }
    let name = |obstacle: &Obstacle| match obstacle {
        Obstacle::Hold { resource: held, .. } => Some(resource(&Viewer::ROOT, None, held)),
        Obstacle::Device(device, _) => Some(device.path.clone()),
        Obstacle::NotMoved(_, held) => Some(cpus(held)),
        _ => None,
    };
    refusal.obstacles().iter().filter_map(name).collect()
}

fn other_nodes(waiter: &Writer, others: &[OtherWriter]) -> String {
    let who = |writer: &Writer| {
        if writer.namespace == waiter.namespace {
            writer.label()
        } else {
            format!("the pod {}", writer.uid)
        }
    };
    let cause = some_of(others, |other @ OtherWriter { writer, node, .. }| {
        let (who, what) =
            (who(writer), other.conflict(waiter).map(|mount| mount.path()).unwrap_or_default());
        match other.is_forgotten {
            true => format!("{who} on {node} is deleted and may still be writing to {what}"),
            false => format!("{who} on {node} has {what}, which has one writer"),
        }
    });
    match others.iter().find(|other| other.state == WriterState::Unreachable) {
        Some(OtherWriter { writer, node, .. }) => format!(
            "{cause}. {node} is unreachable. This pod starts when {node} confirms the exit, reboots, is tainted node.kubernetes.io/out-of-service or is deleted, or after kubectl holdover abandon {}",
            who(writer).trim_start_matches("the pod ")
        ),
        None if others.iter().any(|other| other.is_forgotten) => {
            format!(
                "{cause}. This pod starts when the agent there confirms the exit; see kubectl holdover why"
            )
        }
        None => format!("{cause}. {SURGE}"),
    }
}

/// What the owner of a pod that waits for a volume can do about it.
fn advice(ledger: &Ledger, waiter: &Hold, obstacle: &Obstacle) -> Option<String> {
    let Obstacle::Hold { resource: Resource::Volume(_), by, state } = obstacle else { return None };
    let is_other = |holder: &&Hold| holder.is_pod() && holder.request.name != waiter.request.name;
    let holder = ledger.hold(*by).filter(is_other)?;
    let has_one_writer =
        |hold: &Hold| hold.request.sharing.values().any(|sharing| *sharing == Sharing::Exclusive);
    match state {
        HolderState::Unconfirmed => None,
        HolderState::Live => Some(format!(
            "The volume has one writer ({SHARING}=exclusive, or ReadWriteOncePod), so this pod starts only when that one is deleted. {SURGE}"
        )),
        _ if has_one_writer(holder) || has_one_writer(waiter) => None,
        _ => Some(format!(
            "If the two share the volume on purpose, annotate this pod or its claim with {SHARING}=shared"
        )),
    }
}
