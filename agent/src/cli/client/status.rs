//! `status`: the node, its CPUs, devices and volumes, its holds, and its queue.

use std::time::Duration;

use holdover_api::Named;
use holdover_api::v1::{Hold, Kubernetes, Phase, StatusResponse};
use resource_manager::Memory;

use super::cpu_map::{self, Keys};
use super::screen::{Column, Line, Screen, Style, is_capable};
use super::{Client, print, render, write_out};
use crate::util::failure::{Exit, Failure};
use crate::util::text::{count, label, list};
use crate::util::units::brief_ms;
use crate::util::{Output, text};

const REFRESH: Duration = Duration::from_secs(1);

pub async fn status(client: &Client, watch: bool, output: Output) -> Result<(), Failure> {
    let mut status = Ok(client.status().await?);
    loop {
        // Anew each time: the window can change.
        let screen = Screen::of_stdout();
        let lines = match (&status, output) {
            (Ok(status), Output::Json) => print(output, status, |_| Vec::new()).map(|()| None)?,
            (Err(lost), Output::Json) => (Failure::report(lost), None).1,
            (Ok(status), Output::Text) => Some(lines(&screen, status)),
            (Err(lost), Output::Text) => {
                Some(screen.wrap(Line::default(), Style::Bad, &lost.message))
            }
        };
        let show = |lines| if watch { frame(&screen, lines) } else { screen.text(&lines) };
        write_out(lines.map(show).unwrap_or_default().as_bytes())?;
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        status = match client.status().await {
            Err(failure) if failure.exit != Exit::Unreachable => return Err(failure),
            answer => answer,
        };
    }
}

/// Draws over the last frame. It changes no mode of the terminal, so any end leaves that as it was.
fn frame(screen: &Screen, mut lines: Vec<Line>) -> String {
    if !is_capable() {
        return screen.text(&lines) + "\n";
    }
    let room = screen.height.map_or(usize::MAX, |rows| rows.saturating_sub(1).max(2));
    if lines.len() > room {
        let more = count(lines.split_off(room - 1).len(), "more line");
        lines.push(Line::of(Style::Dim, more));
    }
    format!("\x1b[H\x1b[K{}\x1b[J", screen.text(&lines).replace('\n', "\n\x1b[K"))
}

