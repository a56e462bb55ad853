//! The plugin's answers as text.

use std::collections::BTreeMap;

use holdover_api::render::{BAD, Column, DIM, DRAINING, Line, PLAIN, Screen, TITLE};
use k8s_openapi::jiff::Timestamp;

use super::abandon::Abandoned;
use super::fleet::{Fleet, Gate, OnNode};
use super::report::Summary;
use super::why::Answer;
use crate::kubernetes::apiserver::report::Totals;
use crate::util::text::{count, list};
use crate::util::units::brief_ms;

/// The text leaves the rest to `-o json`.
const MAX_INCIDENTS: usize = 20;
const MAX_NODES_NAMED: usize = 20;

pub fn status(screen: &Screen, fleet: &Fleet) -> Vec<Line> {
    let mut modes = BTreeMap::<_, usize>::new();
    for node in fleet.nodes.iter().filter(|node| node.gate == Gate::Up && !node.mode.is_empty()) {
        *modes.entry(&node.mode).or_default() += 1;
    }
    let modes = modes.into_iter().map(|(mode, nodes)| format!("{nodes} in {mode} mode"));
    let waiting = count(fleet.waiters.len(), "waiting pod");
    let summary = match fleet.nodes.len() {
        0 => waiting,
        nodes => list(
            [count(nodes, "node")]
                .into_iter()
                .chain(modes)
                .chain([count(fleet.holdovers.len(), "holdover"), waiting]),
        ),
    };
    sections([
        screen.wrap(Line::default(), TITLE, &summary),
        gates(screen, fleet),
        holdovers(screen, fleet),
        waiters(screen, fleet),
        notes(screen, &fleet.notes),
    ])
}

pub fn why(screen: &Screen, answer: &Answer) -> Vec<Line> {
    let Answer { summary, fleet, writers, next, .. } = answer;
    let rows = writers.iter().map(|it| [&it.pod, &it.node, &it.state].map(Line::plain).to_vec());
    let blocked = fleet.holdovers.iter().flat_map(|OnNode { it, .. }| {
        it.processes
            .iter()
            .map(|process| format!("{} is in uninterruptible sleep: {process}", pod(&it.pod)))
    });
    sections([
        screen.wrap(Line::default(), TITLE, summary),
        waiters(screen, fleet),
        holdovers(screen, fleet),
        table(screen, &[("WRITER", 0), ("NODE", 0), ("STATE", 0)], rows),
        gates(screen, fleet),
        blocked
            .chain(next.clone())
            .flat_map(|text| screen.wrap(Line::default(), PLAIN, &text))
            .collect(),
        notes(screen, &fleet.notes),
    ])
}

pub fn abandoned(
    screen: &Screen,
    Abandoned { holdover, record, confirmed }: &Abandoned,
) -> Vec<Line> {
    let OnNode { node, it } = holdover;
    let outcome = match confirmed {
        true => format!(", and no longer holds {}", it.holds),
        false => format!(
            ". Pods on other nodes no longer wait for it. The agent on {node} has not answered"
        ),
    };
    screen.wrap(
        Line::default(),
        PLAIN,
        &format!("{} on {node} is abandoned by {}{outcome}", it.pod, record.by),
    )
}

pub fn report(screen: &Screen, summary: &Summary) -> Vec<Line> {
    let Totals { overlaps, overlap_ms, waits, wait_ms } = summary.totals;
    let pods = |n: u64| count(usize::try_from(n).unwrap_or(usize::MAX), "pod");
    let seen = match overlaps {
        0 => "No pod went ahead on what another still had.".to_owned(),
        _ => format!(
            "{} went ahead on what another still had. Guarding would have stopped that, unless they are exempt, and delayed them by {} in all.",
            pods(overlaps),
            brief_ms(overlap_ms)
        ),
    };
    let stopped = (waits > 0)
        .then(|| format!("Guarding made {} wait, for {} in all.", pods(waits), brief_ms(wait_ms)));
    let mut head = vec![Line::of(
        TITLE,
        format!(
            "The cluster's {}, not counting deleted ones, over the last {}",
            count(summary.nodes, "node"),
            age(summary.since)
        ),
    )];
    head.extend(
        [seen]
            .into_iter()
            .chain(stopped)
            .flat_map(|text| screen.wrap(Line::default(), PLAIN, &text)),
    );
    let rows = summary.incidents.iter().take(MAX_INCIDENTS).map(|OnNode { node, it }| {
        let what = if it.stopped { Line::plain("waited") } else { Line::of(BAD, "overlapped") };
        let holders = list(it.holders.iter().map(|holder| pod(holder)))
            + if it.across_nodes { " (other node)" } else { "" };
        let rest = [
            brief_ms(it.millis()),
            holders,
            it.resources.clone(),
            node.clone(),
            age(Some(it.began)),
        ];
        [Line::plain(pod(&it.pod)), what].into_iter().chain(rest.map(Line::plain)).collect()
    });
    let columns = [
        ("POD", 0),
        ("WHAT", 0),
        ("FOR", 0),
        ("HOLDER", 0),
        ("RESOURCES", 1),
        ("NODE", 2),
        ("AGO", 3),
    ];
    let more = summary.incidents.len().saturating_sub(MAX_INCIDENTS);
    let more = (more > 0).then(|| format!("{more} shorter ones are in -o json"));
    sections([
        head,
        table(screen, &columns, rows),
        notes(screen, &Vec::from_iter(more.into_iter().chain(summary.notes.clone()))),
    ])
}

