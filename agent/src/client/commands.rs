//! `status`, `why`, `events` and `delete`.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::{Client, full_path, render};
use crate::api::v1::why_request::Subject;
use crate::api::v1::{DeleteRequest, EventsRequest, WhyRequest};
use crate::cli::{DeleteArgs, Output};
use crate::failure::{Exit, Failure};
use crate::text::{printable, printable_json, reason};
use crate::units::millis;
use crate::words::label;

pub async fn status(client: &Client, output: Output) -> Result<(), Failure> {
    print(output, &client.status().await?, render::status)
}

pub async fn why(client: &Client, subject: String, output: Output) -> Result<(), Failure> {
    let ask = async |subject| {
        client
            .ask(async |api| api.why(WhyRequest { subject: Some(subject), quick: false }).await)
            .await
    };
    // A job's name can have a slash too, and comes first.
    let answer = match ask(Subject::Word(subject.clone())).await {
        Err(unknown)
            if unknown.exit == Exit::Refused
                && (subject.contains('/') || Path::new(&subject).exists()) =>
        {
            ask(Subject::Path(full_path(Path::new(&subject))?)).await
        }
        answer => answer,
    };
    print(output, &answer?, render::why)
}

pub async fn events(client: &Client, follow: bool, output: Output) -> Result<(), Failure> {
    let mut events = client.ask(async |api| api.events(EventsRequest { follow }).await).await?;
    while let Some(event) = events.message().await.map_err(|status| client.failure(&status))? {
        print(output, &event, |event| vec![format!("{} {event}", event.time)])?;
    }
    if follow { Err(client.lost()) } else { Ok(()) }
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
    match io::stdout().write_all(text.as_bytes()) {
        // Whoever read it has had enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => written
            .map_err(|it| Failure::refused(format!("cannot write the output: {}", reason(&it)))),
    }
}
