//! What a pod is told. Whoever can read its Events knows only of its own namespace.

use resource_manager::pods::{Refusal, SHARING, Warning};
use resource_manager::{Hold, HoldId, HolderState, Ledger, Obstacle, Resource, Sharing};

use super::{Viewer, sentence};
use crate::util::text::count;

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
        Refusal::Terminating => "this pod is terminating, so it is given nothing more".to_owned(),
        Refusal::Unread => "the node's files did not answer in time".to_owned(),
        Refusal::BadAnnotation(error) => error.to_string(),
        Refusal::Resize { container, cpus, obstacles } => {
            let what = cpus.map_or("more memory".to_owned(), |cpus| count(cpus, "CPU"));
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
        Warning::Overlap(obstacle) => {
            let cause = refusal(ledger, id, &Refusal::Obstacles(vec![obstacle.clone()]));
            format!("it overlaps a deleted pod: {cause}")
        }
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
            "The volume has one writer ({SHARING}=exclusive, or ReadWriteOncePod), so this pod starts only when that one is deleted. A rollout that surges cannot finish: set maxSurge to 0, or the strategy to Recreate"
        )),
        _ if has_one_writer(holder) || has_one_writer(waiter) => None,
        _ => Some(format!(
            "If the two share the volume on purpose, annotate this pod or its claim with {SHARING}=shared"
        )),
    }
}
