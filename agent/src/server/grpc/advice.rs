//! What to do about the holds and obstacles in an answer to `why`.

use holdover_api::v1::{Hold, Phase, Process, Stage, WhyResponse};

use crate::util::text::{label, quoted};
use crate::util::units::brief_ms;

const MAX_STEPS: usize = 3;

/// What needs somebody comes first. Only if nothing does, what will happen by itself.
pub fn next(answer: &WhyResponse) -> Vec<String> {
    let obstacles = answer.obstacles.iter().chain(answer.holds.iter().flat_map(|it| &it.obstacles));
    let remedies = obstacles.filter_map(|obstacle| obstacle.remedy.clone());
    let mut steps = Vec::new();
    for step in answer.holds.iter().flat_map(stuck).chain(remedies) {
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
    if steps.is_empty() {
        // A drain ends sooner than a live hold, and either before a wait behind it.
        let telling = answer.holds.iter().min_by_key(|hold| {
            (hold.stage() == Stage::Unspecified, hold.phase() == Phase::Waiting)
        });
        steps.extend(telling.map(course));
        let waiter = answer
            .holds
            .first()
            .filter(|it| it.phase() == Phase::Waiting && answer.holds.len() > 1);
        steps.extend(waiter.map(|it| format!("{} then starts by itself, in its turn", it.name)));
    }
    steps.truncate(MAX_STEPS);
    steps
}

/// What to do about a debugger or a freezer that keeps a killed process alive.
fn restraint(hold: &Hold) -> Option<String> {
    let mut killed =
        hold.blockers.iter().filter(|_| matches!(hold.stage(), Stage::Killed | Stage::Stuck));
    killed.find_map(|Process { pid, tracer, freezer, .. }| match (freezer, tracer) {
        (Some(dir), _) => Some(format!(
            "pid {pid} is frozen; thaw it: echo THAWED >{}",
            quoted(&format!("{dir}/freezer.state"))
        )),
        (None, Some(tracer)) => {
            Some(format!("end pid {tracer}, which traces pid {pid} and keeps it from exiting"))
        }
        (None, None) => None,
    })
}

fn stuck(hold: &Hold) -> Vec<String> {
    if let Some(step) = restraint(hold) {
        return vec![step];
    }
    let (Hold { id, name, .. }, Stage::Stuck) = (hold, hold.stage()) else { return Vec::new() };
    let asleep = hold.blockers.iter().find(|process| process.state == "D");
    let mend = match (asleep, hold.blockers.first()) {
        (Some(it), _) => format!(
            "mend the mount, disk or driver that pid {} waits for (see /proc/{}/stack and dmesg); {name} is then released by itself",
            it.pid, it.tid
        ),
        (None, Some(it)) => format!(
            "end pid {}, which has outlived its job; {name} is then released by itself",
            it.pid
        ),
        (None, None) => {
            format!("see dmesg for what keeps {name}; it is released by itself when that ends")
        }
    };
    vec![
        mend,
        format!(
            "if that can never be, reboot, or take the risk: holdover abandon {id} --reason TEXT"
        ),
    ]
}

/// How a hold goes on if it is left alone.
fn course(hold: &Hold) -> String {
    let (who, id) = (label(&hold.name, &hold.id), &hold.id);
    let kill_in = brief_ms(hold.kill_in_ms.unwrap_or(0));
    match hold.stage() {
        Stage::Unspecified if hold.phase() == Phase::Waiting => {
            format!("nothing: {who} starts by itself")
        }
        Stage::Unspecified if hold.pod.is_some() => {
            format!("{who} is wanted; wait, or delete it with kubectl")
        }
        Stage::Unspecified if hold.acquired => {
            format!(
                "{who} is wanted; wait, or stop it with its manager. If that has lost it: holdover release {id}"
            )
        }
        Stage::Unspecified => {
            format!("{who} is wanted; wait, or end it with: holdover delete {id}")
        }
        Stage::Abandoned => {
            format!("nothing: {who} holds nothing, and is listed until its processes are gone")
        }
        Stage::Terminating | Stage::Killed if hold.acquired => {
            format!(
                "nothing, unless its manager leaves processes behind: {who} is released when its cgroup is empty"
            )
        }
        Stage::Terminating if hold.pod.is_some() => {
            format!("nothing: the kubelet kills {who} within {kill_in}")
        }
        Stage::Terminating => {
            format!(
                "{} is killed in {kill_in}; sooner with: holdover delete {id} --grace 1s",
                hold.name
            )
        }
        Stage::Killed | Stage::Stuck => {
            format!("nothing: {who} is released as soon as the kernel has ended its processes")
        }
        _ if hold.phase() == Phase::Resetting => {
            format!("nothing: each device of {who} is released when its reset has succeeded")
        }
        Stage::Vacated | Stage::Leaked if hold.devices.is_empty() => {
            format!("nothing: {who} is released when the kubelet has removed its files in memory")
        }
        Stage::Vacated | Stage::Leaked => {
            format!("each device of {who} is released as soon as nothing uses it")
        }
    }
}
