//! From a holder's last instruction to its successor's first, by their own clocks.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Duration;

use holdover_tests::{GROUP, Job, Node, Signal, Trace, send, sh, until_true};

use crate::chart;
use crate::stats::{Turn, case, compare, rounds};

pub const WAITERS: usize = 1000;

pub fn quiet() {
    let (node, fallback) = (Node::start(), Node::with_config("ebpf = false"));
    let volume = format!("--volume {}", node.directory("volume"));
    let cases = vec![
        case("flock + taskset", |round| flock(&node, round)),
        case("holdover, a CPU", |round| holdover(&node, round, "--cpus 1")),
        case("holdover, a volume", |round| holdover(&node, round, &volume)),
        case("holdover, a CPU, without eBPF", |round| holdover(&fallback, round, "--cpus 1")),
        case("the floor: a pidfd, and exec", |round| floor(&node, round)),
    ];
    let rows = compare("Handover", rounds(), cases);
    if let Some(file) = std::env::var_os("CHART") {
        std::fs::write(file, chart::svg(&rows)).unwrap();
    }
}

/// The flood takes CPU time from both contenders.
pub fn beset() {
    let node = Node::with_config(format!("group = {GROUP}"));
    let _stalled = ["idle 200", "half 200", "deaf Events 60"].map(|words| node.user(0).pest(words));
    let _flood = node.user(61001).pest("flood Status 1000");
    let cases = vec![
        case("flock + taskset", |round| flock(&node, round)),
        case("holdover, a CPU", |round| holdover(&node, round, "--cpus 1")),
    ];
    compare("Handover beside 460 stalled clients and 1000 calls under way", rounds() / 2, cases);
}

pub fn long_queue() {
    let nodes = [(); 4].map(|()| Node::start());
    let in_turn =
        nodes.iter().zip([1, WAITERS]).map(|(node, waiters)| in_turn(node, waiters, "--cpus 1"));
    // The worst case: the whole queue must be walked to come to the successor.
    let last = nodes[2..].iter().zip([("alike", 1), ("unlike", 2)]).map(|(node, (how, kinds))| {
        let volumes = ["a", "b"].map(|name| format!("--volume {}", node.directory(name)));
        let mut ahead = vec![node.running("first", &volumes.join(" "), "still")];
        ahead.extend((0..WAITERS).map(|n| waiter(node, &format!("w{n}"), &volumes[n % kinds])));
        case(&format!("behind {WAITERS} {how}, for a volume"), move |round| {
            let _waiting = &ahead;
            holdover(node, round, "--cpus 1")
        })
    });
    compare(
        "Handover of a CPU, by the length of the queue",
        rounds(),
        in_turn.chain(last).collect(),
    );
}

/// Each round adds a waiter, and ends the job that runs.
pub fn in_turn<'a>(node: &'a Node, waiters: usize, wants: &'a str) -> (String, Turn<'a>) {
    let mut queue = VecDeque::from([node.running("first", wants, "slow")]);
    queue.extend((1..waiters).map(|n| waiter(node, &format!("w{n}"), wants)));
    case(&format!("{waiters} waiting"), move |round| {
        queue.push_back(waiter(node, round, wants));
        let mut holder = queue.pop_front().unwrap();
        let gap = gap(&holder, &queue[0]);
        assert!(holder.returned().success());
        gap
    })
}

pub fn waiter(node: &Node, label: &str, wants: &str) -> Job {
    let job = node.submit(label, wants, "slow");
    job.assert_waits("waiting");
    job
}

pub fn holdover(node: &Node, round: &str, wants: &str) -> Duration {
    let holder = node.running(&format!("a{round}"), wants, "slow");
    let next = node.submit(&format!("b{round}"), wants, "brief");
    next.assert_waits("waiting");
    hand_over(holder, next)
}

pub fn flock(node: &Node, round: &str) -> Duration {
    let spawn = |label: String, behaviour| {
        let mut flock = Command::new("flock");
        flock.args([&node.path("lock"), "taskset", "-c", &node.cpu.to_string()]);
        Job::spawn(flock, node.trace(&label), behaviour)
    };
    let holder = spawn(format!("a{round}"), "slow");
    holder.started();
    let next = spawn(format!("b{round}"), "brief");
    let queued =
        |line: &str| line.contains("->") && line.contains(&format!(" {} ", next.launcher()));
    until_true("flock waits", || {
        std::fs::read_to_string("/proc/locks").unwrap().lines().any(queued)
    });
    hand_over(holder, next)
}

/// A child that is forked and on its CPU already, and only has to wake and exec. It proves nothing of the holder's children.
fn floor(node: &Node, round: &str) -> Duration {
    let taskset = || {
        let mut taskset = Command::new("taskset");
        taskset.args(["-c", &node.cpu.to_string()]);
        taskset
    };
    let holder = Job::spawn(taskset(), node.trace(&format!("a{round}")), "slow");
    let mut waiter = taskset();
    waiter.arg(holdover_tests::workload()).args(["--after", &holder.started().pid.to_string()]);
    let next = Job::spawn(waiter, node.trace(&format!("b{round}")), "brief");
    until_true("it waits", || sh(&format!("cat /proc/{}/wchan", next.launcher())).contains("poll"));
    hand_over(holder, next)
}

pub fn hand_over(mut holder: Job, mut next: Job) -> Duration {
    let gap = gap(&holder, &next);
    assert!(holder.returned().success() && next.returned().success());
    gap
}

pub fn gap(holder: &Trace, next: &Trace) -> Duration {
    let pid = holder.started().pid;
    // A real job is older than the kernel's 10 ms limit on cgroup.events, and its successor is settled.
    std::thread::sleep(Duration::from_millis(40));
    send(pid, Signal::SIGUSR1);
    // Polling for the result would compete with what is measured.
    std::thread::sleep(Duration::from_millis(20));
    Duration::from_nanos(next.started().first.checked_sub(holder.last()).expect("an overlap"))
}
