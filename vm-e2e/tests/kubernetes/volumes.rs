//! Who waits for a volume: by its access mode, and by what its owner says of it.

use std::time::Duration;

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::{Pod, Spec, overlap};
use serde_json::{Value, json};

use crate::scene::{Scene, assert_handover};

fn user(trace: &str, claim: &Value) -> Spec {
    Spec::new(trace).mount("data", claim.clone(), json!({}))
}

/// Deletes a pod the ordinary way. It takes its whole grace period.
fn shut_down(scene: &Scene, pod: &Pod) {
    scene.kubectl(&format!("delete pod/{} --wait=false", pod.name));
    until_true("it drains", || pod.holds()[0]["phase"] == "draining");
}

#[test]
fn core_a_many_writer_nfs_claim_makes_only_a_successor_wait() {
    let scene = Scene::new();
    let claim = scene.export("many", "ReadWriteMany").claim;
    let [old] = scene.run([user("old", &claim).named("web-0")]);
    shut_down(&scene, &old);
    let [newcomer] = scene.run([user("newcomer", &claim)]);
    scene.assert_never_refused(&newcomer);

    old.forget();
    let successor = user("successor", &claim).named("web-0").create(&scene);
    successor.assert_waits("default/web-0");
    assert_handover(&old, &successor);
}

#[test]
fn what_a_live_pod_shares_does_not_wait_for_an_orderly_shutdown() {
    let scene = Scene::new();
    let claim = scene.directory_claim("data");
    let sharer = |name| user(name, &claim).device("shared").does("open=/dev/loop0");
    let [leaving, _staying] = scene.run([sharer("leaving"), sharer("staying")]);
    shut_down(&scene, &leaving);
    let [newcomer] = scene.run([sharer("newcomer")]);
    scene.assert_never_refused(&newcomer);
    leaving.assert_running();
}

#[test]
fn a_replacement_is_told_of_the_annotation_and_starts_when_its_claim_has_it() {
    let scene = Scene::new();
    let claim = scene.export("handoff", "ReadWriteOnce").claim;
    let [old] = scene.run([user("old", &claim)]);
    shut_down(&scene, &old);
    let new = user("new", &claim).create(&scene);
    new.assert_waits("default/old");
    assert!(scene.await_event(&new, "HoldoverWaiting").contains("holdover/sharing=shared"));

    scene.kubectl("annotate pvc/handoff --overwrite holdover/sharing=sharde");
    new.assert_waits("write shared or exclusive");
    scene.kubectl("annotate pvc/handoff --overwrite holdover/sharing=shared");
    new.started();
    old.assert_running();
    scene.kubectl("annotate pvc/handoff holdover/sharing-");
}

#[test]
fn with_one_writer_a_surge_waits_and_says_why() {
    let scene = Scene::new();
    let claim = scene.directory_claim("data");
    let [old] = scene.run([user("old", &claim).annotated("sharing", "exclusive")]);
    scene.crash_agent();
    let new = user("new", &claim).create(&scene);
    new.assert_waits("set maxSurge to 0");
    shut_down(&scene, &old);
    old.finish();
    assert_eq!(overlap(&old, &new), Duration::ZERO);
}

#[test]
fn a_pod_is_not_told_the_names_and_paths_of_another_namespace() {
    let scene = Scene::new();
    let dir = |path: &str| json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let mut theirs = Spec::new("payroll").mount("data", dir("/srv/guarded/salaries"), json!({}));
    theirs.json["metadata"]["namespace"] = "kube-public".into();
    let [holder] = scene.run([theirs]);
    scene.kubectl("delete --namespace kube-public pod/payroll --wait=false");
    let id = holdover_tests::until("it drains", || {
        let holds = scene.status()["holds"].take();
        let draining = holds.as_array()?.iter().find(|hold| hold["phase"] == "draining");
        Some(draining?["id"].as_str()?.to_owned())
    });
    let waiter = Spec::new("waiter").mount("data", dir("/srv/guarded"), json!({})).create(&scene);
    for told in [waiter.assert_waits(&id), scene.await_event(&waiter, "HoldoverWaiting")] {
        assert!(
            !["payroll", "kube-public", "salaries"].iter().any(|name| told.contains(name)),
            "{told}"
        );
    }
    assert_handover(&holder, &waiter);
}

#[test]
fn a_writer_that_came_during_a_pods_life_keeps_its_volume_and_an_older_one_does_not() {
    let scene = Scene::new();
    let data = scene.directory_claim("data");
    let spec = |name| Spec::new(name).mount("data", data.clone(), json!({}));
    let on_node = |name: &str| {
        let workload = format!("workload /run/traces/{name} slow write=/srv/claims/data/{name}");
        scene.guest(&format!("setsid {workload} </dev/null >/dev/null 2>&1 &"));
        let process = Spec::new(name).handle(&scene);
        process.started();
        process
    };
    let older = on_node("older");
    let [a] = scene.run([spec("a")]);
    let writer = on_node("writer");
    a.force_delete();
    a.finish();
    let b = spec("b").create(&scene);
    b.assert_waits(&format!("is open for writing in pid {} (workload)", writer.pid().unwrap()));
    assert_handover(&writer, &b);
    older.assert_running();
}
