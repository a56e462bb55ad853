//! A force-deleted pod's memory, hugepages and host ports.

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::Spec;
use serde_json::json;

use crate::scene::{Scene, assert_handover, assert_unharmed};

/// Burstable, so that the runtime is told nothing of its request. The node has about 1.8 GiB.
fn heavy(name: &str, mib: u32) -> Spec {
    Spec::new(name).main("resources", json!({"requests": {"memory": format!("{mib}Mi")}}))
}

/// The node has 32 MiB of hugepages.
fn huge(name: &str) -> Spec {
    let spec = Spec::new(name).limit("hugepages-2Mi", "24Mi".into()).limit("memory", "32Mi".into());
    spec.mount("huge", json!({"emptyDir": {"medium": "HugePages"}}), json!({})).does("huge=24")
}

fn listening(name: &str) -> Spec {
    Spec::new(name).main("ports", json!([{"containerPort": 8080}])).does("listen=8080")
}

#[test]
fn a_force_deleted_pod_keeps_its_memory_its_hugepages_and_its_port() {
    let scene = Scene::new();
    let specs = |prefix: &str| {
        let name = |what| format!("{prefix}-{what}");
        [
            heavy(&name("memory"), 950).does("memory=850"),
            huge(&name("huge")),
            listening(&name("port")),
        ]
    };
    let holders = scene.run(specs("a"));
    holders.iter().for_each(|holder| holder.force_delete());
    let [small] = scene.run([heavy("small", 300)]);
    let waiters = specs("b").map(|spec| spec.create(&scene));
    for (waiter, what) in waiters.iter().zip([
        "950 MiB of memory",
        "24 MiB in hugepages of 2 MiB",
        "host port 8080/TCP",
    ]) {
        waiter.assert_waits(&format!("is draining and still holds {what}"));
    }
    holders.iter().zip(&waiters).for_each(|(holder, waiter)| assert_handover(holder, waiter));
    small.assert_running();
}

#[test]
fn the_successors_fail_when_the_agent_only_observes() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    scene
        .run([huge("a-huge"), listening("a-port")])
        .iter()
        .for_each(|holder| holder.force_delete());
    for pod in [huge("b-huge"), listening("b-port")].map(|spec| spec.create(&scene)) {
        until_true("it fails", || pod.object()["status"]["phase"] == "Failed");
    }
    assert_eq!(scene.metric("holdover_overlaps_seen_total"), 2.0);
}

#[test]
fn hugepages_in_a_volume_count_until_the_kubelet_has_removed_it() {
    let scene = Scene::new();
    let [a] = scene.run([huge("a")]);
    // The kubelet cannot unmount the volume while this is beneath it.
    let volume = scene.guest("echo /var/lib/kubelet/pods/*/volumes/*/huge");
    scene.guest(&format!("mkdir {volume}/busy; mount -t tmpfs busy {volume}/busy"));
    a.force_delete();
    a.finish();
    let b = huge("b").create(&scene);
    until_true("its tasks are gone", || a.holds()[0]["blockers"] == json!([]) && a.pid().is_none());
    b.assert_waits("24 MiB in hugepages");
    assert!(a.holds()[0]["memory"]["bytes"] == 0);
    scene.guest(&format!("umount {volume}/busy"));
    b.started();
    assert_unharmed(&b);
}

#[test]
fn a_resize_does_not_grow_into_a_holdovers_memory() {
    let scene = Scene::new();
    let [a, b] = scene.run([
        heavy("a", 1200),
        Spec::new("b").limit("cpu", "100m".into()).limit("memory", "64Mi".into()),
    ]);
    a.force_delete();
    let resources = json!({"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}});
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": resources}]}});
    scene.kubectl(&format!("patch pod/b --subresource=resize -p {patch}"));
    assert!(scene.await_event(&b, "HoldoverResizeWaiting").contains("default/a"));
    assert_eq!(b.cgroup_file("memory.max"), (64 << 20).to_string());
    a.finish();
    until_true("it has grown, and counts for that", || {
        b.cgroup_file("memory.max") == (1 << 30).to_string()
            && b.holds()[0]["memory"]["bytes"] == 1 << 30
    });
}

#[test]
fn a_request_counts_though_the_agent_has_not_seen_the_pods_spec() {
    let scene = Scene::new();
    let [a] = scene.run([heavy("a", 1200)]);
    scene.changed().kubectl("delete clusterrolebinding/holdover");
    scene.crash_agent();
    a.force_delete();
    let b = heavy("b", 1200).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&a, &b);
}
