//! The chart: its rights, its policies, its plain manifest, and its removal.

use std::process::Command;

use holdover_tests::{metrics_in, metrics_served, run, until, until_true};
use holdover_vm_e2e::cluster::Spec;
use serde_json::json;

use crate::scene::Scene;

#[test]
fn core_the_agent_has_the_full_guarantee_in_its_pod() {
    let scene = Scene::new();
    let status = until("nothing is amiss", || {
        Some(scene.status()).filter(|status| status["caveats"] == json!([]))
    });
    assert_eq!(
        (&status["evidence"]["tasks"], &status["evidence"]["files"]),
        (&json!("ebpf"), &json!("ebpf"))
    );
    assert_eq!(scene.metric(r#"holdover_evidence{kind="files",source="ebpf"}"#), 1.0);
    let page = scene.guest("busybox wget -qO- http://10.0.2.15:9477/metrics");
    assert_eq!(metrics_served(&page), metrics_in(include_str!("../../../docs/metrics.md")));
}

#[test]
fn core_the_plain_manifest_is_the_charts() {
    let deploy = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
    let rendered = run(&mut Command::new(format!("{deploy}/render.sh")));
    assert!(
        rendered == include_str!("../../../deploy/holdover.yaml").trim_end(),
        "it is stale; run: make manifest"
    );
    let all = "--set=metrics.podMonitor=true,metrics.alerts=true,admission.warnOnZeroGrace=true,taintStuckNodes=true";
    run(Command::new("helm").args(["lint", "--strict", all]).arg(format!("{deploy}/chart")));
    Scene::new().try_kubectl("apply --dry-run=server -f -", &rendered).unwrap();
}

#[test]
fn the_agents_token_can_do_nothing_but_the_agents_job() {
    let scene = Scene::with(&["taintStuckNodes=true", r#"handBackAfter="1h""#]);
    let token = scene.guest(&format!(
        "cat /proc/{}/root/var/run/secrets/kubernetes.io/serviceaccount/token",
        scene.agent_pid()
    ));
    Spec::new("here").create(&scene).started();
    Spec::new("elsewhere").with("nodeName", "other".into()).create(&scene);
    let agent = |args: &str| scene.try_kubectl(&format!("--token={token} {args}"), "");
    // `kubectl patch` reads the object first, which the agent may not.
    scene.kubectl("create clusterrole reads --verb=get --resource=pods,nodes,nodes/status");
    scene.kubectl(
        "create clusterrolebinding reads --clusterrole=reads --serviceaccount=holdover:holdover",
    );

    let retry = r#"{"metadata":{"annotations":{"holdover/retry":"now"}}}"#;
    until_true("it may annotate its node's pod", || {
        agent(&format!("patch pod/here -p {retry}")).is_ok()
    });
    for (object, patch) in [
        ("pod/elsewhere", retry),
        ("pod/here", r#"{"metadata":{"annotations":{"other":"x"}}}"#),
        ("pod/here", r#"{"metadata":{"labels":{"test":null}}}"#),
        ("pod/here", r#"{"spec":{"containers":[{"name":"main","image":"other"}]}}"#),
        ("node/node", r#"{"spec":{"unschedulable":true}}"#),
        ("node/node", r#"{"spec":{"taints":[{"key":"holdover/stuck","effect":"NoExecute"}]}}"#),
        ("node/node --subresource=status", r#"{"status":{"allocatable":{"cpu":"1"}}}"#),
        (
            "node/node --subresource=status",
            r#"{"status":{"conditions":[{"type":"Ready","status":"False"}]}}"#,
        ),
    ] {
        let refusal = agent(&format!("patch {object} -p {patch}")).unwrap_err();
        assert!(refusal.contains("holdover may change"), "{refusal}");
    }
    let lease = |name: &str, holder: &str| {
        let metadata = json!({"name": name, "namespace": "holdover"});
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": holder}})
    };
    let rule = |name: &str, selector, effect: &str| {
        let spec = json!({"deviceSelector": selector, "taint": {"key": "holdover/draining", "effect": effect}});
        json!({"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": name}, "spec": spec})
    };
    let create = |object: &serde_json::Value| {
        scene.try_kubectl(
            &format!("--token={token} create --dry-run=server -f -"),
            &object.to_string(),
        )
    };
    let device = json!({"driver": "d", "pool": "p", "device": "x"});
    create(&lease("writer-1.node", "node"))
        .and(create(&rule("x.node", device.clone(), "NoSchedule")))
        .unwrap();
    scene.create(&lease("writer-2.other", "other"));
    for outcome in [
        create(&lease("writer-1.other", "node")),
        create(&lease("writer-1.node", "other")),
        create(&rule("x.other", device.clone(), "NoSchedule")),
        create(&rule("x.node", device, "NoExecute")),
        create(&rule("x.node", json!({}), "NoSchedule")),
        agent(r#"-n holdover patch lease/writer-2.other -p {"spec":{"holderIdentity":"node"}}"#),
        agent("-n holdover annotate lease/writer-2.other holdover/abandoned=yes"),
        agent("-n holdover delete lease/writer-2.other"),
    ] {
        assert!(
            outcome.as_ref().is_err_and(|refusal| refusal.contains("holdover may change")),
            "{outcome:?}"
        );
    }
    for pod in ["here", "elsewhere"] {
        assert!(
            agent(&format!("delete pod/{pod}")).unwrap_err().contains("holdover may delete only")
        );
    }
    scene.kubectl("-n holdover delete lease/writer-2.other");
    scene.kubectl("delete clusterrole/reads clusterrolebinding/reads");
    for args in ["get secrets", "list nodes", "patch leases --namespace=kube-system"] {
        assert_eq!(agent(&format!("auth can-i --quiet {args}")).ok(), None, "{args}");
    }
}

#[test]
fn a_grace_period_of_zero_draws_a_warning() {
    let scene = Scene::new();
    scene.helm(&["admission.warnOnZeroGrace=true"]);
    let warns = |object: serde_json::Value| {
        scene
            .try_kubectl("create --dry-run=server -f -", &object.to_string())
            .unwrap()
            .contains("every delete a force delete")
    };
    let pod = |grace: u32| Spec::new("a").with("terminationGracePeriodSeconds", grace.into()).json;
    until_true("the policy is in force", || warns(pod(0)));
    let job = json!({"jobTemplate": {"spec": {"template": {"spec": pod(0)["spec"]}}}, "schedule": "@daily"});
    assert!(warns(
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "a"}, "spec": job})
    ));
    assert!(!warns(pod(1)));
    scene.helm(&[]);
}

#[test]
fn the_agent_refuses_a_private_pid_or_cgroup_namespace() {
    let scene = Scene::new();
    for (flags, remedy) in [("--pid --fork --mount-proc", "hostPID"), ("--cgroup", "privileged")] {
        let agent = "holdover agent --kubernetes guard --socket /tmp/s --state-dir /tmp/state --cgroup-root other";
        let refusal = scene
            .try_guest(&format!("KUBECONFIG=/share/kubeconfig timeout 60 unshare {flags} {agent}"))
            .unwrap_err();
        assert!(refusal.contains(remedy), "{refusal}");
    }
}

#[test]
fn cleanup_and_uninstall_leave_the_node_as_it_was_and_its_pods_running() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    scene.await_forgetful_kubelet();
    let [shared] = scene.run([Spec::new("shared")]);
    assert_eq!(shared.cpus().len(), 4);
    let refusal = scene.try_guest("holdover cleanup").unwrap_err();
    assert!(refusal.contains("stop it first"), "{refusal}");

    let pid = shared.pid();
    scene.changed().helm(&["cleanup=true"]);
    scene.await_rollout();
    scene.uninstall();
    assert_eq!(scene.guest("find /run/holdover /sys/fs/bpf /sys/fs/cgroup -mindepth 1 -maxdepth 1 -path '*holdover*'"), "");
    assert!(!scene.get("node/node").to_string().contains("HoldoverStuck"));
    assert_eq!((shared.pid(), shared.cpus().len()), (pid, 8));
    a.assert_running();
}

#[test]
fn installing_on_a_full_node_evicts_nothing_and_adopts_what_runs() {
    let scene = Scene::new();
    scene.changed().uninstall();
    let [a] = scene.run([Spec::new("a").cpus(6)]);
    let pid = a.pid();
    scene.install(&[]);
    assert_eq!((a.pid(), &a.holds()[0]["cpus"]), (pid, &json!("2-7")));
    assert!(a.object()["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn a_plain_uninstall_leaves_no_taint_and_no_condition() {
    let scene = Scene::new();
    until_true("it has the condition", || {
        scene.get("node/node").to_string().contains("HoldoverStuck")
    });
    scene.guest(&format!("kill -STOP {}", scene.agent_pid()));
    scene.kubectl("taint node node holdover/stuck:NoSchedule holdover/draining:PreferNoSchedule");
    scene.changed().uninstall();
    assert_eq!(scene.get("leases --namespace=holdover")["items"], json!([]));
    let node = scene.get("node/node");
    assert!(
        node["spec"]["taints"].is_null() && !node["status"].to_string().contains("HoldoverStuck"),
        "{node}"
    );
}

#[test]
fn a_wrong_node_name_deletes_no_pod() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    until_true("it is held", || !a.holds().is_empty());
    scene.remove_agent();
    let agent = "holdover agent --kubernetes guard --node-name elsewhere";
    // The node has no authorities' certificates, and the client wants one though it checks nothing.
    let pid = scene.guest(&format!(
        "SSL_CERT_FILE=/var/lib/kubelet/pki/kubelet.crt KUBECONFIG=/share/kubeconfig {agent} >/var/log/misnamed.log 2>&1 & echo $!"
    ));
    let status = until("it says so", || {
        Some(scene.status()).filter(|status| {
            status["kubernetes"]["gate_connected"] == true
                && status["kubernetes"]["api_connected"] == true
        })
    });
    let hold = a.holds().remove(0);
    scene.guest(&format!("kill {pid}"));
    assert_eq!(hold["phase"], "running");
    assert!(status["caveats"].to_string().contains("check --node-name"), "{status}");
}
