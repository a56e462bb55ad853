//! The agent's answers, laid out for people.

use resource_manager::Memory;

use crate::accounts::user_name;
use crate::api::Named;
use crate::api::v1::{Class, Hold, Kubernetes, Phase, Process, Stage, StatusResponse, WhyResponse};
use crate::text::{list, table};
use crate::units::brief_ms;
use crate::words::{self, label};

pub fn status(status: &StatusResponse) -> Vec<String> {
    let (cpus, evidence) =
        (status.cpus.clone().unwrap_or_default(), status.evidence.unwrap_or_default());
    let some = |text: &str| if text.is_empty() { "none".to_owned() } else { text.to_owned() };
    let mut head = vec![
        vec![
            "CPUs".into(),
            format!(
                "pool {}, free {}, shared {}",
                some(&cpus.pool),
                some(&cpus.free),
                some(&cpus.shared)
            ),
        ],
        vec![
            "Evidence".into(),
            format!("tasks {}, files {}", evidence.tasks().word(), evidence.files().word()),
        ],
    ];
    if let (Some(held), Some(pool)) = (&status.memory_held, &status.memory_pool) {
        let (held, pool) = (Memory::from(held), Memory::from(pool));
        let share = |(pages, bytes)| {
            format!("{} of {}", words::size(bytes), words::memory(pages, pool.of(pages)))
        };
        head.extend((!held.is_empty()).then(|| vec!["Held".into(), list(held.iter().map(share))]));
    }
    head.extend((!status.policy.is_empty()).then(|| vec!["Policy".into(), status.policy.clone()]));
    head.extend(status.kubernetes.iter().flat_map(kubernetes));
    head.extend(
        status
            .classes
            .iter()
            .map(|it| vec!["Class".into(), format!("{}: {}", it.name, some(&members(it)))]),
    );
    head.extend(status.caveats.iter().map(|caveat| vec!["Caveat".into(), caveat.clone()]));
    let mut lines = table(&head);
    lines.push(String::new());
    if status.holds.is_empty() {
        lines.push("No jobs.".to_owned());
        return lines;
    }

    let row = |hold: &Hold| {
        let name =
            if hold.forgotten { format!("{} (deleted)", hold.name) } else { hold.name.clone() };
        vec![
            hold.id.clone(),
            name,
            if hold.pod.is_some() { "(pod)".to_owned() } else { user_name(hold.uid) },
            state(hold),
            brief_ms(hold.phase_age_ms),
            resources(hold),
        ]
    };
    let titles = ["ID", "NAME", "USER", "PHASE", "FOR", "RESOURCES"].map(str::to_owned).to_vec();
    let mut rows =
        table(&[titles].into_iter().chain(status.holds.iter().map(row)).collect::<Vec<_>>())
            .into_iter();
    lines.extend(rows.next());
    for (row, hold) in rows.zip(&status.holds) {
        lines.push(row);
        lines.extend(Some(reasons(hold)).filter(|it| !it.is_empty()).map(|it| format!("  {it}")));
    }
    lines
}

fn kubernetes(status: &Kubernetes) -> Vec<Vec<String>> {
    let gate = match (status.gate_connected, status.fails_closed) {
        (false, _) => "down".to_owned(),
        (true, closed) => format!(
            "connected to {}; fails {}",
            status.runtime,
            if closed { "closed" } else { "open" }
        ),
    };
    let gaps = list(
        status.unguarded.iter().filter(|(_, n)| **n > 0).map(|(reason, n)| format!("{n} {reason}")),
    );
    let rows = [
        ("Kubernetes", format!("{} mode on the node {}", status.mode, status.node)),
        ("Gate", gate),
        ("Overlaps", format!("{} stopped, {} seen", status.overlaps_stopped, status.overlaps_seen)),
        ("Unguarded", gaps),
    ];
    rows.into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(title, text)| vec![title.into(), text])
        .collect()
}

