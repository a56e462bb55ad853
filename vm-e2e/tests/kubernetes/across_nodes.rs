//! One writer across two nodes, judged by when the file server had each one's writes.

use std::collections::BTreeMap;
use std::time::Duration;

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::{Export, Pod, Spec};
use serde_json::json;

use crate::scene::{Scene, assert_unharmed};

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// Starts a StatefulSet on `from`, whose next pod can only go to `to`. Returns that pod and the next.
fn database(export: &Export, from: &Scene, to: &Scene) -> [Pod; 2] {
    let spec = export.writer("db").preferring(from);
    from.create(&spec.controller("StatefulSet"));
    export.await_write(from);
    from.kubectl(&format!("cordon {}", from.node()));
    [from, to].map(|node| spec.clone().named("db-0").handle(node))
}

/// Ends a holder, and checks that the waiter writes only after that.
#[track_caller]
fn assert_handover(export: &Export, (from, holder): (&Scene, &Pod), (to, waiter): (&Scene, &Pod)) {
    export.await_write(from);
    holder.finish();
    until_true("the holder is gone", || holder.pid().is_none());
    assert_eq!(export.two_writers(from, to), Duration::ZERO);
    assert_unharmed(waiter);
}

/// Cuts the power, and says so as the node controller would: in this cluster that waits for an hour.
fn cut_power(node: &Scene) {
    node.power_off();
    let unknown = r#"{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}"#;
    node.kubectl(&format!("patch node/{} --subresource=status -p {unknown}", node.node()));
}

#[test]
fn in_a_statefulset_the_successor_on_another_node_waits_for_the_exit() {
    let (first, second) = Scene::pair(&[]);
    let export = first.export("once-pod", "ReadWriteOncePod");
    let [old, new] = database(&export, &first, &second);
    old.force_delete();
    let cause = "default/db-0 on node is deleted and may still be writing to pv/once-pod";
    new.assert_waits(cause);
    until_true("its Event says so", || {
        first.kubectl("get events --field-selector=reason=HoldoverWaiting").contains(cause)
    });
    let why = first.plugin("why pvc/once-pod");
    assert_eq!(
        why["writers"],
        json!([{"node": "node", "pod": "default/db-0", "state": "deleted"}])
    );
    assert_handover(&export, (&first, &old), (&second, &new));
}

#[test]
fn a_one_writer_claim_has_two_writers_without_the_agent() {
    let (first, second) = Scene::pair(&[]);
    first.remove_agent();
    second.remove_agent();
    let export = first.export("once-pod", "ReadWriteOncePod");
    let [old, _] = database(&export, &first, &second);
    old.force_delete();
    export.await_write(&second);
    until_true("both have written for a second", || {
        export.two_writers(&first, &second) > Duration::from_secs(1)
    });
    second.restore_agent();
    until_true("the pod that got in is given its Lease", || first.writers() == ["node2"]);
}

#[test]
fn live_pods_share_a_claim_and_only_a_forgotten_one_on_the_same_files_is_waited_for() {
    let (first, second) = Scene::pair(&[]);
    let export = first.export("once", "ReadWriteOnce");
    let user = |name, mount| Spec::new(name).mount("data", export.claim.clone(), mount);
    let [old] = first.run([user("old", json!({"subPath": "a"})).on(&first)]);
    // It is scheduled beside a live pod, and needs the volume only after that is force-deleted.
    let init = json!([Spec::container("init", "init", "")]);
    let late = user("late", json!({})).with("initContainers", init).on(&second).create(&second);
    let [sharer] = second.run([user("sharer", json!({})).on(&second)]);
    second.assert_never_refused(&sharer);
    late.traced("init").started();

    old.force_delete();
    late.traced("init").finish();
    let others =
        [user("beside", json!({"subPath": "b"})), user("reader", json!({"readOnly": true}))];
    for pod in second.run(others.map(|spec| spec.on(&second))) {
        second.assert_never_refused(&pod);
    }
    late.assert_waits("default/old on node is deleted");
    old.assert_running();
    old.finish();
    late.started();
    sharer.assert_running();
}

