//! Checks what a launcher sent, and makes a request of it.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use holdover_api::v1::submit_request::Cpus;
use holdover_api::v1::{ClassCount, SubmitRequest};
use resource_manager::{
    ClassName, CpuRequest, Device, DeviceRequest, HoldId, MAX_DEVICES, MAX_VOLUMES, Memory, Policy,
    Rejection, Request,
};

use super::error::{Result, invalid, reject};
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
/// The xattr on a job's cgroup has its request and its grant, and the kernel allows 64 KiB.
const MAX_STORED_KIB: usize = 24;
/// Each step of the queue walks them.
const MAX_DIRECTORIES: usize = 1024;

impl Settings {
    fn policy_of(&self, text: &str) -> Result<Policy> {
        let asked = self.policy.default.with(text).map_err(invalid)?;
        let policy = self.policy.allow(asked).map_err(invalid)?;
        if policy.partition != self.policy.default.partition
            && let (_, Some(lack)) = self.partitions.resolve(policy.partition)
        {
            reject!(
                "this node cannot make that partition; leave it out, or choose another ({lack})"
            );
        }
        Ok(policy)
    }

    fn memory(&self, bytes: Option<u64>) -> Result<Memory> {
        if bytes.is_some_and(|bytes| bytes < LEAST_MEMORY) {
            reject!("no job can run in less than 4 MiB; give a size with its unit, such as 2GiB");
        }
        if bytes.is_some() && !self.limits_memory {
            reject!(
                "this node has no memory controller, so it cannot enforce a limit; leave it out"
            );
        }
        Ok(Memory::normal(bytes.unwrap_or(0)))
    }
}

/// Moving a process out of a job would hide it from whoever accounts for that job.
pub fn refuse_nesting(membership: &Membership, own: HoldId) -> Result<()> {
    let names = membership.paths().flat_map(|path| path.split('/'));
    if let Some(id) = names.filter_map(hold_named).find(|id| *id != own) {
        reject!("this is already inside job {id}; run the command directly, or from outside it");
    }
    if membership.is_in_slurm_job() {
        reject!(
            "this is inside a Slurm job, which would lose track of it; run the command directly"
        );
    }
    Ok(())
}

pub async fn request(
    id: HoldId,
    peer: &Peer,
    sent: SubmitRequest,
    settings: &Settings,
    classes: &Arc<Classes>,
) -> Result<Request> {
    let devices = sent.device_paths.len() + sent.device_classes.len() + sent.device_names.len();
    if devices > MAX_DEVICES || sent.volumes.len() > MAX_VOLUMES {
        return Err(invalid(Rejection::TooLarge));
    }
    let name = sent.name.clone().unwrap_or_else(|| id.to_string()).parse().map_err(invalid)?;
    let mut request = Request {
        cpus: match &sent.cpus {
            None => CpuRequest::Shared,
            Some(Cpus::CpuCount(count)) => CpuRequest::Count(positive(*count)?),
            Some(Cpus::CpuList(cpus)) => CpuRequest::Exact(cpus.parse().map_err(invalid)?),
        },
        memory: settings.memory(sent.memory_bytes)?,
        policy: settings.policy_of(&sent.policy)?,
        wait_timeout: sent.wait_ms.map(Duration::from_millis),
        max_runtime: sent.max_runtime_ms.map(Duration::from_millis),
        ..Request::new(name, peer.user, sent.grace_ms.map_or(settings.grace, Duration::from_millis))
    };
    let paths = [&sent.device_paths[..], &sent.volumes].concat();
    let mut targets = resolve(peer, paths).await?;
    for (path, target) in sent.volumes.iter().zip(targets.split_off(sent.device_paths.len())) {
        let Target::Volume(volume) = target else {
            reject!("{path} is not a directory; give the directory, or use --device for a device");
        };
        request.volumes.push(volume);
    }
    if devices > 0 {
        add_devices(&mut request, peer, sent, targets, classes).await?;
    }
    let trees = request.volumes.iter().flat_map(|volume| &volume.extents);
    if trees.map(|tree| tree.root.iter().count()).sum::<usize>() > MAX_DIRECTORIES {
        reject!(
            "a job's volumes, with the mounts beneath them, can have at most {MAX_DIRECTORIES} directories in their paths; name fewer"
        );
    }
    if serde_json::to_vec(&request).map_or(true, |stored| stored.len() > MAX_STORED_KIB << 10) {
        reject!(
            "a job's paths, with the mounts beneath its volumes, can take at most {MAX_STORED_KIB} KiB; name fewer, or shorter ones"
        );
    }
    Ok(request)
}