pub fn why(answer: &WhyResponse) -> Vec<String> {
    let mut lines = vec![answer.summary.clone()];
    lines.extend(answer.obstacles.iter().map(|obstacle| format!("  {}", obstacle.reason)));
    for hold in &answer.holds {
        let (who, age) = (label(&hold.name, &hold.id), brief_ms(hold.phase_age_ms));
        let whose = hold
            .pod
            .as_ref()
            .map_or_else(|| format!("of {}", user_name(hold.uid)), |it| format!("pod {}", it.uid));
        lines.extend([String::new(), format!("{who}, {whose}: {} for {age}", state(hold))]);
        let waits = hold.phase() == Phase::Waiting;
        let mut rows = vec![(
            if waits { "Wants" } else { "Has" },
            if waits { hold.request.clone() } else { resources(hold) },
        )];
        if hold.stage() != Stage::Unspecified {
            rows.push((
                "Because",
                if hold.forgotten { "it was force-deleted" } else { hold.cause().phrase() }
                    .to_owned(),
            ));
        }
        rows.extend(hold.obstacles.iter().map(|obstacle| ("Blocked", obstacle.reason.clone())));
        rows.extend(hold.blockers.iter().map(|blocker| ("Process", process(blocker))));
        rows.extend(next(hold).map(|next| ("Next", next)));
        lines.extend(rows.into_iter().map(|(title, text)| format!("  {title:8} {text}")));
    }
    lines.extend((!answer.bystanders.is_empty()).then(String::new));
    lines.extend(answer.bystanders.iter().map(|it| {
        let whose = it.holder_name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        format!("Also, pid {} ({}){whose} has {}", it.pid, it.comm, it.has)
    }));
    lines
}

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

fn reasons(hold: &Hold) -> String {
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

fn members(class: &Class) -> String {
    list(class.devices.iter().zip(&class.ids).map(|(path, id)| label(path, id)))
}

fn state(hold: &Hold) -> String {
    match hold.stage() {
        Stage::Killed | Stage::Stuck | Stage::Leaked => {
            format!("{} ({})", hold.phase().word(), hold.stage().word())
        }
        _ => hold.phase().word(),
    }
}

fn resources(hold: &Hold) -> String {
    if hold.phase() == Phase::Waiting {
        return format!("wants {}", hold.request);
    }
    let cpus = match hold.cpus.as_str() {
        "" => (!matches!(hold.stage(), Stage::Vacated | Stage::Leaked))
            .then(|| "shared CPUs".to_owned()),
        cpus => Some(format!("CPU{} {cpus}", if cpus.contains([',', '-']) { "s" } else { "" })),
    };
    let load: Vec<_> =
        words::load(&hold.memory.as_ref().map(Memory::from).unwrap_or_default(), &hold.ports)
            .collect();
    list(cpus.iter().chain(&hold.devices).chain(&hold.volumes).chain(&load))
}

fn process(process: &Process) -> String {
    let Process { pid, comm, state, tid, wchan, age_ms } = process;
    let thread = if tid == pid { String::new() } else { format!("thread {tid} in ") };
    let place = if wchan.is_empty() { String::new() } else { format!(" at {wchan}") };
    format!("pid {pid} ({comm}), {} old, {thread}state {state}{place}", brief_ms(*age_ms))
}

fn next(hold: &Hold) -> Option<String> {
    Some(match hold.stage() {
        Stage::Unspecified => return None,
        Stage::Terminating if hold.pod.is_some() => {
            format!("the kubelet kills it within {}", brief_ms(hold.kill_in_ms.unwrap_or(0)))
        }
        Stage::Terminating => format!(
            "it is killed in {}; sooner with: holdover delete {} --grace 1s",
            brief_ms(hold.kill_in_ms.unwrap_or(0)),
            hold.id
        ),
        Stage::Killed => "it is released as soon as the kernel has ended its processes".to_owned(),
        Stage::Stuck => {
            "mend what its processes wait for; it is then released by itself".to_owned()
        }
        _ if hold.phase() == Phase::Resetting => {
            "each device is released when its reset has succeeded".to_owned()
        }
        Stage::Vacated | Stage::Leaked if hold.devices.is_empty() => {
            "it is released when the kubelet has removed its files in memory".to_owned()
        }
        Stage::Vacated | Stage::Leaked => {
            "each device is released as soon as nothing uses it".to_owned()
        }
    })
}
