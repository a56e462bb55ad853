//! `events`, `delete` and `abandon`, and how every command prints.

use std::io::{self, Write};

use holdover_api::v1::{AbandonRequest, DeleteRequest, EventsRequest};
use serde::Serialize;

use super::Client;
use crate::cli::DeleteArgs;
use crate::util::Output;
use crate::util::failure::Failure;
use crate::util::text::{label, printable, printable_json, reason};
use crate::util::units::millis;

pub async fn events(
    client: &Client,
    follow: bool,
    all: bool,
    output: Output,
) -> Result<(), Failure> {
    let request = EventsRequest { follow, all, only_new: false };
    let mut events = client.ask(async |api| api.events(request).await).await?;
    while let Some(event) = events.message().await.map_err(|status| client.failure(&status))? {
        print(output, &event, |event| vec![format!("{} {event}", event.time)])?;
    }
    if follow { Err(client.lost()) } else { Ok(()) }
}

pub async fn abandon(
    client: &Client,
    id: String,
    reason: String,
    output: Output,
) -> Result<(), Failure> {
    let request =
        AbandonRequest { id, reason, operator: std::env::var("SUDO_USER").unwrap_or_default() };
    let done = client.ask(async |api| api.abandon(request).await).await?;
    print(output, &done, |it| {
        let freed = if it.freed.is_empty() { "anything" } else { &it.freed };
        vec![format!(
            "{} is abandoned by {}, and no longer holds {freed}",
            label(&it.name, &it.id),
            it.by
        )]
    })
}

pub async fn delete(client: &Client, args: DeleteArgs, output: Output) -> Result<(), Failure> {
    let request =
        DeleteRequest { job: args.name, grace_ms: args.grace.map(millis), force: args.force };
    let (deleted, api) = {
        let mut kept = None;
        let delete = async |api: &mut super::Api| kept.insert(api.clone()).delete(request).await;
        (client.ask(delete).await?, kept)
    };
    let outcome = if args.force {
        "is deleted, and keeps what it holds until it is gone"
    } else {
        tokio::select! {
            _ = client.finished(api, &deleted.id) => "is deleted and gone",
            never = client.narrate_drain(&deleted.id) => never,
        }
    };
    print(output, &deleted, |it| vec![format!("{} {outcome}", label(&it.name, &it.id))])
}

/// Prints one line of JSON, or lines of text.
pub fn print<T: Serialize>(
    output: Output,
    value: &T,
    lines: impl FnOnce(&T) -> Vec<String>,
) -> Result<(), Failure> {
    let text: String = match output {
        Output::Json => {
            printable_json(&serde_json::to_string(value).map_err(Failure::refused)?) + "\n"
        }
        Output::Text => lines(value).iter().map(|line| printable(line) + "\n").collect(),
    };
    write_out(text.as_bytes())
}

/// Writes what is already fit for a terminal.
pub fn write_out(bytes: &[u8]) -> Result<(), Failure> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        // Whoever read it has had enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => written
            .map_err(|it| Failure::refused(format!("cannot write the output: {}", reason(&it)))),
    }
}