#[test]
fn of_two_successors_that_race_on_two_nodes_one_writes_at_a_time() {
    let (first, second) = Scene::pair(&[]);
    let export = first.export("asked", "ReadWriteMany");
    first.kubectl("annotate pvc/asked --overwrite holdover/sharing=exclusive");
    let [old] =
        first.run([Spec::new("old").mount("data", export.claim.clone(), json!({})).on(&first)]);
    old.force_delete();
    let racers =
        [&first, &second].map(|node| (node, export.writer(node.node()).on(node).create(node)));
    for (_, pod) in &racers {
        pod.assert_waits("holdover: ");
    }
    old.finish();
    until_true("one of them writes", || {
        racers.iter().any(|(node, _)| export.writes(node).is_some())
    });
    let [(winner, running), (loser, waiting)] = match racers {
        [a, b] if export.writes(a.0).is_some() => [a, b],
        [a, b] => [b, a],
    };
    waiting.assert_waits(&format!(
        "default/{0} on {0} has pv/asked, which has one writer",
        winner.node()
    ));
    assert_handover(&export, (winner, &running), (loser, &waiting));
}

#[test]
fn a_host_path_on_a_shared_filesystem_has_one_writer_if_its_claim_asks() {
    let (first, second) = Scene::pair(&[]);
    let claim =
        first.bind("lustre", json!({"hostPath": {"path": "/opt"}}), "ReadWriteMany", "Filesystem");
    first.kubectl("annotate pvc/lustre --overwrite holdover/sharing=exclusive");
    let user =
        |name, node: &Scene| Spec::new(name).mount("data", claim.clone(), json!({})).on(node);
    let [old] = first.run([user("old", &first)]);
    old.force_delete();
    let new = user("new", &second).create(&second);
    new.assert_waits("default/old on node is deleted");
    old.assert_running();
    old.finish();
    new.started();
}

#[test]
fn a_partition_from_the_api_server_frees_nothing_on_either_side() {
    let (first, second) = Scene::pair(&[]);
    let export = first.export("once", "ReadWriteOnce");
    let old = export.writer("old").on(&second).create(&second);
    export.await_write(&second);
    second.guest("iptables -A INPUT -p tcp --sport 443 -j DROP; iptables -A OUTPUT -p tcp --dport 443 -j DROP");
    old.forget();
    // Only the agent, so that the kubelet still gets the pod.
    let agent = format!("-m cgroup --path $(cut -d: -f3- /proc/{}/cgroup)", first.agent_pid());
    first.guest(&format!(
        "iptables -A OUTPUT {agent} -p tcp --dport 443 -j REJECT --reject-with tcp-reset"
    ));
    let new = export.writer("new").on(&first).create(&first);
    new.assert_waits("it is not known yet whether a pod on another node writes");
    first.guest("iptables -F OUTPUT");
    new.assert_waits("default/old on node2 is deleted");
    until_true("the plugin names it", || {
        first.plugin("why new")["holdovers"][0]["stage"] == "unconfirmed"
    });

    export.await_write(&second);
    old.finish();
    until_true("it is gone", || old.pid().is_none());
    assert!(new.start().is_none() && first.writers() == ["node2"]);
    second.guest("iptables -F INPUT; iptables -F OUTPUT");
    assert_eq!(export.two_writers(&second, &first), Duration::ZERO);
    assert_unharmed(&new);
}

#[test]
fn a_lease_outlasts_its_agent_and_the_loss_of_that_agents_state() {
    let (first, second) = Scene::pair(&[]);
    let export = first.export("once", "ReadWriteOnce");
    let old = export.writer("old").on(&first).create(&first);
    export.await_write(&first);
    first.remove_agent();
    old.force_delete();
    let new = export.writer("new").on(&second).create(&second);
    new.assert_waits("default/old on node is deleted");
    second.crash_agent();
    let status = first.plugin("status");
    assert_eq!(
        (&status["nodes"][0]["gate"], &status["holdovers"][0]["pod"]),
        (&json!("no_agent"), &json!("default/old"))
    );

    first.guest("rm -r /run/holdover/state");
    first.allow_agent();
    until_true("it has found the holdover", || {
        old.holds().iter().any(|hold| hold["phase"] == "draining")
    });
    assert_handover(&export, (&first, &old), (&second, &new));
}

