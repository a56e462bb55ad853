//! A successor that lands on another node.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Cluster, Spec};
use serde_json::{Value, json};

use crate::scene::Scene;

/// One replica, which lives through SIGTERM and keeps appending to a file that is named after its node.
fn database(claim: Value) -> Value {
    let script = "trap '' TERM; while :; do echo >>/data/$NODE; sleep 0.1; done";
    let node = json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    let pod = Spec::new("db")
        .with("restartPolicy", "Always".into())
        .mount("data", claim, json!({}))
        .main("command", json!(["sh", "-c", script]))
        .main("env", node);
    let labels = &pod.json["metadata"]["labels"];
    json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod.json["spec"]},
        },
    })
}

/// How many writes the file server has had from a node, if any.
fn writes(server: &Cluster, claim: &str, from: &Cluster) -> Option<u64> {
    server.try_guest(&format!("stat -c %s /export/{claim}/{}", from.node())).ok()?.parse().ok()
}

#[test]
fn a_one_writer_claim_has_a_writer_on_each_node_when_the_agent_only_observes() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    let claim = scene.claim_for_both_nodes("roaming", "ReadWriteOncePod");
    let first: Cluster = scene.clone();
    let writes = |from: &Cluster| writes(&first, "roaming", from);
    first.with_second_node(|second| {
        first.kubectl(&format!("cordon {}", first.node()));
        first.create(&database(claim));
        until("it writes from the second node", || writes(second));

        first.kubectl(&format!("uncordon {}", first.node()));
        first.kubectl(&format!("cordon {}", second.node()));
        first.kubectl("delete pod/db-0 --wait=false");
        until_true("the kubelet is stopping it", || {
            first
                .kubectl("get events --field-selector=reason=Killing,involvedObject.name=db-0")
                .contains("db-0")
        });
        first.kubectl("delete pod/db-0 --force --grace-period=0");
        until("its successor writes from the first node", || writes(&first));

        let before = writes(second).unwrap();
        until_true("the old pod writes again", || writes(second).unwrap() > before + 10);
        first.kubectl("delete statefulset/db --wait=false");
        first.kubectl("delete pods --all --force --grace-period=0");
    });
}
