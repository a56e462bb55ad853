//! Checks what a launcher sent, and makes a request of it.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use holdover_api::v1::submit_request::Cpus;
use holdover_api::v1::{ClassCount, SubmitRequest};
use resource_manager::{
    ClassName, CpuRequest, Device, DeviceRequest, HoldId, MAX_DEVICES, MAX_VOLUMES, Memory, Name,
    Policy, Rejection, Request,
};
use tonic::Status;

use super::error::invalid;
use super::peer::Peer;
use crate::config::Settings;
use crate::devices::{Classes, Inventory};
use crate::linux::cgroups::hold_named;
use crate::linux::paths::{self, PathError, Target, View};
use crate::linux::process::Membership;
use crate::util::text::list;

const MAX_CLASS_BYTES: usize = 256;
/// With less, a job is killed before its program has started.
const LEAST_MEMORY: u64 = 4 << 20;
/// The note on a job's cgroup has its request and its grant, and the kernel allows 64 KiB.
const MAX_STORED_BYTES: usize = 24 << 10;
/// Each step of the queue walks them.
const MAX_DIRECTORIES: usize = 1024;

impl Settings {
    fn policy_of(&self, words: &str) -> Result<Policy, Status> {
        let policy = self
            .policy
            .allow(self.policy.default.with(words).map_err(invalid)?)
            .map_err(invalid)?;
        match self.partitions.resolve(policy.partition).1 {
            Some(lack) if policy.partition != self.policy.default.partition => {
                Err(invalid(format!(
                    "this node cannot make that partition; leave it out, or choose another ({lack})"
                )))
            }
            _ => Ok(policy),
        }
    }

    fn memory(&self, bytes: Option<u64>) -> Result<Memory, Status> {
        match bytes {
            Some(..LEAST_MEMORY) => Err(invalid(
                "no job can run in less than 4 MiB; give a size with its unit, such as 2GiB",
            )),
            Some(_) if !self.limits_memory => Err(invalid(
                "this node has no memory controller, so it cannot enforce a limit; leave it out",
            )),
            bytes => Ok(Memory::normal(bytes.unwrap_or(0))),
        }
    }
}

/// Moving a process out of a job would hide it from whoever accounts for that job.
pub fn refuse_nesting(membership: &Membership, own: HoldId) -> Result<(), Status> {
    for path in membership.paths() {
        if let Some(id) = path.split('/').find_map(hold_named).filter(|id| *id != own) {
            return Err(invalid(format!(
                "this is already inside job {id}; run the command directly, or from outside it"
            )));
        }
    }
    if membership.is_in_slurm_job() {
        return Err(invalid(
            "this is inside a Slurm job, which would lose track of it; run the command directly",
        ));
    }
    Ok(())
}

