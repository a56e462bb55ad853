//! More events, processes and calls than there is room or time for.

use std::fs;
use std::time::Duration;

use holdover_tests::{
    GROUP, Job, LoopDevice, Node, Plan, Signal, bpf, overlap, send, state, until, until_true,
};

/// The ring has 256 KiB, and an event takes 24 bytes.
const RING_EVENTS: usize = (256 << 10) / 24;

/// A job whose last process is not its main one, so that only its cgroup tells of its end, and its successor.
fn holdover_and_waiter(node: &Node) -> (Job, Job) {
    let a = node.running("a", "--cpus 1 --grace 1h", "daemon stubborn");
    a.await_signal(Signal::SIGTERM);
    let b = node.submit("b", "--cpus 1", "brief");
    b.assert_waits("is draining");
    (a, b)
}

/// The removal of a watch is an event too, after which the agent checks the job. That must be over.
fn unwatch_file(node: &Node, job: &Job) {
    let inotify = bpf::unwatch_file(node.agent_pid(), &node.job_cgroup(job));
    until_true("the agent has read it", || rustix::io::ioctl_fionread(&inotify) == Ok(0));
    node.status();
}

fn stop(node: &Node) {
    send(node.agent_pid(), Signal::SIGSTOP);
    let threads = || fs::read_dir(format!("/proc/{}/task", node.agent_pid())).unwrap().flatten();
    until_true("the agent has stopped", || {
        threads().all(|task| {
            matches!(state(task.file_name().to_str().unwrap().parse().unwrap()), 'T' | 'X')
        })
    });
}

#[test]
fn an_exit_that_a_full_ring_drops_is_found() {
    let node = Node::start();
    let (noisy, (a, b)) = (node.running("noisy", "", ""), holdover_and_waiter(&node));
    let (inside, outside) = (node.job_cgroup(&noisy), node.spare_cgroup(None));
    unwatch_file(&node, &a);
    stop(&node);
    let pid = noisy.started().pid.to_string();
    for dir in [&outside, &inside].into_iter().cycle().take(RING_EVENTS.next_multiple_of(2) + 2) {
        fs::write(format!("{dir}/cgroup.procs"), &pid).unwrap();
    }
    a.finish();
    send(node.agent_pid(), Signal::SIGCONT);

    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert!(node.status()["evidence"]["lost_events"].as_u64().unwrap() > 0);
    assert!(!node.log().contains("before any event"), "only the sweep found it");
    node.await_phase("noisy", "running");
    assert_eq!(noisy.signals(), [""; 0]);
}

#[test]
fn an_exit_for_which_the_kernel_skips_the_probe_is_announced_by_the_file() {
    let node = Node::start();
    let (a, b) = holdover_and_waiter(&node);
    bpf::unwatch(node.agent_pid(), &node.job_cgroup(&a));
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(node.event(&a.started().id, "released").unwrap()["via"], "cgroupfs");
    assert!(!node.log().contains("before any event"), "only the sweep found it");
}

#[test]
fn an_exit_of_which_the_kernel_says_nothing_is_found() {
    let node = Node::start();
    let (a, b) = holdover_and_waiter(&node);
    bpf::unwatch(node.agent_pid(), &node.job_cgroup(&a));
    unwatch_file(&node, &a);
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    until_true("the log says so", || node.log().contains("before any event"));
}

#[test]
fn a_job_that_does_not_fit_in_the_probes_map_is_watched_by_the_file() {
    let node = Node::start();
    bpf::fill_watched(node.agent_pid());
    let (a, b) = holdover_and_waiter(&node);
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(node.event(&a.started().id, "released").unwrap()["via"], "cgroupfs");
    node.assert_nothing_left();
}

fn last_fork(job: &Job) -> u64 {
    fs::read(job.0.with_extension("storm")).unwrap().try_into().map_or(0, u64::from_le_bytes)
}