fn lines(screen: &Screen, status: &StatusResponse) -> Vec<Line> {
    let keys = Keys::of(&status.holds);
    let (queue, held): (Vec<_>, _) =
        status.holds.iter().partition(|it| it.phase() == Phase::Waiting);
    let none = status.holds.is_empty().then(|| vec![Line::plain("No jobs.")]);
    let parts = [
        head(screen, status, &keys),
        devices(screen, status),
        volumes(screen, &status.holds),
        holds(screen, &held, ("", "RESOURCES"), |hold| keys.of_hold(hold)),
        holds(screen, &queue, ("QUEUE", "WANTS"), |hold| Line::plain(list(hold.position))),
        none.unwrap_or_default(),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(&Line::default())
}

fn head(screen: &Screen, status: &StatusResponse, keys: &Keys) -> Vec<Line> {
    let (cpus, evidence) =
        (status.cpus.clone().unwrap_or_default(), status.evidence.unwrap_or_default());
    let margin = if status.kubernetes.is_some() { "Kubernetes" } else { "Evidence" }.len();
    let lead = |title: &str| Line::of(Style::Title, format_args!("{title:margin$}  "));
    let some = |text: &str| if text.is_empty() { "none".to_owned() } else { text.to_owned() };
    let mut rows = vec![
        ("Node", format!("{}, holdover {}", some(&status.node), status.version)),
        (
            "Evidence",
            format!("tasks {}, files {}", evidence.tasks().word(), evidence.files().word()),
        ),
    ];
    rows.extend(status.kubernetes.iter().flat_map(kubernetes));
    rows.extend(status.caveats.iter().map(|caveat| ("Caveat", caveat.clone())));
    rows.extend(status.openers.iter().map(|opener| ("Open", opener.to_string())));
    if let (Some(held), Some(pool)) = (&status.memory_held, &status.memory_pool) {
        let pool = Memory::from(pool);
        let share = |(pages, bytes)| {
            format!("{} of {}", text::size(bytes), text::memory(pages, pool.of(pages)))
        };
        rows.push(("Held", list(Memory::from(held).iter().map(share))));
    }
    rows.push(("Policy", status.policy.clone()));
    rows.push((
        "CPUs",
        format!(
            "pool {}, free {}, shared {}",
            some(&cpus.pool),
            some(&cpus.free),
            some(&cpus.shared)
        ),
    ));
    let row = |(title, text): (&str, String)| {
        screen.wrap(
            lead(title),
            if title == "Caveat" { Style::Draining } else { Style::Plain },
            &text,
        )
    };
    let rows = rows.into_iter().filter(|(_, text)| !text.is_empty()).flat_map(row);
    rows.chain(cpu_map::lines(screen, &cpus, &status.holds, keys, lead)).collect()
}

fn kubernetes(status: &Kubernetes) -> [(&'static str, String); 4] {
    let gate = match (status.gate_connected, status.fails_closed) {
        (false, _) => "down".to_owned(),
        (true, closed) => format!(
            "connected to {}; fails {}",
            status.runtime,
            if closed { "closed" } else { "open" }
        ),
    };
    let gaps =
        status.unguarded.iter().filter(|(_, n)| **n > 0).map(|(reason, n)| format!("{n} {reason}"));
    [
        ("Kubernetes", format!("{} mode on the node {}", status.mode, status.node)),
        ("Gate", gate),
        ("Overlaps", format!("{} stopped, {} seen", status.overlaps_stopped, status.overlaps_seen)),
        ("Unguarded", list(gaps)),
    ]
}

fn columns<const N: usize>(all: [(&'static str, Option<usize>, u8); N]) -> [Column; N] {
    all.map(|(title, least, spare)| Column { title, least, spare })
}

fn state(hold: &Hold) -> Line {
    Line::of(render::style(hold), render::state(hold))
}

/// The state and the name of a resource's holder.
fn holder(hold: Option<&Hold>) -> [Line; 2] {
    hold.map_or([Line::plain("not held"), Line::default()], |it| {
        [state(it), Line::plain(label(&it.name, &it.id))]
    })
}

/// Each member of a class, and then each other device that is held.
fn devices(screen: &Screen, status: &StatusResponse) -> Vec<Line> {
    let held =
        || status.holds.iter().flat_map(|hold| hold.devices.iter().map(move |path| (path, hold)));
    let row =
        |cells: [&str; 3], hold| cells.map(Line::plain).into_iter().chain(holder(hold)).collect();
    let mut rows: Vec<Vec<_>> = Vec::new();
    for class in &status.classes {
        rows.extend(
            class
                .devices
                .is_empty()
                .then(|| ["none", &class.name, "", "", ""].map(Line::plain).to_vec()),
        );
        for (at, (path, id)) in class.devices.iter().zip(&class.ids).enumerate() {
            let hold = status.holds.iter().find(|hold| Some(&hold.id) == class.holders.get(at));
            rows.push(row([path, &class.name, if id == path { "" } else { id }], hold));
        }
    }
    let is_member = |path| status.classes.iter().any(|class| class.devices.contains(path));
    rows.extend(
        held()
            .filter(|(path, _)| !is_member(path))
            .map(|(path, hold)| row([path, "", ""], Some(hold))),
    );
    let titles = [
        ("DEVICE", Some(16), 0),
        ("CLASS", Some(5), 1),
        ("ID", Some(12), 2),
        ("STATE", None, 0),
        ("HOLDER", Some(8), 0),
    ];
    table(screen, &columns(titles), rows)
}

fn volumes(screen: &Screen, holds: &[Hold]) -> Vec<Line> {
    let row = |path, hold| [Line::plain(path)].into_iter().chain(holder(Some(hold))).collect();
    let rows = holds.iter().flat_map(|hold| hold.volumes.iter().map(move |path| row(path, hold)));
    table(
        screen,
        &columns([("VOLUME", Some(16), 0), ("STATE", None, 0), ("HOLDER", Some(8), 0)]),
        rows.collect(),
    )
}

/// Each hold, with its reasons beneath it. `titles` are of the first column, which `mark` fills, and of its resources.
fn holds(
    screen: &Screen,
    holds: &[&Hold],
    titles: (&'static str, &'static str),
    mark: impl Fn(&Hold) -> Line,
) -> Vec<Line> {
    let row = |hold: &&Hold| {
        let waits = hold.phase() == Phase::Waiting;
        let ended = if hold.acquired { "given up" } else { "deleted" };
        vec![
            mark(hold),
            Line::plain(&hold.id),
            Line::plain(if hold.forgotten {
                format!("{} ({ended})", hold.name)
            } else {
                hold.name.clone()
            }),
            Line::plain(render::owner(hold)),
            if waits { Line::default() } else { state(hold) },
            Line::plain(brief_ms(hold.phase_age_ms)),
            Line::plain(if waits { hold.request.clone() } else { render::resources(hold) }),
            Line::plain(render::command(hold)),
        ]
    };
    let all = columns([
        (titles.0, None, 0),
        ("ID", None, 5),
        ("NAME", Some(12), 0),
        ("USER", Some(8), 3),
        ("PHASE", None, 0),
        ("FOR", None, 1),
        (titles.1, Some(12), 2),
        ("COMMAND", Some(10), 4),
    ]);
    let mut rows = table(screen, &all, holds.iter().map(row).collect()).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (row, hold) in rows.zip(holds) {
        lines.push(row);
        let reasons = Some(render::reasons(hold)).filter(|it| !it.is_empty());
        lines.extend(
            reasons.iter().flat_map(|it| screen.wrap(Line::plain("    "), render::style(hold), it)),
        );
    }
    lines
}

fn table(screen: &Screen, columns: &[Column], rows: Vec<Vec<Line>>) -> Vec<Line> {
    if rows.is_empty() { Vec::new() } else { screen.table(columns, rows) }
}
