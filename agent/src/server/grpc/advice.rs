//! What to do about the holds and obstacles in an answer to `why`.

use holdover_api::v1::{Hold, Phase, Process, Stage, WhyResponse};

use resource_manager::UserId;

use crate::explain::Viewer;
use crate::util::text::{label, quoted};
use crate::util::units::brief_ms;

const MAX_STEPS: usize = 3;

/// What needs somebody comes first. Only if nothing does, what will happen by itself.
pub fn next(answer: &WhyResponse, user: UserId) -> Vec<String> {
    let ask = Viewer::of(user).ask_root();
    let obstacles =
        answer.obstacles.iter().chain(answer.holds.iter().flat_map(|hold| &hold.obstacles));
    let remedies = obstacles.filter_map(|obstacle| obstacle.remedy.clone());
    let mut steps = Vec::new();
    for step in answer.holds.iter().flat_map(|hold| stuck(hold, ask)).chain(remedies) {
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
    if let Some(Hold { name, after, .. }) = answer.holds.first().filter(|_| steps.is_empty())
        && !after.is_empty()
    {
        steps.push(format!(
            "nothing: {name} takes its turn once each job that it is to run after has succeeded"
        ));
    }
    if steps.is_empty() {
        // A drain ends sooner than a live hold, and either before a wait behind it.
        let telling = answer.holds.iter().min_by_key(|hold| {
            (hold.stage() == Stage::Unspecified, hold.phase() == Phase::Waiting)
        });
        steps.extend(telling.map(|hold| course(hold, user)));
        if let [first, _, ..] = &answer.holds[..]
            && first.phase() == Phase::Waiting
        {
            steps.push(format!("{} then starts by itself, in its turn", first.name));
        }
    }
    steps.truncate(MAX_STEPS);
    steps
}

/// What to do about a debugger or a freezer that keeps a killed process alive.
fn restraint(hold: &Hold, ask: &str) -> Option<String> {
    let mut killed =
        hold.blockers.iter().filter(|_| matches!(hold.stage(), Stage::Killed | Stage::Stuck));
    killed.find_map(|Process { pid, tracer, freezer, .. }| match (freezer, tracer) {
        (Some(dir), _) => Some(format!(
            "pid {pid} is frozen; {ask}thaw it: echo THAWED >{}",
            quoted(&format!("{dir}/freezer.state"))
        )),
        (None, Some(tracer)) => {
            Some(format!("{ask}end pid {tracer}, which traces pid {pid} and keeps it from exiting"))
        }
        (None, None) => None,
    })
}

fn stuck(hold: &Hold, ask: &str) -> Vec<String> {
    if let Some(step) = restraint(hold, ask) {
        return vec![step];
    }
    let (Hold { id, name, .. }, Stage::Stuck) = (hold, hold.stage()) else { return Vec::new() };
    let asleep = hold.blockers.iter().find(|process| process.state == "D");
    let fix = match (asleep, hold.blockers.first()) {
        (Some(Process { pid, tid, .. }), _) => format!(
            "{ask}fix the mount, disk or driver that pid {pid} waits for (see /proc/{tid}/stack and dmesg); {name} is then released by itself"
        ),
        (None, Some(Process { pid, .. })) => {
            format!(
                "{ask}end pid {pid}, which has outlived its job; {name} is then released by itself"
            )
        }
        (None, None) => {
            format!("{ask}see dmesg for what keeps {name}; it is released by itself when that ends")
        }
    };
    let risk = format!("{ask}reboot, or take the risk: holdover abandon {id} --reason TEXT");
    vec![fix, format!("if that can never be, {risk}")]
}

/// How a hold goes on if it is left alone.
fn course(hold: &Hold, user: UserId) -> String {
    let may_end = user.is_root() || (user.0 == hold.uid && hold.pod.is_none() && !hold.acquired);
    let Hold { id, name, acquired, .. } = hold;
    let (who, kill_in) = (label(name, id), brief_ms(hold.kill_in_ms.unwrap_or(0)));
    let wanted = |how: &str| format!("{who} is wanted; wait, or {how}");
    let nothing = |what: &str| format!("nothing: {who} {what}");
    match hold.stage() {
        Stage::Unspecified if hold.phase() == Phase::Waiting => nothing("starts by itself"),
        Stage::Unspecified if !may_end => wanted("ask whoever runs it"),
        Stage::Unspecified if hold.pod.is_some() => wanted("delete it with kubectl"),
        Stage::Unspecified if *acquired => {
            wanted(&format!("stop it with its manager. If that has lost it: holdover release {id}"))
        }
        Stage::Unspecified => wanted(&format!("end it with: holdover delete {id}")),
        Stage::Abandoned => nothing("holds nothing, and is listed until its processes are gone"),
        Stage::Terminating | Stage::Killed if *acquired => format!(
            "nothing, unless its manager leaves processes behind: {who} is released when its cgroup is empty"
        ),
        Stage::Terminating if hold.pod.is_some() => {
            format!("nothing: the kubelet kills {who} within {kill_in}")
        }
        Stage::Terminating if !may_end => nothing(&format!("is killed in {kill_in}")),
        Stage::Terminating => {
            format!("{name} is killed in {kill_in}; sooner with: holdover delete {id} --grace 1s")
        }
        Stage::Killed | Stage::Stuck => {
            nothing("is released as soon as the kernel has ended its processes")
        }
        _ if hold.phase() == Phase::Resetting => {
            format!("nothing: each device of {who} is released when its reset has succeeded")
        }
        _ if hold.devices.is_empty() && !hold.volumes.is_empty() => {
            format!("each volume of {who} is released as soon as nothing writes to it")
        }
        _ if hold.devices.is_empty() => {
            nothing("is released when the kubelet has removed its files in memory")
        }
        _ => format!("each device of {who} is released as soon as nothing uses it"),
    }
}
