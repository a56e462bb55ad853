//! A static pod that the kubelet has rejected is tried again, and no other.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::{Value, json};

use crate::scene::Scene;

const LABEL: &str = "holdover.test/ready";
const MANIFESTS: &str = "cd /etc/kubernetes/manifests; stat -c '%n %i %a %u %y' *; cat *; ls -A";

fn events(scene: &Scene, pod: &Pod, reason: &str) -> Vec<Value> {
    let selector = format!("--field-selector=reason={reason},involvedObject.name={}", pod.name);
    scene.get(&format!("events {selector}"))["items"].as_array().unwrap().clone()
}

fn rejected(scene: &Scene, name: &str) -> Pod {
    let _ = scene.try_kubectl(&format!("label node/node {LABEL}-"), "");
    let pod = Spec::new(name).with("nodeSelector", json!({LABEL: name})).place(scene);
    until_true("the kubelet rejects it", || !events(scene, &pod, "NodeAffinity").is_empty());
    pod
}

#[test]
fn a_rejected_static_pod_runs_once_its_cause_has_passed_and_others_are_left_alone() {
    let scene = Scene::new();
    let running = Spec::new("running").place(&scene);
    let finished = Spec::new("finished").does("brief").does("count").place(&scene);
    running.started();
    finished.started();
    let (pod, pid) = (rejected(&scene, "late"), running.pid());
    let manifests = scene.guest(MANIFESTS);
    let told = until("it has an Event", || events(&scene, &pod, "HoldoverRetrying").pop());
    assert!(told["message"].to_string().contains("NodeAffinity"), "{told}");
    until_true("it has been rejected twice more", || {
        events(&scene, &pod, "NodeAffinity")[0]["count"].as_u64() > Some(2)
    });

    scene.kubectl(&format!("label node/node {LABEL}=late"));
    let passed = std::time::Instant::now();
    pod.started();
    println!("it ran {:?} after its cause had passed", passed.elapsed());
    assert_eq!((running.pid(), scene.guest("cat /run/traces/finished.runs")), (pid, "x".into()));
    assert_eq!(scene.guest(MANIFESTS), manifests);
}

#[test]
fn a_kill_at_each_step_of_a_retry_changes_no_manifest() {
    let scene = Scene::new();
    let pod = rejected(&scene, "crashed");
    let content = "cd /etc/kubernetes/manifests; stat -c '%n %a %u %y' *; cat *";
    let before = scene.guest(content);
    let retries = || scene.agent_log().matches("is made to try it again").count();
    let mut by_earlier_agents = 0;
    for (call, turn) in [("fsync", 1), ("renameat2", 1), ("renameat2", 2), ("lchown", 1)] {
        let pid = scene.agent_pid();
        if call == "lchown" {
            // From then on, that call ends a withdrawal.
            until_true("it has withdrawn the pod", || retries() > by_earlier_agents);
        }
        let strace = format!(
            "strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={turn} -p {pid}"
        );
        scene.guest(&format!("setsid {strace} </dev/null >/dev/null 2>&1 &"));
        until_true(&format!("it dies in {call} {turn}"), || {
            assert_eq!(scene.guest(content), before);
            scene.try_guest(&format!("test -e /proc/{pid}")).is_err()
        });
        by_earlier_agents = retries();
        assert_eq!(scene.guest(content), before);
        scene.await_gate();
    }
    scene.kubectl(&format!("label node/node {LABEL}=crashed"));
    pod.started();
    assert_eq!(scene.guest("ls -A /etc/kubernetes/manifests"), "crashed.json");
}
