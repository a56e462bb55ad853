//! The descriptions of a hold that `status`, `why` and `wait` share.

use anstyle::Style;
use resource_manager::Memory;

use super::UserName;
use super::screen::{BAD, Column, DIM, DRAINING, LIVE, WAITING};
use crate::Named;
use crate::text::{label, list, load, quoted};
use crate::units::brief_ms;
use crate::v1::{Hold, Phase, Stage};

const MAX_PROCESSES: usize = 3;
/// A job that was given no name has its id for one, which is of use only whole.
pub const NAME: Column = Column { title: "NAME", min_width: Some(16), drop_order: 0 };

/// Why a hold is not released yet, in one line.
pub fn release_delay(hold: &Hold) -> String {
    let mut line = label(&hold.name, &hold.id);
    match reasons(hold).as_str() {
        "" => line += &format!(" is {}", state(hold)),
        reasons => line += &format!(": {reasons}"),
    }
    if let Some(ms) = hold.kill_in_ms {
        line += &format!("; it is killed in {}", brief_ms(ms));
    }
    line
}

/// The hold's obstacles or, if it has none, its remaining processes.
pub fn reasons(hold: &Hold) -> String {
    if !hold.obstacles.is_empty() || hold.blockers.is_empty() {
        return Vec::from_iter(hold.obstacles.iter().map(|obstacle| &*obstacle.reason)).join("; ");
    }
    let shown = hold.blockers.iter().take(MAX_PROCESSES);
    let shown = shown.map(|task| format!("pid {} ({}, state {})", task.pid, task.comm, task.state));
    let more = if hold.blockers.len() > MAX_PROCESSES { ", and more" } else { "" };
    format!("still has {}{more}", list(shown))
}

pub fn state(hold: &Hold) -> String {
    match hold.stage() {
        Stage::Killed if hold.acquired => hold.phase().word(),
        Stage::Killed | Stage::Stuck | Stage::Leaked | Stage::Abandoned => {
            format!("{} ({})", hold.phase().word(), hold.stage().word())
        }
        _ => hold.phase().word(),
    }
}

/// What the hold has or, while it waits, what it has requested.
pub fn resources(hold: &Hold) -> String {
    if hold.phase() == Phase::Waiting {
        return hold.request.clone();
    }
    let mut parts = match (hold.stage(), hold.cpus.as_str()) {
        (Stage::Abandoned, _) => return "nothing".to_owned(),
        (Stage::Vacated | Stage::Leaked, "") => Vec::new(),
        (_, "") => vec!["shared CPUs".to_owned()],
        (_, cpus) if cpus.contains([',', '-']) => vec![format!("CPUs {cpus}")],
        (_, cpu) => vec![format!("CPU {cpu}")],
    };
    parts.extend(hold.devices.iter().chain(&hold.volumes).cloned());
    parts.extend(load(&hold.memory.as_ref().map(Memory::from).unwrap_or_default(), &hold.ports));
    list(parts)
}

pub fn user(hold: &Hold, user_name: UserName) -> String {
    match hold {
        Hold { pod: Some(_), .. } => "(pod)".to_owned(),
        Hold { acquired: true, .. } => "(acquired)".to_owned(),
        Hold { uid, .. } => user_name(*uid),
    }
}

pub fn command(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ")
}

pub fn style(hold: &Hold) -> Style {
    match (hold.phase(), hold.stage()) {
        (_, Stage::Stuck | Stage::Leaked) => BAD,
        (_, Stage::Abandoned) => DIM,
        (Phase::Waiting, _) => WAITING,
        (Phase::Draining | Phase::Resetting, _) => DRAINING,
        _ => LIVE,
    }
}
