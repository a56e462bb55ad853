//! Finds the holds that a name, an id or a resource refers to.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdover_api::Named;
use holdover_api::v1::{self, Kind};
use resource_manager::{ClassName, CpuSet, Device, Grant, Hold, HoldId, Ledger, UserId, Volume};
use tonic::Status;

use super::error::{Result, not_found, reject};
use super::view::{HoldView, hold_view};
use crate::batch::run::find_job;
use crate::devices::{Classes, Inventory};
use crate::engine::Engine;
use crate::explain::{self, Reason, Viewer};
use crate::state::history::{Entry, EventKind};
use crate::util::text::{self, count, list};
use crate::util::units::millis;

/// An answer, less what only the kernel knows.
#[derive(Default)]
pub struct Answer {
    pub summary: String,
    pub holds: Vec<HoldView>,
    /// The ids of those that the subject names.
    pub subjects: Vec<String>,
    /// What of the subject no hold has. Something else may.
    pub unheld: Grant,
    /// The subject is any this many of those devices.
    pub enough: Option<usize>,
    pub finished: bool,
    /// Why parts of the subject are out of service.
    pub cordoned: Vec<Reason>,
}

type Lookup = Result<Option<Answer>>;

/// A resource that has a name.
enum Resource {
    /// With how many of its members are meant, if not all.
    Class(ClassName, Option<usize>),
    Device(Device),
    Claim(String),
    Cpus(CpuSet),
}

impl Resource {
    fn named(ledger: &Ledger, inventory: &Inventory, word: &str) -> Option<Self> {
        let lower = word.to_lowercase();
        let class = |name: &str| {
            Some(ClassName(name.to_owned())).filter(|name| ledger.node().classes.contains_key(name))
        };
        let counted = || {
            let (name, count) = lower.split_once(':')?;
            Some(Self::Class(class(name)?, Some(count.parse().ok()?)))
        };
        let list = lower.strip_prefix("cpu:").unwrap_or(word);
        let cpus = || list.parse().ok().filter(|cpus: &CpuSet| !cpus.is_empty());
        let mut volumes = ledger.granted().filter_map(Hold::grant).flat_map(|grant| &grant.volumes);
        let is_claim = !word.starts_with('/') && volumes.any(|volume| volume.path == word);
        class(&lower)
            .map(|name| Self::Class(name, None))
            .or_else(counted)
            .or_else(|| Classes::named(inventory, word).cloned().map(Self::Device))
            .or_else(|| is_claim.then(|| Self::Claim(word.to_owned())))
            .or_else(|| cpus().map(Self::Cpus))
    }

    /// How to write it so that it is no job's name, if the node has it.
    fn unambiguous(&self, ledger: &Ledger, inventory: &Inventory) -> Option<String> {
        match self {
            Self::Class(name, _) => {
                Some(format!("{name}:{}", inventory.get(name).filter(|all| !all.is_empty())?.len()))
            }
            Self::Device(device) => Some(device.path.clone()),
            Self::Claim(name) => Some(format!("the id of the holder of {name}")),
            Self::Cpus(cpus) => {
                cpus.is_subset(ledger.node().topology.online()).then(|| format!("cpu:{cpus}"))
            }
        }
    }
}

/// `None` if the word is no unfinished job's and no resource's.
pub fn word(engine: &Engine, inventory: &Inventory, user: UserId, word: &str) -> Lookup {
    let ledger = engine.ledger();
    let named = match find_job(ledger, user, word) {
        Some(hold) => vec![hold],
        None => {
            ledger.holds().into_iter().filter(|hold| hold.request.name.as_str() == word).collect()
        }
    };
    let other = Resource::named(ledger, inventory, word);
    // With a colon it can only be meant as a resource.
    if named.is_empty() || (other.is_some() && word.contains(':')) {
        return resource(engine, inventory, user, word);
    }
    if let Some(other) = other.and_then(|other| other.unambiguous(ledger, inventory)) {
        let ids = list(named.iter().map(|hold| hold.id));
        reject!("{word} is both a job and a resource; give the job's id, {ids}, or {other}");
    }
    Ok(Some(jobs(engine, &Viewer::of(user), named)))
}

/// `None` if the word names no resource.
pub fn resource(engine: &Engine, inventory: &Inventory, user: UserId, word: &str) -> Lookup {
    let viewer = &Viewer::of(user);
    let answer = |resource| match resource {
        Resource::Class(class, enough) => {
            let members = inventory.get(&class).cloned().unwrap_or_default();
            let (all, answer) =
                (count(members.len(), "device"), devices(engine, viewer, "", members.clone()));
            if enough.is_some_and(|enough| !(1..=members.len()).contains(&enough)) {
                reject!("class {class} has {all}; give a count from 1 up to that");
            }
            let is_held = |member: &&Device| {
                answer
                    .holds
                    .iter()
                    .flat_map(|view| &view.grant.devices)
                    .any(|held| held.conflicts_with(member))
            };
            let held = members.iter().filter(is_held).count();
            let summary = format!("class {class} has {all}; jobs hold {held}");
            Ok(Answer { summary, enough, ..answer })
        }
        Resource::Device(device) => Ok(devices(engine, viewer, &device.path.clone(), vec![device])),
        Resource::Claim(name) => {
            Ok(volume(engine, &viewer.naming([name.clone()]), Volume::new(name, Vec::new())))
        }
        Resource::Cpus(listed) => cpus(engine, viewer, &listed),
    };
    Resource::named(engine.ledger(), inventory, word).map(answer).transpose()
}

/// Whether an event is the end of a job of this name or id.
pub fn is_end_of(entry: &Entry, word: &str) -> bool {
    let ends =
        [EventKind::Released, EventKind::Cancelled, EventKind::Rejected, EventKind::Abandoned];
    ends.contains(&entry.kind) && (entry.name == word || word.parse() == Ok(entry.id))
}

