//! `holdover timeline`: a self-contained web page.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::path::PathBuf;
use std::time::Duration;

use holdover_api::Client;
use holdover_api::v1::{TimelineRequest, TimelineResponse};
use serde::Serialize;

use super::stdout::{json, write_out};
use super::{Failure, Output, Result};
use crate::linux::accounts::user_name;
use crate::util::text::reason;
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
) -> Result {
    if file.is_none() && output == Output::Text && stdout().is_terminal() {
        return Err(Failure::refused(
            "the timeline is a web page; add > timeline.html, and open that in a browser",
        ));
    }
    let data = data(client, since).await?;
    let text = if output == Output::Json { data + "\n" } else { page(&data) };
    let Some(path) = file else { return write_out(text) };
    std::fs::write(&path, text).map_err(|error| {
        Failure::refused(format!(
            "cannot write {}: {}; check --file",
            path.display(),
            reason(&error)
        ))
    })
}

pub async fn data(client: &Client, since: Option<Duration>) -> Result<String> {
    let request = TimelineRequest { since_ms: since.map(millis) };
    let timeline = client.call(async |api| api.timeline(request).await).await?;
    let users = timeline.spans.iter().map(|span| (span.uid, user_name(span.uid))).collect();
    Ok(json(&Data { timeline, users })?)
}

pub fn page(data: &str) -> String {
    // Escaped, the data cannot close its element. It is inserted last, so it cannot act as a placeholder.
    let data = data.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
    include_str!("page.html")
        .replacen("/*STYLE*/", include_str!("page.css"), 1)
        .replacen("/*SCRIPT*/", include_str!("page.js"), 1)
        .replacen("/*DATA*/", &data, 1)
}