#[test]
fn a_writer_costs_one_lease_and_six_requests_and_another_pod_none() {
    let (first, _second) = Scene::pair(&[]);
    let export = first.export("once", "ReadWriteOnce");
    let earlier = first.agents_requests().len();
    let [pod, _] = first.run([export.writer("db").on(&first), Spec::new("plain").on(&first)]);
    first.assert_never_refused(&pod);
    assert_eq!(first.writers(), ["node"]);
    pod.finish();
    until_true("its Lease is gone", || first.writers().is_empty());

    let mut counts = BTreeMap::<_, u32>::new();
    for request in &first.agents_requests()[earlier..] {
        let (verb, object) = (request["verb"].as_str().unwrap(), &request["objectRef"]);
        let uri = request["requestURI"].as_str().unwrap();
        assert!(!["list", "watch"].contains(&verb) || uri.contains("Selector="), "{uri}");
        // The rest is what each agent does from time to time.
        if uri.contains("writer-") || uri.contains("volume") {
            *counts
                .entry(format!("{verb} {}", object["resource"].as_str().unwrap()))
                .or_default() += 1;
        }
    }
    // A slow start reads the other Leases once more.
    assert!(matches!(counts.remove("list leases"), Some(1 | 2)), "{counts:?}");
    let once = [
        "delete leases",
        "get leases",
        "get persistentvolumeclaims",
        "get persistentvolumes",
        "patch leases",
    ];
    assert_eq!(counts, once.map(|request| (request.to_owned(), 1)).into());
}

#[test]
fn the_leases_of_a_node_that_is_off_end_by_override_taint_reboot_or_deletion() {
    let (first, second) = Scene::pair(&[]);
    let ways = ["abandoned", "rebooted"];
    let claims = ways.map(|name| first.export(name, "ReadWriteOnce").claim);
    let user = |n: usize, age: &str| {
        Spec::new(&format!("{age}-{}", ways[n])).mount("data", claims[n].clone(), json!({}))
    };
    let olds = second.run([0, 1].map(|n| user(n, "old").on(&second)));
    let export = first.export("once-pod", "ReadWriteOncePod");
    let [db, successor] = database(&export, &second, &first);

    cut_power(&second);
    olds.iter().for_each(Pod::forget);
    let abandoned = user(0, "new").on(&first).create(&first);
    let message = abandoned.assert_waits("node2 is unreachable");
    for way in [
        "confirms the exit",
        "reboots",
        OUT_OF_SERVICE,
        "is deleted",
        "kubectl holdover abandon default/old-abandoned",
    ] {
        assert!(message.contains(way), "{message}");
    }
    first.kubectl("holdover abandon default/old-abandoned --reason=unplugged");
    abandoned.started();
    assert!(first.await_event(&abandoned, "HoldoverAbandoned").ends_with("admin: unplugged"));
    assert_eq!(db.object()["spec"]["nodeName"], "node2");

    // The taint ends a Lease for good, unless no pod wants its volume meanwhile.
    first.kubectl(&format!("taint node node2 {OUT_OF_SERVICE}=nodeshutdown:NoExecute"));
    assert_eq!(export.two_writers(&second, &first), Duration::ZERO);
    first.kubectl(&format!("taint node node2 {OUT_OF_SERVICE}-"));
    first.kubectl("delete statefulset/db --cascade=orphan");
    successor.finish();
    successor.forget();
    first.run([export.writer("after-the-taint").on(&first)]);
    let rebooted = user(1, "new").on(&first).create(&first);
    rebooted.assert_waits("node2 is unreachable");
    first.kubectl("label node/node2 no-agent=");
    first.kubectl(
        "delete pods -n holdover --field-selector=spec.nodeName=node2 --force --grace-period=0",
    );
    second.power_on();
    rebooted.started();
    second.restore_agent();
    until_true("its agent removes the last boot's Leases", || first.writers() == ["node"; 3]);
    until_true("the record of the taint goes too", || {
        first.get("leases -n holdover -l holdover/kind=ended")["items"] == json!([])
    });

    let export = first.export("once", "ReadWriteOnce");
    let old = export.writer("old").on(&second).create(&second);
    export.await_write(&second);
    cut_power(&second);
    old.forget();
    export.writer("new").on(&first).create(&first).assert_waits("node2 is unreachable");
    first.kubectl("delete node/node2");
    assert_eq!(export.two_writers(&second, &first), Duration::ZERO);
}
