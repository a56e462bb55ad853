//! `holdover status`.

use std::time::Duration;

use holdover_api::Client;
use holdover_api::render::{self, Line};

use super::stdout::{self, json, screen, write_out};
use super::{Output, Result};
use crate::linux::accounts::user_name;
use crate::util::text::{count, say};

const REFRESH: Duration = Duration::from_secs(1);

pub async fn run(client: &Client, watch: bool, output: Output) -> Result {
    let show = |lines: Vec<_>| write_out(if watch { frame(lines) } else { screen().text(&lines) });
    let error_lines = |text: String| screen().wrap(Line::default(), render::BAD, &text);
    let mut answer: Result<_, holdover_api::Error> = Ok(client.status().await?);
    loop {
        match (answer, output) {
            (Ok(status), Output::Json) => write_out(json(&status)? + "\n")?,
            (Ok(status), Output::Text) => show(render::status(&screen(), &status, user_name))?,
            (Err(error), _) if !error.is_unreachable() => return Err(error.into()),
            (Err(error), Output::Json) => say(error),
            (Err(error), Output::Text) => show(error_lines(error.to_string()))?,
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        answer = client.status().await;
    }
}

/// Draws over the last frame. It sets no terminal mode, so nothing needs restoring on exit.
fn frame(mut lines: Vec<Line>) -> String {
    if !stdout::takes_escapes() {
        return screen().text(&lines) + "\n";
    }
    let room = stdout::height().map_or(usize::MAX, |rows| rows.saturating_sub(1).max(2));
    if lines.len() > room {
        let more = count(lines.split_off(room - 1).len(), "more line");
        lines.push(Line::of(render::DIM, more));
    }
    format!("\x1b[H\x1b[K{}\x1b[J", screen().text(&lines).replace('\n', "\n\x1b[K"))
}
