//! How the agent learns of an exit, and what it costs to wait for one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use holdover_tests::{Job, Node, Plan, Signal, overlap, proc_status, until_true};

/// Whether every thread of the agent sleeps with no timeout, so that only an event can wake it.
fn sleeps_for(node: &Node, least_ms: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", node.agent_pid())).unwrap();
    threads.flatten().all(|thread| {
        let call = fs::read_to_string(thread.path().join("syscall")).unwrap_or_default();
        let fields: Vec<_> = call.split(' ').collect();
        // Both futex and the epoll calls take their timeout as the fourth argument.
        match (fields[0].parse::<libc::c_long>(), fields.get(4)) {
            (Ok(libc::SYS_futex), Some(&"0x0")) => true,
            (Ok(_), Some(timeout)) => {
                let ms = u64::from_str_radix(timeout.trim_start_matches("0x"), 16).unwrap() as u32;
                ms >= least_ms && wchan(&thread.path()).contains("poll")
            }
            _ => false,
        }
    })
}

fn wchan(thread: &std::path::Path) -> String {
    fs::read_to_string(thread.join("wchan")).unwrap_or_default()
}

/// The kernel's description of all the agent's descriptors.
fn descriptors(node: &Node) -> String {
    let all = fs::read_dir(format!("/proc/{}/fdinfo", node.agent_pid())).unwrap();
    all.flatten().filter_map(|fd| fs::read_to_string(fd.path()).ok()).collect()
}

/// Whether inotify is to tell it of a change in some file, as it would for `cgroup.events`.
fn watches_a_file(descriptors: &str) -> bool {
    descriptors.lines().any(|line| line.starts_with("inotify wd:") && line.contains(" mask:2 "))
}

/// The last process is not the main one, so no pidfd tells of its exit, and the kill is far off.
/// Returns the agent's descriptors during the drain, and what it says brought the release.
fn release_a_daemon(node: &Node) -> (String, String) {
    release(node, &draining_daemon(node))
}

fn draining_daemon(node: &Node) -> Job {
    let a = node.running("a", "--cpus 1 --grace 1h", "daemon stubborn");
    a.await_signal(Signal::SIGTERM);
    a
}

fn release(node: &Node, a: &Job) -> (String, String) {
    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is draining");
    let descriptors = descriptors(node);
    a.finish();
    assert_eq!(overlap(a, &b), Duration::ZERO);
    (
        descriptors,
        node.event(&a.started().id, "released").unwrap()["via"].as_str().unwrap().to_owned(),
    )
}

#[test]
fn the_ebpf_probe_carries_the_release() {
    let node = Node::start();
    let status = node.status();
    assert_eq!(
        status["evidence"]["tasks"], "ebpf",
        "CANNOT RUN: this kernel refuses the probes: {status}"
    );
    let (mut descriptors, mut via) = release_a_daemon(&node);
    // A kernel can skip the probe now and then, which `overload` covers. A broken probe misses the next one too.
    if via != "ebpf" {
        (descriptors, via) = release_a_daemon(&Node::start());
    }
    assert_eq!(via, "ebpf");
    assert!(descriptors.contains("link_type:"), "{descriptors}");
}

#[test]
fn a_job_that_is_recovered_is_watched_again() {
    let mut node = Node::start();
    let a = draining_daemon(&node);
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    let events = fs::metadata(format!("{}/cgroup.events", node.job_cgroup(&a))).unwrap();
    let (descriptors, _) = release(&node, &a);
    assert!(descriptors.contains(&format!(" ino:{:x} ", events.ino())), "{descriptors}");
}

#[test]
fn where_bpf_is_refused_cgroup_events_carries_it_and_status_says_so() {
    let node = Node::with(Plan {
        wrapper: "exec setpriv --bounding-set -bpf,-sys_admin".into(),
        ..Plan::default()
    });
    let (descriptors, via) = release_a_daemon(&node);
    assert_eq!(via, "cgroupfs");
    assert!(!descriptors.contains("link_type:") && watches_a_file(&descriptors), "{descriptors}");
    assert_eq!(node.status()["evidence"]["tasks"], "cgroupfs");
    let status = node.holdover("status").ok();
    assert!(status.contains("no eBPF (") && node.log().contains("no eBPF ("), "{status}");
}

#[test]
fn the_idle_agent_polls_nothing_and_is_small() {
    let node = Node::with_config("require.free_disk = { \"/\" = 1 }");
    let a = node.running("a", "--cpus 1", "");
    let b = node.submit("b", "--cpus 1", "brief");
    b.assert_waits("is running on");
    until_true("only the accounts have a timer, with one job running and one waiting", || {
        sleeps_for(&node, 120_000)
    });
    a.finish();
    node.assert_nothing_left();
    until_true("no timer, with no job", || sleeps_for(&node, u32::MAX));

    // The code of a debug build is larger than all of a shipped agent, which is static.
    let maps = fs::read_to_string(format!("/proc/{}/maps", node.agent_pid())).unwrap();
    let counted = if maps.contains("/libc.so") { "RssAnon" } else { "VmRSS" };
    let resident = proc_status(node.agent_pid(), counted).unwrap();
    assert!(resident.trim_end_matches(" kB").parse::<u32>().unwrap() < 20 << 10, "{resident}");
}
