//! Checks what a launcher sent, and makes a request of it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use resource_manager::{
    ClassName, CpuRequest, DeviceRequest, HoldId, MAX_DEVICES, MAX_VOLUMES, Memory, Name, Policy,
    Rejection, Request,
};
use tonic::Status;

use super::peer::Peer;
use super::refusal::invalid;
use super::v1::submit_request::Cpus;
use super::v1::{ClassCount, SubmitRequest};
use crate::config::Rules;
use crate::kernel::cgroups::hold_named;
use crate::kernel::errand::{self, Kind};
use crate::kernel::partition::Partitions;
use crate::kernel::paths::{Target, View};
use crate::kernel::process::Membership;
use crate::survey::{Classes, Inventory};
use crate::text::list;

const MAX_CLASS_BYTES: usize = 256;
/// With less, a job is killed before its program has started.
const LEAST_MEMORY: u64 = 4 << 20;

/// What a job gets unless it says otherwise, and what this kernel can give it.
#[derive(Clone)]
pub struct Terms {
    pub grace: Duration,
    pub rules: Rules,
    pub partitions: Partitions,
    pub limits_memory: bool,
}

impl Terms {
    fn policy(&self, words: &str) -> Result<Policy, Status> {
        let policy =
            self.rules.allow(self.rules.policy.with(words).map_err(invalid)?).map_err(invalid)?;
        match self.partitions.resolve(policy.partition).1 {
            Some(lack) if policy.partition != self.rules.policy.partition => Err(invalid(format!(
                "this node cannot make that partition; leave it out, or choose another ({lack})"
            ))),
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
pub fn refuse_nesting(membership: &Membership) -> Result<(), Status> {
    for path in membership.paths() {
        if let Some(id) = path.split('/').find_map(hold_named) {
            return Err(invalid(format!(
                "this is already inside job {id}; run the command directly, or from outside it"
            )));
        }
        let mut below_slurm = path.split('/').skip_while(|part| !part.contains("slurm")).skip(1);
        if below_slurm.any(|part| part.starts_with("job_") || part.starts_with("step_")) {
            return Err(invalid(
                "this is inside a Slurm job, which would lose track of it; run the command directly",
            ));
        }
    }
    Ok(())
}

pub async fn request(
    id: HoldId,
    peer: &Peer,
    sent: SubmitRequest,
    terms: &Terms,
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
        memory: terms.memory(sent.memory_bytes)?,
        policy: terms.policy(&sent.policy)?,
        patience: sent.wait_ms.map(Duration::from_millis),
        max_runtime: sent.max_runtime_ms.map(Duration::from_millis),
        ..Request::new(name, peer.user, sent.grace_ms.map_or(terms.grace, Duration::from_millis))
    };
    let inventory = match sent.device_paths.is_empty() && sent.device_names.is_empty() {
        true => Inventory::new(),
        false => classes
            .inventory()
            .await
            .ok_or_else(|| invalid("listing this node's devices hangs; see holdover doctor"))?,
    };
    let paths = [&sent.device_paths[..], &sent.volumes].concat();
    for (index, (path, target)) in paths.iter().zip(resolve(peer, paths.clone()).await?).enumerate()
    {
        match (index < sent.device_paths.len(), target) {
            (true, Target::Device(device)) => {
                request.devices.push(DeviceRequest::Exact(classes.complete(&inventory, device)))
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
            Some(device) => request.devices.push(DeviceRequest::Exact(device.clone())),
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
        request.devices.push(DeviceRequest::Class {
            class: ClassName(wanted.class),
            count: positive(wanted.count)?,
        });
    }
    Ok(request)
}

/// What each path is to the caller.
pub async fn resolve(peer: &Peer, paths: Vec<String>) -> Result<Vec<Target>, Status> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let (process, uid, gid, shown) = (peer.process()?, peer.user.0, peer.gid, list(&paths));
    let resolve = move || {
        let view = View::assume(process.pid(), uid, gid)?;
        if process.has_exited() {
            return Err("the caller has exited".to_owned());
        }
        paths.iter().map(|path| view.resolve(path)).collect()
    };
    let resolved = errand::run(Kind::Path, &shown, resolve).await;
    resolved
        .map_err(|_| {
            invalid(format!("the filesystem of {shown} does not answer; check its mount"))
        })?
        .map_err(invalid)
}
