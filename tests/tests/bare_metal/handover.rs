//! A job that is deleted and not gone keeps what it has.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use holdover_tests::{Job, LoopDevice, Node, Signal, freeze, overlap, send, sh, until_true};

/// A ignores SIGTERM, is deleted and then force-deleted, and B wants what conflicts with A's.
fn force_delete(node: &Node, a_wants: &str, b_wants: &str, held: &str) {
    let a = node.running("a", &format!("{a_wants} --grace 10m"), "stubborn");
    let mut then_run = node.shell("$H delete a && exec \"$@\"");
    then_run.arg("bash");
    let mut polite = Job::spawn(then_run, node.trace("delete"), "brief");
    a.await_signal(Signal::SIGTERM);
    node.holdover("delete a --force").ok();

    let b = node.submit("b", b_wants, "");
    b.assert_waits(&format!("a ({}) is draining and still holds {held}", a.started().id));
    a.assert_running();
    assert!(!polite.has_returned(), "delete returned while the job ran");

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert!(polite.returned().success());
    assert_eq!(overlap(&a, &polite), Duration::ZERO);
    b.finish();
    node.assert_nothing_left();
}

#[test]
fn a_force_deleted_job_keeps_its_cpu() {
    let node = Node::start();
    force_delete(&node, "--cpus 1", "--cpus 1", &format!("CPU {}", node.cpu));
}

#[test]
fn a_force_deleted_job_keeps_its_device_under_any_name() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let twin = node.path("twin");
    sh(&format!("cp -a {disk} {twin}"));
    force_delete(
        &node,
        &format!("--device {disk}"),
        &format!("--device {twin}"),
        &disk.to_string(),
    );
}

#[test]
fn a_force_deleted_job_keeps_its_volume_and_all_beneath() {
    let node = Node::start();
    let (outer, inner, link) =
        (node.directory("data"), node.directory("data/in/side"), node.path("link"));
    std::os::unix::fs::symlink(inner, &link).unwrap();
    force_delete(&node, &format!("--volume {outer}"), &format!("--volume {link}"), &outer);
}

/// The control: the same story, told to a scheduler that takes a deletion for an exit.
#[test]
fn without_holdover_the_same_story_overlaps() {
    let node = Node::prepare(Default::default());
    let pinned = |label, behaviour| {
        let mut taskset = Command::new("taskset");
        taskset.args(["-c", &node.cpu.to_string()]);
        Job::spawn(taskset, node.trace(label), behaviour)
    };
    let a = pinned("a", "stubborn");
    send(a.started().pid, Signal::SIGTERM);
    let b = pinned("b", "");
    assert_eq!(a.started().cpus, b.started().cpus);
    a.finish();
    assert!(overlap(&a, &b) > Duration::ZERO);
}

#[test]
fn a_volume_is_the_same_through_a_bind_mount_in_another_namespace() {
    let node = Node::start();
    let (data, alias, sibling) =
        (node.directory("data"), node.directory("alias"), node.directory("data2"));
    let _a = node.running("a", &format!("--volume {data}"), "");
    let bound = format!(
        "unshare -m sh -c 'mount --bind {data} {alias} && $H run --no-wait --volume {alias} -- true'"
    );
    node.bash(&bound).assert_fails(124, &format!("is running on {data}"));
    node.holdover(&format!("run --no-wait --volume {sibling} -- true")).ok();
}

#[test]
fn zero_grace_is_a_second_and_the_successor_may_take_the_name() {
    let node = Node::start();
    let mut a = node.running("a", "--name same --cpus 1 --grace 0", "stubborn");
    let asked = holdover_tests::now();
    node.holdover("delete same --force").ok();
    let b = node.submit("b", "--name same --cpus 1", "");

    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(a.returned().signal(), Some(libc::SIGKILL));
    let killed = node.event(&a.started().id, "killed").unwrap()["monotonic_ns"].as_u64().unwrap();
    assert!(killed - asked >= 1_000_000_000);
    b.assert_running();
    assert_eq!(b.signals(), [""; 0]);
}

#[test]
fn a_name_reaches_only_its_new_owner() {
    let node = Node::start();
    let a = node.running("a", "--name same --cpus 1 --grace 10m", "stubborn");
    node.holdover("delete same --force").ok();
    let mut b = node.submit("b", "--name same --cpus 1", "");
    b.assert_waits(&a.started().id);
    let why = node.holdover("why same").ok();
    assert!(why.lines().next().unwrap().ends_with("is waiting"), "{why}");

    node.holdover("delete same --grace 1").ok();
    assert_eq!(b.returned().code(), Some(125));
    assert!(b.start().is_none());
    let left = node.await_phase("same", "draining");
    assert!(left["kill_in_ms"].as_u64().unwrap() > 60_000, "{left}");
    node.holdover("delete same").assert_fails(125, &a.started().id);
    a.assert_running();
    assert_eq!(a.signals(), ["SIGTERM"]);
}

