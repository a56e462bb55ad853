//! `wait`.

use std::time::Duration;

use holdover_tests::{Job, LoopDevice, Node, Signal, overlap};

/// A `wait` in the background that has begun, and then a workload.
fn waiting(node: &Node, label: &str, args: &str) -> Job {
    let mut shell = node.shell(&format!("$H wait {args} && exec \"$@\""));
    shell.arg("bash");
    Job::spawn(shell, node.trace(label), "brief")
}

#[test]
fn it_returns_when_the_kernel_has_let_go_through_a_restart_and_not_for_a_namesake() {
    let mut node = Node::start();
    let data = node.directory("data");
    let a = node.running("a", &format!("--cpus 1 --volume {data} --grace 10m"), "stubborn");
    node.holdover("wait --no-wait").ok();
    node.holdover("wait --all --no-wait").assert_fails(124, "is running");
    node.holdover("delete a --force").ok();
    let subjects = ["a", &a.started().id, &node.cpu.to_string(), &data, ""];
    let waits: Vec<_> =
        subjects.iter().zip(0..).map(|(it, n)| waiting(&node, &format!("w{n}"), it)).collect();
    waits.iter().for_each(|wait| wait.assert_waits("still has pid"));
    node.holdover("wait a --timeout 20ms").assert_fails(124, "still has pid");
    let _namesake = node.running("namesake", "--name a", "");
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    a.finish();
    waits.iter().for_each(|wait| assert_eq!(overlap(&a, wait), Duration::ZERO));
}

#[test]
fn a_device_is_waited_for_whoever_has_it_open() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let stranger = node.stranger("stranger", &format!("open={disk}"));
    let wait = waiting(&node, "wait", &disk.to_string());
    wait.assert_waits("is open in pid");
    stranger.finish();
    assert_eq!(overlap(&stranger, &wait), Duration::ZERO);

    let unknown = node.holdover("wait finished-long-ago -o json");
    assert!(unknown.stderr.contains("nothing to wait for") && unknown.ok().contains("waited_ms"));
    node.holdover("wait /no/such/path").assert_fails(125, "No such file");
    node.holdover("wait a --socket absent").assert_fails(123, "no agent");
}
