//! `-o json` is stable.

use std::collections::BTreeSet;

use holdover_tests::{LoopDevice, Node, Signal};
use serde_json::Value;

/// Each field that has a value, as `path type`.
fn fields(path: &str, value: &Value, all: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(map) => {
            return map
                .iter()
                .for_each(|(key, member)| fields(&format!("{path}.{key}"), member, all));
        }
        Value::Array(items) => {
            return items.iter().for_each(|item| fields(&format!("{path}[]"), item, all));
        }
        Value::Null => return,
        Value::Bool(_) => "bool",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    all.insert(format!("{path} {kind}"));
}

#[test]
fn every_command_keeps_its_fields_and_their_types() {
    let disk = LoopDevice::attach();
    // Without the file probes, every kernel has a caveat.
    let mut node =
        Node::with_config(format!("file_probes = false\ndevices.disk.paths = ['{disk}']"));
    let wants = format!("--cpus 1 --device disk --volume {}", node.directory("data"));
    let mut all = BTreeSet::new();
    let mut note = |node: &Node, args: &str| {
        for line in node.holdover(&format!("{args} -o json")).ok().lines() {
            fields(args.split(' ').next().unwrap(), &serde_json::from_str(line).unwrap(), &mut all);
        }
    };
    let mut a = node.running("a", &format!("{wants} --grace 10m"), "stubborn");
    let _stranger = node.stranger("stranger", &format!("open={disk}"));
    note(&node, "delete a --force");
    let _b = node.submit("b", &wants, "");
    node.await_phase("b", "waiting");
    for args in
        ["acquire c", "status", "why b", "release c", "wait c", "doctor", "timeline", "delete b"]
    {
        note(&node, args);
    }
    note(&node, &format!("abandon {} --reason test", a.started().id));
    a.returned();
    let cpu = format!("cpu:{}", node.cpu);
    for args in
        ["events", "status --finished", "usage", &format!("cordon {cpu} --reason test"), "status"]
    {
        note(&node, args);
    }
    node.stop_agent(Signal::SIGTERM);
    note(
        &node,
        &format!("cleanup --state-dir {} --cgroup-root {}", node.path("state"), node.cgroup_root()),
    );

    let promised = include_str!("../../json-fields.txt").lines();
    assert_eq!(Vec::from_iter(promised.filter(|field| !all.contains(*field))), [""; 0]);
}

#[test]
fn an_error_is_json_too() {
    let node = Node::start();
    for (args, status, cause) in [
        ("why nonesuch -o json", 125, "there is no job"),
        ("-o json run --cpus many -- true", 125, "whole number"),
        ("status --output=JSON --socket /nonesuch", 123, "no agent"),
    ] {
        let failed = node.holdover(args);
        let error: Value =
            serde_json::from_str(&failed.stderr).unwrap_or_else(|_| panic!("{failed:?}"));
        assert!(
            error["exit_status"] == status && error["error"].to_string().contains(cause),
            "{error}"
        );
        assert_eq!((failed.status.code(), &*failed.stdout), (Some(status), ""));
    }
    node.holdover("run -- nonesuch -o json").assert_fails(127, "cannot run");
}
