//! Memory, and caps on device classes.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use holdover_tests::{GROUP, LoopDevice, Node, Plan, Signal, overlap, until_true, workload};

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
    over.await_stderr("the kernel killed 1 of its processes; its --memory is 64 MiB");
    assert_eq!(node.bash("exec $H run --memory 64MiB -- sh -c 'kill -9 $$'").complaints(), [""; 0]);
    let survivor = node.bash(&format!(
        "$H run --memory 64MiB -- sh -c '{} child memory=96; :'",
        workload().display()
    ));
    assert!(
        survivor.status.success() && survivor.stderr.contains("ran out of memory"),
        "{survivor:?}"
    );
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

#[test]
fn what_a_job_leaves_in_tmpfs_counts_until_it_is_removed() {
    let mut node = Node::with_config("memory_pool = '100MiB'");
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = dir.path().join("left");
    node.holdover(&format!(
        "run --memory 90MiB -- dd if=/dev/zero of={} bs=1M count=64",
        file.display()
    ))
    .ok();
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();
    let mut next = node.submit("next", "--memory 90MiB", "brief");
    next.assert_waits("of memory in files");
    node.holdover("run --no-wait --memory 20MiB -- true").ok();
    std::fs::remove_file(file).unwrap();
    assert!(next.returned().success());
}

#[test]
fn a_users_jobs_share_the_limits_that_the_user_had() {
    let node = Node::with_config(format!("group = {GROUP}"));
    let slice = node.spare_cgroup(Some("memory"));
    let limits = [
        ("memory.max", "64M"),
        ("memory.swap.max", "0"),
        ("memory.limit_in_bytes", "64M"),
        ("memory.memsw.limit_in_bytes", "64M"),
    ];
    for (file, value) in limits.map(|(name, value)| (format!("{slice}/{name}"), value)) {
        if std::fs::exists(&file).unwrap() {
            std::fs::write(file, value).unwrap();
        }
    }
    let mut jobs = ["one", "two"].map(|session| {
        std::fs::create_dir(format!("{slice}/{session}")).unwrap();
        let mut job = node.user(61001).submit_from(
            &format!("{slice}/{session}"),
            session,
            "--memory 60MiB",
            "memory=40",
        );
        until_true("it has taken its memory", || job.start().is_some() || job.has_returned());
        job
    });
    until_true("one is killed", || jobs.iter_mut().any(|job| job.has_returned()));
    assert!(jobs.iter().any(|job| job.stderr().contains("ran out of memory")));
    drop(jobs);
    node.assert_nothing_left();
}

#[test]
fn a_member_that_the_user_may_not_open_is_passed_over() {
    let disks = [LoopDevice::attach(), LoopDevice::attach()];
    let mut node = Node::prepare(Plan::default());
    let paths = [(0, 0), (1, 61001)]
        .map(|(at, owner)| disks[at].node_at(&node.path(&format!("disk{at}")), owner));
    node.plan.config = format!("group = {GROUP}\ndevices.disk.paths = {paths:?}");
    node.start_agent();
    let user = node.user(61001);
    assert_eq!(
        user.holdover("run --device disk:1 -- printenv HOLDOVER_DEVICES").ok().trim(),
        paths[1]
    );
    user.holdover("run --device disk:2 -- true").assert_fails(125, "leaves you 1 of class disk");
    node.holdover(&format!("run --device {} --device disk:2 -- true", paths[0]))
        .assert_fails(125, "can never fit");
}
