//! The answer to `Jobs`: what became of each.

use super::screen::{BAD, Column, DIM, LIVE, Line, Screen};
use super::{UserName, hold};
use crate::Named;
use crate::text::size;
use crate::units::brief_ms;
use crate::v1::{Job, Outcome};

/// What `holdover status --finished` prints.
pub fn finished(screen: &Screen, jobs: &[Job], user_name: UserName) -> Vec<Line> {
    if jobs.is_empty() {
        return vec![Line::plain("No finished jobs.")];
    }
    let columns = [
        Column { title: "ID", min_width: None, drop_order: 6 },
        hold::NAME,
        Column { title: "USER", min_width: Some(8), drop_order: 1 },
        Column { title: "OUTCOME", min_width: Some(20), drop_order: 0 },
        Column { title: "ENDED (UTC)", min_width: None, drop_order: 3 },
        Column { title: "WAITED", min_width: None, drop_order: 4 },
        Column { title: "RAN", min_width: None, drop_order: 1 },
        Column { title: "MEMORY", min_width: None, drop_order: 2 },
        Column { title: "COMMAND", min_width: Some(10), drop_order: 5 },
    ];
    screen.table(&columns, &Vec::from_iter(jobs.iter().map(|job| row(job, user_name))))
}

fn row(job: &Job, user_name: UserName) -> Vec<Line> {
    let style = match job.outcome() {
        Outcome::Succeeded => LIVE,
        Outcome::Failed | Outcome::Lost => BAD,
        Outcome::Cancelled | Outcome::Unspecified => DIM,
    };
    let outcome = match job.detail().as_str() {
        "" => job.outcome().word(),
        detail => format!("{}: {detail}", job.outcome().word()),
    };
    // The month, the day, the hour and the minute.
    let ended = job
        .released
        .as_ref()
        .and_then(|time| time.get(5..16))
        .unwrap_or_default()
        .replace('T', " ");
    let ran = job.started.as_ref().map(|_| brief_ms(job.run_ms)).unwrap_or_default();
    let memory = job.peak_memory_bytes.map(size).unwrap_or_default();
    let who = [&job.id, &job.name, &user_name(job.uid)].map(Line::plain);
    let rest =
        [ended, brief_ms(job.wait_ms), ran, memory, hold::command(&job.command)].map(Line::plain);
    who.into_iter().chain([Line::of(style, outcome)]).chain(rest).collect()
}