#[test]
fn a_job_that_forks_faster_than_it_can_be_listed_is_held_until_the_last_has_gone() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let wants = format!("--cpus 1 --device {disk}");
    // With the launcher, which inherits each orphan, and then by the cgroup alone.
    let ends: [fn(&Job); 2] = [|job| job.finish(), |job| send(job.launcher(), Signal::SIGKILL)];
    for (round, end) in ends.into_iter().enumerate() {
        let storm = format!("open={disk} storm=4");
        let a = node.running(&format!("a{round}"), &format!("{wants} --grace 1"), &storm);
        let b = node.submit(&format!("b{round}"), &wants, "brief");
        b.assert_waits("is running on");
        end(&a);
        b.started();
        node.assert_nothing_left();
        assert!(last_fork(&a) > a.last(), "the storm did not outlive its main process");
        assert!(last_fork(&a) < b.started().first, "it forked after its successor had started");
    }
}

#[test]
fn with_no_pid_to_be_had_the_agent_still_kills_and_hands_over() {
    let mut node = Node::prepare(Plan::default());
    // An agent turns the controller on, where it is cgroup v2's.
    node.start_agent();
    node.stop_agent(Signal::SIGTERM);
    let cage = node.spare_cgroup(Some("pids"));
    node.plan.wrapper = format!("echo $$ >{cage}/cgroup.procs; exec");
    node.start_agent();
    let a = node.running("a", "--cpus 1 --grace 1h", "stubborn");
    let b = node.submit("b", "--cpus 1", "brief");
    until_true("it is in its cgroup", || {
        node.holds().iter().filter(|hold| !hold["pid"].is_null()).count() == 2
    });
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    b.assert_waits("a (");
    let c = node.running("c", "", "");

    fs::write(format!("{cage}/pids.max"), "0").unwrap();
    node.holdover("delete a --force").ok();
    a.await_signal(Signal::SIGTERM);
    node.holdover(&format!("delete {} --force --grace 1", a.started().id)).ok();
    c.finish();
    a.await_end();
    fs::write(format!("{cage}/pids.max"), "max").unwrap();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(a.signals(), ["SIGTERM"]);
    node.assert_nothing_left();
}

#[test]
fn a_stopped_agent_frees_nothing_and_catches_up_when_it_goes_on() {
    let node = Node::start();
    let volume = format!("--volume {}", node.directory("data"));
    let (a, b) = holdover_and_waiter(&node);
    let lives = node.running("lives", &volume, "");
    let mut leaves = node.submit("leaves", &volume, "");
    leaves.assert_waits("lives (");

    stop(&node);
    a.finish();
    send(leaves.launcher(), Signal::SIGKILL);
    leaves.returned();
    let comes = node.submit("comes", &volume, "brief");
    assert!(b.start().is_none());
    send(node.agent_pid(), Signal::SIGCONT);

    assert_eq!(overlap(&a, &b), Duration::ZERO);
    comes.assert_waits("lives (");
    lives.finish();
    assert_eq!(overlap(&lives, &comes), Duration::ZERO);
    node.assert_nothing_left();
    assert!(leaves.start().is_none());
}

#[test]
fn handovers_go_on_past_clients_that_stall_flood_and_never_read() {
    let node = Node::with_config(format!("group = {GROUP}"));
    let (a, b) = holdover_and_waiter(&node);
    let (root, user) = (node.user(0), node.user(61001));
    let mut pests = [
        root.pest("idle 200"),
        root.pest("half 200"),
        root.pest("deaf Events 60"),
        root.pest("deaf Status 60"),
        user.pest("flood Status 1000"),
        user.pest("flood Submit 100"),
        user.pest("junk"),
    ];
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    node.user(61002).holdover("run --cpus 1 -- true").ok();
    node.holdover("status").ok();
    pests.iter_mut().for_each(|pest| pest.assert_alive());
    drop(pests);
    node.assert_nothing_left();
}

