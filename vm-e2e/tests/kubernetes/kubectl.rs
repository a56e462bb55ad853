//! `kubectl holdover`, as an administrator and as a tenant.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::Spec;
use serde_json::{Value, json};

use crate::scene::Scene;

/// Binds a user to a role, in a namespace.
fn grant(scene: &Scene, user: &str, role: &str, namespace: &str) {
    let binding = format!("rolebinding {user} --namespace={namespace}");
    scene.kubectl(&format!("delete {binding} --ignore-not-found"));
    scene.kubectl(&format!("create {binding} --user={user} {role}"));
}

#[test]
fn the_plugin_explains_a_wait_to_each_caller_by_their_rights_and_abandons_its_cause() {
    let scene = Scene::guarded(&[]);
    let mut theirs = scene
        .jammable(Spec::new("payroll").cpus(4))
        .with("terminationGracePeriodSeconds", 1.into());
    theirs.json["metadata"]["namespace"] = "kube-public".into();
    scene.run([theirs]);
    let child = scene.jam();
    scene.kubectl("delete --namespace=kube-public pod/payroll --force --grace-period=0");
    let waiter = Spec::new("waiter").cpus(4).create(&scene);
    waiter.assert_waits("was killed but is stuck");

    let why = until("it is published", || {
        Some(scene.plugin("why waiter"))
            .filter(|why| why["holdovers"][0]["processes"][0].is_string())
    });
    let holdover = &why["holdovers"][0];
    assert_eq!(
        [&holdover["pod"], &holdover["node"], &holdover["stage"]],
        ["kube-public/payroll", "node", "stuck"]
    );
    assert!(
        holdover["processes"][0].as_str().unwrap().starts_with(&format!("pid {child} (sh)")),
        "{why}"
    );
    assert_eq!(scene.plugin("why node/node")["waiters"][0]["pod"], "default/waiter");
    let status = scene.kubectl("holdover status");
    assert!(status.starts_with("1 node, 1 in guard mode, 1 holdover, 1 waiting pod"), "{status}");
    assert!(
        scene
            .try_kubectl("holdover why nobody", "")
            .unwrap_err()
            .contains("nothing is known as nobody")
    );

    for user in ["tenant", "viewer", "operator"] {
        grant(&scene, user, "--clusterrole=view", "default");
    }
    grant(&scene, "viewer", "--role=holdover-viewer", "holdover");
    grant(&scene, "operator", "--role=holdover-operator", "holdover");
    for (user, holdovers) in [("tenant", 0), ("viewer", 1)] {
        for command in ["status", "why waiter"] {
            let answer = scene.plugin(&format!("{command} --as={user}"));
            assert_eq!(answer["waiters"][0]["pod"], "default/waiter", "{answer}");
            assert_eq!(answer["holdovers"].as_array().unwrap().len(), holdovers, "{answer}");
            assert!(
                !answer.to_string().contains("payroll")
                    && !answer.to_string().contains("kube-public"),
                "{answer}"
            );
        }
    }
    assert!(!scene.kubectl("holdover report --as=viewer -o json").contains("payroll"));

    let abandon = |user| {
        scene.try_kubectl(
            &format!("holdover abandon kube-public/payroll --reason=gone --as={user} -o json"),
            "",
        )
    };
    assert!(abandon("operator").unwrap_err().contains("is no holdover"));
    for user in ["viewer", "operator"] {
        grant(&scene, user, "--clusterrole=view", "kube-public");
    }
    until_true("the viewer is refused", || {
        abandon("viewer").unwrap_err().contains("holdover-operator")
    });
    assert!(waiter.start().is_none());
    let done: Value = serde_json::from_str(&abandon("operator").unwrap()).unwrap();
    assert_eq!((&done["by"], &done["confirmed"]), (&json!("operator"), &json!(true)));
    waiter.started();
    assert!(scene.guest("holdover events").contains("operator through kubectl"));
    scene.kubectl("delete rolebindings viewer operator --namespace=kube-public");
}

#[test]
fn the_report_of_an_observing_agent_has_the_overlap_and_outlasts_its_state() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    let before = scene.plugin("report")["overlaps"].as_u64().unwrap();
    let [a] = scene.run([Spec::new("forgotten").cpus(4)]);
    a.force_delete();
    let [b] = scene.run([Spec::new("newcomer").cpus(4)]);
    let (cpus, pid) = (b.started().cpus, a.pid());
    assert!(pid.is_some() && !scene.has_taint("holdover/"));
    a.finish();
    let incident = || {
        let all = scene.plugin("report")["incidents"].take();
        all.as_array()?
            .iter()
            .find(|one| one["pod"] == "default/newcomer" && one["ended"].is_string())
            .cloned()
    };
    let seen = until("it is reported", incident);
    assert_eq!(
        [&seen["holders"], &seen["resources"], &seen["stopped"]],
        [&json!(["default/forgotten"]), &json!(format!("CPUs {cpus}")), &json!(false)]
    );

    scene.remove_agent();
    scene.guest("rm -r /run/holdover/state");
    let written = || scene.get("-n holdover lease/report.node")["spec"]["renewTime"].take();
    let last = written();
    scene.restore_agent();
    until_true("the new agent has written it", || written() != last);
    assert_eq!((incident(), &scene.plugin("report")["overlaps"]), (Some(seen), &json!(before + 1)));
    assert!(scene.kubectl("holdover report").contains("Guarding would have stopped that"));
}
