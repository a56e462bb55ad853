//! Puts holds, and the reasons for waiting, into words. The agent does that, so that every client says the same.

mod pods;
mod redact;
mod waits;

use resource_manager::{
    Cause, CpuAssignment, CpuRequest, DeviceRequest, Grant, Hold, Policy, Request,
};

pub use self::pods::{contested, refusal, warning};
pub use self::redact::{Told, Viewer};
pub use self::waits::{
    Reason, cordon, device_state, in_the_way, obstacles, owner, reasons, sentence, some_of,
};
use crate::util::text::{count, cpus, label, list, load};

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
    let volumes = request.volumes.iter().map(|volume| volume.path.clone());
    let others = load(&request.memory, &request.ports);
    list([cpus].into_iter().chain(devices).chain(volumes).chain(others))
}

pub fn grant(grant: &Grant) -> String {
    let cpus = (!grant.cpus.is_empty()).then(|| cpus(&grant.cpus));
    let devices = grant.devices.iter().map(|device| device.path.clone());
    let volumes = grant.volumes.iter().map(|volume| volume.path.clone());
    list(cpus.into_iter().chain(devices).chain(volumes).chain(load(&grant.memory, &grant.ports)))
}
