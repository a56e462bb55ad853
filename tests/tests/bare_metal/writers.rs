//! A volume stays held while a file in it is open for writing, and a job's process stays the job's wherever it is moved.
//!
//! Each story is told with the probes, as far as this kernel loads them, and without.

use std::time::Duration;

use holdover_tests::{Job, Node, Signal, overlap, send, sh, until_true, workload};

fn with_and_without_probes(story: impl Fn(&Node, &str)) {
    for config in ["", "ebpf = false"] {
        let node = Node::with_config(config);
        story(&node, &node.directory("data"));
    }
}

/// Ends the holder, and checks that its successor waits for the writer alone, by name.
#[track_caller]
fn assert_held_by(node: &Node, data: &str, holder: &mut Job, writer: &Job) {
    writer.started();
    holder.finish();
    let next = node.submit("next", &format!("--volume {data}"), "brief");
    next.assert_waits(&format!("is open for writing in pid {} (workload)", writer.started().pid));
    node.holdover("run --cpus 1 -- true").ok();
    assert!(!holder.has_returned());
    writer.finish();
    assert_eq!(overlap(writer, &next), Duration::ZERO);
    assert!(holder.returned().success());
}

#[test]
fn a_writer_that_is_born_during_the_hold_keeps_the_volume() {
    for how in ["write", "share"] {
        with_and_without_probes(|node, data| {
            let mut holder = node.running("holder", &format!("--cpus 1 --volume {data}"), "");
            let writer =
                node.stranger("writer", &format!("{how}={}/file", node.directory("data/inner")));
            assert_held_by(node, data, &mut holder, &writer);
        });
    }
}

#[test]
fn so_does_one_in_another_mount_namespace_and_through_a_restart_of_the_agent() {
    for config in ["", "ebpf = false"] {
        let mut node = Node::with_config(config);
        let (data, there) = (node.directory("data"), node.directory("there"));
        let mut holder = node.running("holder", &format!("--cpus 1 --volume {data}"), "");
        node.stop_agent(Signal::SIGKILL);
        let mut shell = node.shell(&format!(
            r#"exec unshare -m sh -ec 'mount --bind {data} {there}; exec "$@"' sh "$@""#
        ));
        shell.arg("bash");
        let writer = Job::spawn(shell, node.trace("writer"), &format!("write={there}/file"));
        writer.started();
        node.start_agent();
        assert_held_by(&node, &data, &mut holder, &writer);
    }
}

#[test]
fn older_processes_readers_and_writers_elsewhere_block_nothing() {
    with_and_without_probes(|node, data| {
        let older = node.stranger("older", &format!("write={data}/log"));
        // Procfs gives a process's birth to the nearest tick.
        until_true("a tick has passed", || older.last() > older.started().first + 20_000_000);
        let mut holder = node.running("holder", &format!("--volume {data}"), "");
        let reader = node.stranger("reader", &format!("open={data}/log map={data}/log"));
        let elsewhere = node.stranger("elsewhere", &format!("write={data}2"));
        let unlinked = node.stranger("unlinked", &format!("write={data}/gone"));
        std::fs::remove_file(format!("{data}/gone")).unwrap();
        holder.finish();
        assert!(holder.returned().success());
        [older, reader, elsewhere, unlinked].iter().for_each(|process| process.assert_running());
    });
}

#[test]
fn a_program_on_the_allow_list_may_write() {
    let node = Node::with_config(format!("allow.executables = ['{}']", workload().display()));
    let data = node.directory("data");
    let mut holder = node.running("holder", &format!("--volume {data}"), "");
    let backup = node.stranger("backup", &format!("write={data}/index"));
    holder.finish();
    assert!(holder.returned().success());
    backup.assert_running();
}

#[test]
fn a_launchers_own_pipeline_blocks_neither_its_job_nor_the_one_before() {
    with_and_without_probes(|node, data| {
        let run = format!("$H run --volume {data} -- echo said");
        for line in [
            format!("{run} 2>&1 | tee {data}/log"),
            format!("{run} >{data}/log 2>&1"),
            format!("{run} 2>&1 | cat | (cat; true) >{data}/log"),
            format!("{run} > >(tee {data}/log) 2>&1; wait"),
            format!("exec >{data}/log; ({run}; true); true"),
            format!("mkfifo fifo; tee {data}/log <fifo & {run} >fifo 2>&1; wait; rm fifo"),
            format!("yes | tee {data}/in | {run} >{data}/log"),
        ] {
            let mut holder = node.running("holder", &format!("--volume {data}"), "");
            std::thread::scope(|scope| {
                let waiter = scope.spawn(|| node.bash(&line));
                until_true("it waits", || node.holds().len() == 2);
                holder.finish();
                assert!(
                    holder.returned().success() && waiter.join().unwrap().status.success(),
                    "{line}"
                );
            });
            assert!(
                std::fs::read_to_string(format!("{data}/log")).unwrap().contains("said"),
                "{line}"
            );
            std::fs::remove_file(node.path("holder.start")).unwrap();
        }
    });
}

