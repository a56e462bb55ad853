//! Why a hold waits: the one place where an [`Obstacle`] becomes a sentence.

use bytesize::ByteSize;
use resource_manager::{
    Condition, DeviceState, DeviceUser, FileWriter, Fits, Hold, HoldId, HolderState, KernelUse,
    Ledger, NotReset, Obstacle, Phase, Resource, Suspension, VolumeUse,
};

use super::{Viewer, cpu_count, was_given_up};
use crate::util::text::{count, cpus, list, memory, port};

const MAX_NAMED: usize = 4;

/// An obstacle, in words.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub text: String,
    pub holder: Option<HoldId>,
    /// What somebody has to do, if it will not end by itself.
    pub remedy: Option<String>,
}

fn label_of(ledger: &Ledger, viewer: &Viewer, id: HoldId) -> String {
    match ledger.hold(id) {
        Some(known) if viewer.knows_of(known) => super::hold(known),
        Some(_) => format!("the hold {id}"),
        None => id.to_string(),
    }
}

/// What a hold waits for: to start, or to be rid of its devices and volumes.
pub fn obstacles(ledger: &Ledger, viewer: &Viewer, hold: &Hold) -> Vec<Reason> {
    let kept = hold.kept_devices().iter().filter_map(|device| {
        let path = viewer.device(Some(hold), &device.path);
        device_state(ledger, viewer, &path, ledger.device_state(device)?)
    });
    let written = hold.kept_volumes().iter().filter_map(|volume| {
        Some(volume_use(
            viewer,
            &viewer.volume(Some(hold), &volume.path),
            ledger.volume_use(hold.id, volume)?,
        ))
    });
    reasons(ledger, viewer, hold, ledger.obstacles(hold.id))
        .into_iter()
        .chain(kept)
        .chain(written)
        .collect()
}

fn volume_use(viewer: &Viewer, path: &str, found: &VolumeUse) -> Reason {
    let name = |FileWriter { pid, comm, .. }: &FileWriter| match comm.as_str() {
        "" => format!("pid {pid}"),
        comm => format!("pid {pid} ({comm})"),
    };
    let ask = viewer.ask_root();
    let (text, remedy) = match found {
        VolumeUse::Written(all) if let Some(first) = all.iter().find(|one| !one.unseen) => {
            let seen = Vec::from_iter(all.iter().filter(|one| !one.unseen).cloned());
            (
                format!("a file in {path} is open for writing in {}", some_of(&seen, name)),
                format!(
                    "{} or have it close its files in {path}; if it may write beside any job, {ask}put it in [allow] in the config",
                    end(viewer, &name(first))
                ),
            )
        }
        VolumeUse::Written(all) => (
            format!(
                "a file that {} opened for writing is still open where no process shows it, as in a socket's queue or io_uring",
                some_of(all, name)
            ),
            format!(
                "{ask}end the process to which the file was sent, and which has yet to take it"
            ),
        ),
        VolumeUse::Unknown(cause) => (
            format!("{path} may be written to: {cause}"),
            format!("{ask}see holdover doctor and dmesg for what hangs"),
        ),
    };
    Reason { text, holder: None, remedy: Some(remedy) }
}

/// Advice to end a process, which may be another user's.
fn end(viewer: &Viewer, process: &str) -> String {
    if viewer.is_root() { format!("end {process}") } else { format!("have its user end {process}") }
}

/// Why a resource is out of service.
pub fn cordon(viewer: &Viewer, what: &str, reason: &str) -> Reason {
    let remedy = format!(
        "{}put {what} back in service with holdover uncordon, once that is right",
        viewer.ask_root()
    );
    Reason { text: format!("{what} is cordoned: {reason}"), holder: None, remedy: Some(remedy) }
}

/// Obstacles that the ledger need not have kept, in one line.
pub fn sentence(ledger: &Ledger, viewer: &Viewer, hold: &Hold, all: &[Obstacle]) -> String {
    let texts = reasons(ledger, viewer, hold, all).into_iter().map(|reason| reason.text);
    Vec::from_iter(texts).join("; ")
}