#[test]
fn a_daemonised_child_keeps_the_hold() {
    let node = Node::start();
    let mut a = node.running("a", "--cpus 1 --grace 10m", "daemon stubborn");
    a.await_signal(Signal::SIGTERM);
    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is draining");
    let hold = node.await_phase("a", "draining");
    assert_eq!(hold["blockers"][0]["pid"], a.started().pid);
    a.await_stderr(&format!("still has pid {}", a.started().pid));
    assert!(!a.has_returned(), "run returned while the job's child ran");

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert!(a.returned().success());
}

/// A launcher would inherit the child. Without one, only the cgroup shows it.
#[test]
fn a_child_that_outlives_the_launcher_and_the_main_process_keeps_the_hold() {
    let node = Node::start();
    let mut shell = node
        .shell("exec $H run --name a --cpus 1 --grace 10m -- bash -c '\"$@\" & wait' bash \"$@\"");
    shell.arg("bash");
    let a = Job::spawn(shell, node.trace("a"), "stubborn");
    let main = holdover_tests::proc_status(a.started().pid, "PPid").unwrap().parse().unwrap();
    send(a.launcher(), Signal::SIGKILL);
    until_true("the main process has ended", || !holdover_tests::is_alive(main));
    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is draining");

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
}

#[test]
fn a_job_deleted_in_the_queue_never_runs() {
    let node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    let mut b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is running on");
    node.holdover("delete b").ok();
    assert_eq!(b.returned().code(), Some(125));
    assert!(b.stderr().contains("did not start: it was deleted"));
    a.finish();
    node.assert_nothing_left();
    assert!(b.start().is_none());
}

#[test]
fn a_job_deleted_between_its_grant_and_its_exec_leaks_nothing() {
    let node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    let mut b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is running on");
    let main = node.await_phase("b", "waiting")["pid"].as_u64().unwrap() as u32;
    until_true("b is in its cgroup", || {
        sh(&format!("cat /proc/{main}/cgroup"))
            .lines()
            .any(|line| line.starts_with("0::") && line.contains("/hold-"))
    });
    freeze(main, true);
    a.finish();
    node.await_phase("b", "running");

    node.holdover("delete b").ok();
    assert!(!holdover_tests::is_alive(main), "reported gone, and it is not");
    assert_eq!(b.returned().signal(), Some(libc::SIGTERM));
    assert!(b.start().is_none());
    node.assert_nothing_left();
}

#[test]
fn a_late_or_repeated_release_leaves_the_next_owner_alone() {
    let node = Node::start();
    let mut a = node.running("a", "--name same --cpus 1", "");
    let id = a.started().id;
    // The agent hears of the launcher's end only after B has the CPU and the name.
    send(a.launcher(), Signal::SIGSTOP);
    a.finish();
    until_true("a is released", || node.holds().is_empty());
    let b = node.running("b", "--name same --cpus 1", "");

    send(a.launcher(), Signal::SIGCONT);
    assert!(a.returned().success());
    node.holdover(&format!("delete {id} --force")).assert_fails(125, "no job");
    node.holdover("run --cpus 1 --no-wait -- true").assert_fails(124, &b.started().id);
    assert_eq!(node.await_phase("same", "running")["id"], b.started().id);
    b.assert_running();
    assert_eq!(b.signals(), [""; 0]);
}

#[test]
fn a_job_whose_launcher_is_killed_drains() {
    let node = Node::start();
    let a = node.running("a", "--cpus 1 --grace 10m", "stubborn");
    send(a.launcher(), Signal::SIGKILL);
    a.await_signal(Signal::SIGTERM);
    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is draining");
    assert_eq!(node.await_phase("a", "draining")["cause"], "orphaned");

    node.holdover("delete a --grace 1").ok();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
}

#[test]
fn a_job_that_overruns_is_terminated() {
    let node = Node::start();
    let ran = node.holdover("run --max-runtime 100ms -- sleep 600");
    assert_eq!(ran.status.signal(), Some(libc::SIGTERM));
    node.assert_nothing_left();
    assert!(node.events().iter().any(|event| event["cause"] == "overran"));
}
