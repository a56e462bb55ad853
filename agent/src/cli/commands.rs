//! The commands that make one call: `events`, `delete`, `release` and `abandon`.

use holdover_api::v1::{AbandonRequest, DeleteRequest, EventsRequest, ReleaseRequest};
use holdover_api::{Api, Client, render};

use super::waiting::report_drain;
use super::{DeleteArgs, Output, Result, print};
use crate::util::text::label;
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
    let DeleteArgs { name, grace, force } = args;
    let request = DeleteRequest { job: name, grace_ms: grace.map(millis), force };
    let mut connection = None;
    let delete = async |api: &mut Api| connection.insert(api.clone()).delete(request).await;
    let deleted = client.call(delete).await?;
    let job = label(&deleted.name, &deleted.id);
    if force {
        return print(output, &deleted, |_| vec![format!("{job} is deleted, {STILL_HOLDS}")]);
    }
    tokio::select! {
        _ = client.wait_finished(connection, &deleted.id) => {}
        never = report_drain(client, &deleted.id) => match never {},
    }
    print(output, &deleted, |_| vec![format!("{job} is deleted and gone")])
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
