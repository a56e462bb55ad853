//! Topology, partitions, `isolcpus=` and CPU hotplug.

use std::fs;
use std::time::Duration;

use holdover_tests::{Job, Node, Signal, cpus, overlap, proc_status, sh, until_true};

use crate::machine::{Change, ISOLATED, caveats, node};

pub fn allowed(job: &Job) -> Vec<u32> {
    cpus(&proc_status(job.started().pid, "Cpus_allowed_list").unwrap())
}

/// The CPUs that the host's own tasks may use.
pub fn hosts() -> Vec<u32> {
    cpus(&sh("cat /sys/fs/cgroup/cpuset.cpus.effective"))
}

fn offline(cpu: u32) -> Change {
    let file = format!("/sys/devices/system/cpu/cpu{cpu}/online");
    Change::make(&format!("echo 0 >{file}"), &format!("echo 1 >{file}"))
}

pub fn has_remote_partitions(node: &Node) -> bool {
    node.cgroups()[0].join("cpuset.cpus.exclusive").exists()
}

#[test]
fn jobs_get_whole_cores_in_one_numa_node() {
    let node = node("", "1-7");
    let jobs = [("a", 4), ("b", 2)]
        .map(|(name, count)| node.running(name, &format!("--cpus {count}"), ""));
    assert_eq!(jobs.each_ref().map(allowed), [vec![4, 5, 6, 7], vec![2, 3]]);
}

#[test]
fn an_isolated_cpu_goes_only_to_a_job_and_only_from_a_pool_that_names_it() {
    assert_eq!(
        sh("cat /sys/devices/system/cpu/isolated"),
        ISOLATED.to_string(),
        "CANNOT RUN: boot with isolcpus=6"
    );
    let by_default = node("", "default");
    assert_eq!(by_default.status()["cpus"]["pool"], "2-5,7");
    let shared = by_default.bash(
        "$H run -- sh -c 'taskset -pc 0-7 $$ >/dev/null; grep Cpus_allowed_list /proc/$$/status'",
    );
    assert_eq!(shared.ok(), "Cpus_allowed_list:\t0-5,7\n");
    assert_eq!(allowed(&node("", "6-7").running("job", "--cpuset 6", "")), [ISOLATED]);
}

/// The partition is not the agent's: as root, a job or an operator can make one.
#[test]
fn an_empty_cgroups_partition_is_undone_before_its_cpus_go_on() {
    let node = node("", "");
    let (a, root) = (node.running("a", "--cpus 1", ""), node.cgroups().remove(0));
    let job = root.join(format!("hold-{}", a.started().id));
    let (root, job, remote) = (root.display(), job.display(), has_remote_partitions(&node));
    let _partitioned = match remote {
        true => Change::make(
            &format!("echo 7 | tee {root}/cpuset.cpus.exclusive >{job}/cpuset.cpus.exclusive"),
            "",
        ),
        false => Change::make(
            &format!("echo 5,7 >{root}/cpuset.cpus; echo root >{root}/cpuset.cpus.partition"),
            &format!("echo member >{root}/cpuset.cpus.partition"),
        ),
    };
    assert_eq!(
        sh(&format!("echo root >{job}/cpuset.cpus.partition; cat {job}/cpuset.cpus.partition")),
        "root"
    );
    let b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is running on");

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(b.started().cpus, "7");
    assert!(!b.stderr().contains("the kernel gave it"), "{}", b.stderr());
    if remote {
        assert!(hosts().contains(&7));
        assert_eq!(sh(&format!("cat {root}/cpuset.cpus.exclusive")), "");
    }
}

#[test]
fn partitions_take_a_jobs_cpus_from_the_host_and_give_them_back() {
    let (mut node, all) = (node("partition = \"isolated\"", "4-5,7"), hosts());
    let daemon = node.stranger("daemon", "");
    let shared = node.running("shared", "", "");
    let a = node.running("a", "--cpuset 4-5", "");
    if !has_remote_partitions(&node) {
        assert!(caveats(&node).contains("no partitions") && allowed(&daemon).contains(&4));
        return;
    }
    let kind = sh(&format!(
        "cat {}/hold-{}/cpuset.cpus.partition",
        node.cgroups()[0].display(),
        a.started().id
    ));
    assert_eq!(kind, if caveats(&node).contains("can deadlock") { "root" } else { "isolated" });
    let other = node.running("other", "--cpuset 7", "");
    assert_eq!((allowed(&a), allowed(&other)), (vec![4, 5], vec![7]));
    assert!(
        [&daemon, &shared]
            .iter()
            .all(|job| allowed(job).iter().all(|cpu| [0, 1, 2, 3, ISOLATED].contains(cpu)))
    );

    let b = node.submit("b", "--cpuset 5", "");
    b.assert_waits("is running on");
    shared.finish();
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    assert_eq!(hosts(), [0, 1, 2, 3, 4, ISOLATED]);

    // One ends while the agent is down, and one after.
    node.stop_agent(Signal::SIGKILL);
    b.finish();
    node.start_agent();
    until_true("the host has CPU 5", || hosts().contains(&5));
    assert!(!hosts().contains(&7));
    other.finish();
    node.assert_nothing_left();
    assert_eq!(hosts(), all);
    assert_eq!(
        fs::read_to_string(node.cgroups()[0].join("cpuset.cpus.exclusive")).unwrap().trim(),
        ""
    );
}

