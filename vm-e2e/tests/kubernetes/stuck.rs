//! Pods that outlive their kill.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::{Value, json};

use crate::scene::{Scene, assert_unharmed};

/// The node's `HoldoverStuck` condition, and whether it has the taint.
fn node_state(scene: &Scene) -> (Value, bool) {
    let node = scene.get("node/node");
    let condition = node["status"]["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|condition| condition["type"] == "HoldoverStuck");
    (
        condition.cloned().unwrap_or_default(),
        node["spec"]["taints"].to_string().contains("holdover/stuck"),
    )
}

pub fn await_stuck(pod: &Pod) -> Value {
    until("it counts as stuck", || pod.holds().into_iter().find(|hold| hold["stage"] == "stuck"))
}

#[test]
fn a_pod_in_d_state_keeps_only_its_own_and_the_node_recovers_by_itself() {
    let scene = Scene::with(&["taintStuckNodes=true"]);
    let [first, second] = scene.groups();
    let tolerant = |name| Spec::new(name).with("tolerations", json!([{"operator": "Exists"}]));
    let with_group = |name| {
        tolerant(name)
            .cpus(4)
            .device("vfio")
            .does(&format!("open={first}"))
            .does("open=/dev/vfio/vfio")
    };
    let [a] = scene
        .run([scene.jammable(with_group("a")).with("terminationGracePeriodSeconds", 1.into())]);
    let child = scene.jam();
    a.forget();

    let b = with_group("b").create(&scene);
    b.assert_waits("default/a");
    let hold = await_stuck(&a);
    let blocker = hold["blockers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|blocker| blocker["pid"] == child)
        .unwrap();
    assert!(
        blocker["state"] == "D" && blocker["wchan"] != "" && blocker["age_ms"] != 0,
        "{blocker}"
    );
    let (condition, _) =
        until("the node is tainted", || Some(node_state(&scene)).filter(|(_, tainted)| *tainted));
    assert_eq!(condition["status"], "True");
    assert!(
        condition["message"].as_str().unwrap().starts_with("default/a still holds CPUs"),
        "{condition}"
    );
    assert_eq!(scene.metric("holdover_stuck_holds"), 1.0);

    // Whoever takes the taint off does not end its cause.
    scene.kubectl("taint node node holdover/stuck-");
    until_true("the taint is back", || node_state(&scene).1);

    // Another device behind the same control node is in nobody's way.
    let [other] = scene.run([tolerant("other")
        .device("cdi")
        .does(&format!("open={second}"))
        .does("open=/dev/vfio/vfio")]);
    other.assert_running();
    assert_eq!(scene.metric("holdover_overlaps_stopped_total"), 1.0);

    scene.thaw(child, &b);
    b.started();
    assert_unharmed(&b);
    until_true(
        "the node is well again",
        || matches!(node_state(&scene), (condition, false) if condition["status"] == "False"),
    );
}

#[test]
fn with_no_grace_the_successor_has_the_name_and_the_holder_the_cpus() {
    let scene = Scene::new();
    let spec = |trace| {
        Spec::new(trace).named("web-0").cpus(4).with("terminationGracePeriodSeconds", 0.into())
    };
    scene.run([scene.jammable(spec("old"))]);
    let child = scene.jam();
    scene.kubectl("delete pod/web-0");
    let new = spec("new").create(&scene);
    new.assert_waits("default/web-0");

    let uid = new.object()["metadata"]["uid"].take();
    let why: Value =
        serde_json::from_str(&scene.guest("holdover why default/web-0 -o json")).unwrap();
    assert_eq!(
        (&why["holds"][0]["pod"]["uid"], &why["holds"][0]["phase"]),
        (&uid, &json!("waiting"))
    );
    assert_eq!(why["holds"][1]["forgotten"], true);
    scene.thaw(child, &new);
    new.started();
    assert_unharmed(&new);
    assert_eq!(new.holds().iter().map(|hold| &hold["pod"]["uid"]).collect::<Vec<_>>(), [&uid]);
}

#[test]
fn a_child_that_outlives_the_main_process_keeps_the_hold() {
    let scene = Scene::new();
    let [a] = scene.run([scene.jammable(Spec::new("a").cpus(4)).with("hostPID", true.into())]);
    let (child, main) = (scene.jam(), a.pid().unwrap());
    a.finish();
    until_true("its main process is gone", || {
        scene.try_guest(&format!("test -e /proc/{main}")).is_err()
    });
    a.forget();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    let blockers = a.holds().remove(0)["blockers"].take();
    assert_eq!(
        blockers.as_array().unwrap().iter().map(|blocker| &blocker["pid"]).collect::<Vec<_>>(),
        [child]
    );
    scene.thaw(child, &b);
    b.started();
}

/// The operator is not run. This applies its rule: a selected node is unhealthy while it has a listed condition.
#[test]
fn the_node_health_check_matches_a_stuck_node_and_its_time_survives_a_restart() {
    let scene = Scene::new();
    let example = include_str!("../../../deploy/node-health-check.yaml");
    let check = scene.try_kubectl("label --local -f - checked=yes -o json", example).unwrap();
    let check = &serde_json::from_str::<Value>(&check).unwrap()["spec"];
    let (selector, rule) =
        (&check["selector"]["matchExpressions"][0], &check["unhealthyConditions"][0]);
    assert_eq!(selector["operator"], "DoesNotExist");
    let unhealthy_since = || {
        let node = scene.get(&format!("nodes -l !{}", selector["key"].as_str().unwrap()))["items"]
            [0]
        .take();
        let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
        let matched =
            conditions.find(|one| one["type"] == rule["type"] && one["status"] == rule["status"]);
        Some(matched?["lastTransitionTime"].as_str()?.to_owned())
    };
    until_true("it is healthy", || unhealthy_since().is_none());

    let [a] = scene.run([scene
        .jammable(Spec::new("a").cpus(1))
        .with("terminationGracePeriodSeconds", 1.into())]);
    scene.jam();
    a.forget();
    let since = until("it is unhealthy", unhealthy_since);
    scene.crash_agent();
    scene.kubectl(r#"patch node/node --subresource=status -p {"status":{"conditions":[{"type":"HoldoverStuck","message":"x"}]}}"#);
    until_true("the new agent has written it", || node_state(&scene).0["message"] != "x");
    assert_eq!(unhealthy_since(), Some(since));
    scene.guest("fsfreeze --unfreeze /mnt/jam");
    until_true("it is healthy again", || unhealthy_since().is_none());
}