/// What became of a job, given its last event. An id that has none is of a job that has left the history.
pub fn finished(
    end: Option<Arc<Entry>>,
    job: Option<v1::Job>,
    user: UserId,
    word: &str,
) -> Result<Answer> {
    let summary = match end.map(|entry| super::convert::event(&entry, user)) {
        Some(event) => {
            let why = match (event.kind(), &event.reason) {
                (Kind::Rejected, _) => &event.detail,
                (_, Some(reason)) => reason,
                (_, None) => event.cause().phrase(),
            };
            let who = text::label(&event.name, &event.id);
            let exit =
                job.and_then(|job| job.exit()).map(|exit| format!(" ({exit})")).unwrap_or_default();
            format!("{who} was {} at {}: {why}{exit}", event.kind().word(), event.time)
        }
        None if let Some(job) = job => job.to_string(),
        None if word.parse::<HoldId>().is_ok() => format!("no unfinished job has the id {word}"),
        None => return Err(unknown(word)),
    };
    Ok(Answer { summary, finished: true, ..Answer::default() })
}

pub fn unknown(word: &str) -> Status {
    not_found(format!(
        "there is no job, device, class or CPU list {word}; see holdover status, and write a path with a slash"
    ))
}

/// The subjects, then everyone who is in the way of one already listed.
fn jobs(engine: &Engine, viewer: &Viewer, subjects: Vec<&Hold>) -> Answer {
    let mut holds: Vec<_> = subjects.iter().map(|hold| hold_view(engine, viewer, hold)).collect();
    let state = |view: &HoldView| format!("{} is {}", view.label(), view.hold.phase().word());
    let summary = list(holds.iter().map(state));
    let (mut next, mut known) = (0, BTreeSet::from_iter(subjects.iter().map(|hold| hold.id)));
    while let Some(listed) = holds.get(next) {
        let holders =
            listed.hold.obstacles.iter().filter_map(|why| why.holder.as_ref()?.parse().ok());
        for id in holders.collect::<Vec<HoldId>>() {
            let new = engine.ledger().hold(id).filter(|_| known.insert(id));
            holds.extend(new.map(|hold| hold_view(engine, viewer, hold)));
        }
        next += 1;
    }
    for (view, hold) in
        holds.iter_mut().zip(&subjects).filter(|(_, hold)| hold.grant().is_none()).take(1)
    {
        let now = crate::linux::now();
        view.hold.start_in_ms =
            engine.ledger().expected_start(hold.id, now).map(|at| millis(at.since(now)));
    }
    let subjects = subjects.iter().map(|hold| hold.id.to_string()).collect();
    Answer { summary, holds, subjects, ..Answer::default() }
}

fn cpus(engine: &Engine, viewer: &Viewer, cpus: &CpuSet) -> Result<Answer> {
    let node = engine.ledger().node();
    if !cpus.is_subset(node.topology.online()) {
        let (absent, online) = (cpus - node.topology.online(), node.topology.online());
        let problem = format!("CPU {absent} is offline or does not exist; this node has {online}");
        return Err(not_found(problem));
    }
    let mut answer =
        holders(engine, viewer, &text::cpus(cpus), |grant| grant.cpus.intersects(cpus));
    if answer.holds.is_empty() && !cpus.intersects(&node.pool) {
        answer.summary =
            format!("the pool leaves {} to the system and to shared jobs", text::cpus(cpus));
    }
    let cordon =
        |cpu| Some(explain::cordon(viewer, &format!("CPU {cpu}"), node.cordons.cpus.get(&cpu)?));
    Ok(Answer { cordoned: cpus.iter().filter_map(cordon).collect(), ..answer })
}

pub fn devices(engine: &Engine, viewer: &Viewer, what: &str, mut devices: Vec<Device>) -> Answer {
    let has =
        |grant: &Grant, device: &_| grant.devices.iter().any(|held| held.conflicts_with(device));
    let has_any = |grant: &Grant| devices.iter().any(|device| has(grant, device));
    let answer = holders(engine, viewer, what, has_any);
    let ledger = engine.ledger();
    let cordon = |device: &Device| ledger.node().cordons.of_device(device, ledger.inventory());
    let cordoned = devices
        .iter()
        .filter_map(|device| Some(explain::cordon(viewer, &device.path, cordon(device)?)));
    let cordoned = cordoned.collect();
    devices.retain(|device| {
        cordon(device).is_none() && !answer.holds.iter().any(|view| has(&view.grant, device))
    });
    Answer { unheld: Grant { devices, ..Grant::default() }, cordoned, ..answer }
}

pub fn volume(engine: &Engine, viewer: &Viewer, volume: Volume) -> Answer {
    let has = |grant: &Grant| grant.volumes.iter().any(|held| held.conflicts_with(&volume));
    let mut answer = holders(engine, viewer, &volume.path, has);
    answer.unheld.volumes.extend(answer.holds.is_empty().then_some(volume));
    answer
}

fn holders(engine: &Engine, viewer: &Viewer, what: &str, has: impl Fn(&Grant) -> bool) -> Answer {
    let holds = engine.ledger().holds().into_iter().filter(|hold| hold.grant().is_some_and(&has));
    let holds: Vec<_> = holds.map(|hold| hold_view(engine, viewer, hold)).collect();
    let summary = match holds.len() {
        0 => format!("no job holds {what}"),
        1 => format!("{} holds {what}", holds[0].label()),
        _ => format!("{} hold {what}", list(holds.iter().map(HoldView::label))),
    };
    Answer { summary, holds, ..Answer::default() }
}
