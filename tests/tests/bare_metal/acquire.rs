//! `acquire` and `release`, for a workload in a cgroup that the agent did not make.

use std::time::Duration;

use holdover_tests::{
    GROUP, Job, LoopDevice, Node, Signal, freeze, overlap, proc_status, send, sh, until_true,
};
use serde_json::{Value, json};

/// An `acquire` in the background, and then a workload.
fn acquiring(node: &Node, label: &str, args: &str) -> Job {
    let mut shell = node.shell(&format!("$H acquire {args} && exec \"$@\""));
    shell.arg("bash");
    Job::spawn(shell, node.trace(label), "brief")
}

#[track_caller]
fn json(node: &Node, args: &str) -> Value {
    serde_json::from_str(&node.holdover(&format!("{args} -o json")).ok()).unwrap()
}

#[test]
fn a_released_workload_keeps_all_that_it_has_until_it_is_gone_and_gets_no_signal() {
    let (disk, mut node) = (LoopDevice::attach(), Node::with_config("grace = 1"));
    let wants = format!("--cpus 1 --device {disk} --volume {}", node.directory("data"));
    let id = json(&node, &format!("acquire job {wants}"))["id"].clone();
    node.holdover("run --cpus 1 --no-wait -- true").assert_fails(124, "job (");
    // A Slurm job's cgroup has one for each step.
    let cgroup = format!("{}/slurmstepd.scope/job_7", node.spare_cgroup(None));
    let first = node.in_cgroup(&format!("{cgroup}/step_0/user"), "", "first", "");
    let a = node.in_cgroup(&format!("{cgroup}/step_1/user"), "", "a", "stubborn");
    let bound = json(&node, &format!("acquire job --cgroup-of {}", first.started().pid));
    assert!(bound["id"] == id && bound["cgroup"].as_str().unwrap().ends_with("/job_7"), "{bound}");
    first.finish();

    assert_eq!(json(&node, "release job")["id"], id);
    let b = acquiring(&node, "b", &format!("job {wants}"));
    b.assert_waits("is draining");
    until_true("its grace period is over", || node.holds()[0]["stage"] == "killed");
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    assert_eq!(node.holds()[0]["blockers"][0]["pid"], a.started().pid);
    a.assert_running();
    assert!(a.signals().is_empty() && b.start().is_none());

    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    // A late release reaches only its own hold.
    node.holdover(&format!("release {}", id.as_str().unwrap())).ok();
    node.await_phase("job", "reserved");
    node.holdover("release job").ok();
    node.assert_nothing_left();
}

#[test]
fn an_empty_cgroup_is_no_release_and_a_removed_one_is() {
    for config in ["", "ebpf = false"] {
        let mut node = Node::with_config(config);
        let cgroup = format!("{}/unit", node.spare_cgroup(None));
        let a = node.in_cgroup(&cgroup, "", "a", "");
        node.holdover(&format!("acquire unit --cpus 1 --cgroup-of {}", a.started().pid)).ok();
        a.finish();
        let mut b = node.submit("b", "--cpus 1", "brief");
        b.assert_waits("unit (");
        node.stop_agent(Signal::SIGTERM);
        node.start_agent();
        node.await_phase("unit", "running");
        assert!(b.start().is_none());
        sh(&format!("rmdir {cgroup}"));
        assert!(b.returned().success());

        // While the agent is down, another cgroup takes its name.
        let c = node.in_cgroup(&cgroup, "", "c", "");
        node.holdover(&format!("acquire unit --cpus 1 --cgroup-of {}", c.started().pid)).ok();
        node.stop_agent(Signal::SIGKILL);
        c.finish();
        sh(&format!("rmdir {cgroup}"));
        let _d = node.in_cgroup(&cgroup, "", "d", "");
        node.start_agent();
        node.assert_nothing_left();
    }
}

#[test]
fn each_step_can_be_repeated() {
    let node = Node::start();
    let a = node.in_cgroup(&node.spare_cgroup(None), "", "a", "");
    let bind = format!("acquire job --cgroup-of {}", a.started().pid);
    let id = json(&node, "acquire job --cpus 1")["id"].as_str().unwrap().to_owned();
    for args in
        ["acquire job --cpus 1", "acquire job", &bind, &bind, &format!("acquire {id} --cpus 1")]
    {
        assert_eq!(json(&node, args)["id"], id, "{args}");
    }
    let said = node.bash(&format!("eval \"$($H {bind})\"; echo $HOLDOVER_ID $HOLDOVER_CPUS"));
    assert_eq!(said.stdout, format!("{id} {}\n", node.cpu));
    assert!(said.stderr.contains("have its manager confine it"), "{said:?}");
    assert_eq!(node.holds().len(), 1);
    assert_eq!(
        [(); 2].map(|()| json(&node, "release job")["id"].clone()),
        [json!(id), json!(null)]
    );
    a.finish();
    node.assert_nothing_left();
}

#[test]
fn jobs_are_kept_off_what_is_acquired() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let shared = node.running("shared", "", "");
    node.holdover(&format!("acquire job --cpus 1 --device {disk}")).ok();
    let allowed = proc_status(shared.started().pid, "Cpus_allowed_list").unwrap();
    assert!(!holdover_tests::cpus(&allowed).contains(&node.cpu), "{allowed}");
    assert!(node.holdover(&format!("run -- head -c1 {disk}")).stderr.contains("not permitted"));
}

