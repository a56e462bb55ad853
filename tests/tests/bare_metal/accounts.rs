//! What became of each job, and what each user's jobs had.

use std::fs;
use std::os::unix::fs::MetadataExt;

use holdover_tests::{Job, LoopDevice, Node, Signal, overlap, sh, until_true};
use serde_json::json;

const ONE: u32 = 61001;
const TWO: u32 = 61002;

#[test]
fn each_kind_of_end_is_recorded_and_a_script_that_waits_is_told() {
    let mut node = Node::start();
    node.bash("$H run --name zero -- true; $H run --name three -- sh -c 'exit 3'; true").ok();
    node.submit("killed", "--memory 64MiB", "memory=128").returned();
    node.submit("large", "--memory 128MiB", "memory=32 brief").returned();
    node.submit("overran", "--max-runtime 50ms", "").returned();
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();

    let end = |name| {
        ["outcome", "cause", "exit_code", "signal", "oom_kills"]
            .map(|field| node.finished(name)[field].clone())
    };
    assert_eq!(json!(end("zero")), json!(["succeeded", "exited", 0, null, 0]));
    assert_eq!(json!(end("three")), json!(["failed", "exited", 3, null, 0]));
    assert_eq!(json!(end("killed")), json!(["failed", "exited", null, 9, 1]));
    assert_eq!(json!(end("overran")), json!(["failed", "overran", null, 15, 0]));
    assert!(
        (32..64).contains(&(node.finished("large")["peak_memory_bytes"].as_u64().unwrap() >> 20))
    );

    node.holdover("wait --check zero large").ok();
    node.holdover("wait --check zero three killed").assert_fails(3, "failed: status 3");
    node.holdover("wait --check killed").assert_fails(137, "out of memory, SIGKILL");
    node.holdover("wait --check 0123456789abcdef").assert_fails(125, "you have no job");
    node.holdover("wait three").ok();
    assert!(node.holdover("why three").ok().contains("exited (status 3)"));
    let table = node.bash("COLUMNS=80 $H status --finished").ok();
    assert!(
        table.contains("failed: status 3") && table.lines().all(|line| line.len() <= 80),
        "{table}"
    );
}

/// Leaves what a crash of the machine would: the accounts, and neither the job nor the state.
fn crash(node: &mut Node, mut job: Job) {
    let cgroup = node.job_cgroup(&job);
    node.stop_agent(Signal::SIGKILL);
    holdover_tests::send(job.launcher(), Signal::SIGKILL);
    job.finish();
    job.returned();
    until_true("its cgroup is gone", || fs::remove_dir(&cgroup).is_ok());
    fs::remove_dir_all(node.path("state")).unwrap();
    node.start_agent();
}

#[test]
fn a_job_that_a_crash_has_ended_is_lost_and_what_it_had_still_counts() {
    let disk = LoopDevice::attach();
    let mut node = Node::with_config(format!(
        "history_dir = '{{dir}}/disk'\n[devices.disk]\npaths = ['{disk}']"
    ));
    node.holdover("run --name job -- true").ok();
    let job = node.running("job", "--cpus 1 --device disk", "");
    let (accounts, id) = (node.path("disk/accounting-v1.jsonl"), job.started().id);
    until_true("its start is stored", || {
        let text = fs::read_to_string(&accounts).unwrap_or_default();
        text.lines().any(|line| line.contains(&id) && !line.contains(r#""started_us":null"#))
    });
    // The next agent stores the job again before it knows the class's members.
    node.stop_agent(Signal::SIGKILL);
    let old = fs::File::open(&accounts).unwrap();
    node.start_agent();
    until_true("the accounts are written anew", || old.metadata().unwrap().nlink() == 0);
    crash(&mut node, job);

    node.holdover("wait --check job").assert_fails(125, "was lost");
    node.holdover("run --after job -- true").assert_fails(125, "has not succeeded");
    assert!(node.json("usage")["rows"][0]["held"]["cpus"].as_f64() > Some(0.0));
    assert!(node.json("usage")["rows"][0]["held"]["devices"]["disk"].as_f64() > Some(0.0));
}

#[test]
fn a_force_deleted_job_is_not_taken_for_an_earlier_one_of_its_name() {
    let node = Node::start();
    node.holdover("run --name job -- true").ok();
    let job = node.running("job", "--grace 1h", "stubborn");
    node.holdover("delete --force job").ok();
    node.holdover("wait --check --no-wait job").assert_fails(124, "gave up");
    node.holdover("run --no-wait --after job -- true").assert_fails(124, "is to run after");
    job.finish();
}

#[test]
fn usage_agrees_with_the_jobs_own_clocks_and_outlasts_the_agent() {
    let disk = LoopDevice::attach();
    let mut node = Node::with_gpus(std::slice::from_ref(&disk), "");
    let began = holdover_tests::now();
    let a = node.user(ONE).detach("a", "--gpus 1 --cpus 1 --grace 10m", "stubborn");
    a.started();
    let b = node.user(TWO).detach("b", "--gpus 1", "brief");
    let queued = holdover_tests::now();
    node.user(ONE).holdover("delete a --force").ok();
    let deleted = holdover_tests::now();
    until_true("it has outlasted its deletion", || a.last() > deleted + (deleted - began));
    a.finish();
    assert!(overlap(&a, &b).is_zero());
    node.finished("b");
    let all = holdover_tests::now() - began;
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();

    let rows = node.json("usage")["rows"].clone();
    let sum = |uid: u32, pointer: &str| -> f64 {
        let own = rows.as_array().unwrap().iter().filter(|row| row["uid"] == uid);
        own.filter_map(|row| row.pointer(pointer)?.as_f64()).sum()
    };
    let is_between = |seconds: f64, least: u64| (least..all).contains(&((seconds * 1e9) as u64));
    for resource in ["cpus", "devices/gpu"] {
        assert!(
            is_between(sum(ONE, &format!("/held/{resource}")), a.last() - a.started().first),
            "{rows}"
        );
        assert!(
            is_between(sum(ONE, &format!("/held_over/{resource}")), a.last() - deleted),
            "{rows}"
        );
    }
    assert!(is_between(sum(TWO, "/wait_seconds"), a.last() - queued), "{rows}");
    assert_eq!([sum(TWO, "/jobs"), sum(TWO, "/held/cpus")], [1.0, 0.0]);

    let csv = node.user(TWO).holdover(&format!("usage --csv --user {TWO}")).ok();
    let [titles, row] = csv.lines().collect::<Vec<_>>()[..] else { panic!("{csv}") };
    assert!(titles.starts_with("week,uid,user,jobs,gpu_hours,cpu_hours,gpu_hours_lost,"), "{csv}");
    assert!(
        row.starts_with(&format!("{},{TWO},{TWO},1,", rows[1]["week"].as_str().unwrap())),
        "{csv}"
    );
    assert!(node.holdover("usage").ok().contains("GPU-H"));
    assert_eq!(sh(&format!("stat -c %a {}", node.path("state/accounting-v1.jsonl"))), "600");
    let seen = node.user(TWO).holdover("status --finished -o json").ok();
    assert!(!seen.contains("stubborn") && seen.contains("brief"), "{seen}");
}
