//! The agent can die at any time. Jobs do not notice, and none loses its protection.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use holdover_tests::{Node, Signal, freeze, overlap, send, until, until_true};

#[test]
fn what_ended_meanwhile_is_released_and_what_lives_is_held() {
    let mut node = Node::start();
    let volume = format!("--volume {}", node.directory("data"));
    let (mut ends, mut lives) =
        (node.running("ends", &volume, ""), node.running("lives", "--cpus 1", ""));
    let [after_ends, second, third] =
        [("after", &*volume), ("second", "--cpus 1"), ("third", "--cpus 1")].map(
            |(name, wants)| {
                let job = node.submit(name, wants, "brief");
                job.assert_waits("is running on");
                job
            },
        );

    node.stop_agent(Signal::SIGKILL);
    ends.finish();
    ends.await_stderr("no agent is listening");
    assert!(!ends.has_returned(), "run returned before its release");
    second.assert_waits("the job keeps its place");
    // The later waiter reconnects first.
    let main =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", second.launcher())).unwrap();
    let main = main.trim().parse().unwrap();
    freeze(main, true);
    node.start_agent();

    assert_eq!(overlap(&ends, &after_ends), Duration::ZERO);
    assert!(ends.returned().success());
    node.holdover("run --cpus 1 --no-wait -- true").assert_fails(124, &lives.started().id);
    lives.assert_running();
    assert_eq!(lives.signals(), [""; 0]);

    lives.finish();
    assert!(lives.returned().success());
    third.assert_waits("second (");
    freeze(main, false);
    assert_eq!(overlap(&lives, &second) + overlap(&second, &third), Duration::ZERO);
    node.assert_nothing_left();
}

#[test]
fn a_waiter_that_left_meanwhile_is_gone_at_once() {
    let mut node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    let mut waiters = ["interrupted", "killed"].map(|name| node.submit(name, "--cpus 1", ""));
    waiters.iter().for_each(|job| job.assert_waits("is running on"));

    node.stop_agent(Signal::SIGKILL);
    for (job, signal) in waiters.iter_mut().zip([Signal::SIGTERM, Signal::SIGKILL]) {
        send(job.launcher(), signal);
        assert_eq!(job.returned().signal(), Some(signal as i32));
    }
    node.start_agent();
    assert_eq!(node.holds().iter().map(|hold| hold["name"].clone()).collect::<Vec<_>>(), ["a"]);
    a.finish();
    node.assert_nothing_left();
    assert!(waiters.iter().all(|job| job.start().is_none()));
}

/// The cgroup v2 directory of a waiting job and its main process, once that is in it.
fn await_placed(node: &Node, name: &str) -> (PathBuf, u32) {
    let id = node.await_phase(name, "waiting")["id"].as_str().unwrap().to_owned();
    let root = node.cgroups().into_iter().find(|dir| dir.join("cgroup.events").exists()).unwrap();
    let dir = root.join(format!("hold-{id}"));
    let pid = || fs::read_to_string(dir.join("cgroup.procs")).ok()?.trim().parse().ok();
    let main = until("the waiter is in its cgroup", pid);
    (dir, main)
}

#[test]
fn a_cgroup_that_a_crash_left_in_some_hierarchies_only_is_removed() {
    let mut node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    let mut waiter = node.submit("waiter", "--cpus 1", "");
    let (dir, _) = await_placed(&node, "waiter");
    if node.cgroups().len() == 1 {
        eprintln!("NOT TESTED: a cgroup in some hierarchies only; this machine has one");
    }

    node.stop_agent(Signal::SIGKILL);
    send(waiter.launcher(), Signal::SIGTERM);
    waiter.returned();
    until_true("its cgroup v2 is removed", || fs::remove_dir(&dir).is_ok());
    node.start_agent();
    a.finish();
    node.assert_nothing_left();
}