/// A crash between making the partition and storing the start leaves this.
#[test]
fn a_waiter_whose_cgroup_is_a_partition_already_starts_after_a_restart() {
    let (mut node, all) = (node("partition = \"root\"", "4-5"), hosts());
    let volume = format!("--volume {}", node.directory("data"));
    let a = node.running("a", &format!("--cpuset 4 {volume}"), "");
    let b = node.submit("b", &format!("--cpuset 5 {volume}"), "");
    let id = node.await_phase("b", "waiting")["id"].as_str().unwrap().to_owned();
    if !has_remote_partitions(&node) {
        return eprintln!("NOT TESTED: a waiter's partition; this kernel has none");
    }
    let job = format!("{}/hold-{id}", node.cgroups()[0].display());
    until_true("b is in its cgroup", || {
        fs::read_to_string(format!("{job}/cgroup.procs")).is_ok_and(|pids| !pids.is_empty())
    });

    node.stop_agent(Signal::SIGKILL);
    sh(&format!(
        "cd {job}; echo 5 | tee cpuset.cpus cpuset.cpus.exclusive; echo 4-5 >../cpuset.cpus.exclusive; echo root >cpuset.cpus.partition"
    ));
    assert_eq!(sh(&format!("cat {job}/cpuset.cpus.partition")), "root");
    assert!(!hosts().contains(&5));
    node.start_agent();
    until_true("the host has CPU 5 while b waits", || hosts().contains(&5));
    a.finish();
    assert_eq!((overlap(&a, &b), b.started().cpus.as_str()), (Duration::ZERO, "5"));
    b.finish();
    node.assert_nothing_left();
    assert_eq!(hosts(), all);
}

/// With isolated partitions, this stops Linux 6.12 for good within seconds.
#[test]
fn partitions_come_and_go_while_the_host_moves_processes_between_cgroups() {
    let node = node("partition = \"isolated\"", "4-5");
    let _cgroups =
        Change::make("cd /sys/fs/cgroup; mkdir here there", "cd /sys/fs/cgroup; rmdir here there");
    let shuttle = "until [ -e stop ]; do for to in here there; do echo $BASHPID >/sys/fs/cgroup/$to/cgroup.procs; done; done";
    node.bash(&format!("({shuttle}) & for i in $(seq 20); do $H run --cpus 2 -- true || failed=1; done; touch stop; wait; exit $failed")).ok();
    node.assert_nothing_left();
    assert_eq!(hosts(), Vec::from_iter(0..8));
}

#[test]
fn jobs_and_waiters_follow_cpus_that_go_offline_and_come_back() {
    let node = node("", "4-5");
    let (a, b) = (node.running("a", "--cpuset 4", ""), node.running("b", "--cpuset 5", ""));
    let waiter = node.submit("waiter", "--cpuset 5", "");
    waiter.assert_waits("is running on");

    // The kernel by itself gives B every CPU, A's too.
    let gone = offline(5);
    until_true("b is off the pool", || allowed(&b).iter().all(|cpu| *cpu < 4 || *cpu == 7));
    waiter.assert_waits("the pool has lost CPU 5");
    node.holdover("run --cpuset 5 -- true").assert_fails(125, "offline");
    drop(gone);
    until_true("b has its CPU back", || allowed(&b) == [5]);

    let gone = offline(5);
    b.finish();
    until_true("b is released", || node.holds().len() == 2);
    assert!(waiter.start().is_none());
    drop(gone);
    assert_eq!((waiter.started().cpus.as_str(), allowed(&a)), ("5", vec![4]));
    a.finish();
    waiter.finish();
    node.assert_nothing_left();
}

#[test]
fn a_partition_that_loses_a_cpu_gives_back_all_of_them_in_the_end() {
    let node = node("partition = \"isolated\"", "4-5");
    let job = node.running("job", "--cpus 2", "");
    let gone = offline(5);
    until_true("it has one CPU", || allowed(&job) == [4]);
    drop(gone);
    until_true("it has both", || allowed(&job) == [4, 5]);
    until_true("the host has neither", || {
        !has_remote_partitions(&node) || hosts() == [0, 1, 2, 3, 6, 7]
    });
    let gone = offline(5);
    job.finish();
    node.assert_nothing_left();
    drop(gone);
    until_true("the host has every CPU", || hosts() == Vec::from_iter(0..8));
}

#[test]
fn jobs_keep_their_callers_cpu_and_disk_limits_between_them() {
    let node = node("partition = 'root'", "4-5");
    sh("echo +cpu +io >/sys/fs/cgroup/cgroup.subtree_control");
    let slice = node.spare_cgroup(None);
    let disk = sh("cat /sys/block/vdb/dev");
    sh(&format!("echo 50000 100000 >{slice}/cpu.max; echo {disk} wbps=1048576 >{slice}/io.max"));
    let jobs = ["a", "b"]
        .map(|name| node.in_cgroup(&format!("{slice}/{name}"), "$H run --cpus 1 --", name, "slow"));
    let [first, second] =
        jobs.each_ref().map(|job| sh(&format!("dirname {}", node.job_cgroup(job))));
    assert_eq!(first, second);
    for file in ["cpu.max", "io.max"] {
        assert_eq!(sh(&format!("cat {first}/{file}")), sh(&format!("cat {slice}/{file}")));
    }
    jobs.iter().for_each(|job| job.finish());
    node.assert_nothing_left();
}
