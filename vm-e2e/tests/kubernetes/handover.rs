//! A force-deleted pod keeps what it has. In `observe` mode the same stories overlap.

use std::time::Duration;

use holdover_tests::{cpus, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec, overlap};
use serde_json::json;

use crate::scene::{Needs, Scene, assert_handover, runtime_lacks};

/// What a waiter is told that the holder has, and what makes a pod claim that.
type Claim = (String, Box<dyn Fn(Spec) -> Spec>);

fn usual_claims(scene: &Scene) -> Vec<Claim> {
    let ([group, _], data) = (scene.groups(), scene.directory_claim("data"));
    vec![
        ("CPUs".into(), Box::new(|spec| spec.cpus(4))),
        (group, Box::new(|spec| spec.device("vfio"))),
        ("pv/data".into(), Box::new(move |spec| spec.mount("data", data.clone(), json!({})))),
    ]
}

fn rarer_claims(scene: &Scene) -> Vec<Claim> {
    let ([_, group], parts) = (scene.groups(), scene.directory_claim("parts"));
    let disk = |name: &'static str, privileged: bool| -> Claim {
        let path = scene.guest(&format!(
            "truncate -s 1M /srv/{name}; losetup --find --show --nooverlap /srv/{name}"
        ));
        let source = scene.claim(name, &path, "Block");
        let devices = json!([{"name": name, "devicePath": "/dev/disk"}]);
        let claim = move |spec: Spec| {
            spec.volume(name, source.clone())
                .main("volumeDevices", devices.clone())
                .main("securityContext", json!({"privileged": privileged}))
        };
        (path, Box::new(claim))
    };
    let host = json!({"hostPath": {"path": "/srv/guarded/cache", "type": "DirectoryOrCreate"}});
    vec![
        (group, Box::new(|spec| spec.device("cdi"))),
        (
            "pv/parts/db".into(),
            Box::new(move |spec| spec.mount("parts", parts.clone(), json!({"subPath": "db"}))),
        ),
        disk("block", false),
        disk("osd", true),
        (
            "/srv/guarded/cache".into(),
            Box::new(move |spec| spec.mount("cache", host.clone(), json!({}))),
        ),
    ]
}

/// For each claim: what is held, a force-deleted pod that ignores SIGTERM, and a newcomer that wants the same.
fn force_delete(scene: &Scene, claims: Vec<Claim>) -> Vec<(String, Pod, Pod)> {
    let create = |prefix| {
        claims
            .iter()
            .enumerate()
            .map(move |(n, claim)| claim.1(Spec::new(&format!("{prefix}{n}"))).create(scene))
    };
    let holders: Vec<_> = create("a").collect();
    for holder in &holders {
        holder.started();
        holder.force_delete();
    }
    // Else the kubelet can move a holder to the shared CPUs by chance, and no agent undoes that.
    if scene.status()["kubernetes"]["mode"] == "observe" {
        scene.await_forgetful_kubelet();
    }
    claims
        .iter()
        .zip(holders)
        .zip(create("b"))
        .map(|((claim, a), b)| (claim.0.clone(), a, b))
        .collect()
}

fn assert_guarded(scene: &Scene, claims: Vec<Claim>) {
    let counts =
        || ["stopped", "seen"].map(|kind| scene.metric(&format!("holdover_overlaps_{kind}_total")));
    let ([stopped, seen], pairs) = (counts(), force_delete(scene, claims));
    for (what, a, b) in &pairs {
        let message = b.assert_waits(&format!("is draining and still holds {what}"));
        assert!(message.contains(&format!("holdover: default/{} (", a.name)), "{message}");
    }
    pairs.iter().for_each(|(_, a, b)| assert_handover(a, b));
    assert_eq!(counts(), [stopped + pairs.len() as f64, seen]);
}

fn assert_overlaps(scene: &Scene, claims: Vec<Claim>) {
    let pairs = force_delete(scene, claims);
    for (what, a, b) in &pairs {
        b.started();
        a.assert_running();
        a.finish();
        assert!(overlap(a, b) > Duration::ZERO, "{what}");
        assert!(b.object()["metadata"]["annotations"].is_null(), "observing changed a pod");
    }
    assert_eq!(scene.metric("holdover_overlaps_seen_total"), pairs.len() as f64);
    assert_eq!(scene.metric("holdover_overlaps_stopped_total"), 0.0);
    assert!(scene.metric("holdover_overlap_seconds_total") > 0.0);
}

#[test]
fn core_a_force_deleted_pod_keeps_its_cpus_its_device_and_its_claim() {
    let scene = Scene::new();
    assert_guarded(&scene, usual_claims(&scene));
}

#[test]
fn the_same_overlap_when_the_agent_only_observes() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    assert_overlaps(&scene, usual_claims(&scene));
}

