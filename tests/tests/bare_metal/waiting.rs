//! `wait`.

use std::time::Duration;

use holdover_tests::{Job, LoopDevice, Node, Signal, overlap, send};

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
    let waits: Vec<_> = subjects
        .iter()
        .zip(0..)
        .map(|(subject, n)| waiting(&node, &format!("w{n}"), subject))
        .collect();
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

    node.holdover("wait /no/such/path").assert_fails(125, "No such file");
    node.holdover("wait a --socket absent").assert_fails(123, "no agent");
}

#[test]
fn a_subject_that_is_unknown_or_could_be_two_things_is_an_error() {
    let disks = [LoopDevice::attach(), LoopDevice::attach()];
    let mut node =
        Node::with_config(format!("devices.card.paths = ['{}', '{}']", disks[0], disks[1]));
    let data = node.directory("data");
    ["data", "done"]
        .into_iter()
        .for_each(|name| drop(node.holdover(&format!("run --name {name} -- true")).ok()));
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();
    for finished in ["done", "0123456789abcdef"] {
        node.holdover(&format!("wait {finished}")).ok();
    }
    node.holdover("wait nonesuch").assert_fails(125, "there is no job");

    let a = node.running("a", &format!("--volume {data} --device card:1"), "");
    node.holdover("run --name data -- true").ok();
    node.bash("$H wait data --no-wait").assert_fails(124, "a (");
    node.holdover("wait card:1 --no-wait").ok();
    node.holdover("wait card:2 --no-wait").assert_fails(124, "a (");
    node.holdover("wait card:3").assert_fails(125, "class card has 2 devices");
    let _card = node.running("card", "--device card:1", "");
    node.holdover("wait card:1 --no-wait").assert_fails(124, "is running");
    node.holdover("why card").assert_fails(125, "both a job and a resource");

    let _namesake = node.running("namesake", "--name data", "");
    node.bash("$H wait data").assert_fails(125, "both a job and a path");
    a.finish();
    node.bash("$H wait ./data").ok();
}

#[test]
fn a_time_limit_holds_though_the_agent_is_stopped() {
    let node = Node::start();
    send(node.agent_pid(), Signal::SIGSTOP);
    let began = ["wait --timeout 1ms", "run --wait 1ms -- true", "acquire a --wait 1ms"]
        .map(|args| waiting_with(&node, args));
    for mut command in began {
        assert_eq!(command.returned().code(), Some(124));
        assert!(command.stderr().contains("the agent does not answer"));
    }
}

fn waiting_with(node: &Node, args: &str) -> Job {
    // A call's own deadline is 30 s, and must not be what ends it.
    Job::spawn(node.shell(&format!("timeout -s KILL 25 $H {args}")), node.trace(&args[..3]), "")
}
