//! The handover of a device, by the number of processes on the node.

use std::process::Command;
use std::time::{Duration, Instant};

use holdover_tests::{Crowd, Job, LoopDevice, Node, Plan, Reaped, sh};

use crate::handover::{WAITERS, hand_over, in_turn};
use crate::stats::{case, compare, rounds};

const CROWD: usize = 2000;

/// What else goes on during a handover.
#[derive(Clone, Copy, PartialEq)]
enum Scene {
    Empty,
    Sleepers,
    /// Each of the crowd has run since the last scan.
    Woken,
    Churn,
}

pub fn run() {
    let [disk, watched] = [(); 2].map(|()| LoopDevice::attach());
    let monitors = "allow.executables = ['/usr/bin/sleep']";
    let (usual, fallback) = (Node::with_config(monitors), Node::with_config("file_probes = false"));
    let has_probes = has_file_probes(&usual, &disk);
    if !has_probes {
        println!(
            "\nNOT MEASURED: this kernel refuses the file probes; make bench-vm has one that allows them"
        );
    }
    let mut monitor = Command::new("sh");
    monitor.args(["-c", &format!("exec /usr/bin/sleep 3600 <{watched}")]);
    let _monitor = Reaped(monitor.spawn().unwrap());
    for (scene, title) in [
        (Scene::Empty, "on the node as it is".to_owned()),
        (Scene::Sleepers, format!("with {CROWD} more processes")),
        (Scene::Woken, format!("with {CROWD} that have all run")),
        (Scene::Churn, format!("with {CROWD}, and 4 that fork and exit without end")),
    ] {
        let crowd = Crowd::of(if scene == Scene::Empty { 0 } else { CROWD });
        let label = |round: &str| format!("{}-{round}", scene as u8);
        let storm = (scene == Scene::Churn).then(|| Node::prepare(Plan::default()));
        let _storm = storm.as_ref().map(|node| node.stranger("storm", "storm=4 still"));
        let ours = |node: &Node, disk: &LoopDevice, round: &str| {
            let wants = format!("--device {disk}");
            let holder =
                node.running(&format!("a{}", label(round)), &wants, &format!("slow open={disk}"));
            let next = node.submit(&format!("b{}", label(round)), &wants, "brief");
            next.assert_waits("is running on");
            if scene == Scene::Woken {
                crowd.wake();
            }
            hand_over(holder, next)
        };
        let mut cases = vec![
            case("holdover, without the file probes", |round| ours(&fallback, &disk, round)),
            case("holdover, beside a monitor", |round| ours(&usual, &watched, round)),
        ];
        if has_probes {
            cases.push(case("holdover, with the file probes", |round| ours(&usual, &disk, round)));
        }
        if matches!(scene, Scene::Empty | Scene::Sleepers) {
            cases.push(case("a fuser loop", |round| fuser(&usual, &label(round), &disk)));
        }
        compare(&format!("Handover of a device {title}"), rounds() / 4, cases);
    }
}

/// One length at a time, since each waiter's processes are in the other's scan too.
pub fn long_queue() {
    let disk = LoopDevice::attach();
    let wants = format!("--device {disk}");
    for waiters in [1, WAITERS] {
        let node = Node::with_config("file_probes = false");
        let cases = vec![in_turn(&node, waiters, &wants)];
        compare("Handover of a device, without the file probes", rounds() / 2, cases);
    }
}

pub fn has_file_probes(node: &Node, disk: &LoopDevice) -> bool {
    node.holdover(&format!("run --device {disk} -- true")).ok();
    node.pins().join("v1/file_opened_link").exists()
}

/// With no pause, so that it is as quick as such a loop can be.
fn fuser(node: &Node, round: &str, disk: &LoopDevice) -> Duration {
    let holder = node.stranger(&format!("a{round}"), &format!("slow open={disk}"));
    let began = Instant::now();
    sh(&format!("fuser -s {disk}"));
    let pass = began.elapsed();
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("while fuser -s {disk}; do echo waiting >&2; done; exec \"$@\""),
        "sh",
    ]);
    let next = Job::spawn(shell, node.trace(&format!("b{round}")), "brief");
    next.assert_waits("waiting");
    // So that the exit falls anywhere in a pass.
    std::thread::sleep(pass.mul_f64(fastrand::Rng::with_seed(holdover_tests::now()).f64()));
    hand_over(holder, next)
}
