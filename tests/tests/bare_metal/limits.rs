//! Memory, and caps on device classes.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use holdover_tests::{GROUP, LoopDevice, Node, Plan, Signal, overlap};

#[test]
fn a_force_deleted_jobs_memory_counts_until_it_is_gone() {
    let node = Node::with_config("memory_pool = '100MiB'");
    let a = node.running("a", "--memory 60MiB", "stubborn");
    node.holdover("delete a --force").ok();
    node.holdover("run --no-wait --memory 40MiB -- true").ok();
    let b = node.submit("b", "--memory 41MiB", "brief");
    b.assert_waits("is draining and still holds 60 MiB of memory");
    node.holdover("run --no-wait -- true").ok();
    assert_eq!(node.status()["memory_held"]["bytes"], 60 << 20);
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    node.assert_nothing_left();
}

#[test]
fn a_job_cannot_use_more_memory_than_it_asked_for() {
    let node = Node::start();
    assert!(node.submit("fits", "--memory 64MiB", "memory=32 brief").returned().success());
    let mut over = node.submit("over", "--memory 64MiB", "memory=96 brief");
    assert_eq!(over.returned().signal(), Some(Signal::SIGKILL as i32));
    over.await_stderr("for using more than its --memory, 64 MiB");
    node.assert_nothing_left();
}

#[test]
fn memory_and_policies_that_cannot_be_are_refused_with_the_cause() {
    let node = Node::with_config("memory_pool = '100MiB'");
    for (flags, cause) in [
        ("--memory 101MiB", "101 MiB of memory can never fit: jobs may have 100 MiB"),
        ("--memory 512", "give a size with its unit"),
        ("--memory lots", "write a size such as"),
        (
            "--cpus 1 --policy numa=tight",
            "the values are best-effort, none, restricted, single-numa-node",
        ),
        ("--cpus 1 --policy restricted", "is not KEY=VALUE"),
        ("--cpus 1 --policy partition=root", "the agent's locked_policy"),
        ("--cpus 2 --policy pool=isolated", "isolated CPUs can never fit"),
    ] {
        node.holdover(&format!("run {flags} -- true")).assert_fails(125, cause);
    }
}

#[test]
fn a_user_at_the_cap_of_a_class_waits_and_another_goes_first() {
    let disks = [LoopDevice::attach(), LoopDevice::attach()];
    let mut node = Node::prepare(Plan::default());
    let paths = [0, 1].map(|at| disks[at].node_at(&node.path(&format!("disk{at}")), 61001));
    node.plan.config = format!("group = {GROUP}\n[devices.disk]\npaths = {paths:?}\nper_user = 1");
    node.start_agent();
    node.holdover("run --device disk:2 -- true").assert_fails(125, "one user may have 1");
    let a = node.running("a", &format!("--device {}", paths[0]), "");
    let b = node.submit("b", "--device disk:1", "brief");
    b.assert_waits("one user may have 1 device of class disk");
    node.user(61001).holdover("run --device disk:1 -- true").ok();
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
}