pub fn reasons(ledger: &Ledger, viewer: &Viewer, hold: &Hold, all: &[Obstacle]) -> Vec<Reason> {
    let viewer = viewer.waiting_as(hold);
    all.iter().filter_map(|one| obstacle(ledger, &viewer, hold, one, all)).collect()
}

/// One holder gets one sentence, at the first of its obstacles among `all`.
fn obstacle(
    ledger: &Ledger,
    viewer: &Viewer,
    hold: &Hold,
    obstacle: &Obstacle,
    all: &[Obstacle],
) -> Option<Reason> {
    let label = |id| label_of(ledger, viewer, id);
    let text = match obstacle {
        Obstacle::Hold { resource, by, state } => {
            let alike = all.iter().filter_map(|other| match other {
                Obstacle::Hold { resource, by: b, state: s } if (b, s) == (by, state) => {
                    Some(resource)
                }
                _ => None,
            });
            let alike: Vec<_> = alike.collect();
            if alike.first() != Some(&resource) {
                return None;
            }
            holder(ledger, viewer, &alike, *by, *state)
        }
        Obstacle::Device(device, found) => {
            return device_state(ledger, viewer, &viewer.device(Some(hold), &device.path), found);
        }
        Obstacle::ClassShort { class, present, wanted } => {
            let present = count(*present, "device");
            format!("the node has {present} of class {class}, and the job needs {wanted}")
        }
        Obstacle::CpusLost(lost) => format!("the pool has lost {}", cpus(lost)),
        Obstacle::Cordoned(what, reason) => {
            let found = cordon(viewer, &resource(viewer, Some(hold), what), reason);
            return Some(Reason { text: format!("it cannot fit while {}", found.text), ..found });
        }
        Obstacle::After(job) => format!("it is to run after {}", label(*job)),
        Obstacle::NoFit { count, policy, fits } => {
            let (what, pool) = (cpu_count(*count, *policy), ledger.node().pool_for(*policy));
            match fits {
                Fits::AfterDrain => format!("{what} will fit when draining ends"),
                Fits::AfterLive => format!("{what} will not fit until a live owner ends"),
                Fits::Never if *count == 0 => {
                    "its devices can never be in one NUMA node".to_owned()
                }
                Fits::Never => {
                    format!("{what} can never fit, even with all of the pool {pool:?} free")
                }
            }
        }
        Obstacle::MemoryShort(pages, bytes) => {
            format!("the pool no longer has {}", memory(*pages, *bytes))
        }
        Obstacle::Capped { class, held, queued, cap } => {
            let cap = count(*cap, "device");
            let text =
                format!("one user may have {cap} of class {class}; this user's jobs have {held}");
            if *queued > 0 { format!("{text}, and earlier ones wait for {queued}") } else { text }
        }
        Obstacle::Leftover(pages, bytes) => {
            format!("finished jobs have left {} in files, as in /dev/shm", memory(*pages, *bytes))
        }
        Obstacle::Condition(unmet) => condition(unmet),
        Obstacle::Suspended(Suspension::Stopped) => {
            "it is stopped, so others pass it until it is continued".to_owned()
        }
        // Every user is shown this, so it has no path.
        Obstacle::Suspended(Suspension::VolumeHangs) => {
            "the filesystem of a volume does not answer".to_owned()
        }
        Obstacle::NotMoved(by, held) => {
            format!("{} could not be moved off {}; see the agent's log", label(*by), cpus(held))
        }
        Obstacle::VolumesUnknown(by) => {
            let pod = label(*by);
            format!("the node's files did not answer in time, so the volumes of {pod} are unknown")
        }
        Obstacle::NotEnforced(error) => error.clone(),
        Obstacle::Checking => return None,
    };
    let ask = viewer.ask_root();
    let remedy = match obstacle {
        Obstacle::Condition(_) => "fix the condition, or take it out of [require] in the config",
        Obstacle::ClassShort { .. } => {
            "check the devices and their driver; holdover status lists the class"
        }
        Obstacle::Leftover(..) => {
            "remove the files that jobs have left in tmpfs, and their segments in ipcs -m"
        }
        Obstacle::CpusLost(_) => "bring the CPUs back online, or into the pool",
        Obstacle::MemoryShort(..) | Obstacle::NoFit { fits: Fits::Never, .. } => {
            let remedy = format!("ask for less, or {ask}give the node back what it had");
            return Some(Reason { text, holder: None, remedy: Some(remedy) });
        }
        _ => return Some(Reason { text, holder: obstacle.holder(), remedy: None }),
    };
    Some(Reason { text, holder: None, remedy: Some(format!("{ask}{remedy}")) })
}

