//! `acquire` and `release`.

use std::time::Duration;

use holdover_api::v1::{
    AcceptRequest, AcquireRequest, BindRequest, ReleaseRequest, Start, SubmitRequest,
};

use super::{Api, Client, Turn, print};
use crate::cli::AcquireArgs;
use crate::linux::cgroups::Cgroup;
use crate::linux::hierarchy::Hierarchy;
use crate::linux::is_gone;
use crate::linux::process::Membership;
use crate::util::Output;
use crate::util::failure::{Exit, Failure};
use crate::util::text::{label, quoted, say};
use crate::util::units::millis;

pub async fn acquire(client: &Client, args: AcquireArgs, output: Output) -> Result<(), Failure> {
    let name = Some(args.name.to_string());
    let request = SubmitRequest { name, grace_ms: args.grace.map(millis), ..args.wants.request()? };
    // Now, because the pid may be another's by the end of the wait.
    let cgroup = args.cgroup_of.map(cgroup_of).transpose()?;
    let existing = cgroup.is_some() && args.wants.is_nothing();
    let ask = async |api: &mut Api, left: Option<Duration>| {
        let request = Some(SubmitRequest { wait_ms: left.map(millis), ..request.clone() });
        api.acquire(AcquireRequest { request, existing }).await
    };
    let mut turn = Turn::new(client, args.wants.wait_timeout()).shared();
    let limit = turn.limit();
    // An agent that goes away is waited for, and one that was never there only with `--wait`.
    let wait = async {
        client.connect_within(args.wants.wait.unwrap_or_default()).await?;
        loop {
            let start = turn.wait(&ask, || false).await?;
            args.wants.confirm(&request)?;
            let accept =
                async |api: &mut Api| api.accept(AcceptRequest { id: start.id.clone() }).await;
            match client.ask(accept).await {
                Err(lost) if lost.exit == Exit::Unreachable => {}
                accepted => return accepted.map(|_| start),
            }
        }
    };
    let mut start = limit.on(wait).await?;
    if let Some(cgroup) = cgroup {
        start.cgroup = Some(cgroup.cgroup.clone());
        let request = BindRequest { id: start.id.clone(), ..cgroup };
        let bound =
            client.ask(async |api| api.bind(request).await).await.map_err(|failure| Failure {
                message: format!(
                    "{}. {} keeps its resources until it is released",
                    failure.message, start.name
                ),
                ..failure
            })?;
        bound.caveats.iter().for_each(say);
    }
    print(output, &start, |start: &Start| {
        let cgroup = start.cgroup.clone().map(|path| ("HOLDOVER_CGROUP", path));
        let all = start.variables().into_iter().chain(cgroup);
        all.map(|(name, value)| format!("{name}={}", quoted(&value))).collect()
    })
}

/// The request has the cgroup and not the pid, which could be anybody's when it arrives.
fn cgroup_of(pid: u32) -> Result<BindRequest, Failure> {
    let failed = |cause: &str| Failure::refused(format!("cannot bind to pid {pid}: {cause}"));
    let unread = |error: crate::linux::Error| match is_gone(&error.source) {
        true => failed("there is no such process; give one that is running"),
        false => failed(&error.to_string()),
    };
    let membership = Membership::of(pid).map_err(unread)?;
    let path = membership.workload().map_err(failed)?;
    let hierarchy = Hierarchy::discover().map_err(|cause| failed(&cause))?;
    let cgroup = Cgroup::at(hierarchy, path.strip_prefix("/").unwrap_or(path).to_owned());
    let inode = cgroup.occupancy().map_err(unread)?.id.0;
    Ok(BindRequest { id: String::new(), cgroup: path.display().to_string(), inode })
}

pub async fn release(client: &Client, hold: String, output: Output) -> Result<(), Failure> {
    let released = client.ask(async |api| api.release(ReleaseRequest { hold }).await).await?;
    print(output, &released, |it| match &it.id {
        Some(id) => vec![format!(
            "{} is given up, and keeps what it holds until it is gone",
            label(&it.name, id)
        )],
        None => vec![format!("nothing is acquired as {}", it.name)],
    })
}
