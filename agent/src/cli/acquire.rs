//! `holdover acquire`.

use holdover_api::v1::{AcceptRequest, AcquireRequest, BindRequest, Start, SubmitRequest};
use holdover_api::{Api, Client};

use super::grant::GrantWait;
use super::waiting::{WaitTimer, connect};
use super::{AcquireArgs, Failure, Output, Result, print};
use crate::linux::cgroups::Cgroup;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::is_gone;
use crate::linux::process::Membership;
use crate::util::text::{quoted, say};
use crate::util::units::millis;

pub async fn run(client: &Client, args: AcquireArgs, output: Output) -> Result {
    let mut request = args.resources.request()?;
    request.name = Some(args.name.to_string());
    request.grace_ms = args.grace.map(millis);
    // The cgroup is read before the wait, because the pid may be reused during it.
    let binding = args.cgroup_of.map(bind_request).transpose()?;
    let timer = WaitTimer::start(args.resources.wait_timeout());
    let mut start = timer.limit(reserve(client, &args, &request, timer)).await?;
    if let Some(mut binding) = binding {
        binding.id = start.id.clone();
        start.cgroup = Some(binding.cgroup.clone());
        let bound = client.call(async |api| api.bind(binding).await).await.map_err(|error| {
            let kept = format!("{} keeps its resources until it is released", start.name);
            Failure { message: format!("{error}. {kept}"), ..error.into() }
        })?;
        bound.caveats.iter().for_each(say);
    }
    let mut variables = start.variables();
    variables.extend(start.cgroup.clone().map(|path| ("HOLDOVER_CGROUP", path)));
    let lines = variables.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
    print(output, &start, |_| lines.collect())
}

/// Waits for the grant and accepts it. If the agent is lost in between, it asks again.
async fn reserve(
    client: &Client,
    args: &AcquireArgs,
    request: &SubmitRequest,
    timer: WaitTimer,
) -> Result<Start> {
    connect(client, args.resources.wait).await?;
    let existing = args.cgroup_of.is_some() && args.resources.is_empty();
    let acquire = async |api: &mut Api| {
        let request = Some(SubmitRequest { wait_ms: timer.left().map(millis), ..request.clone() });
        api.acquire(AcquireRequest { request, existing }).await
    };
    let mut wait = GrantWait::new(client, timer);
    wait.hold_is_shared = true;
    loop {
        let start = wait.run(&acquire, || false).await?;
        args.resources.check_links(request)?;
        let accept = AcceptRequest { id: start.id.clone() };
        match client.call(async |api| api.accept(accept).await).await {
            Ok(_) => return Ok(start),
            Err(error) if error.is_unreachable() => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The request names the cgroup and not the pid, which could be reused before it arrives.
fn bind_request(pid: u32) -> Result<BindRequest> {
    let failed = |cause: &str| Failure::refused(format!("cannot bind to pid {pid}: {cause}"));
    let unreadable = |error: crate::linux::Error| {
        if is_gone(&error.source) {
            return failed("there is no such process; give one that is running");
        }
        failed(&error.to_string())
    };
    let membership = Membership::of(pid).map_err(unreadable)?;
    let path = membership.workload().map_err(|cause| failed(&cause.to_string()))?;
    let hierarchy = Hierarchy::discover().map_err(|cause| failed(&cause.to_string()))?;
    let cgroup = Cgroup::at(hierarchy, path.strip_prefix("/").unwrap_or(path).to_owned());
    let inode = cgroup.occupancy().map_err(unreadable)?.id.0;
    Ok(BindRequest { id: String::new(), cgroup: path.display().to_string(), inode })
}