/// It leaves out how much space is free, or the words would change at every scan.
fn condition(unmet: &Condition) -> String {
    match unmet {
        Condition::DiskBytes(path, bytes) => {
            format!("{path} has less than the required {} free", ByteSize(*bytes))
        }
        Condition::DiskPercent(path, share) => {
            format!("{path} has less than the required {share}% free")
        }
        Condition::DiskUnknown(path, error) => {
            format!("the free space of {path} is unknown: {error}")
        }
        Condition::LinkDown(name) => format!("the required link {name} is down"),
        Condition::LinkMissing(name) => format!("the required link {name} does not exist"),
        Condition::LinkUnknown(name, error) => {
            format!("the state of link {name} is unknown: {error}")
        }
    }
}

pub(super) fn resource(viewer: &Viewer, holder: Option<&Hold>, resource: &Resource) -> String {
    match resource {
        Resource::Cpus(held) => cpus(held),
        Resource::Device(path) => viewer.device(holder, path),
        Resource::Volume(path) => viewer.volume(holder, path),
        Resource::Memory(pages, bytes) => memory(*pages, *bytes),
        Resource::Port(held) => port(held),
    }
}

fn holder(
    ledger: &Ledger,
    viewer: &Viewer,
    resources: &[&Resource],
    by: HoldId,
    state: HolderState,
) -> String {
    let what = list(resources.iter().map(|one| resource(viewer, ledger.hold(by), one)));
    let (who, hold) = (label_of(ledger, viewer, by), ledger.hold(by));
    let is_reserved = |hold: &Hold| !hold.is_pod() && matches!(hold.phase, Phase::Reserved(_));
    match state {
        HolderState::Live if resources.iter().all(|one| matches!(one, Resource::Memory(..))) => {
            format!("{who} has {what}")
        }
        HolderState::Live if hold.is_some_and(is_reserved) => format!("{who} has reserved {what}"),
        HolderState::Live => format!("{who} is running on {what}"),
        HolderState::Unconfirmed => {
            format!("{who} has {what}, and the API server has yet to show whether it is deleted")
        }
        HolderState::Draining => format!("{who} is draining and still holds {what}"),
        HolderState::Stuck if hold.is_some_and(was_given_up) => {
            format!("{who} was given up but is stuck, and still holds {what}")
        }
        HolderState::Stuck => format!("{who} was killed but is stuck, and still holds {what}"),
        HolderState::Ahead => format!("{who} is ahead in the queue for {what}"),
        HolderState::Sharing => {
            format!("{who} is on the shared CPUs, and needs {what}, the last of them")
        }
        HolderState::Leaked => {
            let reasons = hold.map(|hold| obstacles(ledger, viewer, hold)).unwrap_or_default();
            let reasons = list(reasons.iter().map(|reason| &reason.text));
            format!("{who} has ended but still holds {what}: {reasons}")
        }
    }
}

/// The first few, and how many more there are.
pub fn some_of<T>(all: &[T], name: impl Fn(&T) -> String) -> String {
    let more = (all.len() > MAX_NAMED).then(|| format!("and {} more", all.len() - MAX_NAMED));
    list(all.iter().take(MAX_NAMED).map(name).chain(more))
}

/// Whose a process outside every hold is.
pub fn owner(user: &DeviceUser) -> Option<String> {
    let service = user.service.as_ref().map(|unit| format!("the host's {unit}"));
    service.or_else(|| Some(format!("user {}", user.owner.as_ref()?)))
}

/// A device's users, less the waiters that have only inherited it from their callers.
pub fn in_the_way<'a>(ledger: &Ledger, users: &'a [DeviceUser]) -> Vec<&'a DeviceUser> {
    let waits = |user: &DeviceUser| {
        user.hold.and_then(|id| ledger.hold(id)).is_some_and(|hold| hold.grant().is_none())
    };
    let all_wait = users.iter().all(waits);
    users.iter().filter(|user| all_wait || !waits(user)).collect()
}

