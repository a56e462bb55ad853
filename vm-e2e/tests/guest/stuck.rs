//! A task in uninterruptible sleep, on a frozen filesystem.

use std::time::Duration;

use holdover_tests::{LoopDevice, Signal, is_alive, overlap, sh, until, until_true};

use crate::discovery::fabricated_gpus;
use crate::machine::{Change, SPARE_DISK, node};

const MOUNT: &str = "/mnt";

fn mount() -> Change {
    Change::make(
        &format!("mke2fs -qFt ext4 {SPARE_DISK}; mount {SPARE_DISK} {MOUNT}"),
        &format!("umount -l {MOUNT}"),
    )
}

fn freeze() -> Change {
    Change::make(&format!("fsfreeze -f {MOUNT}"), &format!("fsfreeze -u {MOUNT}"))
}

fn await_jam(pid: u32) {
    until_true("its writers are stuck", || {
        sh(&format!("cat /proc/{pid}/task/*/stat")).matches(") D ").count() >= 2
    });
}

#[test]
fn a_stuck_job_keeps_only_its_own_and_gives_it_back_by_itself() {
    let (_mounted, disks) = (mount(), [LoopDevice::attach(), LoopDevice::attach()]);
    let node = node(&format!("stuck_after = 1\nrequire.free_disk = {{ \"{MOUNT}\" = 1 }}"), "4-5");
    let wants = format!("--cpuset 4 --device {} --volume {MOUNT}", disks[0]);
    let mut a = node.running(
        "a",
        &format!("{wants} --grace 1"),
        &format!("stubborn open={} jam={MOUNT}/file", disks[0]),
    );
    let (id, pid, frozen) = (a.started().id, a.started().pid, freeze());
    await_jam(pid);
    node.holdover("delete a --force").ok();
    let b = node.submit("b", &wants, "");
    b.assert_waits("was killed but is stuck");

    let kinds: Vec<_> = node
        .events()
        .into_iter()
        .filter(|event| event["id"] == id)
        .map(|event| event["kind"].clone())
        .collect();
    assert_eq!(kinds[3..], ["draining", "forgotten", "killed", "stuck"]);
    let blocker = until("it is shown", || {
        Some(node.await_phase("a", "draining")["blockers"][0].clone())
            .filter(|blocker| blocker["state"] == "D")
    });
    let (tid, wchan) = (&blocker["tid"], blocker["wchan"].as_str().unwrap());
    assert_eq!(
        (&blocker["pid"], wchan),
        (&pid.into(), &*sh(&format!("cat /proc/{pid}/task/{tid}/wchan")))
    );
    assert!(blocker["age_ms"].as_u64().unwrap() >= 2000, "{blocker}");
    let why = node.holdover("why b").ok();
    assert!(
        why.contains(&format!("pid {pid} (workload)"))
            && why.contains(&format!("state D at {wchan}")),
        "{why}"
    );

    // The rest of the node works, though B is ahead in the queue and a scan may hang on A.
    node.holdover(&format!("run --cpus 1 --device {} -- true", disks[1])).ok();
    assert!(b.start().is_none() && !a.has_returned());

    let thawed = holdover_tests::now();
    drop(frozen);
    assert!(b.started().first > thawed && !is_alive(pid));
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    a.returned();
}

#[test]
fn a_job_stuck_on_one_gpu_and_the_control_nodes_does_not_keep_another() {
    for config in ["", "file_probes = false"] {
        let (_mounted, _gpus) = (mount(), fabricated_gpus());
        let mut node = node(&format!("stuck_after = 1\n{config}"), "");
        let files =
            format!("open=/dev/nvidia1 open=/dev/nvidiactl open=/dev/nvidia-uvm jam={MOUNT}/file");
        let mut a = node.running("a", "--device gpu0 --grace 1", &format!("stubborn {files}"));
        let frozen = freeze();
        await_jam(a.started().pid);
        node.holdover("delete a --force").ok();
        until_true("it is stuck", || node.event(&a.started().id, "stuck").is_some());
        // A new agent does not hang on it either.
        node.stop_agent(Signal::SIGKILL);
        node.start_agent();

        let b = node.running(
            "b",
            "--device gpu --no-wait",
            "open=/dev/nvidia0 open=/dev/nvidiactl open=/dev/nvidia-uvm",
        );
        assert_eq!(b.started().devices, "/dev/nvidia0");
        node.holdover("run --device gpu --no-wait -- true").assert_fails(124, "is stuck");
        drop(frozen);
        a.returned();
    }
}

#[test]
fn an_abandoned_job_is_moved_aside_and_its_resources_go_on() {
    for config in ["", "file_probes = false\npartition = 'root'"] {
        let (_mounted, disk) = (mount(), LoopDevice::attach());
        let mut node = node(&format!("stuck_after = 1\n{config}"), "4-5");
        let wants = format!("--cpuset 4 --device {disk}");
        let mut a = node.running(
            "a",
            &format!("{wants} --grace 1"),
            &format!("open={disk} jam={MOUNT}/file"),
        );
        let (id, pid, frozen) = (a.started().id, a.started().pid, freeze());
        await_jam(pid);
        node.holdover("delete a --force").ok();
        let mut b = node.submit("b", &wants, "brief");
        b.assert_waits("was killed but is stuck");
        assert!(node.holdover("why b").ok().contains(&format!("holdover abandon {id} --reason")));

        node.holdover(&format!("abandon {id} --reason frozen")).ok();
        assert!(b.returned().success());
        let cpus = sh(&format!("cat {}/cpuset.cpus.effective", node.job_cgroup(&a)));
        assert_eq!(cpus, "0-3,7");
        // Not even the loss of the journal gives them back to it.
        node.stop_agent(Signal::SIGKILL);
        sh(&format!("rm {}", node.path("state/holds.jsonl")));
        node.start_agent();
        node.holdover(&format!("run {wants} --no-wait -- true")).ok();
        assert!(!a.has_returned());
        drop(frozen);
        a.returned();
        node.assert_nothing_left();
    }
}

#[test]
fn a_mounted_disk_is_not_free() {
    let (mounted, node) = (mount(), node("", ""));
    let job = node.submit("job", &format!("--device {SPARE_DISK}"), "");
    job.assert_waits(&format!("{SPARE_DISK} is mounted at {MOUNT}"));
    drop(mounted);
    job.started();
}

#[test]
fn why_names_the_freezer_or_the_debugger_that_keeps_a_killed_job() {
    let node = node("", "");
    let _freezer = Change::make(
        "mount -t cgroup -o freezer none /mnt; mkdir /mnt/ice",
        "echo THAWED >/mnt/ice/freezer.state; xargs -rn1 echo </mnt/ice/tasks >/mnt/tasks; rmdir /mnt/ice; umount /mnt",
    );
    let job = node.running("job", "--grace 1", "slow stubborn");
    let pid = job.started().pid;
    let tracer = node.stranger("tracer", &format!("slow halt={pid}"));
    sh(&format!("echo {pid} >/mnt/ice/cgroup.procs; echo FROZEN >/mnt/ice/freezer.state"));
    node.holdover("delete job --force").ok();
    let why = until("it is explained", || {
        Some(node.holdover("why job").ok())
            .filter(|why| why.contains("echo THAWED >/mnt/ice/freezer.state"))
    });
    assert!(why.contains(&format!("traced by pid {}", tracer.started().pid)), "{why}");
    sh("echo THAWED >/mnt/ice/freezer.state");
    tracer.finish();
    node.assert_nothing_left();
}
