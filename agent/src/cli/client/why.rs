//! `why`: the answer, the holds in it, and what to do next, on one screen.

use holdover_api::v1::{Hold, Phase, Process, Stage, WhyResponse};

use super::screen::{Line, Screen, Style};
use super::{Client, print, render, write_out};
use crate::linux::accounts::user_name;
use crate::util::Output;
use crate::util::failure::Failure;
use crate::util::text::{count, label};
use crate::util::units::brief_ms;

/// The height of a screen that does not say.
const ROWS: usize = 24;

/// How much of each list to show.
#[derive(Clone, Copy)]
struct Most {
    holds: usize,
    /// Obstacles, processes or bystanders.
    each: usize,
}

pub async fn why(client: &Client, subject: &str, all: bool, output: Output) -> Result<(), Failure> {
    let (_, answer) = client.explain(subject, false).await?;
    if output == Output::Json {
        return print(output, &answer, |_| Vec::new());
    }
    let screen = Screen::of_stdout();
    // One row is for the prompt.
    let room = if all { usize::MAX } else { screen.height.unwrap_or(ROWS).saturating_sub(1) };
    let less =
        [(usize::MAX, usize::MAX), (8, 4), (4, 4), (3, 3), (3, 2), (2, 2), (2, 1), (1, 1), (0, 0)];
    let mut tries =
        less.into_iter().map(|(holds, each)| lines(&screen, &answer, Most { holds, each }));
    let fitting = tries.find(|lines| lines.len() <= room);
    write_out(
        screen
            .text(&fitting.unwrap_or_else(|| lines(&screen, &answer, Most { holds: 1, each: 1 })))
            .as_bytes(),
    )
}

fn lines(screen: &Screen, answer: &WhyResponse, most: Most) -> Vec<Line> {
    let mut left_out = 0;
    let mut some = |all: Vec<String>| {
        left_out += all.len().saturating_sub(most.each);
        all.into_iter().take(most.each)
    };
    let indented = |text: String| screen.wrap(Line::plain("  "), Style::Plain, &text);
    let mut lines = screen.wrap(Line::default(), Style::Title, &answer.summary);
    lines.extend(
        some(answer.obstacles.iter().map(|it| it.reason.clone()).collect()).flat_map(indented),
    );

    // After the subject, those that hold something say more than those that only wait.
    let mut holds: Vec<_> = answer.holds.iter().collect();
    holds.get_mut(1..).unwrap_or_default().sort_by_key(|hold| hold.phase() == Phase::Waiting);
    for hold in holds.iter().take(most.holds) {
        lines.push(Line::default());
        lines.extend(screen.wrap(Line::default(), render::style(hold), &title(hold)));
        let blocked = some(hold.obstacles.iter().map(|it| it.reason.clone()).collect());
        let processes = some(hold.blockers.iter().map(process).collect());
        let rows = facts(hold)
            .chain(blocked.map(|it| ("Blocked", it)))
            .chain(processes.map(|it| ("Process", it)));
        for (title, text) in rows {
            lines.extend(screen.wrap(
                Line::of(Style::Dim, format_args!("  {title:8} ")),
                Style::Plain,
                &text,
            ));
        }
    }
    let bystanders = answer.bystanders.iter().map(|it| {
        let whose = it.holder_name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        format!("Also, pid {} ({}){whose} has {}", it.pid, it.comm, it.has)
    });
    let mut notes: Vec<_> = some(bystanders.collect()).collect();
    let more = [(holds.len().saturating_sub(most.holds), "more hold"), (left_out, "more line")];
    let more: Vec<_> =
        more.into_iter().filter(|(n, _)| *n > 0).map(|(n, what)| count(n, what)).collect();
    notes.extend((!more.is_empty()).then(|| format!("--all shows {}", more.join(" and "))));
    lines.extend((!notes.is_empty()).then(Line::default));
    lines.extend(notes.iter().flat_map(|note| screen.wrap(Line::default(), Style::Plain, note)));

    lines.extend((!answer.next.is_empty()).then(Line::default));
    for step in &answer.next {
        lines.extend(screen.wrap(Line::of(Style::Title, "Next: "), Style::Plain, step));
    }
    lines
}

fn title(hold: &Hold) -> String {
    let whose = match &hold.pod {
        Some(pod) => format!("pod {}", pod.uid),
        None if hold.acquired => "acquired".to_owned(),
        None => format!("of {}", user_name(hold.uid)),
    };
    let place =
        hold.position.map(|place| format!(", number {place} in the queue")).unwrap_or_default();
    let (who, age) = (label(&hold.name, &hold.id), brief_ms(hold.phase_age_ms));
    format!("{who}, {whose}: {} for {age}{place}", render::state(hold))
}

fn facts(hold: &Hold) -> impl Iterator<Item = (&'static str, String)> {
    let has = match hold.phase() {
        Phase::Waiting => ("Wants", hold.request.clone()),
        _ => ("Has", render::resources(hold)),
    };
    let because =
        (hold.stage() != Stage::Unspecified).then(|| ("Because", hold.because().to_owned()));
    [Some(has), hold.cgroup.clone().map(|path| ("Cgroup", path)), because].into_iter().flatten()
}

fn process(process: &Process) -> String {
    let Process { pid, comm, state, tid, wchan, age_ms, tracer, freezer } = process;
    let thread = if tid == pid { String::new() } else { format!("thread {tid} in ") };
    let place = if wchan.is_empty() { String::new() } else { format!(" at {wchan}") };
    let traced = tracer.map(|pid| format!(", traced by pid {pid}")).unwrap_or_default();
    let frozen = freezer.as_ref().map(|dir| format!(", frozen by {dir}")).unwrap_or_default();
    format!(
        "pid {pid} ({comm}), {} old, {thread}state {state}{place}{traced}{frozen}",
        brief_ms(*age_ms)
    )
}
