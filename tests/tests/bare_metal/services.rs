//! A standing service of the host blocks no device. A stray process or a container does.

use std::time::Duration;

use holdover_tests::{Job, LoopDevice, Node, Signal, overlap};

/// As systemd starts a service: in no login session.
const NO_LOGIN: &str = "sh -c 'echo 4294967295 >/proc/self/loginuid; exec \"$@\"' sh";

fn opener(node: &Node, cgroup: &str, wrapper: &str, disk: &LoopDevice) -> Job {
    let label = cgroup.rsplit('/').next().unwrap().replace('.', "-");
    node.in_cgroup(cgroup, &format!("{NO_LOGIN} {wrapper}"), &label, &format!("open={disk}"))
}

#[test]
fn a_service_is_named_and_blocks_only_a_strict_class() {
    let disk = LoopDevice::attach();
    let mut node = Node::with_config(format!(
        "[devices.disk]\npaths = ['{disk}']\nreset.command = ['true']\n"
    ));
    let service = opener(&node, &format!("{}/gridd.service", node.spare_cgroup(None)), "", &disk);
    node.holdover("run --wait 10s --device disk -- true").ok();
    assert!(node.holdover("why disk").ok().contains("for the host's gridd.service"));
    assert!(node.holdover("doctor").ok().contains("gridd.service, which does not block it"));

    node.stop_agent(Signal::SIGTERM);
    node.plan.config += "foreign = 'block'";
    node.start_agent();
    assert!(node.holdover("doctor").ok().contains("gridd.service, which would block it"));
    let job = node.submit("job", "--device disk", "brief");
    job.assert_waits("of the host's gridd.service");
    service.finish();
    assert_eq!(overlap(&service, &job), Duration::ZERO);
}

#[test]
fn a_session_or_a_container_is_no_service() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let spare = node.spare_cgroup(None);
    for (cgroup, wrapper) in [
        ("user-0.slice/session.service", ""),
        ("stray.scope", ""),
        ("container.service", "unshare --pid --kill-child"),
    ] {
        let stranger = opener(&node, &format!("{spare}/{cgroup}"), wrapper, &disk);
        node.holdover(&format!("run --no-wait --device {disk} -- true"))
            .assert_fails(124, "(workload) of user root");
        drop(stranger);
        node.holdover(&format!("wait {disk}")).ok();
    }
}

#[test]
fn the_step_daemon_of_another_slurm_job_blocks_nothing() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let step = format!("{}/slurmstepd.scope/job_7/step_0", node.spare_cgroup(None));
    let daemon = opener(&node, &format!("{step}/slurm"), "", &disk);
    node.holdover(&format!("acquire neighbour --volume /usr --cgroup-of {}", daemon.started().pid))
        .ok();
    node.holdover(&format!("run --no-wait --device {disk} -- true")).ok();
    let _task = opener(&node, &format!("{step}/user"), "", &disk);
    node.holdover(&format!("run --no-wait --device {disk} -- true"))
        .assert_fails(124, "of neighbour (");
}

#[test]
fn a_stranger_is_not_blamed_on_the_waiter_that_inherited_its_file() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let waited = node.bash(&format!(
        "exec 7<{disk}; $H run --name waiter --no-wait --device {disk} -- true; exit $?"
    ));
    waited.assert_fails(124, "(bash) of user root");
    assert!(!waited.stderr.contains("waiter"), "{waited:?}");
}
