//! Root's override. The stuck job's own is in the machine's scenarios.

use holdover_tests::{Job, LoopDevice, Node, Outcome, Signal, until_true};
use serde_json::Value;

#[test]
fn an_abandoned_workload_blocks_nobody_and_who_and_why_outlast_a_restart() {
    let (disk, mut node) = (LoopDevice::attach(), Node::start());
    let mut shell = node.shell(&format!(
        "echo $$ >{}/cgroup.procs; $H acquire a --cpus 1 --device {disk} --cgroup-of $$; exec \"$@\"",
        node.spare_cgroup(None)
    ));
    shell.arg("bash");
    let a = Job::spawn(shell, node.trace("a"), &format!("open={disk}"));
    a.started();
    let id = node.await_phase("a", "running")["id"].as_str().unwrap().to_owned();
    let abandon = |node: &Node, id: &str, reason: &str| {
        Outcome::of(
            node.command("abandon").args([id, "--reason", reason]).env("SUDO_USER", "alice"),
        )
    };
    abandon(&node, &id, "why not").assert_fails(125, "is not draining");
    node.holdover("release a").ok();
    abandon(&node, "a", "by name").assert_fails(125, "not a hold's id");
    abandon(&node, &id, " ").assert_fails(125, "give a reason");
    let wants = format!("--cpus 1 --device {disk}");
    let mut b = node.submit("b", &wants, "brief");
    b.assert_waits("is draining");

    assert!(abandon(&node, &id, "it hangs\x1b[2J").ok().contains("by alice as root"));
    assert!(b.returned().success());
    node.stop_agent(Signal::SIGTERM);
    assert!(node.log().contains("by alice as root") && !node.log().contains('\x1b'));
    node.start_agent();
    node.holdover(&format!("run {wants} -- true")).ok();
    let events = node.holdover("events --all -o json").ok();
    let event: Value = serde_json::from_str(
        events.lines().find(|line| line.contains(r#""kind":"abandoned""#)).unwrap(),
    )
    .unwrap();
    assert!(event["id"] == id && event["reason"] == "it hangs\x1b[2J", "{event}");
    assert!(
        event["by"].as_str().unwrap().starts_with("alice")
            && event["detail"].as_str().unwrap().contains("CPU")
    );

    // It is not called finished while it runs.
    assert_eq!(node.await_phase("a", "draining")["stage"], "abandoned");
    abandon(&node, &id, "again").assert_fails(125, "abandoned already");
    a.finish();
    node.assert_nothing_left();
}

#[test]
fn abandoning_a_leak_ends_its_hold_and_does_not_excuse_a_stranger() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let mut a = node.running("a", &format!("--device {disk}"), "");
    let stranger = node.stranger("stranger", &format!("open={disk}"));
    a.finish();
    until_true("it has leaked", || node.holds()[0]["stage"] == "vacated");
    node.holdover(&format!("abandon {} --reason leaked", a.started().id)).ok();
    assert!(a.returned().success() && node.holds().is_empty());
    assert!(node.holdover("why a").ok().contains("was abandoned"));
    let named = format!("open in pid {}", stranger.started().pid);
    node.holdover(&format!("run --device {disk} --no-wait -- true")).assert_fails(124, &named);
}
