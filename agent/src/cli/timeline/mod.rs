//! `holdover timeline`: one web page, which needs nothing else.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::path::PathBuf;
use std::time::Duration;

use holdover_api::v1::{TimelineRequest, TimelineResponse};
use serde::Serialize;

use crate::cli::client::{Client, write_out};
use crate::linux::accounts::user_name;
use crate::util::Output;
use crate::util::failure::Failure;
use crate::util::text::{printable_json, reason};
use crate::util::units::millis;

#[derive(Serialize)]
struct Data {
    #[serde(flatten)]
    timeline: TimelineResponse,
    users: BTreeMap<u32, String>,
}

pub async fn run(
    client: &Client,
    since: Option<Duration>,
    file: Option<PathBuf>,
    output: Output,
) -> Result<(), Failure> {
    if file.is_none() && output == Output::Text && stdout().is_terminal() {
        return Err(Failure::refused(
            "the timeline is a web page; add > timeline.html, and open that in a browser",
        ));
    }
    let data = data(client, since).await?;
    let text = if output == Output::Json { data + "\n" } else { page(&data) };
    let Some(path) = file else { return write_out(text.as_bytes()) };
    std::fs::write(&path, text).map_err(|it| {
        Failure::refused(format!("cannot write {}: {}; check --file", path.display(), reason(&it)))
    })
}

/// As JSON.
pub async fn data(client: &Client, since: Option<Duration>) -> Result<String, Failure> {
    let request = TimelineRequest { since_ms: since.map(millis) };
    let timeline = client.ask(async |api| api.timeline(request).await).await?;
    let users = timeline.spans.iter().map(|span| (span.uid, user_name(span.uid))).collect();
    Ok(printable_json(&serde_json::to_string(&Data { timeline, users }).map_err(Failure::refused)?))
}

pub fn page(data: &str) -> String {
    // Nothing in the data can then end its element. It goes in last, so that it is no placeholder either.
    let data = data.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
    include_str!("page.html")
        .replacen("/*STYLE*/", include_str!("page.css"), 1)
        .replacen("/*SCRIPT*/", include_str!("page.js"), 1)
        .replacen("/*DATA*/", &data, 1)
}
