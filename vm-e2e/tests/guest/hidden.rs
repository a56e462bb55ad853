//! A job is gone, and a file of its device lives on somewhere else.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use holdover_tests::{Job, LoopDevice, Node, Signal, overlap, send, sh, state, until_true};

use crate::machine::{Change, caveats, kernel_skipped_a_run, node};

const PROCFS_ONLY: &str = "file_probes = false";

/// A sends its device to a keeper outside its job, which keeps it in the way `how` says.
fn leak(node: &Node, disk: &LoopDevice, how: &str) -> (Job, Job) {
    let keeper = node.stranger("keeper", &format!("mailbox={how}"));
    let a = node.running("a", &format!("--cpus 1 --device {disk}"), &format!("send={disk}"));
    until_true("the keeper has it", || {
        how == "unread" || !fs::exists(node.path("mailbox")).unwrap()
    });
    (a, keeper)
}

fn held_until_the_keeper_ends(
    node: &Node,
    disk: &LoopDevice,
    a: &mut Job,
    keeper: &Job,
    reason: &str,
) {
    a.finish();
    let b = node.submit("b", &format!("--device {disk}"), "");
    b.assert_waits(reason);
    node.holdover("run --cpus 1 -- true").ok();
    assert!(b.start().is_none() && !a.has_returned());
    keeper.finish();
    assert_eq!(overlap(keeper, &b), Duration::ZERO);
    assert!(a.returned().success());
}

fn the_probes_see_it(how: &str, reason: &str) {
    let (disk, node) = (LoopDevice::attach(), node("", ""));
    let (mut a, keeper) = leak(&node, &disk, how);
    held_until_the_keeper_ends(&node, &disk, &mut a, &keeper, reason);
    let via = node.event(&a.started().id, "released").unwrap()["via"].clone();
    assert!(via == "ebpf" || kernel_skipped_a_run(&node), "{via}");
}

fn says_that_it_cannot_know(node: &Node) {
    assert_eq!(node.status()["evidence"]["files"], "procfs");
    assert!(caveats(node).contains("misses a descriptor in a socket queue or in io_uring"));
}

fn procfs_sees_it_too(how: &str) {
    let (disk, node) = (LoopDevice::attach(), node(PROCFS_ONLY, ""));
    let (mut a, keeper) = leak(&node, &disk, how);
    held_until_the_keeper_ends(&node, &disk, &mut a, &keeper, "is open in pid");
    says_that_it_cannot_know(&node);
}

fn procfs_gets_it_wrong(how: &str) {
    let (disk, node) = (LoopDevice::attach(), node(PROCFS_ONLY, ""));
    let (a, keeper) = leak(&node, &disk, how);
    a.finish();
    let b = node.running("b", &format!("--device {disk}"), "");
    assert_eq!(sh(&format!("fuser {disk} || true")), "", "fuser sees it");
    keeper.finish();
    assert!(overlap(&keeper, &b) > Duration::ZERO);
    says_that_it_cannot_know(&node);
}

#[test]
fn a_passed_descriptor_keeps_the_device_and_not_the_cpu() {
    the_probes_see_it("open", "is open in pid");
    procfs_sees_it_too("open");
}

#[test]
fn a_mapping_keeps_the_device() {
    the_probes_see_it("map", "is open in pid");
    procfs_sees_it_too("map");
}

#[test]
fn a_descriptor_unread_in_a_socket_keeps_the_device() {
    the_probes_see_it("unread", "where no process shows it");
    procfs_gets_it_wrong("unread");
}

#[test]
fn a_descriptor_registered_with_io_uring_keeps_the_device() {
    the_probes_see_it("uring", "where no process shows it");
    procfs_gets_it_wrong("uring");
}

#[test]
fn a_restart_loses_nothing_not_even_what_was_opened_meanwhile() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let (disk, mut node) = (LoopDevice::attach(), node("", ""));
        let keeper = node.stranger("keeper", "mailbox=unread");
        let mut a = node.running("a", &format!("--device {disk}"), "");
        node.stop_agent(signal);
        node.stranger("sender", &format!("send={disk}")).finish();
        node.start_agent();
        assert!(
            node.status()["evidence"]["files"] == "ebpf" || kernel_skipped_a_run(&node),
            "{}",
            caveats(&node)
        );
        held_until_the_keeper_ends(&node, &disk, &mut a, &keeper, "where no process shows it");
    }
}

