//! Finds the holds that a name, an id or a resource refers to.

use std::collections::BTreeSet;

use resource_manager::{ClassName, CpuSet, Device, Grant, Hold, HoldId, Ledger, UserId, Volume};
use tonic::Status;

use super::refusal::not_found;
use super::v1::Kind;
use super::view::{Sketch, sketch};
use super::{Named, v1};
use crate::engine::Engine;
use crate::survey::{Classes, Inventory};
use crate::text::{count, list};
use crate::viewer::Viewer;
use crate::words;

/// An answer, less what only the kernel knows.
#[derive(Default)]
pub struct Answer {
    pub summary: String,
    pub holds: Vec<Sketch>,
    /// The ids of those that the subject names.
    pub subjects: Vec<String>,
    /// The subject's devices that no hold has. Something else may.
    pub unheld: Vec<Device>,
    /// The subject, if it is a directory that no hold has.
    pub unheld_volume: Option<Volume>,
}

/// The hold with this id, else the user's with this name. A force-deleted hold has no name.
pub fn job<'a>(ledger: &'a Ledger, user: UserId, word: &str) -> Option<&'a Hold> {
    let own = |hold: &&Hold| is_called(hold, word) && hold.request.user == user && !hold.forgotten;
    word.parse()
        .ok()
        .and_then(|id| ledger.hold(id))
        .or_else(|| ledger.holds().into_iter().find(own))
}

/// Why [`job`] found nothing.
pub fn no_such_job(ledger: &Ledger, word: &str) -> Status {
    let holds = ledger.holds().into_iter().filter(|hold| is_called(hold, word));
    let namesake = |hold: &Hold| match hold.forgotten {
        true => format!("{} (force-deleted)", hold.id),
        false => format!("{} (uid {})", hold.id, hold.request.user.0),
    };
    not_found(match list(holds.map(namesake)) {
        none if none.is_empty() => format!("you have no job {word}; see holdover status"),
        ids => format!("you have no job {word}; to reach another of that name, give its id: {ids}"),
    })
}

fn is_called(hold: &Hold, word: &str) -> bool {
    hold.request.name.as_str() == word
}

pub fn word(
    engine: &Engine,
    inventory: &Inventory,
    user: UserId,
    word: &str,
) -> Result<Answer, Status> {
    let (ledger, viewer) = (engine.ledger(), &Viewer::of(user));
    let named = match job(ledger, user, word) {
        Some(hold) => vec![hold],
        None => ledger.holds().into_iter().filter(|hold| is_called(hold, word)).collect(),
    };
    if !named.is_empty() {
        return Ok(jobs(engine, viewer, named));
    }
    let class = ClassName(word.to_lowercase());
    if ledger.node().classes.contains_key(&class) {
        let members = inventory.get(&class).cloned().unwrap_or_default();
        let mut answer = devices(engine, viewer, "", members.clone());
        let (all, held) = (count(members.len(), "device"), members.len() - answer.unheld.len());
        answer.summary = format!("class {class} has {all}; jobs hold {held}");
        return Ok(answer);
    }
    if let Some(device) = Classes::named(inventory, word) {
        return Ok(devices(engine, viewer, &device.path, vec![device.clone()]));
    }
    let mut volumes = ledger.holds().into_iter().filter_map(Hold::grant).flat_map(|it| &it.volumes);
    if let Some(claim) = volumes.find(|it| it.path == word && !word.starts_with('/')) {
        return Ok(volume(engine, &viewer.naming([word.to_owned()]), claim.clone()));
    }
    if let Some(cpus) = word.parse().ok().filter(|cpus: &CpuSet| !cpus.is_empty()) {
        return self::cpus(engine, viewer, &cpus);
    }
    let last =
        engine.history().recent().rev().find(|it| it.name == word || word.parse() == Ok(it.id));
    let last = last.map(|entry| entry.shown_to(user));
    let is_end =
        |kind| matches!(kind, Kind::Released | Kind::Cancelled | Kind::Rejected | Kind::Abandoned);
    match last.filter(|it| is_end(it.kind())) {
        Some(event) => {
            let why = match (event.kind(), &event.reason) {
                (Kind::Rejected, _) => &event.detail,
                (_, Some(reason)) => reason,
                (_, None) => event.cause().phrase(),
            };
            let who = words::label(&event.name, &event.id);
            let summary = format!("{who} was {} at {}: {why}", event.kind().word(), event.time);
            Ok(Answer { summary, ..Answer::default() })
        }
        None => Err(not_found(format!(
            "there is no job, device, class or CPU list {word}; see holdover status, and write a path with a slash"
        ))),
    }
}