#[test]
fn a_cgroup_is_removed_after_a_waiter_that_no_record_names_has_left_it() {
    let mut node = Node::start();
    let a = node.running("a", "--cpus 1", "");
    let mut waiter = node.submit("waiter", "--cpus 1", "");
    let (dir, main) = await_placed(&node, "waiter");
    // Answered after the step that stored its main process.
    node.holds();

    fs::write(dir.join("cgroup.freeze"), "1").unwrap();
    node.stop_agent(Signal::SIGKILL);
    send(waiter.launcher(), Signal::SIGKILL);
    waiter.returned();
    let journal = node.path("state/holds.jsonl");
    let whole = fs::read_to_string(&journal).unwrap();
    let named = whole.find(&format!(r#""main":{{"pid":{main},"#)).unwrap();
    fs::write(&journal, &whole[..=whole[..named].rfind('\n').unwrap()]).unwrap();
    node.start_agent();
    until_true("the removal waits", || node.log().contains(&format!("until pid {main} has")));
    fs::write(dir.join("cgroup.freeze"), "0").unwrap();
    a.finish();
    node.assert_nothing_left();
    assert!(waiter.start().is_none());
}

#[test]
fn a_drain_goes_on_where_it_was() {
    let mut node = Node::start();
    let a = node.running("a", "--cpus 1 --grace 10m", "stubborn");
    node.holdover("delete a --force").ok();
    a.await_signal(Signal::SIGTERM);
    let journal = node.path("state/holds.jsonl");
    holdover_tests::until_true("the signal is on record", || {
        std::fs::read_to_string(&journal).unwrap().contains("\"terminated\":true")
    });
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();

    let b = node.submit("b", "--name a --cpus 1", "");
    b.assert_waits("is draining");
    node.holdover(&format!("delete {} --grace 1", a.started().id)).ok();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(a.signals(), ["SIGTERM"]);
}

#[test]
fn a_running_job_stays_protected_when_the_state_is_destroyed() {
    let mut node = Node::start();
    let mut a = node.running("a", "--cpus 1", "");
    node.stop_agent(Signal::SIGKILL);
    std::fs::write(node.path("state/holds.jsonl"), "rubbish").unwrap();
    node.start_agent();

    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits(&format!("waiting: a ({})", a.started().id));
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert!(a.returned().success());
    assert!(node.log().contains("is damaged"));
}

#[test]
fn a_wait_has_its_limit_without_an_agent_too() {
    let mut node = Node::start();
    let _a = node.running("a", "--cpus 1", "");
    let mut b = node.submit("b", "--cpus 1 --wait 5s", "");
    b.assert_waits("is running on");
    node.stop_agent(Signal::SIGKILL);
    assert_eq!(b.returned().code(), Some(124));
    assert!(b.stderr().ends_with("the agent is not running\n"), "{}", b.stderr());
}

#[test]
fn a_clean_stop_leaves_jobs_alone_and_otherwise_nothing() {
    let mut node = Node::start();
    let mut a = node.running("a", "--cpus 1", "");
    assert!(node.stop_agent(Signal::SIGTERM).success());
    a.assert_running();
    node.start_agent();
    a.finish();
    assert!(a.returned().success());

    assert!(node.stop_agent(Signal::SIGINT).success());
    assert!(node.cgroups().is_empty() && !std::fs::exists(node.path("socket")).unwrap());
}

#[test]
fn a_job_with_no_record_at_all_keeps_its_cpu() {
    let mut node = Node::start();
    let mut a = node.running("a", "--cpus 1", "");
    node.stop_agent(Signal::SIGKILL);
    std::fs::remove_dir_all(node.path("state")).unwrap();
    for root in node.cgroups() {
        let _ = rustix::fs::removexattr(
            root.join(format!("hold-{}", a.started().id)),
            "trusted.holdover",
        );
    }
    node.start_agent();

    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits(&format!("unknown-{}", a.started().id));
    assert_eq!(a.signals(), [""; 0]);
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert!(a.returned().success());
}

#[test]
fn the_cgroup_root_cannot_change_under_running_jobs() {
    let (mut node, other) = (Node::start(), Node::prepare(Default::default()));
    let _a = node.running("a", "--cpus 1", "");
    node.stop_agent(Signal::SIGTERM);
    let moved =
        format!("agent --state-dir {} --cgroup-root {}", node.path("state"), other.cgroup_root());
    node.holdover(&moved).assert_fails(125, &format!("keep --cgroup-root {}", node.cgroup_root()));
    node.start_agent();
    node.await_phase("a", "running");
}

#[test]
fn cleanup_waits_for_the_agent_and_its_jobs_and_then_leaves_nothing() {
    let mut node = Node::start();
    let cleanup =
        format!("cleanup --state-dir {} --cgroup-root {}", node.path("state"), node.cgroup_root());
    let a = node.running("a", "--cpus 1", "");
    node.holdover(&cleanup).assert_fails(125, "stop it first");
    node.stop_agent(Signal::SIGKILL);
    node.holdover(&cleanup).assert_fails(125, "still have processes");
    assert!(std::fs::exists(node.path("state/holds.jsonl")).unwrap());

    a.finish();
    for _ in 0..2 {
        node.holdover(&cleanup).ok();
        let left = ["socket", "state"].map(|name| std::fs::exists(node.path(name)).unwrap());
        let pinned = node.all_pins().map(|dir| dir.exists());
        assert_eq!((left, node.cgroups(), pinned), ([false; 2], Vec::new(), [false; 3]));
    }
}

#[test]
fn a_command_with_a_time_limit_waits_for_an_agent_that_is_restarting() {
    let mut node = Node::start();
    node.stop_agent(Signal::SIGTERM);
    node.holdover("run -- true").assert_fails(123, "no agent is listening");
    assert_eq!(node.holdover("run --wait 50ms -- true").status.code(), Some(123));
    let mut job = node.submit("job", "--wait 10m", "brief");
    job.assert_waits("the agent is not running");
    node.start_agent();
    assert!(job.returned().success());
}
