//! The answer to `Status`: the node, its CPUs, devices and volumes, its holds, and its queue.

use resource_manager::Memory;

use super::screen::{Column, DRAINING, Line, PLAIN, Screen, TITLE};
use super::{UserName, cpu_map, devices, hold, holds};
use crate::Named;
use crate::text::{self, label, list};
use crate::v1::{Hold, Kubernetes, StatusResponse};

/// Which of the holds to list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listing {
    /// Only this user's.
    pub uid: Option<u32>,
    /// A long queue has one row for a user's waiters that want the same.
    pub folds: bool,
}

/// What `holdover status` prints.
pub fn status(
    screen: &Screen,
    status: &StatusResponse,
    listing: Listing,
    user_name: UserName,
) -> Vec<Line> {
    let listed = Vec::from_iter(
        status.holds.iter().filter(|hold| listing.uid.is_none_or(|uid| hold.uid == uid)),
    );
    let mut sections = vec![
        summary(screen, status),
        devices::table(screen, status, user_name),
        volumes(screen, &listed),
        holds::granted(screen, &listed, &cpu_map::letters(&status.holds), user_name),
        holds::queue(screen, &listed, listing.folds, user_name),
    ];
    if listed.is_empty() {
        sections.push(vec![Line::plain("No jobs.")]);
    }
    sections.retain(|section| !section.is_empty());
    sections.join(&Line::default())
}

fn summary(screen: &Screen, status: &StatusResponse) -> Vec<Line> {
    let cpus = status.cpus.clone().unwrap_or_default();
    let evidence = status.evidence.unwrap_or_default();
    let [tasks, files] = [evidence.tasks(), evidence.files()].map(Named::word);
    let mut rows = vec![
        ("Node", format!("{}, holdover {}", or_none(&status.node), status.version)),
        ("Evidence", format!("tasks {tasks}, files {files}")),
    ];
    rows.extend(status.kubernetes.iter().flat_map(kubernetes));
    rows.extend(status.caveats.iter().map(|caveat| ("Caveat", caveat.clone())));
    rows.extend(
        status.cordons.iter().map(|one| ("Cordoned", format!("{}: {}", one.resource, one.reason))),
    );
    rows.extend(status.openers.iter().map(|opener| ("Open", opener.to_string())));
    if let (Some(held), Some(pool)) = (&status.memory_held, &status.memory_pool) {
        let pool = Memory::from(pool);
        let share = |(pages, bytes)| {
            format!("{} of {}", text::size(bytes), text::memory(pages, pool.of(pages)))
        };
        rows.push(("Held", list(Memory::from(held).iter().map(share))));
    }
    rows.push(("Policy", status.policy.clone()));
    let [pool, free, shared] = [&*cpus.pool, &cpus.free, &cpus.shared].map(or_none);
    rows.push(("CPUs", format!("pool {pool}, free {free}, shared {shared}")));

    let width = if status.kubernetes.is_some() { "Kubernetes" } else { "Evidence" }.len();
    let margin = |title: &str| Line::of(TITLE, format!("{title:width$}  "));
    let mut lines = Vec::new();
    for (title, text) in rows.iter().filter(|(_, text)| !text.is_empty()) {
        let style = if *title == "Caveat" { DRAINING } else { PLAIN };
        lines.extend(screen.wrap(margin(title), style, text));
    }
    lines.extend(cpu_map::draw(screen, &cpus, &status.holds, margin));
    lines
}

fn or_none(text: &str) -> &str {
    if text.is_empty() { "none" } else { text }
}

fn kubernetes(status: &Kubernetes) -> [(&'static str, String); 4] {
    let fails = if status.fails_closed { "closed" } else { "open" };
    let connected = format!("connected to {}; fails {fails}", status.runtime);
    let unguarded = status.unguarded.iter().filter(|(_, count)| **count > 0);
    [
        ("Kubernetes", format!("{} mode on the node {}", status.mode, status.node)),
        ("Gate", if status.gate_connected { connected } else { "down".to_owned() }),
        ("Overlaps", format!("{} stopped, {} seen", status.overlaps_stopped, status.overlaps_seen)),
        ("Unguarded", list(unguarded.map(|(reason, count)| format!("{count} {reason}")))),
    ]
}

fn volumes(screen: &Screen, holds: &[&Hold]) -> Vec<Line> {
    let row = |hold: &Hold, path| {
        let state = Line::of(hold::style(hold), hold::state(hold));
        vec![Line::plain(path), state, Line::plain(label(&hold.name, &hold.id))]
    };
    let rows = holds.iter().flat_map(|hold| hold.volumes.iter().map(move |path| row(hold, path)));
    let columns = [
        Column { title: "VOLUME", min_width: Some(16), drop_order: 0 },
        Column { title: "STATE", min_width: None, drop_order: 0 },
        Column { title: "HOLDER", min_width: Some(8), drop_order: 0 },
    ];
    screen.table(&columns, &Vec::from_iter(rows))
}
