//! What is kept for later: the timeline's data, the log and the bundle.

use holdover_tests::{GROUP, LoopDevice, Node, Outcome, Signal, sh, until_true};
use serde_json::Value;

fn spans(node: &Node, name: &str) -> Vec<Value> {
    let timeline: Value = serde_json::from_str(&node.holdover("timeline -o json").ok()).unwrap();
    timeline["spans"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|span| span["name"] == name)
        .cloned()
        .collect()
}

/// Each span's state, and whether it goes on. A reservation can be too short to be seen.
fn story(node: &Node, name: &str) -> Vec<String> {
    let spans = spans(node, name);
    spans
        .windows(2)
        .for_each(|pair| assert_eq!(pair[0]["end_us"], pair[1]["start_us"], "{pair:?}"));
    let word = |span: &Value| {
        format!(
            "{}{}",
            span["state"].as_str().unwrap(),
            if span["open"] == true { "..." } else { "" }
        )
    };
    spans.iter().map(word).filter(|state| state != "reserved").collect()
}

#[test]
fn the_timeline_outlasts_a_crash_a_torn_line_and_a_reboot() {
    let mut node = Node::with_config("history_dir = '{dir}/history'");
    let mut a = node.running("a", "--cpus 1 --grace 10m", "stubborn");
    node.holdover("delete a --force").ok();
    let mut b = node.submit("b", "--cpus 1", "");
    b.assert_waits("is draining");
    assert_eq!(spans(&node, "b")[0]["others"][0], "any CPU");

    node.stop_agent(Signal::SIGKILL);
    sh(&format!("printf '{{\"sample\":{{\"si' >>{}", node.path("history/history-v1.jsonl")));
    node.start_agent();
    assert_eq!(
        (story(&node, "a"), story(&node, "b")),
        (vec!["running".into(), "draining...".into()], vec!["waiting...".into()])
    );
    a.finish();
    b.started();
    a.returned();
    assert_eq!(story(&node, "b"), ["waiting", "running..."]);
    assert_eq!(spans(&node, "b")[0]["cpus"], node.cpu.to_string());

    // A reboot leaves only the history.
    node.stop_agent(Signal::SIGKILL);
    holdover_tests::send(b.launcher(), Signal::SIGKILL);
    b.returned();
    b.finish();
    sh(&format!("rm -r {}", node.path("state")));
    node.start_agent();
    assert_eq!(
        (story(&node, "a"), story(&node, "b")),
        (vec!["running".into(), "draining".into()], vec!["waiting".into(), "running".into()])
    );
    assert!(
        node.events().is_empty() && node.holdover("events --all").ok().contains("released  a (")
    );
    assert!(node.holdover("timeline --since 0 -o json").ok().contains(r#""spans":[]"#));
}

#[test]
fn the_history_and_status_hide_what_is_anothers() {
    let mut node = Node::with_config(format!("group = {GROUP}"));
    let (one, two) = (node.user(61001), node.user(61002));
    let secret = format!("{}/secret", one.home());
    sh(&format!("mkdir {secret}"));
    let job = one.submit("job", &format!("--volume {secret}"), "secret-argument");
    job.started();
    let waiter = two.submit("waiter", &format!("--volume {}", node.path("")), "brief");
    waiter.assert_waits("a hidden volume");
    node.stop_agent(Signal::SIGTERM);
    node.start_agent();
    let shown = |uid| {
        let looks = ["timeline", "timeline -o json", "events --all", "status", "status -o json"];
        looks.map(|look| node.user(uid).holdover(look).ok())
    };
    assert!(
        shown(61002)
            .iter()
            .all(|output| !output.contains("secret") && output.contains("a hidden volume"))
    );
    assert!(shown(61001).iter().chain(&shown(0)).all(|output| output.contains(&secret)));
    assert!(shown(61001)[3].contains("secret-argument") && shown(61002)[3].contains("workload"));
}

#[test]
fn the_log_is_json_on_request_with_a_field_for_each_fact() {
    let node = Node::with_config("log_format = 'JSON'");
    Outcome::of(node.command("run --cpus 1 --name").args(["a\u{202e}\"", "--", "true"])).ok();
    until_true("the log has it", || node.log().contains("released"));
    let lines: Vec<Value> =
        node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .all(|line| ["time", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    let released = lines.iter().find(|line| line["event"] == "released").unwrap();
    assert!(
        released["name"] == "a\u{202e}\"" && released["uid"] == 0 && released["cause"] == "exited",
        "{released}"
    );
    assert!(!node.log().contains('\u{202e}'));
}

#[test]
fn a_bundle_has_the_story_and_no_command_line_or_environment() {
    let disk = LoopDevice::attach();
    let mut node = Node::with_config(format!(
        "# secret-comment\n[devices.disk]\npaths = ['{disk}']\nreset.command = ['/absent', 'secret-reset']"
    ));
    let mut run = node.command("run --name train --cpus 1 --");
    run.env("TOKEN", "secret-variable");
    holdover_tests::Job::spawn(run, node.trace("train"), "secret-argument").started();
    let live = node.running("live", "", "secret-argument");
    node.submit("next", "--device disk", "").assert_waits("could not run");
    let unpacked = |node: &Node, name: &str| {
        assert!(
            node.bash(&format!("TOKEN=secret-own $H doctor --bundle {name}")).ok().contains(name)
        );
        assert_eq!(sh(&format!("stat -c %a {}", node.path(name))), "600");
        sh(&format!("tar -tf {0}; tar -xOf {0}", node.path(name)))
    };
    let all = unpacked(&node, "one.tar.gz");
    for part in [
        "status.json\n",
        "timeline.html\n",
        r#""name":"train""#,
        "Linux version",
        r#""command":"(left out)""#,
    ] {
        assert!(all.contains(part), "no {part} in {all}");
    }
    assert_eq!(all.find("secret").map(|at| &all[at - 40..at + 20]), None);
    node.bash("$H doctor --bundle one.tar.gz").assert_fails(125, "File exists");

    live.finish();
    node.stop_agent(Signal::SIGTERM);
    let all = unpacked(&node, "two.tar.gz");
    assert!(all.contains("status.json.missing") && all.contains("no agent is listening"), "{all}");
}