#[test]
fn a_user_at_a_limit_is_told_so_at_once_and_others_are_served() {
    let node = Node::with_config(format!("group = {GROUP}\nmax_jobs_per_user = 2"));
    let (user, other) = (node.user(61001), node.user(61002));
    let holder = user.submit("holder", "--cpus 1", "");
    holder.started();
    let waiter = user.submit("waiter", "--cpus 1", "brief");
    waiter.assert_waits("is running on");
    user.holdover("run -- true").assert_fails(125, "the limit of 2 jobs");
    other.holdover("run -- true").ok();

    for (pest, command, limit) in [
        ("deaf Events 64", "events", "64 readers of events"),
        ("half 200", "status", "70 unfinished calls"),
        ("idle 70", "status", "70 connections"),
    ] {
        // A connection that was still closing costs a pest one of its own, so another joins it.
        let mut pests = Vec::new();
        until("it is refused", || {
            pests.push(user.pest(pest));
            Some(user.holdover(command)).filter(|output| !output.status.success())
        })
        .assert_fails(125, limit);
        other.holdover(command).ok();
        drop(pests);
        until_true("it is served again", || user.holdover(command).status.success());
    }
    holder.finish();
    assert_eq!(overlap(&holder, &waiter), Duration::ZERO);
    until_true("it may run more", || user.holdover("run -- true").status.success());
    until_true("only root's thread is left", || {
        let threads = fs::read_dir(format!("/proc/{}/task", node.agent_pid())).unwrap().flatten();
        let names = threads.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        names.filter(|name| name == "user\n").count() == 1
    });
}

#[test]
fn a_waiter_that_comes_back_to_a_limit_keeps_its_place() {
    let mut node = Node::with_config(format!("group = {GROUP}\nmax_jobs_per_user = 1"));
    let holder = node.running("holder", "--cpus 1", "");
    let waiter = node.user(61001).submit("waiter", "--cpus 1", "brief");
    waiter.assert_waits("is running on");
    let main = node.await_phase("waiter", "waiting")["pid"].as_u64().unwrap() as u32;
    send(main, Signal::SIGSTOP);
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    let pest = node.user(61001).pest("idle 67");
    send(main, Signal::SIGCONT);
    waiter.assert_waits("67 connections to the agent");
    drop(pest);
    holder.finish();
    assert_eq!(overlap(&holder, &waiter), Duration::ZERO);
}

#[test]
fn users_cannot_take_the_descriptors_that_root_and_the_engine_need() {
    let wrapper = "ulimit -n 512; exec setpriv --bounding-set -sys_resource".into();
    let node = Node::with(Plan { config: format!("group = {GROUP}"), wrapper, pool: None });
    let _first = node.user(61001).pest("idle 600");
    let user = node.user(61002);
    // One user has at most half of what users may have between them.
    until_true("there is room for it", || user.holdover("status").status.success());
    let _second = node.user(61003).pest("idle 600");
    node.holdover("run --cpus 1 -- true").ok();
    until("there is room to tell it", || {
        Some(user.holdover("status")).filter(|output| output.status.code() != Some(123))
    })
    .assert_fails(125, "users have between them the limit of 64 connections");
    assert!(!node.log().contains("Too many open files"));
}

#[test]
fn a_request_that_is_too_large_is_refused_with_the_limit() {
    let node = Node::start();
    let long = node.directory(&vec!["d".repeat(250); 12].join("/"));
    let volumes = |count| format!("run {} -- true", format!("--volume {long} ").repeat(count));
    node.holdover(&volumes(3)).ok();
    node.holdover(&volumes(8)).assert_fails(125, "at most 24 KiB");
    node.holdover(&volumes(32)).assert_fails(125, "the limit is: 65536 bytes");
    let deep = format!("--volume {} ", node.directory(&["d"; 600].join("/")));
    node.holdover(&format!("run {deep}{deep} -- true"))
        .assert_fails(125, "at most 1024 directories");
    let said = node.user(0).call("call Delete x 60000");
    assert!(said.starts_with("5 you have no job xxx") && said.len() < 1000, "{said}");
    node.assert_nothing_left();
}
