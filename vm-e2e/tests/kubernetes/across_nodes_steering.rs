//! The scheduler is steered from a node with a holdover to one that is idle.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::{Value, json};

use crate::dra;
use crate::scene::Scene;
use crate::stuck::await_stuck;

const SOFT: &str = "holdover/draining";
const HARD: &str = "holdover/stuck";

/// A controller's pod, once it has a node.
fn pod_of(scene: &Scene, app: &str) -> Value {
    let scheduled = format!("pods -l app={app} --field-selector=spec.nodeName!=");
    until("it is scheduled", || {
        Some(scene.get(&scheduled)["items"][0].clone()).filter(|pod| !pod.is_null())
    })
}

fn assert_completes(job: &Pod, scene: &Scene) {
    job.started();
    job.finish();
    let status = until("the Job ends", || {
        Some(scene.get("job/job")["status"].take()).filter(|status| status["conditions"].is_array())
    });
    assert_eq!((&status["succeeded"], &status["failed"]), (&json!(1), &Value::Null), "{status}");
}

#[test]
fn a_job_runs_on_the_idle_node_and_the_taint_clears_by_itself() {
    let (first, second) = Scene::pair(&[]);
    let [a] = first.run([Spec::new("a").cpus(6).on(&first)]);
    a.force_delete();
    until_true("the node is tainted", || first.has_taint(SOFT));
    let job = Spec::new("job").cpus(6).preferring(&first);
    first.create(&job.controller("Job"));
    assert_eq!(pod_of(&first, "job")["spec"]["nodeName"], "node2");
    assert_completes(&job.handle(&second), &first);

    a.assert_running();
    a.finish();
    until_true("the taint is gone", || !first.has_taint(SOFT));
    first.create(&Spec::new("control").cpus(6).preferring(&first).controller("ReplicaSet"));
    assert_eq!(pod_of(&first, "control")["spec"]["nodeName"], "node");
}

#[test]
fn the_replacement_for_a_pod_that_outlives_its_grace_period_already_sees_the_taint() {
    let (first, second) = Scene::pair(&[]);
    // The kubelet cannot stop it, so only a force delete makes the StatefulSet replace it.
    let spec = first
        .jammable(Spec::new("db").cpus(4).preferring(&first))
        .with("terminationGracePeriodSeconds", 1.into());
    second.guest("mkdir -p /mnt/jam");
    first.create(&spec.controller("StatefulSet"));
    spec.handle(&first).started();
    first.jam();
    first.kubectl("delete pod/db-0 --wait=false");
    until_true("the node is tainted", || first.has_taint(SOFT));
    first.kubectl("delete pod/db-0 --force --grace-period=0");
    assert_eq!(pod_of(&first, "db")["spec"]["nodeName"], "node2");
}

#[test]
fn a_pod_is_handed_back_but_never_a_jobs_and_the_hard_taint_has_a_cap() {
    let (first, second) =
        Scene::pair(&[r#"handBackAfter="5s""#, "taintStuckNodes=true", "maxTaintedNodes=1"]);
    let [a] = first.run([Spec::new("a").cpus(6).on(&first)]);
    a.force_delete();
    first.kubectl("cordon node2");
    let [job, web] = ["job", "web"].map(|name| Spec::new(name).cpus(3).preferring(&first));
    first.create(&job.controller("Job"));
    let waiting = job
        .clone()
        .named(pod_of(&first, "job")["metadata"]["name"].as_str().unwrap())
        .handle(&first);
    waiting.assert_waits("holdover: ");
    first.create(&web.controller("ReplicaSet"));
    assert_eq!(pod_of(&first, "web")["spec"]["nodeName"], "node");
    first.kubectl("uncordon node2");
    web.handle(&second).started();
    assert!(
        first.kubectl("get events --field-selector=reason=HoldoverHandedBack").contains("pod/web-")
    );
    a.finish();
    assert_completes(&waiting, &first);

    let stick = |node: &Scene| {
        let spec = node.jammable(Spec::new(node.node()).cpus(1).on(node));
        let [pod] = node.run([spec.with("terminationGracePeriodSeconds", 1.into())]);
        node.jam();
        pod.forget();
        await_stuck(&pod);
    };
    stick(&first);
    until_true("the first is tainted", || first.has_taint(HARD));
    let earlier = first.agents_requests().len();
    stick(&second);
    until_true("the second has twice found no slot", || {
        let requests = &first.agents_requests()[earlier..];
        let asks = |request: &&Value| {
            request["requestURI"].to_string().contains("taint")
                && request["user"].to_string().contains("node2")
        };
        requests.iter().filter(asks).count() >= 2
    });
    assert!(!second.has_taint(HARD));
    first.guest("fsfreeze --unfreeze /mnt/jam");
    until_true("the second has its turn", || second.has_taint(HARD) && !first.has_taint(HARD));
}

#[test]
fn a_holdovers_dra_device_is_tainted_so_that_a_claim_gets_another() {
    let (first, second) = Scene::pair(&["avoidDrainingNodes=false"]);
    dra::publish(&first);
    dra::publish(&second);
    let [a] = first.run([dra::user(&first, "a", "a", false).preferring(&first)]);
    a.force_delete();
    let rules = || first.get("devicetaintrules")["items"].take();
    let rule = until("there is a rule", || rules().get(0).cloned());
    assert_eq!(
        rule["spec"]["deviceSelector"],
        json!({"driver": dra::DRIVER, "pool": "node", "device": "loop"})
    );
    dra::await_unallocated(&first, "a");
    second.run([dra::user(&first, "b", "b", false).preferring(&first)]);
    assert!(!first.has_taint(SOFT));

    let c = dra::user(&first, "c", "c", false).create(&first);
    first.await_event(&c, "FailedScheduling");
    a.finish();
    c.started();
    assert_eq!(rules(), json!([]));
}