#[test]
fn a_force_deleted_pod_keeps_a_cdi_device_a_subpath_block_claims_and_a_host_path() {
    let scene = Scene::new();
    assert_guarded(&scene, rarer_claims(&scene));
}

#[test]
fn those_too_overlap_when_the_agent_only_observes() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    assert_overlaps(&scene, rarer_claims(&scene));
}

#[test]
fn an_operator_is_told_who_holds_what_and_a_late_release_changes_nothing() {
    let scene = Scene::new();
    // These two have a network of their own, as most pods do.
    let spec = |name| Spec::new(name).cpus(4).with("hostNetwork", false.into());
    let [a] = scene.run([spec("a")]);
    let (b, given) = (spec("b").create(&scene), a.started().cpus);
    let container = a.container_id();
    a.force_delete();
    b.assert_waits("default/a");

    assert!(a.object().is_null());
    let hold = a.holds().remove(0);
    assert_eq!(
        (&hold["phase"], &hold["forgotten"], &hold["cpus"]),
        (&json!("draining"), &json!(true), &json!(given))
    );
    assert_eq!(hold["blockers"][0]["pid"], a.pid().unwrap());
    let why =
        scene.kubectl("--namespace=holdover exec daemonset/holdover -- holdover why default/b");
    assert!(
        why.contains("is waiting") && why.contains("force-deleted") && why.contains("(workload)"),
        "{why}"
    );
    let refused =
        scene.try_guest(&format!("holdover delete {}", hold["id"].as_str().unwrap())).unwrap_err();
    assert!(refused.contains("use kubectl"), "{refused}");
    for phase in ["draining", "waiting"] {
        assert_eq!(scene.metric(&format!("holdover_holds{{phase=\"{phase}\"}}")), 1.0);
    }
    assert!(
        scene.metric("holdover_oldest_drain_seconds") > 0.0
            && scene.metric("holdover_oldest_wait_seconds") > 0.0
    );
    let event = scene.await_event(&b, "HoldoverWaiting");
    assert!(
        event.starts_with("default/a (") && event.contains(&format!("CPUs {given}")),
        "{event}"
    );

    let waits = scene.metric("holdover_wait_seconds_count");
    assert_handover(&a, &b);
    assert!(
        b.object()["metadata"]["annotations"]["holdover/retry"].is_string(),
        "the kubelet was not told to retry"
    );
    assert_eq!(scene.metric("holdover_wait_seconds_count"), waits + 1.0);
    until_true("the runtime removes a's container", || {
        scene
            .try_guest(&format!("cri cpus {container}"))
            .is_err_and(|said| said.contains("not found"))
    });
    let hold = b.holds().remove(0);
    assert_eq!(
        (&hold["phase"], cpus(hold["cpus"].as_str().unwrap())),
        (&json!("running"), b.cpus())
    );
    assert!(b.cpus().iter().any(|cpu| cpus(&given).contains(cpu)), "the kubelet gave b other CPUs");
}

/// The CPU manager lists the pods, and only later looks up each one's CPUs. A pod that is
/// force-deleted in between has none by then, and is sent to the shared ones.
#[test]
fn a_holdover_that_the_kubelet_sends_to_the_shared_cpus_keeps_its_own() {
    if runtime_lacks(Needs::UpdateWhileAContainerStops) {
        return;
    }
    let scene = Scene::guarded(&[]);
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    let own = a.cpus();
    let container = a.container_id();
    a.force_delete();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    for shared in ["0-3", "0-7"] {
        scene.guest(&format!("cri move {container} {shared}"));
        assert_eq!(a.cpus(), own, "it was sent to {shared}");
    }
    // The runtime's record is right too, or a new agent would take it for a shared container.
    assert_eq!(cpus(&scene.guest(&format!("cri cpus {container}"))), own);
    assert_handover(&a, &b);
}

#[test]
fn an_exempt_pod_is_never_made_to_wait() {
    let scene = Scene::with(&[r#"exempt=["default/rescue-*"]"#]);
    let data = scene.directory_claim("data");
    let spec = |name| Spec::new(name).mount("data", data.clone(), json!({}));
    let [a] = scene.run([spec("a")]);
    a.force_delete();
    scene.run([spec("rescue-1")]);
    a.assert_running();
    assert_eq!(scene.metric("holdover_overlaps_seen_total"), 1.0);
}

#[test]
fn with_no_right_to_patch_pods_the_kubelets_own_retry_starts_the_waiter() {
    let scene = Scene::with(&["retryAnnotation=false"]);
    let may =
        scene.try_kubectl("auth can-i patch pods --as=system:serviceaccount:holdover:holdover", "");
    assert_eq!(may, Err("no".to_owned()));
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&a, &b);
    assert_eq!(scene.status()["caveats"], json!([]));
}