#[test]
fn a_waiter_that_is_killed_or_gives_up_leaves_nothing_to_be_granted() {
    let mut node = Node::start();
    let holder = node.running("holder", "--cpus 1", "");
    assert_eq!(node.holdover("acquire late --cpus 1 --wait 50ms").status.code(), Some(124));
    let kill = |job: &Job| {
        send(sh(&format!("pgrep -P {}", job.launcher())).parse().unwrap(), Signal::SIGKILL)
    };
    let killed = acquiring(&node, "killed", "killed --cpus 1");
    killed.assert_waits("holder (");
    // One more caller who gives up does not take the first one's place away.
    node.holdover("acquire killed --no-wait").assert_fails(124, "holder (");
    node.await_phase("killed", "waiting");
    kill(&killed);
    until_true("it has left the queue", || node.holds().len() == 1);

    // Nor does one that is granted its hold and never hears of it.
    let other = node.running("other", "--volume /usr", "");
    let deaf = acquiring(&node, "deaf", "deaf --volume /usr");
    deaf.assert_waits("other (");
    let caller = sh(&format!("pgrep -P {}", deaf.launcher()));
    sh(&format!("echo {caller} >{}/cgroup.procs", node.spare_cgroup(None)));
    freeze(caller.parse().unwrap(), true);
    other.finish();
    node.await_phase("deaf", "reserved");
    kill(&deaf);
    until_true("it has ended", || node.holds().len() == 1);

    let [mut unseen, kept] = ["unseen", "kept"].map(|name| {
        let job = acquiring(&node, name, &format!("{name} --cpus 1"));
        job.assert_waits("holder (");
        job
    });
    node.stop_agent(Signal::SIGKILL);
    kill(&unseen);
    unseen.returned();
    holder.finish();
    node.start_agent();
    kept.started();
    node.holdover("release kept").ok();
    node.assert_nothing_left();
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let node = Node::with_config(format!("group = {GROUP}"));
    let (spare, job) = (node.spare_cgroup(None), node.running("job", "", ""));
    let [a, b] = ["a", "b"].map(|label| node.in_cgroup(&format!("{spare}/{label}"), "", label, ""));
    let [a, b, job] = [&a, &b, &job].map(|workload| workload.started().pid);
    node.holdover(&format!("acquire held --cpus 1 --cgroup-of {a}")).ok();
    for (args, text) in [
        ("acquire held --volume /tmp".to_owned(), "already acquired, for 1 CPU"),
        (format!("acquire held --cgroup-of {b}"), "bound to another cgroup"),
        (format!("acquire held --cgroup-of {job}"), "which has a hold of its own"),
        (format!("acquire absent --cgroup-of {b}"), "nothing is acquired as absent"),
        ("acquire held --cgroup-of 4194305".into(), "no such process"),
        ("acquire held --cgroup-of 2".into(), "root cgroup"),
        ("acquire held --cgroup-of -1".into(), "give a process's id"),
        ("acquire job".into(), "is taken"),
        ("acquire big --cpus 999".into(), "can never fit"),
        ("release job".into(), "was not acquired"),
        ("delete held".into(), "holdover release"),
    ] {
        node.holdover(&args).assert_fails(125, text);
    }
    for args in ["acquire mine", "release held", "abandon 0000000000000000 --reason x"] {
        node.user(61001).holdover(args).assert_fails(125, "only root may");
    }
    assert_eq!(node.holds().len(), 2);
    let again = "$H acquire own --volume /usr --cgroup-of self";
    node.bash(&format!("echo $$ >{spare}/b/cgroup.procs; {again}; $H release own; {again}"))
        .assert_fails(125, "this command is in it");
}

#[test]
fn an_accepted_hold_outlasts_the_state_directory_and_cleanup() {
    let mut node = Node::start();
    let [bound, handed] = ["bound", "handed"].map(|name| node.directory(name));
    let a = node.in_cgroup(&node.spare_cgroup(None), "", "a", "");
    node.holdover(&format!("acquire bound --volume {bound} --cgroup-of {}", a.started().pid)).ok();
    node.holdover(&format!("acquire handed --volume {handed}")).ok();
    node.holdover("release bound").ok();
    node.stop_agent(Signal::SIGKILL);
    std::fs::remove_dir_all(node.path("state")).unwrap();
    let cleanup =
        format!("cleanup --state-dir {} --cgroup-root {}", node.path("state"), node.cgroup_root());
    node.holdover(&cleanup).assert_fails(125, "would be forgotten");

    node.start_agent();
    node.holdover(&format!("run --no-wait --volume {handed} -- true"))
        .assert_fails(124, "handed (");
    let b = node.submit("b", &format!("--volume {bound}"), "brief");
    b.assert_waits("is draining");
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    node.holdover("release handed").ok();
    node.assert_nothing_left();
}

#[test]
fn a_waiter_behind_an_acquired_hold_keeps_nobody_from_the_rest() {
    let disks = [LoopDevice::attach(), LoopDevice::attach()];
    let mut node =
        Node::with_config(format!("devices.disk.paths = ['{}', '{}']", disks[0], disks[1]));
    node.holdover("acquire service --device disk:1").ok();
    let mut big = node.submit("big", "--device disk:2", "brief");
    big.assert_waits("service (");
    node.holdover("run --no-wait --device disk:1 -- true").ok();
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    node.holdover("run --wait 1m --device disk:1 -- true").ok();
    node.holdover("release service").ok();
    assert!(big.returned().success());
}