/// Why a device is not free, if it is not.
pub fn device_state(
    ledger: &Ledger,
    viewer: &Viewer,
    path: &str,
    device_state: &DeviceState,
) -> Option<Reason> {
    let mut holder = None;
    let text = match device_state {
        DeviceState::Clear => return None,
        DeviceState::Used(users) => {
            let mut users = in_the_way(ledger, users);
            holder = users.iter().find_map(|user| user.hold);
            // Where procfs shows a process, that is most likely where the file is.
            let unseen = users.iter().all(|user| user.unseen);
            users.retain(|user| user.unseen == unseen);
            let who = some_of(&users, |user @ DeviceUser { pid, comm, hold, .. }| {
                let is_hidden =
                    hold.and_then(|id| ledger.hold(id)).is_some_and(|hold| !viewer.knows_of(hold));
                match hold.map(|id| label_of(ledger, viewer, id)).or_else(|| owner(user)) {
                    Some(whose) if is_hidden => format!("a process of {whose}"),
                    Some(whose) => format!("pid {pid} ({comm}) of {whose}"),
                    None => format!("pid {pid} ({comm})"),
                }
            });
            match unseen {
                false => format!("{path} is open in {who}"),
                true => format!(
                    "{path} was opened by {who} and is still open where no process shows it, as in a socket's queue or io_uring"
                ),
            }
        }
        DeviceState::Resetting => format!("{path} is being reset"),
        DeviceState::Dirty(cause) => {
            let cause = match cause {
                NotReset::Failed(error) => error,
                NotReset::Stuck => "its reset command timed out, and is stuck",
                NotReset::OpenInPod => "a running pod has it open",
                NotReset::PartHeld => "a job still has another part of it",
                NotReset::GateDown => "that is done only while the gate is up",
                NotReset::NotRequested => "that is done when a job asks for it",
            };
            format!("{path} is not reset: {cause}")
        }
        // A mount point can have another pod's UID and volume in it.
        DeviceState::Claimed(_) if viewer.is_tenant() => format!("{path} is in use on the node"),
        DeviceState::Claimed(KernelUse::Mounted(point)) => format!("{path} is mounted at {point}"),
        DeviceState::Claimed(KernelUse::Loop(name)) => {
            format!("{path} is what /dev/{name} is backed by")
        }
        DeviceState::Claimed(KernelUse::Vfio) => {
            format!("{path} is still open somewhere: VFIO says that it is busy")
        }
        DeviceState::Claimed(KernelUse::Busy) => format!(
            "{path} is in use by the kernel: swap, RAID, device mapper, or a mount in another namespace"
        ),
        DeviceState::Missing => format!("{path} has left the node"),
        DeviceState::Unknown(cause) => format!("{path} may be in use: {cause}"),
    };
    Some(Reason { text, holder, remedy: remedy(viewer, path, device_state) })
}

fn remedy(viewer: &Viewer, path: &str, device_state: &DeviceState) -> Option<String> {
    let ask = viewer.ask_root();
    Some(match device_state {
        DeviceState::Clear | DeviceState::Resetting => return None,
        DeviceState::Used(all) => match all.iter().find(|one| !one.unseen && one.hold.is_none()) {
            Some(DeviceUser { pid, comm, .. }) => format!(
                "{} or have it close {path}; if it only monitors, {ask}put it in [allow] in the config",
                end(viewer, &format!("pid {pid} ({comm})"))
            ),
            None if all.iter().all(|user| user.unseen) => {
                format!(
                    "{ask}end the process to which {path} was sent, and which has yet to take it"
                )
            }
            None => return None,
        },
        DeviceState::Dirty(_) => format!(
            "if the reset of {path} fails, {ask}fix what the agent's log says; it is tried again by itself"
        ),
        DeviceState::Claimed(_) => format!("{ask}unmount or detach {path}"),
        DeviceState::Missing => format!("{ask}bring {path} back, or ask for another device"),
        DeviceState::Unknown(_) => {
            format!("{ask}see holdover doctor and dmesg for what hangs on {path}")
        }
    })
}
