//! A device or a CPU that is out of service.

use std::fs;

use holdover_tests::{LoopDevice, Node, Signal, proc_status, send, until_true};

const ALICE: u32 = 61001;

#[test]
fn a_cordoned_device_finishes_its_job_and_stays_out_until_it_is_put_back() {
    let gpus = [(); 2].map(|()| LoopDevice::attach());
    let mut node = Node::with_gpus(&gpus, "");
    let (first, second) = (node.path("gpu0"), node.path("gpu1"));
    let running = node.running("running", "--gpus 1", "");
    node.user(ALICE)
        .holdover(&format!("cordon {first} --reason mine"))
        .assert_fails(125, "only root");
    node.holdover(&format!("cordon {second} /dev/null --reason typo"))
        .assert_fails(125, "no member of a class");
    // Another node with the same numbers is the same device.
    node.holdover(&format!("cordon {} --reason ECC", gpus[0])).ok();
    let large = node.user(ALICE).submit("large", "--gpus 2", "");
    large.assert_waits("is cordoned: ECC");
    running.assert_running();
    running.finish();

    send(node.agent_pid(), Signal::SIGHUP);
    until_true("it has reloaded", || node.log().contains("is reloaded"));
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    assert_eq!(
        node.holdover("run --no-wait --gpus 1 -- printenv HOLDOVER_DEVICES").ok().trim(),
        second
    );
    node.holdover(&format!("run --no-wait --device {} -- true", gpus[0]))
        .assert_fails(124, "is cordoned: ECC");
    node.holdover(&format!("wait --no-wait {first}")).assert_fails(124, "is cordoned: ECC");
    let why = node.user(ALICE).holdover("why large").ok();
    assert!(why.contains("Next: ask root to put"), "{why}");
    assert!(large.start().is_none());

    node.holdover(&format!("uncordon {first}")).ok();
    large.started();
}

#[test]
fn a_cordoned_cpu_is_neither_granted_nor_shared() {
    let node = Node::start();
    let (cpu, shared) = (node.cpu, node.running("shared", "", ""));
    let runs_there = || {
        holdover_tests::cpus(&proc_status(shared.started().pid, "Cpus_allowed_list").unwrap())
            .contains(&cpu)
    };
    node.holdover("cordon cpu:0 --reason hot").assert_fails(125, "in no pool");
    node.holdover(&format!("cordon cpu:{cpu} --reason hot")).ok();
    assert!(!runs_there());
    node.holdover("run --no-wait --cpus 1 -- true")
        .assert_fails(124, &format!("CPU {cpu} is cordoned: hot"));
    node.holdover(&format!("uncordon cpu:{cpu}")).ok();
    assert!(runs_there());
    node.holdover(&format!("uncordon cpu:{cpu}")).assert_fails(125, "is not cordoned");
    node.holdover(&format!("cordon {cpu} --reason gpu"))
        .assert_fails(125, "write CPUs as cpu:LIST");
}

#[test]
fn a_cordon_outlasts_the_state_and_one_that_cannot_be_stored_is_refused() {
    let mut node = Node::with_config("history_dir = '{dir}/disk'");
    node.holdover(&format!("cordon cpu:{} --reason hot", node.cpu)).ok();
    node.stop_agent(Signal::SIGKILL);
    fs::remove_dir_all(node.path("state")).unwrap();
    node.start_agent();
    node.directory("disk/cordons-v1.new");
    node.holdover(&format!("uncordon cpu:{}", node.cpu)).assert_fails(125, "cannot write");
    node.holdover("run --no-wait --cpus 1 -- true").assert_fails(124, "is cordoned: hot");
}