fn positive(count: u32) -> Result<NonZeroUsize> {
    let count = NonZeroUsize::new(count as usize);
    count.ok_or_else(|| invalid("a count of 0 asks for nothing; give 1 or more"))
}

/// `targets` are what the paths of the devices lead to.
async fn add_devices(
    request: &mut Request,
    peer: &Peer,
    sent: SubmitRequest,
    targets: Vec<Target>,
    classes: &Arc<Classes>,
) -> Result<()> {
    let counts_suffice = peer.user.is_root() && targets.is_empty() && sent.device_names.is_empty();
    let listed = if counts_suffice { Some(Inventory::new()) } else { classes.inventory().await };
    let Some(inventory) = listed else {
        reject!("listing this node's devices hangs; see holdover doctor")
    };
    // The members of classes that it names, or that would be reset for it.
    let (mut members, mut named) = (Vec::new(), BTreeSet::new());
    for (path, target) in sent.device_paths.iter().zip(targets) {
        let device = match target {
            Target::Device(device) => device,
            Target::Forbidden(_) => reject!("you may not open {path}; ask its owner for access"),
            Target::ControlNode => {
                reject!("{path} is shared by all who use it and cannot be held; leave it out")
            }
            Target::Volume(_) => reject!("{path} is a directory, not a device; use --volume"),
            Target::Other => reject!(
                "{path} is not a device; give a block or character node, such as one in /dev"
            ),
        };
        let is_new_node = named.insert(device.nodes.clone());
        let whole = classes.complete(&inventory, device);
        // A GPU's card and its render node are one device.
        if !is_new_node || request.exact_devices().all(|earlier| earlier.nodes != whole.nodes) {
            members.extend(classes.reset_with(&inventory, &whole));
            request.devices.push(DeviceRequest::Exact(whole));
        }
    }
    let mut counts = sent.device_classes;
    for name in sent.device_names {
        if inventory.contains_key(&ClassName(name.to_lowercase())) {
            counts.push(ClassCount { class: name.to_lowercase(), count: 1 });
        } else if let Some(device) = Classes::named(&inventory, &name) {
            members.push(device);
            request.devices.push(DeviceRequest::Exact(device.clone()));
        } else {
            reject!(
                "there is no device or class {name}; see holdover status, and write a path with a slash"
            );
        }
    }
    for ClassCount { class, count } in counts {
        if class.len() > MAX_CLASS_BYTES {
            reject!("that is too long for a class; see holdover status for this node's");
        }
        let (class, count) = (ClassName(class), positive(count)?);
        request.devices.push(DeviceRequest::Class { class, count });
    }

    let with_reset = |one: &Device| (one.clone(), !classes.reset_with(&inventory, one).is_empty());
    let members = members.into_iter().map(with_reset).collect();
    if let Some(member) = unreachable(peer, members).await?.last() {
        reject!("{}; ask its owner for access", forbidden(member));
    }
    let mut excluded = BTreeSet::new();
    for (class, wanted) in request.class_counts() {
        let all = inventory.get(class).map_or(&[][..], Vec::as_slice);
        let closed = unreachable(peer, all.iter().map(with_reset).collect()).await?;
        let open = all.len() - closed.len();
        if let Some(cause) = closed.first().filter(|_| open < wanted).map(forbidden) {
            reject!(
                "{cause}, and that leaves you {open} of class {class}; ask its owner for access"
            );
        }
        excluded.extend(closed.into_iter().filter_map(|(member, _)| member.nodes.first().copied()));
    }
    request.excluded = excluded;
    Ok(())
}

/// A member of a class, and whether it is reset, which takes write access.
type Member = (Device, bool);

/// Those of `members` that the caller may not have.
async fn unreachable(peer: &Peer, mut members: Vec<Member>) -> Result<Vec<Member>> {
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

fn forbidden((member, is_reset): &Member) -> String {
    format!("you may not open {}{}", member.path, if *is_reset { " for writing" } else { "" })
}

/// What each path is to the caller.
pub async fn resolve(peer: &Peer, paths: Vec<String>) -> Result<Vec<Target>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let shown = list(&paths);
    as_caller(peer, &shown, move |view| paths.iter().map(|path| view.resolve(path)).collect()).await
}

/// Checks the paths `shown` with the caller's rights and mounts.
async fn as_caller<T: Send + 'static>(
    peer: &Peer,
    shown: &str,
    check: impl FnOnce(View) -> Result<T, PathError> + Send + 'static,
) -> Result<T> {
    let (process, credentials) = (peer.process()?, peer.credentials.clone());
    paths::as_process(process, credentials, shown, check).await.map_err(invalid)
}
