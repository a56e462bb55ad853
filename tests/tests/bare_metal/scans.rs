//! A scan reads only what can have changed, and ends however fast processes start.

use std::fs;

use holdover_tests::{Crowd, LoopDevice, Node, Plan, sh, until_true};

fn node() -> Node {
    let node = Node::with_config("file_probes = false");
    let status = node.holdover("status").ok();
    assert!(
        !status.contains("no task iterators") && !status.contains("no eBPF"),
        "CANNOT RUN: this kernel refuses the iterators: {status}"
    );
    node
}

#[test]
fn a_process_that_was_read_before_it_got_the_device_blocks_it() {
    for how in ["open", "map"] {
        let (disk, node) = (LoopDevice::attach(), node());
        let keeper = node.stranger("keeper", &format!("still mailbox={how}"));
        node.holdover(&format!("run --device {disk} -- true")).ok();
        node.stranger("sender", &format!("send={disk}")).finish();
        until_true("the keeper has it", || !fs::exists(node.path("mailbox")).unwrap());
        let job = node.submit("job", &format!("--device {disk}"), "");
        job.assert_waits(&format!("is open in pid {}", keeper.started().pid));
    }
}

#[test]
fn a_sleeper_that_was_read_for_another_device_blocks_its_own() {
    let ([other, disk], node) = ([(); 2].map(|()| LoopDevice::attach()), node());
    let sleeper = node.stranger("sleeper", &format!("still open={disk}"));
    node.holdover(&format!("run --device {other} -- true")).ok();
    let job = node.submit("job", &format!("--device {disk}"), "");
    job.assert_waits(&format!("is open in pid {}", sleeper.started().pid));
}

#[test]
fn among_many_processes_a_sleeper_blocks_the_device_that_it_has() {
    for how in ["open", "map", "thread"] {
        let ([other, disk], node) = ([(); 2].map(|()| LoopDevice::attach()), node());
        // Those that start after the agent's first scan have the kernel walk them.
        let _crowd = Crowd::of(100);
        let sleeper = node.stranger("sleeper", &format!("still {how}={disk} name={other}"));
        node.holdover(&format!("run --device {other} -- true")).ok();
        let job = node.submit("job", &format!("--device {disk}"), "");
        job.assert_waits(&format!("is open in pid {}", sleeper.started().pid));
    }
}

#[test]
fn a_sleeper_whose_descriptors_another_process_has_changed_blocks() {
    let (disk, node) = (LoopDevice::attach(), node());
    let sleeper = node.stranger("sleeper", &format!("still sibling={disk}"));
    let (pid, go) = (sleeper.started().pid, sleeper.0.with_extension("go"));
    node.holdover(&format!("run --device {disk} -- true")).ok();
    fs::write(&go, "").unwrap();
    until_true("the other has exited", || sh(&format!("ps -o state= --ppid {pid}")) == "Z");
    let job = node.submit("job", &format!("--device {disk}"), "");
    job.assert_waits(&format!("is open in pid {pid}"));
}

#[test]
fn under_a_fork_storm_a_device_is_handed_over_unless_the_storm_has_it() {
    let ([free, open, mapped], node) = ([(); 3].map(|()| LoopDevice::attach()), node());
    // The storm ends with this directory.
    let elsewhere = Node::prepare(Plan::default());
    elsewhere.stranger("storm", &format!("open={open} map={mapped} storm=2")).finish();
    node.holdover(&format!("run --device {free} -- true")).ok();
    for disk in [&open, &mapped] {
        node.submit(&disk.to_string().replace('/', ""), &format!("--device {disk}"), "")
            .assert_waits("is open in pid");
    }
}

#[test]
fn under_a_fork_storm_a_volume_is_handed_over_unless_the_storm_writes_to_it() {
    for how in ["write", "share"] {
        let (node, elsewhere) = (node(), Node::prepare(Plan::default()));
        let [free, written] = ["free", "written"].map(|name| node.directory(name));
        let mut first = node.running("first", &format!("--volume {free}"), "");
        let mut second = node.running("second", &format!("--volume {written}"), "");
        elsewhere.stranger("storm", &format!("{how}={written}/file storm=2")).finish();
        first.finish();
        assert!(first.returned().success());
        second.finish();
        let next = node.submit("next", &format!("--volume {written}"), "brief");
        next.assert_waits("is open for writing in pid");
        drop(elsewhere);
        assert!(second.returned().success());
        next.started();
    }
}
