//! Measures the handover, from a holder's last instruction to its successor's first, beside `flock`.
//!
//! The contenders take turns, so that all meet the same machine.

use std::process::Command;
use std::time::Duration;

use holdover_tests::{GROUP, Job, LoopDevice, Node, Signal, proc_status, send, until_true};

const ROUNDS: usize = 100;

/// One handover, given a label for its files.
type Round<'a> = &'a dyn Fn(&str) -> Duration;

fn main() {
    quiet();
    // Apart, because the clients' descriptors would lengthen each scan for a device.
    beset();
}

fn quiet() {
    let (disk, node, fallback) =
        (LoopDevice::attach(), Node::start(), Node::with_config("ebpf = false"));
    let (volume, device) =
        (format!("--volume {}", node.directory("volume")), format!("--device {disk}"));
    compare(&[
        ("flock + taskset", &|round| flock(&node, round)),
        ("CPU", &|round| holdover(&node, round, "--cpus 1")),
        ("CPU, without eBPF", &|round| holdover(&fallback, round, "--cpus 1")),
        ("volume", &|round| holdover(&node, round, &volume)),
        ("device", &|round| holdover(&node, round, &device)),
    ]);
    println!(
        "the agent's resident memory afterwards: {}",
        proc_status(node.agent_pid(), "VmRSS").unwrap()
    );
}

/// The flood takes CPU time from both contenders.
fn beset() {
    let node = Node::with_config(format!("group = {GROUP}"));
    let _stalled = ["idle 200", "half 200", "deaf Events 60"].map(|words| node.user(0).pest(words));
    let _flood = node.user(61001).pest("flood Status 1000");
    println!("\nwith 460 stalled clients, and a user who keeps 1000 calls under way:");
    compare(&[
        ("flock + taskset", &|round| flock(&node, round)),
        ("CPU", &|round| holdover(&node, round, "--cpus 1")),
    ]);
}

/// The first case is the peer.
fn compare(cases: &[(&str, Round)]) {
    let mut times = vec![Vec::new(); cases.len()];
    for round in 0..ROUNDS {
        for (index, (_, case)) in cases.iter().enumerate() {
            times[index].push(case(&format!("{round}-{index}")).as_secs_f64() * 1e3);
        }
    }

    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    println!("{:20} {:>10} {:>10} {:>8}", "handover", "median ms", "p99 ms", "x flock");
    for ((name, _), mine) in cases.iter().zip(&times) {
        let (median, p99) = (mine[ROUNDS / 2], mine[ROUNDS * 99 / 100 - 1]);
        println!("{name:20} {median:10.2} {p99:10.2} {:8.2}", median / times[0][ROUNDS / 2]);
    }
}

fn holdover(node: &Node, round: &str, wants: &str) -> Duration {
    let holder = node.running(&format!("a{round}"), wants, "");
    let next = node.submit(&format!("b{round}"), wants, "brief");
    next.assert_waits("waiting");
    hand_over(holder, next)
}

fn flock(node: &Node, round: &str) -> Duration {
    let spawn = |label: String, behaviour| {
        let mut flock = Command::new("flock");
        flock.args([&node.path("lock"), "taskset", "-c", &node.cpu.to_string()]);
        Job::spawn(flock, node.trace(&label), behaviour)
    };
    let holder = spawn(format!("a{round}"), "");
    holder.started();
    let next = spawn(format!("b{round}"), "brief");
    let queued =
        |line: &str| line.contains("->") && line.contains(&format!(" {} ", next.launcher()));
    until_true("flock waits", || {
        std::fs::read_to_string("/proc/locks").unwrap().lines().any(queued)
    });
    hand_over(holder, next)
}

fn hand_over(mut holder: Job, mut next: Job) -> Duration {
    // A real job is older than the kernel's 10 ms limit on cgroup.events, and its successor is settled.
    std::thread::sleep(Duration::from_millis(40));
    send(holder.started().pid, Signal::SIGUSR1);
    // Polling for the result would compete with what is measured.
    std::thread::sleep(Duration::from_millis(20));
    assert!(holder.returned().success() && next.returned().success());
    Duration::from_nanos(next.started().first.checked_sub(holder.last()).expect("an overlap"))
}
