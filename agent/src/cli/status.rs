//! `holdover status`.

use std::time::Duration;

use holdover_api::Client;
use holdover_api::render::{self, Line, Listing};
use holdover_api::v1::{JobsRequest, StatusRequest};

use super::stdout::{self, json, screen, write_out};
use super::{Output, Result, StatusArgs};
use crate::linux::accounts::user_name;
use crate::util::text::{count, say};

const REFRESH: Duration = Duration::from_secs(1);
/// How many finished jobs a terminal is shown.
const LATEST: usize = 20;

pub async fn run(client: &Client, args: StatusArgs, output: Output) -> Result {
    let StatusArgs { watch, user: uid, finished, all } = args;
    let folds = !all && screen().is_limited();
    if finished {
        return list_finished(client, uid, folds, output).await;
    }
    let ask = async || {
        client
            .call(async |api| api.status(StatusRequest { openers: false, members: true }).await)
            .await
    };
    let show = |lines: Vec<_>| write_out(if watch { frame(lines) } else { screen().text(&lines) });
    let error_lines = |text: String| screen().wrap(Line::default(), render::BAD, &text);
    let mut answer: Result<_, holdover_api::Error> = Ok(ask().await?);
    loop {
        match (answer, output) {
            (Ok(mut status), Output::Json) => {
                status.holds.retain(|hold| uid.is_none_or(|uid| hold.uid == uid));
                write_out(json(&status)? + "\n")?;
            }
            (Ok(status), Output::Text) => {
                show(render::status(&screen(), &status, Listing { uid, folds }, user_name))?
            }
            (Err(error), _) if !error.is_unreachable() => return Err(error.into()),
            (Err(error), Output::Json) => say(error),
            (Err(error), Output::Text) => show(error_lines(error.to_string()))?,
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        answer = ask().await;
    }
}

async fn list_finished(client: &Client, uid: Option<u32>, folds: bool, output: Output) -> Result {
    let answer = client.call(async |api| api.jobs(JobsRequest { job: None, uid }).await).await?;
    if output == Output::Json {
        return write_out(json(&answer)? + "\n");
    }
    let earlier = if folds { answer.jobs.len().saturating_sub(LATEST) } else { 0 };
    let mut lines = render::finished(&screen(), &answer.jobs[earlier..], user_name);
    lines.extend(
        (earlier > 0).then(|| {
            Line::of(render::DIM, format!("--all shows {}", count(earlier, "earlier job")))
        }),
    );
    write_out(screen().text(&lines))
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
