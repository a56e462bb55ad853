//! Devices that come from a DRA driver.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::Spec;
use serde_json::json;

use crate::scene::{Scene, assert_handover};

pub const DRIVER: &str = "dra.holdover.test";
const VERSION: &str = "resource.k8s.io/v1";

/// Offers the node's loop device, as the driver's other half would.
pub fn publish(node: &Scene) {
    let (name, pool) =
        (node.node(), json!({"name": node.node(), "generation": 1, "resourceSliceCount": 1}));
    let spec =
        json!({"driver": DRIVER, "nodeName": name, "pool": pool, "devices": [{"name": "loop"}]});
    node.create(&json!({"apiVersion": VERSION, "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}));
    let class = json!({"apiVersion": VERSION, "kind": "DeviceClass", "metadata": {"name": "loop"}, "spec": {}});
    node.try_kubectl("apply -f -", &class.to_string()).unwrap();
    node.kubectl("label namespace/default resource.kubernetes.io/admin-access=true");
}

/// A pod that keeps the device of a claim open. The claim tolerates the agent's taint if its name starts with `eager`.
pub fn user(scene: &Scene, name: &str, claim: &str, is_admin: bool) -> Spec {
    let mut request = json!({"deviceClassName": "loop", "adminAccess": is_admin});
    if claim.starts_with("eager") {
        request["tolerations"] = json!([{"operator": "Exists"}]);
    }
    let spec = json!({"devices": {"requests": [{"name": "one", "exactly": request}]}});
    let object = json!({"apiVersion": VERSION, "kind": "ResourceClaim", "metadata": {"name": claim}, "spec": spec});
    until("the claim can be made", || scene.try_kubectl("apply -f -", &object.to_string()).ok());
    Spec::new(name)
        .with("resourceClaims", json!([{"name": "device", "resourceClaimName": claim}]))
        .main("resources", json!({"claims": [{"name": "device"}]}))
        .does("open=/dev/loop0")
}

pub fn await_unallocated(scene: &Scene, claim: &str) {
    until_true("the claim has no device", || {
        scene.get(&format!("resourceclaim/{claim}"))["status"]["allocation"].is_null()
    });
}

#[test]
fn a_dra_device_is_held_after_kubernetes_has_taken_it_back() {
    let scene = Scene::new();
    publish(&scene);
    let [a] = scene.run([user(&scene, "a", "first", false)]);
    a.force_delete();
    await_unallocated(&scene, "first");
    let b = user(&scene, "b", "eager", false).create(&scene);
    b.assert_waits("default/a");
    until_true("the kubelet has unprepared its claim", || {
        scene.guest("cat /var/log/dra-driver.log").contains("unprepared first")
    });
    assert_handover(&a, &b);
}

#[test]
fn pods_share_a_dra_claim_and_a_newcomer_waits_only_for_its_holdover() {
    let scene = Scene::new();
    publish(&scene);
    let [a] = scene.run([user(&scene, "a", "shared", false)]);
    let [b] = scene.run([user(&scene, "b", "shared", false)]);
    scene.assert_never_refused(&b);
    a.force_delete();
    let c = user(&scene, "c", "shared", false).create(&scene);
    assert!(!c.assert_waits("default/a").contains("default/b"));
    assert_eq!(scene.get("devicetaintrules")["items"], json!([]));
    assert_handover(&a, &c);
    b.assert_running();
}

#[test]
fn admin_access_neither_waits_for_a_device_nor_keeps_it_from_its_reset() {
    let config = "[devices.slices]\npaths = ['/dev/loop0']\nreset.command = ['sh', '-c', 'echo >>/run/traces/resets']";
    let scene = Scene::with(&[&format!("config={}", json!(config))]);
    publish(&scene);
    let [a] = scene.run([user(&scene, "a", "first", false)]);
    a.force_delete();
    let [monitor] = scene.run([user(&scene, "monitor", "eager-monitor", true)]);
    scene.assert_never_refused(&monitor);
    scene.crash_agent();

    scene.guest("rm -f /run/traces/resets");
    let b = user(&scene, "b", "eager", false).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&a, &b);
    scene.guest("test -e /run/traces/resets");
    monitor.assert_running();
}
