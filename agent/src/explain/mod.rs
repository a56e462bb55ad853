//! The ledger's reasons, in sentences. The agent words them, so that every client says the same.

mod redact;

use holdover_api::v1;
use resource_manager::{
    Cause, CpuAssignment, CpuRequest, DeviceRequest, DeviceState, DeviceUser, Fits, Grant, Hold,
    HoldId, HolderState, Ledger, Obstacle, Phase, Policy, Request, Resource,
};

pub use self::redact::{Told, Viewer};
use crate::util::text::{count, cpus, label, list, load, memory, port};

/// The most processes named in one sentence.
const MAX_NAMED: usize = 4;

fn label_of(ledger: &Ledger, viewer: &Viewer, id: HoldId) -> String {
    match ledger.hold(id) {
        Some(known) if viewer.knows_of(known) => hold(known),
        Some(_) => format!("the hold {id}"),
        None => id.to_string(),
    }
}

/// A job's name and id.
pub fn hold(hold: &Hold) -> String {
    label(hold.request.name.as_str(), &hold.id.to_string())
}

/// Its manager ends it, and the agent has killed nothing.
pub fn was_given_up(hold: &Hold) -> bool {
    hold.drain().is_some_and(|drain| drain.cause == Cause::Released)
}

fn cpu_count(n: usize, policy: Policy) -> String {
    if policy.is_default() { count(n, "CPU") } else { format!("{} ({policy})", count(n, "CPU")) }
}

pub fn request(request: &Request) -> String {
    let cpus = match &request.cpus {
        _ if !request.assignments.is_empty() => {
            cpu_count(CpuAssignment::peak(&request.assignments), request.policy)
        }
        CpuRequest::Shared => "shared CPUs".to_owned(),
        CpuRequest::Count(n) => cpu_count(n.get(), request.policy),
        CpuRequest::Exact(exact) => cpus(exact),
    };
    let devices = request.devices.iter().map(|device| match device {
        DeviceRequest::Exact(device) => device.path.clone(),
        DeviceRequest::Class { class, count } => format!("{class}:{count}"),
    });
    let volumes = request.volumes.iter().map(|it| it.path.clone());
    list(
        [cpus]
            .into_iter()
            .chain(devices)
            .chain(volumes)
            .chain(load(&request.memory, &request.ports)),
    )
}

pub fn grant(grant: &Grant) -> String {
    let cpus = (!grant.cpus.is_empty()).then(|| cpus(&grant.cpus));
    let devices = grant.devices.iter().map(|device| device.path.clone());
    let volumes = grant.volumes.iter().map(|it| it.path.clone());
    list(cpus.into_iter().chain(devices).chain(volumes).chain(load(&grant.memory, &grant.ports)))
}

/// What a hold waits for: to start, or to be rid of its devices.
pub fn obstacles(ledger: &Ledger, viewer: &Viewer, hold: &Hold) -> Vec<v1::Obstacle> {
    let kept = hold.kept_devices().iter().filter_map(|device| {
        device_state(
            ledger,
            viewer,
            &viewer.device(Some(hold), &device.path),
            ledger.device_state(device)?,
        )
    });
    each(ledger, viewer, hold, ledger.obstacles(hold.id)).into_iter().chain(kept).collect()
}

/// Obstacles that the ledger need not have kept, in one line.
pub fn sentence(ledger: &Ledger, viewer: &Viewer, hold: &Hold, all: &[Obstacle]) -> String {
    each(ledger, viewer, hold, all).into_iter().map(|it| it.reason).collect::<Vec<_>>().join("; ")
}

fn each(ledger: &Ledger, viewer: &Viewer, hold: &Hold, all: &[Obstacle]) -> Vec<v1::Obstacle> {
    let viewer = viewer.waiting_as(hold);
    all.iter().filter_map(|it| obstacle(ledger, &viewer, hold, it, all)).collect()
}

