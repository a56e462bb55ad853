//! The words for a hold that `status`, `why` and `wait` share.

use holdover_api::Named;
use holdover_api::v1::{Hold, Phase, Stage};
use resource_manager::Memory;

use super::screen::Style;
use crate::linux::accounts::user_name;
use crate::util::text;
use crate::util::text::{label, list, quoted};
use crate::util::units::brief_ms;

/// Why a draining hold is not released, in one line.
pub fn delay(hold: &Hold) -> String {
    let kill =
        hold.kill_in_ms.map(|ms| format!("; it is killed in {}", brief_ms(ms))).unwrap_or_default();
    match reasons(hold) {
        none if none.is_empty() => {
            format!("{} is {}{kill}", label(&hold.name, &hold.id), state(hold))
        }
        reasons => format!("{}: {reasons}{kill}", label(&hold.name, &hold.id)),
    }
}

pub fn reasons(hold: &Hold) -> String {
    if hold.obstacles.is_empty() && !hold.blockers.is_empty() {
        let named = hold
            .blockers
            .iter()
            .take(3)
            .map(|it| format!("pid {} ({}, state {})", it.pid, it.comm, it.state));
        let more = (hold.blockers.len() > 3).then(|| "and more".to_owned());
        return format!("still has {}", list(named.chain(more)));
    }
    hold.obstacles.iter().map(|obstacle| obstacle.reason.as_str()).collect::<Vec<_>>().join("; ")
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

pub fn resources(hold: &Hold) -> String {
    if hold.phase() == Phase::Waiting {
        return format!("wants {}", hold.request);
    }
    if hold.stage() == Stage::Abandoned {
        return "nothing".to_owned();
    }
    let cpus = match hold.cpus.as_str() {
        "" => (!matches!(hold.stage(), Stage::Vacated | Stage::Leaked))
            .then(|| "shared CPUs".to_owned()),
        cpus => Some(format!("CPU{} {cpus}", if cpus.contains([',', '-']) { "s" } else { "" })),
    };
    let load: Vec<_> =
        text::load(&hold.memory.as_ref().map(Memory::from).unwrap_or_default(), &hold.ports)
            .collect();
    list(cpus.iter().chain(&hold.devices).chain(&hold.volumes).chain(&load))
}

pub fn style(hold: &Hold) -> Style {
    match (hold.phase(), hold.stage()) {
        (_, Stage::Stuck | Stage::Leaked) => Style::Bad,
        (_, Stage::Abandoned) => Style::Dim,
        (Phase::Waiting, _) => Style::Waiting,
        (Phase::Draining | Phase::Resetting, _) => Style::Draining,
        _ => Style::Live,
    }
}

pub fn owner(hold: &Hold) -> String {
    match hold {
        Hold { pod: Some(_), .. } => "(pod)".to_owned(),
        Hold { acquired: true, .. } => "(acquired)".to_owned(),
        Hold { uid, .. } => user_name(*uid),
    }
}

pub fn command(hold: &Hold) -> String {
    hold.command.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}
