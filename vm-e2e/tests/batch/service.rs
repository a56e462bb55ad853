//! The example of a service on exclusive resources.

use std::time::Duration;

use holdover_tests::{is_alive, overlap, proc_status, sh, until_true};

use crate::machine::{Machine, await_phase, property};

/// Installs and enables it, with a workload for its program, and each wait and pause cut to a second.
fn install(machine: &mut Machine, behaviour: &str, more: &str) {
    let start = format!("/opt/holdover/workload {} slow {behaviour}", machine.path("service"));
    machine.change(
        &format!(
            "mkdir -p /srv/example
            sed 's|/usr/bin/sleep infinity|{start}|; s/--wait 20s/--wait 1s/; s/^RestartSec=.*/RestartSec=100ms\\n{more}/' \
                /usr/share/holdover/example.service >/etc/systemd/system/example.service
            systemctl enable example"
        ),
        "systemctl disable --quiet --now example; rm /etc/systemd/system/example.service; systemctl daemon-reload",
    );
}

#[test]
fn short_of_disk_at_boot_it_is_retried_until_there_is_room() {
    let mut machine = Machine::new();
    machine.change("mount -t tmpfs -o size=8M disk /mnt; fallocate -l 7M /mnt/full", "umount /mnt");
    machine.configure("require.free_disk = { '/mnt' = '4MiB' }");
    install(&mut machine, "", "");
    // The same transaction as at boot, with neither unit running.
    sh(
        "systemctl stop holdover multi-user.target; systemctl mask --runtime slurmd slurmctld; systemctl start multi-user.target",
    );
    sh("systemctl unmask --runtime slurmd slurmctld");

    until_true("it has failed more often than systemd allows by default", || {
        property("example", "NRestarts").parse::<u32>().unwrap() > 5
    });
    let service = machine.trace("service");
    assert!(service.start().is_none());
    assert!(sh("journalctl -u example").contains("/mnt has less than the required"));
    sh("rm /mnt/full");
    assert_eq!(service.started().cpus, "2-3");
    assert_eq!(
        await_phase("example.service", "running")["cgroup"],
        "/system.slice/example.service"
    );
}

#[test]
fn what_a_stopped_service_leaves_behind_keeps_its_resources() {
    let mut machine = Machine::new();
    let shared = machine.submit("shared", "", "");
    shared.started();
    // systemd gives up on it, as on a process that no signal ends.
    install(&mut machine, "stubborn", "SendSIGKILL=no\\nTimeoutStopSec=1");
    sh("systemctl start example");
    let service = machine.trace("service");
    let pid = service.started().pid;
    assert_eq!(proc_status(shared.started().pid, "Cpus_allowed_list").unwrap(), "0-1,4-7");
    let next = machine.submit("next", "--cpuset 2", "brief");
    next.assert_waits("example.service");

    sh("systemctl stop example");
    await_phase("example.service", "draining");
    assert!(is_alive(pid) && next.start().is_none());
    service.assert_running();
    service.finish();
    assert_eq!(overlap(&service, &next), Duration::ZERO);
}