#[test]
fn pins_that_are_removed_under_a_restarted_agent_leave_the_probes_on() {
    let (disk, mut node) = (LoopDevice::attach(), node("", ""));
    node.holdover(&format!("run --device {disk} -- true")).ok();
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    fs::remove_dir_all(node.pins()).unwrap();
    let (mut a, keeper) = leak(&node, &disk, "unread");
    held_until_the_keeper_ends(&node, &disk, &mut a, &keeper, "where no process shows it");
}

#[test]
fn a_file_that_was_hidden_before_the_probes_blocks_once_procfs_shows_it() {
    let (disk, node) = (LoopDevice::attach(), node("", ""));
    let keeper = node.stranger("keeper", "mailbox=open");
    let pid = keeper.started().pid;
    send(pid, Signal::SIGSTOP);
    until_true("it has stopped", || state(pid) == 'T');
    node.stranger("sender", &format!("send={disk}")).finish();
    node.holdover(&format!("run --device {disk} -- true")).ok();
    send(pid, Signal::SIGCONT);
    until_true("the keeper has it", || !fs::exists(node.path("mailbox")).unwrap());

    let job = node.submit("job", &format!("--device {disk}"), "");
    job.assert_waits(&format!("is open in pid {pid}"));
    keeper.finish();
    assert_eq!(overlap(&keeper, &job), Duration::ZERO);
}

#[test]
fn nothing_is_attached_or_pinned_until_there_is_a_device() {
    // A class with no member in place of the machine's VFIO groups.
    let (disk, mut node) =
        (LoopDevice::attach(), node("devices.vfio.paths = [\"/dev/absent\"]", ""));
    node.holdover("run --cpus 1 -- true").ok();
    assert!(!node.pins().join("v1/file_opened_link").exists());
    node.stop_agent(Signal::SIGTERM);
    assert!(!node.pins().exists());

    node.start_agent();
    node.holdover(&format!("run --device {disk} -- true")).ok();
    assert!(node.pins().join("v1/file_opened_link").exists());
}

#[test]
fn a_host_daemon_blocks_and_is_named_unless_it_is_allowed() {
    let (monitor, cgroup) = ("/usr/bin/nvidia-persistenced", "/sys/fs/cgroup/monitoring");
    let workload = holdover_tests::workload();
    let _installed = Change::make(
        &format!("cp {} {monitor}; mkdir {cgroup}", workload.display()),
        &format!("rm {monitor}; rmdir {cgroup}"),
    );
    let in_cgroup = format!("echo $$ >{cgroup}/cgroup.procs; exec \"$@\"");
    let as_monitor = format!("shift; exec {monitor} \"$@\"");
    for (config, script, blocks) in [
        ("", &in_cgroup, true),
        ("allow.cgroups = [\"/monitor*\"]", &in_cgroup, false),
        ("", &as_monitor, false),
        ("allow.monitors = false", &as_monitor, true),
    ] {
        let (disk, node) = (LoopDevice::attach(), node(config, ""));
        // So that the probes see the daemon's open too.
        node.holdover(&format!("run --device {disk} -- true")).ok();
        let mut shell = node.shell(script);
        shell.arg("bash");
        let daemon = Job::spawn(shell, node.trace("daemon"), &format!("open={disk}"));
        let named = format!("is open in pid {}", daemon.started().pid);
        let job = node.submit("job", &format!("--device {disk}"), "");
        if blocks {
            job.assert_waits(&named)
        } else {
            drop(job.started())
        }
        daemon.finish();
        assert_eq!(overlap(&daemon, &job).is_zero(), blocks, "{config} {script}");
    }
}

fn assert_lowered(node: &Node, disk: &LoopDevice, why: &str) {
    until_true(why, || caveats(node).contains(&disk.to_string()) && caveats(node).contains(why));
    assert_eq!(node.status()["evidence"]["files"], "procfs");
}

#[test]
fn a_device_that_was_open_before_the_probes_falls_to_procfs_visibly() {
    let (disk, node) = (LoopDevice::attach(), node("", ""));
    let early = node.stranger("early", &format!("open={disk}"));
    let job = node.submit("job", &format!("--device {disk}"), "");
    job.assert_waits("is open in pid");
    assert_lowered(&node, &disk, "open before the probes");
    early.finish();
    assert_eq!(overlap(&early, &job), Duration::ZERO);
}

