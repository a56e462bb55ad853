//! Policies, on two NUMA nodes of two cores with two threads.

use std::time::Duration;

use holdover_tests::{Job, overlap, proc_status, sh, until_true};

use crate::cpus::{allowed, has_remote_partitions, hosts};
use crate::machine::{Change, ISOLATED, node};

fn mems(job: &Job) -> String {
    proc_status(job.started().pid, "Mems_allowed_list").unwrap()
}

#[test]
fn a_jobs_policy_goes_over_the_nodes() {
    let node = node("reserved_cpus = '0'\n[policy]\ncores = 'spread'", "0-7");
    for (flags, cpus, nodes) in [
        ("--cpus 2", "1-2", "0-1"),
        ("--cpus 2 --policy cores=whole,mems=local", "2-3", "0"),
        ("--cpus 4 --policy cores=pack --policy nodes=spread", "2-5", "0-1"),
        ("--cpus 4 --policy numa=restricted,align=socket+cache", "4-7", "1"),
    ] {
        let seen =
            node.bash(&format!("$H run {flags} -- grep _allowed_list /proc/self/status")).ok();
        assert_eq!(
            seen,
            format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{nodes}\n"),
            "{flags}"
        );
    }
    node.holdover("run --cpus 3 --policy cores=whole -- true").assert_fails(125, "can never fit");
}

#[test]
fn a_misfit_is_told_never_after_the_drain_or_after_a_live_owner() {
    let node = node("policy.numa = 'single-numa-node'", "1-7");
    node.holdover("run --cpus 5 -- true")
        .assert_fails(125, "can never fit with numa=single-numa-node");
    let [_a, b] = [("a", "1"), ("b", "4-5")]
        .map(|(name, list)| node.running(name, &format!("--cpuset {list}"), "stubborn"));
    let c = node.submit("c", "--cpus 3", "");
    c.assert_waits("will not fit until a live owner ends");
    node.holdover("delete b --force").ok();
    c.assert_waits("will fit when draining ends");
    b.finish();
    assert_eq!(overlap(&b, &c), Duration::ZERO);
    assert_eq!((allowed(&c), mems(&c)), (vec![4, 5, 6], "1".to_owned()));
}

#[test]
fn cpus_are_beside_the_device() {
    let file = "/sys/bus/pci/devices/0000:00:11.0/numa_node";
    let _attached = Change::make(&format!("echo 1 >{file}"), &format!("echo -1 >{file}"));
    let node = node("", "2-7");
    for (flags, cpus) in [("0000:00:11.0", "4-5"), ("0000:00:11.0 --policy numa=none", "2-3")] {
        let seen =
            node.bash(&format!("$H run --cpus 2 --device {flags} -- printenv HOLDOVER_CPUS"));
        assert_eq!(seen.ok().trim(), cpus);
    }
}

#[test]
fn an_isolated_cpu_is_there_for_the_asking_and_reserved_ones_can_be_kept_clear() {
    let node = node("strict_reservation = true", "default");
    assert_eq!(allowed(&node.running("quiet", "--cpus 1 --policy pool=isolated", "")), [ISOLATED]);
    let shared = node.running("shared", "", "");
    assert_eq!(allowed(&shared), [2, 3, 4, 5, 7]);
    let all = node.running("all", "--cpus 5", "");
    assert_eq!(allowed(&shared), [0, 1]);
    all.finish();
    until_true("it is back", || allowed(&shared).len() == 5);
}

#[test]
fn one_job_can_be_a_partition_where_the_kernel_has_them() {
    let node = node("locked_policy = ['pool']", "");
    let a = node.running("a", "--cpus 1", "");
    assert!(hosts().contains(&7));
    let flags = "--cpus 1 --policy partition=root";
    if !has_remote_partitions(&node) {
        return node.holdover(&format!("run {flags} -- true")).assert_fails(125, "Linux 6.7");
    }
    let b = node.submit("b", flags, "");
    b.assert_waits("is running on");
    a.finish();
    b.started();
    assert!(!hosts().contains(&7));
    b.finish();
    until_true("the host has it back", || hosts().contains(&7));
    assert_eq!(sh(&format!("cat {}/cpuset.cpus.exclusive", node.cgroups()[0].display())), "");
}
