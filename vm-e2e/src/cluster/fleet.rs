//! A large fleet that exists only in a real API server: what the plugin takes, and what a search for Leases does.

use std::time::Instant;

use anyhow::Result;
use holdover_tests::{until, until_true};
use serde_json::{Value, json};

use super::Cluster;

const NODES: usize = 500;
/// Four for each of 5,000 nodes.
const WRITERS: usize = 20_000;
const ROUNDS: usize = 9;

pub fn run(cluster: &Cluster) -> Result<()> {
    add_nodes(cluster);
    println!(
        "{NODES} nodes, every tenth with two holdovers and a waiting pod. Median of {ROUNDS} runs:"
    );
    let peer = median(cluster, "get nodes");
    println!("{:44} {:4.0} ms", "kubectl get nodes", peer * 1e3);
    for args in ["holdover status", "holdover why node/n10", "holdover report"] {
        let time = median(cluster, args);
        println!("{:44} {:4.0} ms  {:.2} x", format!("kubectl {args}"), time * 1e3, time / peer);
    }
    let status: Value = serde_json::from_str(&cluster.kubectl("holdover status -o json"))?;
    anyhow::ensure!(status["holdovers"].as_array().map(Vec::len) == Some(NODES / 5), "{status}");

    let writer = |n| {
        let mut lease =
            lease("writer", n % NODES, json!({"namespace": "default", "name": format!("db-{n}")}));
        lease["metadata"]["name"] = format!("writer-{n}").into();
        lease["metadata"]["labels"][format!("volume.holdover/{n}")] = "".into();
        lease
    };
    create_all(cluster, (0..WRITERS).map(writer));
    println!("One volume's Leases among {WRITERS}, in the API server's time:");
    let list = "get --raw /apis/coordination.k8s.io/v1/namespaces/holdover/leases?labelSelector=volume.holdover/0";
    let cached = "&resourceVersion=1&resourceVersionMatch=NotOlderThan";
    for (title, query) in
        [("with no resource version", ""), ("from its cache, as an agent asks", cached)]
    {
        let before = server_seconds(cluster);
        median(cluster, &format!("{list}{query}"));
        println!("{title:44} {:4.1} ms", (server_seconds(cluster) - before) / ROUNDS as f64 * 1e3);
    }
    Ok(())
}

/// The time that the API server has spent on lists of Leases.
fn server_seconds(cluster: &Cluster) -> f64 {
    let metrics = cluster.kubectl("get --raw /metrics");
    let parts =
        ["apiserver_request_duration_seconds_sum", r#"resource="leases""#, r#"verb="LIST""#];
    let sums = metrics.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    sums.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

fn median(cluster: &Cluster, args: &str) -> f64 {
    let mut times = [(); ROUNDS].map(|()| {
        let began = Instant::now();
        cluster.kubectl(args);
        began.elapsed()
    });
    times.sort();
    times[ROUNDS / 2].as_secs_f64()
}

fn create_all(cluster: &Cluster, objects: impl Iterator<Item = Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)});
    cluster.try_kubectl("create --validate=false -f -", &list.to_string()).unwrap();
}

fn lease(kind: &str, node: usize, content: Value) -> Value {
    let metadata = json!({
        "name": format!("{kind}.n{node}"), "namespace": "holdover",
        "labels": {"holdover/kind": kind}, "annotations": {"holdover/v1": content.to_string()},
    });
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": format!("n{node}")}})
}

/// With the chart's own pods, and what their agents would publish.
fn add_nodes(cluster: &Cluster) {
    let node = |n| {
        let metadata = json!({"name": format!("n{n}"), "labels": {"kubernetes.io/os": "linux"}});
        let status = json!({"capacity": {"pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    };
    create_all(cluster, (0..NODES).map(node));
    cluster.helm(&[]);
    let mut agents = until("each node has an agent", || {
        let pods = cluster.get(
            "--namespace=holdover pods --field-selector=spec.nodeName!= --show-managed-fields",
        );
        Some(pods).filter(|pods| pods["items"].as_array().is_some_and(|all| all.len() == NODES))
    });
    for agent in agents["items"].as_array_mut().unwrap() {
        agent["status"] = json!({"phase": "Running", "qosClass": "BestEffort", "conditions": [{"type": "Ready", "status": "True"}]});
    }
    cluster.try_kubectl("replace --subresource=status -f -", &agents.to_string()).unwrap();
    until_true("the controller has seen that", || {
        cluster.get("--namespace=holdover daemonset/holdover")["status"]["numberReady"] == NODES
    });

    let (then, id) = ("2026-01-01T00:00:00Z", "0123456789abcdef");
    let status = |n: usize| {
        let holdover = json!({"id": id, "pod": "default/a", "uid": "u", "stage": "stuck", "since": then, "holds": "CPUs 2-3", "processes": []});
        let waiter = json!({"pod": "default/b", "since": then, "reason": "default/a still holds CPUs 2-3", "holders": [id]});
        let count = usize::from(n.is_multiple_of(10));
        json!({"version": "0", "mode": "guard", "holdovers": vec![holdover; 2 * count], "waiters": vec![waiter; count], "omitted": 0})
    };
    let incident = json!({
        "id": id, "pod": "default/b", "holders": ["default/a"], "resources": "CPUs 2-3",
        "across_nodes": false, "stopped": true, "began": then, "ended": then,
    });
    let earlier = json!({"overlaps": 0, "overlap_ms": 0, "waits": 0, "wait_ms": 0});
    let report = json!({"since": then, "incidents": vec![incident; 64], "earlier": earlier});
    create_all(
        cluster,
        (0..NODES)
            .flat_map(|n| [lease("status", n, status(n)), lease("report", n, report.clone())]),
    );
}
