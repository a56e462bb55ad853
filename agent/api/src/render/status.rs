//! The answer to `Status`: the node, its CPUs, devices and volumes, its holds, and its queue.

use resource_manager::Memory;

use super::screen::{Column, DRAINING, Line, PLAIN, Screen, TITLE};
use super::{UserName, cpu_map, hold};
use crate::Named;
use crate::text::{self, label, list, quoted};
use crate::units::brief_ms;
use crate::v1::{Hold, Kubernetes, Phase, StatusResponse};

const STATE: Column = Column { title: "STATE", min_width: None, drop_order: 0 };
const HOLDER: Column = Column { title: "HOLDER", min_width: Some(8), drop_order: 0 };

/// What `holdover status` prints.
pub fn status(screen: &Screen, status: &StatusResponse, user_name: UserName) -> Vec<Line> {
    let mut sections = vec![
        summary(screen, status),
        devices(screen, status),
        volumes(screen, &status.holds),
        holds(screen, &status.holds, Table::Granted, user_name),
        holds(screen, &status.holds, Table::Queue, user_name),
    ];
    if status.holds.is_empty() {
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

fn state(hold: &Hold) -> Line {
    Line::of(hold::style(hold), hold::state(hold))
}

/// The cells that name a resource, and then the state and the name of its holder.
fn resource_row(cells: &[&str], holder: Option<&Hold>) -> Vec<Line> {
    let holder = match holder {
        Some(hold) => [state(hold), Line::plain(label(&hold.name, &hold.id))],
        None => [Line::plain("not held"), Line::default()],
    };
    cells.iter().map(Line::plain).chain(holder).collect()
}

/// Each member of a class, and then each other device that is held.
fn devices(screen: &Screen, status: &StatusResponse) -> Vec<Line> {
    let mut rows = Vec::new();
    for class in &status.classes {
        if class.devices.is_empty() {
            rows.push(["none", &class.name, "", "", ""].map(Line::plain).to_vec());
        }
        for (index, (path, id)) in class.devices.iter().zip(&class.ids).enumerate() {
            let hold = status.holds.iter().find(|hold| Some(&hold.id) == class.holders.get(index));
            rows.push(resource_row(&[path, &class.name, if id == path { "" } else { id }], hold));
        }
    }
    let is_member = |path| status.classes.iter().any(|class| class.devices.contains(path));
    for hold in &status.holds {
        let others = hold.devices.iter().filter(|path| !is_member(path));
        rows.extend(others.map(|path| resource_row(&[path, "", ""], Some(hold))));
    }
    let device = Column { title: "DEVICE", min_width: Some(16), drop_order: 0 };
    let class = Column { title: "CLASS", min_width: Some(5), drop_order: 1 };
    let id = Column { title: "ID", min_width: Some(12), drop_order: 2 };
    screen.table(&[device, class, id, STATE, HOLDER], &rows)
}

fn volumes(screen: &Screen, holds: &[Hold]) -> Vec<Line> {
    let mut rows = Vec::new();
    for hold in holds {
        rows.extend(hold.volumes.iter().map(|path| resource_row(&[path], Some(hold))));
    }
    let volume = Column { title: "VOLUME", min_width: Some(16), drop_order: 0 };
    screen.table(&[volume, STATE, HOLDER], &rows)
}

enum Table {
    Granted,
    Queue,
}

/// A row for each hold that belongs in `table`, with its reasons beneath it.
fn holds(screen: &Screen, all: &[Hold], table: Table, user_name: UserName) -> Vec<Line> {
    let (queued, granted): (Vec<_>, _) =
        all.iter().partition(|hold| hold.phase() == Phase::Waiting);
    let (holds, first_title, resources_title) = match table {
        Table::Granted => (granted, "", "RESOURCES"),
        Table::Queue => (queued, "QUEUE", "WANTS"),
    };
    let columns = [
        Column { title: first_title, min_width: None, drop_order: 0 },
        Column { title: "ID", min_width: None, drop_order: 5 },
        Column { title: "NAME", min_width: Some(12), drop_order: 0 },
        Column { title: "USER", min_width: Some(8), drop_order: 3 },
        Column { title: "PHASE", min_width: None, drop_order: 0 },
        Column { title: "FOR", min_width: None, drop_order: 1 },
        Column { title: resources_title, min_width: Some(12), drop_order: 2 },
        Column { title: "COMMAND", min_width: Some(10), drop_order: 4 },
    ];
    let letters = cpu_map::letters(all);
    let rows: Vec<_> = holds.iter().map(|hold| hold_row(hold, &letters, user_name)).collect();
    let mut rows = screen.table(&columns, &rows).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (row, hold) in rows.zip(holds) {
        lines.push(row);
        let reasons = hold::reasons(hold);
        if !reasons.is_empty() {
            lines.extend(screen.wrap(Line::plain("    "), hold::style(hold), &reasons));
        }
    }
    lines
}

fn hold_row(hold: &Hold, letters: &cpu_map::Letters, user_name: UserName) -> Vec<Line> {
    let (first, phase) = match hold.phase() {
        Phase::Waiting => (Line::plain(list(hold.position)), Line::default()),
        _ => (letters.get(&*hold.id).cloned().unwrap_or_default(), state(hold)),
    };
    let name = match hold {
        Hold { forgotten: false, name, .. } => name.clone(),
        Hold { acquired: true, name, .. } => format!("{name} (given up)"),
        Hold { name, .. } => format!("{name} (deleted)"),
    };
    let user = match hold {
        Hold { pod: Some(_), .. } => "(pod)".to_owned(),
        Hold { acquired: true, .. } => "(acquired)".to_owned(),
        Hold { uid, .. } => user_name(*uid),
    };
    let command = Vec::from_iter(hold.command.iter().map(|word| quoted(word))).join(" ");
    let [id, name, user, command] = [&hold.id, &name, &user, &command].map(Line::plain);
    let [age, resources] = [brief_ms(hold.phase_age_ms), hold::resources(hold)].map(Line::plain);
    vec![first, id, name, user, phase, age, resources, command]
}
