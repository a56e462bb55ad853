//! Installing, restarting, upgrading and removing.

use std::path::Path;
use std::time::Duration;

use holdover_tests::{Outcome, Signal, overlap, proc_status, sh, until_true};
use serde_json::json;

use crate::machine::{CONFIG, Machine, command_as, holds, property, status, try_sh};

const DISK: &str = "/dev/loop6";

#[test]
fn it_installs_ready_with_the_full_guarantee_under_its_hardening() {
    let mut machine = Machine::new();
    assert_eq!(
        sh("systemctl is-enabled holdover; systemctl is-active holdover"),
        "enabled\nactive"
    );
    let pid = property("holdover", "MainPID").parse().unwrap();
    assert_eq!(["Seccomp", "NoNewPrivs"].map(|field| proc_status(pid, field).unwrap()), ["2", "1"]);
    assert_eq!(sh(&format!("readlink /proc/{pid}/ns/mnt")), sh("readlink /proc/1/ns/mnt"));
    assert_eq!(sh("systemd-analyze verify /usr/lib/systemd/system/holdover* 2>&1"), "");

    // The packaged example of a reset, on a device that this machine has.
    machine.configure(&format!(
        "[devices.disk]\npaths = ['{DISK}']\nreset.command = ['blkdiscard', '--force', '--zeroout', '{{device}}']"
    ));
    let run = format!(
        "holdover run --cpus 1 --memory 64MiB --device disk --volume {} --",
        machine.path("")
    );
    let script =
        |script: &str| Outcome::of(command_as("alice", &run).args(["sh", "-c", script])).ok();
    assert_eq!(script(&format!("echo secret >{DISK}; id -un")), "alice\n");
    assert_eq!(script(&format!("tr -d '\\0' <{DISK}")), "");
    sh("holdover run --cpus 1 -- true");
    assert_eq!(
        (&status()["evidence"]["files"], &status()["caveats"]),
        (&json!("ebpf"), &json!([]))
    );
    Outcome::of(&mut command_as("bob", "holdover status")).assert_fails(123, "join the group");

    assert!(sh("man holdover-run").contains("--max-runtime"));
    let complete = "source /usr/share/bash-completion/completions/holdover
        COMP_WORDS=(holdover acq) COMP_CWORD=1; _clap_complete_holdover holdover acq holdover; echo $COMPREPLY";
    assert_eq!(try_sh(complete).ok(), "acquire\n");
    sh(&format!("holdover doctor --bundle {}", machine.path("bundle")));
    assert!(
        sh(&format!("tar -xOf {} --wildcards '*/journal.txt'", machine.path("bundle")))
            .contains("was reset")
    );
}

#[test]
fn jobs_go_on_through_a_restart_a_crash_a_stop_and_an_upgrade() {
    let mut machine = Machine::new();
    machine.configure("# The operator's own.");
    let wants = format!("--cpuset 4 --device {DISK}");
    let mut a =
        machine.submit("a", &format!("{wants} --grace 1h"), &format!("stubborn open={DISK}"));
    let pid = a.started().pid;
    Outcome::of(&mut command_as("alice", "holdover delete a --force")).ok();
    a.await_signal(Signal::SIGTERM);
    let mut b = machine.submit("b", &wants, "");
    b.assert_waits("is draining");

    for script in [
        "systemctl restart holdover",
        "systemctl kill --signal KILL holdover",
        "systemctl stop holdover; systemctl daemon-reload; grep -rqx 4 --include cpuset.cpus.effective /sys/fs/cgroup/holdover; systemctl start holdover",
        "dpkg --install /opt/holdover/second.deb",
    ] {
        let before = property("holdover", "InvocationID");
        sh(script);
        until_true(script, || {
            property("holdover", "InvocationID") != before
                && property("holdover", "SubState") == "running"
        });
        a.assert_running();
        assert_eq!(proc_status(pid, "Cpus_allowed_list").unwrap(), "4", "{script}");
        assert_eq!(
            Vec::from_iter(holds().iter().map(|hold| hold["phase"].clone())),
            ["draining", "waiting"]
        );
    }
    assert!(
        sh("dpkg-query --show holdover").ends_with("-2")
            && sh(&format!("cat {CONFIG}")).contains("operator's")
    );
    assert!(b.start().is_none());

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    b.finish();
    assert!(a.returned().success() && b.returned().success());
    assert_eq!(a.signals(), ["SIGTERM"]);
}

#[test]
fn removal_waits_for_jobs_and_then_leaves_nothing() {
    let machine = Machine::new();
    let mut job = machine.submit("job", &format!("--cpus 1 --device {DISK}"), "");
    job.started();
    let refused = try_sh("dpkg --remove holdover");
    assert!(
        !refused.status.success() && refused.stderr.contains("this node has jobs"),
        "{refused:?}"
    );
    assert_eq!(holds().len(), 1);
    job.finish();
    job.returned();

    sh("dpkg --remove holdover");
    assert!(Path::new(CONFIG).exists());
    sh("dpkg --purge holdover");
    assert_eq!(property("holdover", "LoadState"), "not-found");
    let places = "/etc /run /usr/bin /usr/lib/systemd /usr/share/man /var/lib /var/log /sys/fs/bpf /sys/fs/cgroup";
    assert_eq!(
        sh(&format!(
            "find {places} -name 'holdover*' ! -name holdover-disposable; pgrep -x holdover || true"
        )),
        ""
    );
}