/// The subjects, then everyone who is in the way of one already listed.
fn jobs(engine: &Engine, viewer: &Viewer, subjects: Vec<&Hold>) -> Answer {
    let mut holds: Vec<_> = subjects.iter().map(|hold| sketch(engine, viewer, hold)).collect();
    let state = |it: &Sketch| {
        format!("{} is {}", words::label(&it.hold.name, &it.hold.id), it.hold.phase().word())
    };
    let summary = list(holds.iter().map(state));
    let (mut next, mut known) = (0, BTreeSet::from_iter(subjects.iter().map(|hold| hold.id)));
    while let Some(listed) = holds.get(next) {
        let holders =
            listed.hold.obstacles.iter().filter_map(|it| it.holder.as_ref()?.parse().ok());
        for id in holders.collect::<Vec<HoldId>>() {
            let new = engine.ledger().hold(id).filter(|_| known.insert(id));
            holds.extend(new.map(|hold| sketch(engine, viewer, hold)));
        }
        next += 1;
    }
    let subjects = subjects.iter().map(|hold| hold.id.to_string()).collect();
    Answer { summary, holds, subjects, ..Answer::default() }
}

fn cpus(engine: &Engine, viewer: &Viewer, cpus: &CpuSet) -> Result<Answer, Status> {
    let node = engine.ledger().node();
    if !cpus.is_subset(node.topology.online()) {
        let (away, online) = (cpus - node.topology.online(), node.topology.online());
        return Err(not_found(format!(
            "CPU {away} is offline or does not exist; this node has {online}"
        )));
    }
    let mut answer =
        holders(engine, viewer, &words::cpus(cpus), |grant| grant.cpus.intersects(cpus));
    if answer.holds.is_empty() && !cpus.intersects(&node.pool) {
        answer.summary =
            format!("the pool leaves {} to the system and to shared jobs", words::cpus(cpus));
    }
    Ok(answer)
}

pub fn devices(engine: &Engine, viewer: &Viewer, what: &str, mut devices: Vec<Device>) -> Answer {
    let has = |grant: &Grant, device| grant.devices.iter().any(|it| it.conflicts_with(device));
    let answer =
        holders(engine, viewer, what, |grant| devices.iter().any(|device| has(grant, device)));
    let grants: Vec<_> = engine.ledger().holds().into_iter().filter_map(Hold::grant).collect();
    devices.retain(|device| {
        !grants.iter().any(|grant| grant.devices.iter().any(|it| it.conflicts_with(device)))
    });
    Answer { unheld: devices, ..answer }
}

pub fn volume(engine: &Engine, viewer: &Viewer, volume: Volume) -> Answer {
    let answer = holders(engine, viewer, &volume.path, |grant| {
        grant.volumes.iter().any(|it| it.conflicts_with(&volume))
    });
    Answer { unheld_volume: answer.holds.is_empty().then_some(volume), ..answer }
}

fn holders(engine: &Engine, viewer: &Viewer, what: &str, has: impl Fn(&Grant) -> bool) -> Answer {
    let holds = engine.ledger().holds().into_iter().filter(|hold| hold.grant().is_some_and(&has));
    let holds: Vec<_> = holds.map(|hold| sketch(engine, viewer, hold)).collect();
    let label = |Sketch { hold: v1::Hold { name, id, .. }, .. }: &Sketch| words::label(name, id);
    let summary = match holds.len() {
        0 => format!("no job holds {what}"),
        1 => format!("{} holds {what}", list(holds.iter().map(label))),
        _ => format!("{} hold {what}", list(holds.iter().map(label))),
    };
    Answer { summary, holds, ..Answer::default() }
}