/// One holder gets one sentence, at the first of its obstacles among `all`.
fn obstacle(
    ledger: &Ledger,
    viewer: &Viewer,
    hold: &Hold,
    obstacle: &Obstacle,
    all: &[Obstacle],
) -> Option<v1::Obstacle> {
    let reason = match obstacle {
        Obstacle::Hold { resource, by, state } => {
            let alike = all.iter().filter_map(|other| match other {
                Obstacle::Hold { resource, by: b, state: s } if (b, s) == (by, state) => {
                    Some(resource)
                }
                _ => None,
            });
            let alike: Vec<_> = alike.collect();
            let reason = (alike.first() == Some(&resource))
                .then(|| holder(ledger, viewer, &alike, *by, *state))?;
            return Some(v1::Obstacle::held_by(*by, reason));
        }
        Obstacle::Device(device, found) => {
            return device_state(ledger, viewer, &viewer.device(Some(hold), &device.path), found);
        }
        Obstacle::ClassShort { class, present, wanted } => {
            format!(
                "the node has {} of class {class}, and the job needs {wanted}",
                count(*present, "device")
            )
        }
        Obstacle::CpusLost(away) => format!("the pool has lost {}", cpus(away)),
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
            let queued = if *queued > 0 {
                format!(", and earlier ones wait for {queued}")
            } else {
                String::new()
            };
            format!(
                "one user may have {} of class {class}; this user's jobs have {held}{queued}",
                count(*cap, "device")
            )
        }
        Obstacle::Leftover(pages, bytes) => {
            format!("finished jobs have left {} in files, as in /dev/shm", memory(*pages, *bytes))
        }
        Obstacle::Condition(reason) | Obstacle::Suspended(reason) => reason.clone(),
        Obstacle::Checking => return None,
    };
    let remedy = match obstacle {
        Obstacle::Condition(_) => {
            Some("mend the condition, or take it out of [require] in the config")
        }
        Obstacle::ClassShort { .. } => {
            Some("check the devices and their driver; holdover status lists the class")
        }
        Obstacle::Leftover(..) => {
            Some("remove the files that jobs have left in tmpfs, and their segments in ipcs -m")
        }
        Obstacle::CpusLost(_) => Some("bring the CPUs back online, or into the pool"),
        Obstacle::MemoryShort(..) | Obstacle::NoFit { fits: Fits::Never, .. } => {
            Some("ask for less, or give the node back what it had")
        }
        _ => None,
    };
    Some(v1::Obstacle { remedy: remedy.map(str::to_owned), ..v1::Obstacle::plain(reason) })
}

fn holder(
    ledger: &Ledger,
    viewer: &Viewer,
    resources: &[&Resource],
    by: HoldId,
    state: HolderState,
) -> String {
    let what = list(resources.iter().map(|resource| match resource {
        Resource::Cpus(held) => cpus(held),
        Resource::Device(path) => viewer.device(ledger.hold(by), path),
        Resource::Volume(path) => viewer.volume(ledger.hold(by), path),
        Resource::Memory(pages, bytes) => memory(*pages, *bytes),
        Resource::Port(held) => port(held),
    }));
    let (who, hold) = (label_of(ledger, viewer, by), ledger.hold(by));
    match state {
        HolderState::Live if resources.iter().all(|it| matches!(it, Resource::Memory(..))) => {
            format!("{who} has {what}")
        }
        HolderState::Live
            if hold.is_some_and(|it| !it.is_pod() && matches!(it.phase, Phase::Reserved(_))) =>
        {
            format!("{who} has reserved {what}")
        }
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
            let why =
                ledger.hold(by).map(|hold| obstacles(ledger, viewer, hold)).unwrap_or_default();
            format!(
                "{who} has ended but still holds {what}: {}",
                list(why.iter().map(|it| &it.reason))
            )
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
pub fn in_the_way<'a>(
    ledger: &Ledger,
    users: &'a [DeviceUser],
) -> impl Iterator<Item = &'a DeviceUser> {
    let waits = |user: &DeviceUser| {
        user.hold.and_then(|id| ledger.hold(id)).is_some_and(|hold| hold.grant().is_none())
    };
    let all_wait = users.iter().all(waits);
    users.iter().filter(move |user| all_wait || !waits(user))
}

/// Why a device is not free, if it is not.
pub fn device_state(
    ledger: &Ledger,
    viewer: &Viewer,
    path: &str,
    device_state: &DeviceState,
) -> Option<v1::Obstacle> {
    let mut holder = None;
    let reason = match device_state {
        DeviceState::Clear => return None,
        DeviceState::Used(users) => {
            let mut users: Vec<_> = in_the_way(ledger, users).collect();
            holder = users.iter().find_map(|user| user.hold).map(|id| id.to_string());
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
        DeviceState::Dirty(how) => format!("{path} is not reset: {how}"),
        // A mount point can have another pod's UID and volume in it.
        DeviceState::Claimed(_) if viewer.is_tenant() => format!("{path} is in use on the node"),
        DeviceState::Claimed(how) => format!("{path} is {how}"),
        DeviceState::Missing => format!("{path} has left the node"),
        DeviceState::Unknown(cause) => format!("{path} may be in use: {cause}"),
    };
    Some(v1::Obstacle { reason, holder, remedy: remedy(path, device_state) })
}

fn remedy(path: &str, device_state: &DeviceState) -> Option<String> {
    Some(match device_state {
        DeviceState::Clear | DeviceState::Resetting => return None,
        DeviceState::Used(users) => match users.iter().find(|it| !it.unseen && it.hold.is_none()) {
            Some(DeviceUser { pid, comm, .. }) => format!(
                "end pid {pid} ({comm}) or have it close {path}; if it only monitors, put it in [allow] in the config"
            ),
            None if users.iter().all(|user| user.unseen) => {
                format!("end the process to which {path} was sent, and which has yet to take it")
            }
            None => return None,
        },
        DeviceState::Dirty(_) => format!(
            "if the reset of {path} fails, mend what the agent's log says; it is tried again by itself"
        ),
        DeviceState::Claimed(_) => format!("unmount or detach {path}"),
        DeviceState::Missing => format!("bring {path} back, or ask for another device"),
        DeviceState::Unknown(_) => {
            format!("see holdover doctor and dmesg for what hangs on {path}")
        }
    })
}
