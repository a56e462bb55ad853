//! The tables of the holds that have been granted, and of the queue.

use super::screen::{Column, DIM, Line, Screen};
use super::{UserName, cpu_map, hold};
use crate::text::{count, list};
use crate::units::brief_ms;
use crate::v1::{Hold, Phase};

/// A longer queue is folded, to at most so many rows.
const MAX_UNFOLDED: usize = 3;
const MAX_FOLDED: usize = 6;

/// One row: a hold, the others that it stands for, and its reasons.
struct Row<'a> {
    hold: &'a Hold,
    others: usize,
    reasons: String,
}

impl<'a> Row<'a> {
    fn of(hold: &'a Hold) -> Self {
        Self { hold, others: 0, reasons: hold::reasons(hold) }
    }
}

pub fn granted(
    screen: &Screen,
    holds: &[&Hold],
    letters: &cpu_map::Letters,
    user_name: UserName,
) -> Vec<Line> {
    let rows = holds.iter().filter(|hold| hold.phase() != Phase::Waiting).map(|hold| Row::of(hold));
    table(screen, ["", "RESOURCES"], &Vec::from_iter(rows), letters, user_name)
}

pub fn queue(screen: &Screen, holds: &[&Hold], may_fold: bool, user_name: UserName) -> Vec<Line> {
    let mut waiters =
        Vec::from_iter(holds.iter().copied().filter(|hold| hold.phase() == Phase::Waiting));
    waiters.sort_by_key(|hold| hold.position);
    let folds = may_fold && waiters.len() > MAX_UNFOLDED;
    let rows =
        if folds { folded(&waiters) } else { waiters.iter().map(|hold| Row::of(hold)).collect() };
    let mut lines = table(screen, ["QUEUE", "WANTS"], &rows, &cpu_map::Letters::new(), user_name);
    if folds {
        let hint = format!(
            "{}; --all lists each, and holdover why NAME explains one",
            count(waiters.len(), "waiter")
        );
        lines.extend(screen.wrap(Line::default(), DIM, &hint));
    }
    lines
}

/// One row for a user's waiters that want the same. It has only the reasons that will not pass by themselves.
fn folded<'a>(waiters: &[&'a Hold]) -> Vec<Row<'a>> {
    let mut rows = Vec::<Row>::new();
    for &hold in waiters {
        let lasting = hold.obstacles.iter().filter(|why| why.remedy.is_some());
        let reasons = Vec::from_iter(lasting.map(|why| &*why.reason)).join("; ");
        let is_alike = |row: &Row| {
            (row.hold.uid, &row.hold.request, &row.reasons) == (hold.uid, &hold.request, &reasons)
        };
        match rows.iter().position(is_alike) {
            Some(at) => rows[at].others += 1,
            None if rows.len() < MAX_FOLDED => rows.push(Row { hold, others: 0, reasons }),
            None => {}
        }
    }
    rows
}

fn table(
    screen: &Screen,
    [first, resources]: [&'static str; 2],
    rows: &[Row],
    letters: &cpu_map::Letters,
    user_name: UserName,
) -> Vec<Line> {
    let columns = [
        Column { title: first, min_width: None, drop_order: 0 },
        Column { title: "ID", min_width: None, drop_order: 6 },
        hold::NAME,
        Column { title: "MORE", min_width: None, drop_order: 1 },
        Column { title: "USER", min_width: Some(8), drop_order: 3 },
        Column { title: "PHASE", min_width: None, drop_order: 0 },
        Column { title: "FOR", min_width: None, drop_order: 1 },
        Column { title: "LIMIT", min_width: None, drop_order: 4 },
        Column { title: resources, min_width: Some(20), drop_order: 2 },
        Column { title: "COMMAND", min_width: Some(10), drop_order: 5 },
    ];
    let cells = Vec::from_iter(rows.iter().map(|row| cells(row, letters, user_name)));
    let mut table = screen.table(&columns, &cells).into_iter();
    let mut lines = Vec::from_iter(table.next());
    for (line, Row { hold, reasons, .. }) in table.zip(rows) {
        lines.push(line);
        if !reasons.is_empty() {
            lines.extend(screen.wrap(Line::plain("    "), hold::style(hold), reasons));
        }
    }
    lines
}

fn cells(
    &Row { hold, others, .. }: &Row,
    letters: &cpu_map::Letters,
    user_name: UserName,
) -> Vec<Line> {
    let (first, phase) = match hold.phase() {
        Phase::Waiting => (Line::plain(list(hold.position)), Line::default()),
        _ => (
            letters.get(&*hold.id).cloned().unwrap_or_default(),
            Line::of(hold::style(hold), hold::state(hold)),
        ),
    };
    let name = match hold {
        Hold { forgotten: false, name, .. } => name.clone(),
        Hold { acquired: true, name, .. } => format!("{name} (given up)"),
        Hold { name, .. } => format!("{name} (deleted)"),
    };
    let others = if others > 0 { format!("+{others}") } else { String::new() };
    let [id, name, others, user] =
        [&hold.id, &name, &others, &hold::user(hold, user_name)].map(Line::plain);
    let [age, limit] = [Some(hold.phase_age_ms), hold.max_runtime_ms]
        .map(|ms| Line::plain(list(ms.map(brief_ms))));
    let [resources, command] =
        [hold::resources(hold), hold::command(&hold.command)].map(Line::plain);
    vec![first, id, name, others, user, phase, age, limit, resources, command]
}