fn gates(screen: &Screen, fleet: &Fleet) -> Vec<Line> {
    let line = |(gate, style, title)| {
        let names: Vec<_> = fleet
            .nodes
            .iter()
            .filter(|node| node.gate == gate)
            .map(|node| node.name.clone())
            .collect();
        let more = (names.len() > MAX_NODES_NAMED)
            .then(|| format!("and {} more", names.len() - MAX_NODES_NAMED));
        let text = list(names.into_iter().take(MAX_NODES_NAMED).chain(more));
        if text.is_empty() { Vec::new() } else { screen.wrap(Line::of(style, title), PLAIN, &text) }
    };
    [(Gate::Down, BAD, "Gate down: "), (Gate::NoAgent, DIM, "No agent: ")]
        .into_iter()
        .flat_map(line)
        .collect()
}

fn holdovers(screen: &Screen, fleet: &Fleet) -> Vec<Line> {
    let rows = fleet.holdovers.iter().map(|OnNode { node, it }| {
        let style =
            if matches!(&*it.stage, "terminating" | "killed" | "vacated") { DRAINING } else { BAD };
        let plain = [pod(&it.pod), node, &age(it.since), &it.holds, &it.id].map(Line::plain);
        let [name, node, age, holds, id] = plain;
        vec![name, node, Line::of(style, &it.stage), age, holds, id]
    });
    table(
        screen,
        &[("HOLDOVER", 0), ("NODE", 0), ("STAGE", 0), ("AGE", 1), ("HOLDS", 0), ("ID", 2)],
        rows,
    )
}

/// A reason is a sentence or two, which no column would hold.
fn waiters(screen: &Screen, fleet: &Fleet) -> Vec<Line> {
    let lines = fleet.waiters.iter().flat_map(|OnNode { node, it }| {
        let time = it.since.map_or("waits".to_owned(), |_| format!("has waited {}", age(it.since)));
        let reason =
            (!it.reason.is_empty()).then(|| screen.wrap(Line::plain("  "), PLAIN, &it.reason));
        [Line::plain(format!("{} on {node} {time}", pod(&it.pod)))]
            .into_iter()
            .chain(reason.into_iter().flatten())
    });
    lines.collect()
}

fn notes(screen: &Screen, notes: &[String]) -> Vec<Line> {
    notes.iter().flat_map(|note| screen.wrap(Line::of(DIM, "Note: "), DIM, note)).collect()
}

/// Each column has its title, and how soon it is dropped from a narrow screen.
fn table(
    screen: &Screen,
    columns: &[(&'static str, u8)],
    rows: impl Iterator<Item = Vec<Line>>,
) -> Vec<Line> {
    let column = |&(title, drop_order)| Column {
        title,
        min_width: (title != "ID").then_some(16),
        drop_order,
    };
    screen.table(&Vec::from_iter(columns.iter().map(column)), &Vec::from_iter(rows))
}

fn sections<const N: usize>(all: [Vec<Line>; N]) -> Vec<Line> {
    Vec::from_iter(all.into_iter().filter(|section| !section.is_empty())).join(&Line::default())
}

fn pod(name: &str) -> &str {
    if name.is_empty() { "(another namespace's)" } else { name }
}

fn age(since: Option<Timestamp>) -> String {
    let millis =
        |since| u64::try_from(Timestamp::now().duration_since(since).as_millis()).unwrap_or(0);
    since.map(millis).map(brief_ms).unwrap_or_default()
}