pub async fn request(
    id: HoldId,
    peer: &Peer,
    sent: SubmitRequest,
    settings: &Settings,
    classes: &Arc<Classes>,
) -> Result<Request, Status> {
    let positive = |count: u32| {
        NonZeroUsize::new(count as usize)
            .ok_or_else(|| invalid("a count of 0 asks for nothing; give 1 or more"))
    };
    if sent.device_paths.len() + sent.device_classes.len() + sent.device_names.len() > MAX_DEVICES
        || sent.volumes.len() > MAX_VOLUMES
    {
        return Err(invalid(Rejection::TooLarge));
    }
    let name = Name::try_from(sent.name.unwrap_or_else(|| id.to_string())).map_err(invalid)?;
    let mut request = Request {
        cpus: match sent.cpus {
            None => CpuRequest::Shared,
            Some(Cpus::CpuCount(count)) => CpuRequest::Count(positive(count)?),
            Some(Cpus::CpuList(cpus)) => CpuRequest::Exact(cpus.parse().map_err(invalid)?),
        },
        memory: settings.memory(sent.memory_bytes)?,
        policy: settings.policy_of(&sent.policy)?,
        wait_timeout: sent.wait_ms.map(Duration::from_millis),
        max_runtime: sent.max_runtime_ms.map(Duration::from_millis),
        ..Request::new(name, peer.user, sent.grace_ms.map_or(settings.grace, Duration::from_millis))
    };
    let counts_suffice = sent.device_classes.is_empty() || peer.user.is_root();
    let inventory =
        match sent.device_paths.is_empty() && sent.device_names.is_empty() && counts_suffice {
            true => Inventory::new(),
            false => classes
                .inventory()
                .await
                .ok_or_else(|| invalid("listing this node's devices hangs; see holdover doctor"))?,
        };
    // The members of classes that it names, or that would be reset for it.
    let (mut members, mut named) = (Vec::new(), BTreeSet::new());
    let paths = [&sent.device_paths[..], &sent.volumes].concat();
    for (index, (path, target)) in paths.iter().zip(resolve(peer, paths.clone()).await?).enumerate()
    {
        match (index < sent.device_paths.len(), target) {
            (true, Target::Device(device)) => {
                let is_new_node = named.insert(device.nodes.clone());
                let whole = classes.complete(&inventory, device);
                // A GPU's card and its render node are one device.
                if is_new_node
                    && request.exact_devices().any(|earlier| earlier.nodes == whole.nodes)
                {
                    continue;
                }
                members.extend(classes.reset_with(&inventory, &whole));
                request.devices.push(DeviceRequest::Exact(whole))
            }
            (false, Target::Volume(volume)) => request.volumes.push(volume),
            (true, Target::Forbidden(_)) => {
                return Err(invalid(format!("you may not open {path}; ask its owner for access")));
            }
            (true, Target::ControlNode) => {
                return Err(invalid(format!(
                    "{path} is shared by all who use it and cannot be held; leave it out"
                )));
            }
            (true, Target::Volume(_)) => {
                return Err(invalid(format!("{path} is a directory, not a device; use --volume")));
            }
            (true, Target::Other) => {
                return Err(invalid(format!(
                    "{path} is not a device; give a block or character node, such as one in /dev"
                )));
            }
            (false, _) => {
                return Err(invalid(format!(
                    "{path} is not a directory; give the directory, or use --device for a device"
                )));
            }
        }
    }
    let mut counts = sent.device_classes;
    for name in sent.device_names {
        let class = name.to_lowercase();
        match Classes::named(&inventory, &name) {
            _ if inventory.contains_key(&ClassName(class.clone())) => {
                counts.push(ClassCount { class, count: 1 })
            }
            Some(device) => {
                members.push(device);
                request.devices.push(DeviceRequest::Exact(device.clone()))
            }
            None => {
                return Err(invalid(format!(
                    "there is no device or class {name}; see holdover status, and write a path with a slash"
                )));
            }
        }
    }
    for wanted in counts {
        if wanted.class.len() > MAX_CLASS_BYTES {
            return Err(invalid(
                "that is too long for a class; see holdover status for this node's",
            ));
        }
        let class = ClassName(wanted.class);
        request.devices.push(DeviceRequest::Class { class, count: positive(wanted.count)? });
    }
    let noted = |it: &Device| (it.clone(), !classes.reset_with(&inventory, it).is_empty());
    if let Some((member, is_reset)) =
        unreachable(peer, members.into_iter().map(noted).collect()).await?.pop()
    {
        return Err(invalid(format!("{}; ask its owner for access", forbidden(&member, is_reset))));
    }
    let mut excluded = BTreeSet::new();
    for (class, wanted) in request.class_counts() {
        let all = inventory.get(class).map_or(&[][..], Vec::as_slice);
        let closed = unreachable(peer, all.iter().map(noted).collect()).await?;
        let open = all.len() - closed.len();
        if let Some((member, is_reset)) = closed.first().filter(|_| open < wanted) {
            return Err(invalid(format!(
                "{}, and that leaves you {open} of class {class}; ask its owner for access",
                forbidden(member, *is_reset)
            )));
        }
        excluded.extend(closed.into_iter().filter_map(|(member, _)| member.nodes.first().copied()));
    }
    request.excluded = excluded;
    let trees = request.volumes.iter().flat_map(|volume| &volume.extents);
    if trees.map(|it| it.root.iter().count()).sum::<usize>() > MAX_DIRECTORIES {
        return Err(invalid(format!(
            "a job's volumes, with the mounts beneath them, can have at most {MAX_DIRECTORIES} directories in their paths; name fewer"
        )));
    }
    if serde_json::to_vec(&request).map_or(true, |stored| stored.len() > MAX_STORED_BYTES) {
        return Err(invalid(format!(
            "a job's paths, with the mounts beneath its volumes, can take at most {} KiB; name fewer, or shorter ones",
            MAX_STORED_BYTES >> 10
        )));
    }
    Ok(request)
}

/// Those of `members` that the caller may not have. One that comes with `true` is reset, which takes write access.
async fn unreachable(
    peer: &Peer,
    mut members: Vec<(Device, bool)>,
) -> Result<Vec<(Device, bool)>, Status> {
    if members.is_empty() || peer.user.is_root() {
        return Ok(Vec::new());
    }
    let shown = list(members.iter().map(|(member, _)| &member.path));
    let check = move |view: View| {
        members.retain(|(member, is_reset)| !view.reaches(member, *is_reset));
        Ok(members)
    };
    as_caller(peer, &shown, check).await
}

fn forbidden(member: &Device, is_reset: bool) -> String {
    format!("you may not open {}{}", member.path, if is_reset { " for writing" } else { "" })
}

/// What each path is to the caller.
pub async fn resolve(peer: &Peer, paths: Vec<String>) -> Result<Vec<Target>, Status> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    as_caller(peer, &list(&paths), move |view| paths.iter().map(|it| view.resolve(it)).collect())
        .await
}

/// Looks at the paths `shown` with the caller's rights and mounts.
async fn as_caller<T: Send + 'static>(
    peer: &Peer,
    shown: &str,
    look: impl FnOnce(View) -> Result<T, PathError> + Send + 'static,
) -> Result<T, Status> {
    paths::as_process(peer.process()?, peer.credentials.clone(), shown, look).await.map_err(invalid)
}