#[test]
fn a_full_map_falls_to_procfs_visibly_and_still_holds() {
    let (disk, node) = (LoopDevice::attach(), node("max_open_files = 2", ""));
    let a = node.running("a", &format!("--device {disk}"), &format!("open={disk} open={disk}"));
    let unlisted = node.stranger("unlisted", &format!("open={disk}"));
    assert_lowered(&node, &disk, "max_open_files");
    a.finish();
    let b = node.submit("b", &format!("--device {disk}"), "");
    b.assert_waits(&format!("is open in pid {}", unlisted.started().pid));
    unlisted.finish();
    assert_eq!(overlap(&unlisted, &b), Duration::ZERO);
    assert_eq!(node.event(&a.started().id, "released").unwrap()["via"], "procfs");
}

/// One thread opens files without pause. Another, on the same CPU, keeps preempting it to do the same.
#[test]
fn a_missed_run_falls_to_procfs_visibly() {
    let (disk, node) = (LoopDevice::attach(), node("", ""));
    let _a = node.running("a", &format!("--device {disk}"), "");
    let mode = "/sys/kernel/debug/sched/preempt";
    let before = sh(&format!(
        "mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug; sed 's/.*(\\(.*\\)).*/\\1/' {mode}"
    ));
    let _preemptible =
        Change::make(&format!("echo full >{mode}"), &format!("echo {before} >{mode}"));
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for (policy, pause) in [("--other 0", 0), ("--fifo 1", 300)] {
            let done = &done;
            scope.spawn(move || {
                let tid = fs::read_link("/proc/thread-self").unwrap();
                let (tid, (policy, priority)) =
                    (tid.file_name().unwrap().display(), policy.split_once(' ').unwrap());
                sh(&format!("taskset -pc 1 {tid}; chrt {policy} -p {priority} {tid}"));
                while !done.load(Ordering::Relaxed) {
                    File::open("/dev/null").unwrap();
                    std::thread::sleep(Duration::from_micros(pause));
                }
            });
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert_lowered(&node, &disk, "skipped a run")
        }));
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_file_that_a_job_opened_is_a_leak_in_a_service_too() {
    let (disk, node) = (LoopDevice::attach(), node("", ""));
    node.holdover(&format!("run --device {disk} -- true")).ok();
    let slice = node.spare_cgroup(Some("pids"));
    let unit = format!("{slice}/keeper.service");
    let keeper = node.in_cgroup(&unit, "", "keeper", &format!("open={disk} mailbox=open"));
    node.holdover(&format!("run --no-wait --device {disk} -- true")).ok();

    // Its caller's limit puts the job one level deeper than the probes look.
    fs::write(format!("{slice}/pids.max"), "100").unwrap();
    let mut a = node.in_cgroup(
        &format!("{slice}/session"),
        &format!("$H run --cpus 1 --device {disk} --"),
        "a",
        &format!("send={disk}"),
    );
    assert!(node.job_cgroup(&a).contains("/limits-"));
    held_until_the_keeper_ends(&node, &disk, &mut a, &keeper, "(workload) of ");
}

#[test]
fn a_volumes_file_that_a_job_has_sent_to_an_older_process_keeps_the_volume() {
    for (how, reason) in [
        ("open", "is open for writing in pid"),
        ("unread", "where no process shows it"),
        ("uring", "where no process shows it"),
    ] {
        let node = node("", "");
        let (data, keeper) =
            (node.directory("data"), node.stranger("keeper", &format!("mailbox={how}")));
        let mut a = node.running("a", &format!("--volume {data}"), &format!("lend={data}/file"));
        until_true("the keeper has it", || {
            how == "unread" || !fs::exists(node.path("mailbox")).unwrap()
        });
        a.finish();
        let b = node.submit("b", &format!("--volume {data}"), "brief");
        b.assert_waits(reason);
        keeper.finish();
        assert_eq!(overlap(&keeper, &b), Duration::ZERO);
        assert!(a.returned().success());
        assert_eq!(node.event(&a.started().id, "released").unwrap()["via"], "ebpf");
    }
}
