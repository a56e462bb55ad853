//! The answer to `Why`: a summary, the holds involved, and what to do next.

use super::screen::{DIM, Line, PLAIN, Screen, TITLE};
use super::{UserName, hold};
use crate::text::{count, label};
use crate::units::brief_ms;
use crate::v1::{Bystander, Hold, Obstacle, Phase, Process, Stage, WhyResponse};

/// How many holds, and how many items of each other list, to show.
type Limits = (usize, usize);
/// The first that fits is used.
const LIMITS: [Limits; 9] =
    [(usize::MAX, usize::MAX), (8, 4), (4, 4), (3, 3), (3, 2), (2, 2), (2, 1), (1, 1), (0, 0)];

/// What `holdover why` prints. Lists are shortened to fit in `rows` lines, if that is possible.
pub fn why(screen: &Screen, answer: &WhyResponse, rows: usize, user_name: UserName) -> Vec<Line> {
    let render = |limits| lines(screen, answer, limits, user_name);
    let fitting = LIMITS.into_iter().map(render).find(|lines| lines.len() <= rows);
    fitting.unwrap_or_else(|| render((1, 1)))
}

fn lines(screen: &Screen, answer: &WhyResponse, limits: Limits, user_name: UserName) -> Vec<Line> {
    let (max_holds, max_items) = limits;
    let mut hidden_items = 0;
    let mut limit = |items: Vec<String>| {
        hidden_items += items.len().saturating_sub(max_items);
        items.into_iter().take(max_items)
    };
    let mut lines = screen.wrap(Line::default(), TITLE, &answer.summary);
    for reason in limit(reasons(&answer.obstacles)) {
        lines.extend(screen.wrap(Line::plain("  "), PLAIN, &reason));
    }

    // The subject stays first. Holds that have resources explain more than those that only wait.
    let mut holds: Vec<_> = answer.holds.iter().collect();
    holds.get_mut(1..).unwrap_or_default().sort_by_key(|hold| hold.phase() == Phase::Waiting);
    for hold in holds.iter().take(max_holds) {
        lines.push(Line::default());
        lines.extend(screen.wrap(Line::default(), hold::style(hold), &title(hold, user_name)));
        let has = if hold.phase() == Phase::Waiting { "Wants" } else { "Has" };
        let mut rows = vec![(has, hold::resources(hold))];
        rows.extend(hold.cgroup.clone().map(|path| ("Cgroup", path)));
        rows.extend(hold.start_in_ms.map(|ms| {
            ("Starts", format!("within {}, if the queue keeps its order", brief_ms(ms)))
        }));
        rows.extend((hold.priority != 0).then(|| ("Priority", hold.priority.to_string())));
        if hold.stage() != Stage::Unspecified {
            rows.push(("Because", hold.because().to_owned()));
        }
        rows.extend(limit(reasons(&hold.obstacles)).map(|text| ("Blocked", text)));
        let processes = limit(hold.blockers.iter().map(process).collect());
        rows.extend(processes.map(|text| ("Process", text)));
        for (title, text) in rows {
            lines.extend(screen.wrap(Line::of(DIM, format!("  {title:8} ")), PLAIN, &text));
        }
    }

    let mut notes: Vec<_> = limit(answer.bystanders.iter().map(bystander).collect()).collect();
    let hidden_holds = holds.len().saturating_sub(max_holds);
    let hidden = [(hidden_holds, "more hold"), (hidden_items, "more line")].into_iter();
    let hidden: Vec<_> = hidden.filter(|(n, _)| *n > 0).map(|(n, noun)| count(n, noun)).collect();
    if !hidden.is_empty() {
        notes.push(format!("--all shows {}", hidden.join(" and ")));
    }
    for (prefix, texts) in [("", &notes), ("Next: ", &answer.next)] {
        if !texts.is_empty() {
            lines.push(Line::default());
        }
        for text in texts {
            lines.extend(screen.wrap(Line::of(TITLE, prefix), PLAIN, text));
        }
    }
    lines
}

fn reasons(obstacles: &[Obstacle]) -> Vec<String> {
    obstacles.iter().map(|obstacle| obstacle.reason.clone()).collect()
}

fn title(hold: &Hold, user_name: UserName) -> String {
    let owner = match &hold.pod {
        Some(pod) => format!("pod {}", pod.uid),
        None if hold.acquired => "acquired".to_owned(),
        None => format!("of {}", user_name(hold.uid)),
    };
    let place = hold.position.map(|n| format!(", number {n} in the queue")).unwrap_or_default();
    let age = brief_ms(hold.phase_age_ms);
    format!("{}, {owner}: {} for {age}{place}", label(&hold.name, &hold.id), hold::state(hold))
}

fn process(process: &Process) -> String {
    let Process { pid, comm, state, tid, wchan, age_ms, tracer, freezer } = process;
    let age = brief_ms(*age_ms);
    let thread = if tid == pid { String::new() } else { format!("thread {tid} in ") };
    let place = if wchan.is_empty() { String::new() } else { format!(" at {wchan}") };
    let traced = tracer.map(|pid| format!(", traced by pid {pid}")).unwrap_or_default();
    let frozen = freezer.as_ref().map(|dir| format!(", frozen by {dir}")).unwrap_or_default();
    format!("pid {pid} ({comm}), {age} old, {thread}state {state}{place}{traced}{frozen}")
}

fn bystander(Bystander { pid, comm, has, holder_name, .. }: &Bystander) -> String {
    let owner = holder_name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
    format!("Also, pid {pid} ({comm}){owner} has {has}")
}
