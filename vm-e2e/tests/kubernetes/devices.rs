//! A device is free when the kernel says so, whoever has it.

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::json;

use crate::scene::{Scene, assert_handover, assert_unharmed};

/// A process of root's login on the node itself.
fn daemon(scene: &Scene, like: &Pod, behaviour: &str) -> Pod {
    scene.guest(&format!(
        "echo 0 >/proc/self/loginuid; setsid --fork workload /run/traces/daemon slow {behaviour} >/dev/null 2>&1"
    ));
    like.traced("daemon")
}

#[test]
fn a_vfio_group_is_never_busy_for_its_next_pod() {
    let scene = Scene::new();
    let [group, _] = scene.groups();
    // Each fails unless its open succeeds, and keeps the device in io_uring, which closes it after its exit.
    let spec =
        |n: u32| Spec::new(&format!("vfio-{n}")).device("vfio").does(&format!("vfio={group}"));
    let [mut holder] = scene.run([spec(0)]);
    for n in 1..4 {
        holder.force_delete();
        let next = spec(n).create(&scene);
        next.assert_waits(&group);
        assert_handover(&holder, &next);
        holder = next;
    }
}

#[test]
fn a_descriptor_in_a_sockets_queue_keeps_a_pods_device() {
    let scene = Scene::new();
    let spec = |name| Spec::new(name).device("shared");
    let [idle] = scene.run([Spec::new("idle")]);
    let daemon = daemon(&scene, &idle, "mailbox=unread");
    until_true("the mailbox is there", || scene.try_guest("test -S /run/traces/mailbox").is_ok());
    let [a] = scene.run([spec("a").does("send=/dev/loop0")]);
    a.finish();
    scene.kubectl("delete pod/a");
    let b = spec("b").create(&scene);
    b.assert_waits("still open where no process shows it");
    assert_handover(&daemon, &b);
}

#[test]
fn a_daemon_on_the_node_blocks_and_is_named_unless_it_is_allowed() {
    let scene = Scene::new();
    let [idle] = scene.run([Spec::new("idle")]);
    let daemon = daemon(&scene, &idle, "open=/dev/loop0");
    let pid = daemon.started().pid;
    let b = Spec::new("b").device("shared").create(&scene);
    b.assert_waits(&format!("/dev/loop0 is open in pid {pid} (workload)"));

    let config =
        "devices.slices.paths = ['/dev/loop0']\nallow.executables = ['/opt/holdover/workload']";
    scene.changed().install(&[&format!("config={}", json!(config))]);
    b.started();
    // That one may have passed while the agent was being replaced.
    b.finish();
    scene.kubectl("delete pod/b");
    scene.run([Spec::new("c").device("shared")]);
    daemon.assert_running();
}

#[test]
fn a_device_is_reset_by_the_nodes_own_program_before_its_next_pod() {
    let script = "if rm /run/traces/fail; then echo no luck; exit 1; fi; until [ -e /run/traces/go ]; do sleep 0.2; done";
    let config = format!("devices.vfio.reset.command = ['sh', '-c', '{script}']");
    let scene = Scene::with(&[&format!("config={}", json!(config))]);
    scene.guest("touch /run/traces/go");
    let [a] = scene.run([Spec::new("a").device("vfio")]);
    scene.guest("mv /run/traces/go /run/traces/fail");
    a.force_delete();
    a.finish();
    let b = Spec::new("b").device("vfio").create(&scene);
    b.assert_waits("no luck");
    scene.guest("touch /run/traces/go");
    b.started();
    assert_unharmed(&b);
}
