//! The agent's device plugin, which offers both VFIO groups. Each is in a NUMA node of its own.

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::json;

use crate::scene::{Scene, assert_handover, assert_unharmed};

/// A pod that fails unless it can take the group that it is given.
fn user(name: &str) -> Spec {
    let script =
        format!("exec workload /run/traces/{name} slow stubborn vfio=$HOLDOVER_DEVICES_VFIO");
    Spec::new(name).device("edu").main("command", json!(["sh", "-c", script]))
}

fn group(pod: &Pod) -> String {
    pod.holds()[0]["devices"][0].as_str().unwrap().to_owned()
}

fn await_offer(scene: &Scene, count: &str) {
    until_true("the kubelet has the devices", || {
        scene.get("node/node")["status"]["allocatable"]["holdover.test/edu"] == count
            && scene.status()["caveats"] == json!([])
    });
}

#[test]
fn a_successor_is_steered_to_a_spare_device_and_is_not_scheduled_when_there_is_none() {
    let scene = Scene::managed(&[]);
    await_offer(&scene, "2");
    let [a] = scene.run([user("a")]);
    a.force_delete();
    let [b] = scene.run([user("b")]);
    scene.assert_never_refused(&b);
    assert_ne!(group(&b), group(&a));
    let id = scene.guest(&format!(
        "tr '\\0' '\\n' </proc/{}/environ | sed -n 's/^HOLDOVER_IDS_VFIO=//p'",
        a.pid().unwrap()
    ));
    until_true("the kubelet has taken it for unhealthy", || {
        !scene.guest("sed 's/.*RegisteredDevices//' /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").contains(&id)
    });
    await_offer(&scene, "1");
    let c = user("c").create(&scene);
    assert!(scene.await_event(&c, "FailedScheduling").contains("Insufficient holdover.test/edu"));
    assert_handover(&a, &c);
}

#[test]
fn steering_is_no_luck_and_cpus_are_beside_the_device() {
    let scene = Scene::managed(&[]);
    await_offer(&scene, "2");
    let (groups, mut holder) = (scene.groups(), None::<Pod>);
    for turn in 0..6 {
        // The first container has no device, and its pod's CPUs are chosen then.
        let init = crate::lifecycle::pinned("init", &format!("init-{turn}"), "brief", 1);
        let [next] =
            scene.run([user(&format!("p{turn}")).cpus(2).with("initContainers", json!([init]))]);
        scene.assert_never_refused(&next);
        let node = u32::from(group(&next) == groups[1]);
        let init = holdover_tests::cpus(&next.traced(&format!("init-{turn}")).started().cpus);
        assert!(next.cpus().iter().chain(&init).all(|cpu| cpu / 4 == node), "{:?}", next.holds());
        if let Some(old) = holder.replace(next.clone()) {
            old.finish();
            until_true("it is gone", || old.holds().is_empty());
        }
        next.force_delete();
    }
}

#[test]
fn the_plugin_registers_again_and_follows_devices_that_come_and_go() {
    let scene = Scene::managed(&[]);
    await_offer(&scene, "2");
    scene.guest("node stop kubelet");
    until_true("status says so", || {
        scene.status()["caveats"].to_string().contains("holdover.test/edu is not offered")
    });
    scene.guest("node start kubelet");
    await_offer(&scene, "2");
    let driver = "/sys/bus/pci/drivers/vfio-pci";
    scene.guest(&format!("echo 0000:00:11.0 >{driver}/unbind"));
    await_offer(&scene, "1");
    scene.guest(&format!("echo 0000:00:11.0 >{driver}/bind"));
    await_offer(&scene, "2");
    scene.run([user("a"), user("b")]);
}

#[test]
fn a_device_that_is_being_reset_is_allocated_and_its_pod_waits() {
    let script = "until [ -e /run/traces/go ]; do sleep 0.2; done";
    let config = format!(
        "[devices.vfio]\nresource = 'holdover.test/edu'\nreset.command = ['sh', '-c', '{script}']"
    );
    let scene = Scene::managed(&[&format!("config={}", json!(config))]);
    await_offer(&scene, "2");
    scene.guest("touch /run/traces/go");
    let [a, _b] = scene.run([user("a"), user("b")]);
    scene.guest("rm /run/traces/go");
    let c = user("c").create(&scene);
    a.force_delete();
    a.finish();
    c.assert_waits("default/a");
    until_true("the reset runs", || a.holds()[0]["phase"] == "resetting");
    scene.guest("touch /run/traces/go");
    c.started();
    assert_unharmed(&c);
}
