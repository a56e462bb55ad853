//! The handover of a device, by the number of processes on the node.

use std::process::Command;
use std::time::{Duration, Instant};

use holdover_tests::{Crowd, Job, LoopDevice, Node, sh};

use crate::handover::hand_over;
use crate::stats::{case, compare, rounds};

const CROWD: usize = 2000;

pub fn run() {
    let (disk, usual, fallback) =
        (LoopDevice::attach(), Node::start(), Node::with_config("file_probes = false"));
    let has_probes = has_file_probes(&usual, &disk);
    if !has_probes {
        println!(
            "\nNOT MEASURED: this kernel refuses the file probes; make bench-vm has one that allows them"
        );
    }
    for crowd in [0, CROWD] {
        let _crowd = Crowd::of(crowd);
        let ours = |node: &Node, round: &str| {
            let (wants, [a, b]) = (
                format!("--device {disk}"),
                ["a", "b"].map(|prefix| format!("{prefix}{crowd}-{round}")),
            );
            let holder = node.running(&a, &wants, &format!("slow open={disk}"));
            let next = node.submit(&b, &wants, "brief");
            next.assert_waits("waiting");
            hand_over(holder, next)
        };
        let mut cases = vec![
            case("a fuser loop", |round| fuser(&usual, &format!("{crowd}-{round}"), &disk)),
            case("holdover, through procfs", |round| ours(&fallback, round)),
        ];
        cases.extend(
            has_probes.then(|| case("holdover, with the file probes", |round| ours(&usual, round))),
        );
        compare(&format!("Handover of a device with {crowd} more processes"), rounds() / 4, cases);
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
