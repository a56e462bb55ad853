//! The commands that make one call: `events`, `delete`, `priority`, `cordon`, `release` and `abandon`.

use holdover_api::v1::{
    AbandonRequest, CordonRequest, DeleteManyRequest, EventsRequest, PrioritizeRequest,
    ReleaseRequest,
};
use holdover_api::{Api, Client, render};

use super::request::canonical;
use super::waiting::report_drain;
use super::{DeleteArgs, Failure, Output, PriorityArgs, Result, print};
use crate::util::text::{count, label, say};
use crate::util::units::millis;

const STILL_HOLDS: &str = "and keeps what it holds until it is gone";

pub async fn events(client: &Client, follow: bool, all: bool, output: Output) -> Result {
    let request = EventsRequest { follow, all, only_new: false };
    let mut events = client.call(async |api| api.events(request).await).await?;
    while let Some(event) = events.message().await.map_err(|status| client.error(&status))? {
        print(output, &event, |event| vec![render::event(event)])?;
    }
    if follow { Err(client.disconnected().into()) } else { Ok(()) }
}

pub async fn delete(client: &Client, args: DeleteArgs, output: Output) -> Result {
    let DeleteArgs { selection, grace, force } = args;
    let request =
        DeleteManyRequest { selection: Some(selection.into()), grace_ms: grace.map(millis), force };
    let mut connection = None;
    let delete = async |api: &mut Api| connection.insert(api.clone()).delete_many(request).await;
    let answer = client.call(delete).await?;
    for deleted in &answer.deleted {
        let job = label(&deleted.name, &deleted.id);
        if force {
            print(output, deleted, |_| vec![format!("{job} is deleted, {STILL_HOLDS}")])?;
            continue;
        }
        tokio::select! {
            _ = client.wait_finished(connection.clone(), &deleted.id) => {}
            never = report_drain(client, &deleted.id) => match never {},
        }
        print(output, deleted, |_| vec![format!("{job} is deleted and gone")])?;
    }
    if !answer.errors.is_empty() {
        return Err(Failure::refused(answer.errors.join(". ")));
    }
    if answer.deleted.is_empty() {
        say("no job matches, so none is deleted");
    }
    Ok(())
}

pub async fn priority(
    client: &Client,
    PriorityArgs { to, selection }: PriorityArgs,
    output: Output,
) -> Result {
    let request = PrioritizeRequest { selection: Some(selection.into()), to: Some(to) };
    let moved = client.call(async |api| api.prioritize(request).await).await?;
    print(output, &moved, |moved| {
        vec![format!(
            "the priority of {} is now {}",
            count(moved.ids.len(), "waiting job"),
            moved.priority
        )]
    })
}

/// Without a reason, it puts them back in service.
pub async fn cordon(
    client: &Client,
    resources: Vec<String>,
    reason: Option<String>,
    output: Output,
) -> Result {
    let resolve = |word: String| {
        if word.starts_with(['/', '.']) { canonical(word.as_ref()).unwrap_or(word) } else { word }
    };
    let request = CordonRequest { resources: resources.into_iter().map(resolve).collect(), reason };
    let answer = client.call(async |api| api.cordon(request).await).await?;
    print(output, &answer, |answer| match &answer.cordons[..] {
        [] => vec!["nothing is cordoned".to_owned()],
        all => {
            all.iter().map(|one| format!("{} is cordoned: {}", one.resource, one.reason)).collect()
        }
    })
}

pub async fn release(client: &Client, hold: String, output: Output) -> Result {
    let released = client.call(async |api| api.release(ReleaseRequest { hold }).await).await?;
    print(output, &released, |released| match &released.id {
        Some(id) => vec![format!("{} is given up, {STILL_HOLDS}", label(&released.name, id))],
        None => vec![format!("nothing is acquired as {}", released.name)],
    })
}

pub async fn abandon(client: &Client, id: String, reason: String, output: Output) -> Result {
    let operator = std::env::var("SUDO_USER").unwrap_or_default();
    let request = AbandonRequest { id, reason, operator };
    let abandoned = client.call(async |api| api.abandon(request).await).await?;
    let hold = label(&abandoned.name, &abandoned.id);
    let freed = if abandoned.freed.is_empty() { "anything" } else { &abandoned.freed };
    let line = format!("{hold} is abandoned by {}, and no longer holds {freed}", abandoned.by);
    print(output, &abandoned, |_| vec![line])
}