#[test]
fn a_pipe_to_something_else_excuses_no_writer() {
    with_and_without_probes(|node, data| {
        let mut holder = node.running("holder", &format!("--cpus 1 --volume {data}"), "");
        let mut shell = node.shell(r#"true | "$@" | cat"#);
        shell.arg("bash");
        let writer = Job::spawn(shell, node.trace("writer"), &format!("write={data}/file"));
        assert_held_by(node, data, &mut holder, &writer);
    });
}

#[test]
fn what_the_launchers_caller_has_left_it_is_not_the_jobs() {
    let node = Node::start();
    let (monitor, program) = (node.trace("monitor"), workload());
    let daemonise = format!(
        "until [ -e a.start ]; do sleep 0.01; done; {} {} daemon",
        program.display(),
        monitor.0.display()
    );
    let mut shell = node.shell(&format!(r#"({daemonise}) & exec $H run -- "$@""#));
    shell.arg("bash");
    let mut a = Job::spawn(shell, node.trace("a"), "");
    let parent = || holdover_tests::proc_status(monitor.started().pid, "PPid");
    until_true("the launcher has inherited it", || parent() == Some(a.launcher().to_string()));
    a.finish();
    assert!(a.returned().success());
    monitor.assert_running();
    assert_eq!(monitor.signals(), [""; 0]);
}

/// A job whose main process has a child in a cgroup that is not the job's, started through `how`.
fn job_with_a_moved_child(node: &Node, args: &str, how: &str) -> (Job, holdover_tests::Trace) {
    let (scope, child) = (node.spare_cgroup(None), node.trace("child"));
    let mut leave = format!("echo $$ >{scope}/cgroup.procs");
    // Its v1 cgroups would still list it as the job's.
    for name in ["cpuset", "devices"] {
        if !sh(&format!("findmnt -t cgroup -O {name} || true")).is_empty() {
            let spare = node.spare_cgroup(Some(name));
            if name == "cpuset" {
                sh(&format!("cd {spare}; cp ../cpuset.cpus ../cpuset.mems ."));
            }
            leave += &format!("; echo $$ >{spare}/cgroup.procs");
        }
    }
    let moves = format!("{leave}; exec {} {} stubborn", workload().display(), child.0.display());
    let mut launcher = node.command(&format!("run --name a --cpus 1 {args} -- bash -c"));
    launcher.args([&format!(r#"{how} sh -c '{moves}' & exec "$@""#), "bash"]);
    let job = Job::spawn(launcher, node.trace("a"), "");
    job.started();
    child.started();
    (job, child)
}

#[test]
fn a_child_that_is_moved_to_another_cgroup_stays_the_jobs_until_it_exits() {
    for how in ["", "setsid --fork"] {
        with_and_without_probes(|node, _| {
            let (mut a, child) = job_with_a_moved_child(node, "--grace 1h", how);
            a.finish();
            let b = node.submit("b", "--cpus 1", "brief");
            b.assert_waits("is draining");
            child.await_signal(Signal::SIGTERM);
            assert_eq!(
                node.await_phase("a", "draining")["blockers"][0]["pid"],
                child.started().pid
            );
            assert!(!a.has_returned() && b.start().is_none());
            child.finish();
            assert_eq!(overlap(&child, &b), Duration::ZERO);
            assert!(a.returned().success());
            assert_eq!(child.signals(), ["SIGTERM"]);
        });
    }
}

#[test]
fn the_probe_keeps_a_moved_child_known_after_its_launcher_is_killed() {
    let node = Node::start();
    let (a, child) = job_with_a_moved_child(&node, "--grace 1s", "setsid --fork");
    // The agent has then read the move.
    node.status();
    send(a.launcher(), Signal::SIGKILL);
    let b = node.submit("b", "--cpus 1", "brief");
    assert_eq!(overlap(&child, &b), Duration::ZERO);
}

#[test]
fn the_launcher_reaps_the_orphans_that_it_inherits() {
    let node = Node::start();
    let script = "(true &); (true &); until [ $(wc -w </proc/$PPID/task/$PPID/children) = 1 ]; do sleep 0.01; done";
    node.bash(&format!("$H run -- sh -c '{script}'")).ok();
}
