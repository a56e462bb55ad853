//! The gate stays shut while the agent is killed, hangs, cannot start or is upgraded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::json;

use crate::scene::{AGENT, Needs, Scene, assert_handover, runtime_lacks};

/// The waiter needs the holdover's device as well as its CPUs, so it waits in `manage` mode too.
fn holdover_and_waiter(scene: &Scene) -> (Pod, Pod) {
    let spec = |name| Spec::new(name).cpus(4).device("vfio");
    let [a] = scene.run([spec("a")]);
    a.force_delete();
    let b = spec("b").create(scene);
    b.assert_waits("default/a");
    (a, b)
}

/// Has the kubelet try a waiter again and again during `work`, so that any gap lets it through.
pub fn while_nudging<T>(waiter: &Pod, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                waiter.nudge();
                std::thread::sleep(Duration::from_millis(700));
            }
        });
        let _stop = Stop(&is_done);
        work()
    })
}

fn container_restarts(scene: &Scene) -> serde_json::Value {
    scene.agent_pod()["status"]["containerStatuses"][0]["restartCount"].take()
}

fn await_other_agent(scene: &Scene, pid: &str) {
    until_true("that agent is gone", || scene.try_guest(&format!("test -e /proc/{pid}")).is_err());
    scene.await_gate();
}

/// Kills the agent, and takes a lock without which no other can start. Returns who has the lock.
fn keep_agent_down(scene: &Scene) -> String {
    let pid = scene.guest(
        "setsid flock -F /run/holdover/state/lock sleep 9999 </dev/null >/dev/null 2>&1 & echo $!",
    );
    until_true("it waits for the lock", || {
        scene.try_guest(&format!("grep -q -- '-> FLOCK.* {pid} ' /proc/locks")).is_ok()
    });
    scene.guest(&format!("kill -KILL {}", scene.agent_pid()));
    pid
}

#[test]
fn core_a_waiter_stays_out_however_often_the_agent_is_killed() {
    let scene = Scene::new();
    let (a, b) = holdover_and_waiter(&scene);
    let before = (scene.connection(), container_restarts(&scene));
    let restarts = scene.metric("holdover_agent_restarts_total");
    while_nudging(&b, || (0..3).for_each(|_| scene.crash_agent()));
    assert_eq!(scene.metric("holdover_agent_restarts_total"), restarts + 3.0);
    assert_handover(&a, &b);
    assert_eq!((scene.connection(), container_restarts(&scene)), before);
}

#[test]
fn a_hung_agent_is_replaced_and_the_kernel_kills_only_the_agent_when_memory_runs_out() {
    let scene = Scene::new();
    let (a, b) = holdover_and_waiter(&scene);
    let before = (scene.connection(), container_restarts(&scene));
    while_nudging(&b, || {
        let pid = scene.agent_pid();
        scene.guest(&format!("kill -STOP {pid}"));
        await_other_agent(&scene, &pid);

        let pid = scene.agent_pid();
        scene.guest(&format!(
            "cd /sys/fs/cgroup$(cut -d: -f3- /proc/{pid}/cgroup); echo 1 >memory.oom.group; echo 150M >memory.max
            sh -c 'echo $$ >cgroup.procs; exec tail /dev/zero' || true
            echo max >memory.max; grep -q '^oom_group_kill [1-9]' memory.events"
        ));
        await_other_agent(&scene, &pid);
    });
    assert_handover(&a, &b);
    assert_eq!((scene.connection(), container_restarts(&scene)), before);
}

#[test]
fn an_agent_that_cannot_start_stops_only_what_could_conflict_and_only_for_a_while() {
    let scene = Scene::with(&[r#"exempt=["default/rescue"]"#, "livenessProbe.failureThreshold=3"]);
    let [owner] = scene.run([Spec::new("owner").cpus(4)]);
    let (lock, restarts) = (keep_agent_down(&scene), container_restarts(&scene));
    let exclusive = Spec::new("exclusive").cpus(1).create(&scene);
    let others = scene.run([Spec::new("harmless"), Spec::new("rescue").device("vfio")]);
    exclusive.assert_waits("the agent is being started");
    scene.assert_never_refused(&others[0]);

    // Each line of the log is a condition of its own, because together they outlast a test's wait.
    until_true("it has been tried often", || {
        scene.agent_log().matches("is started again").count() > 15
    });
    until_true("the log says that it has given up", || {
        scene.agent_log().contains("no container is refused")
    });
    exclusive.started();
    assert!(scene.agent_log().contains("default/exclusive goes ahead unguarded"));
    for pod in others.iter().chain([&exclusive]) {
        let cpus = holdover_tests::cpus(&pod.started().cpus);
        assert!(owner.cpus().iter().all(|cpu| !cpus.contains(cpu)), "{} is on {cpus:?}", pod.name);
    }
    assert_eq!(container_restarts(&scene), restarts);
    assert!(scene.agent_pod()["status"]["containerStatuses"][0]["ready"] == false);

    scene.guest(&format!("kill {lock}"));
    scene.await_gate();
    until_true("it has caught up", || scene.holds().len() == 4 && exclusive.cpus().len() == 1);
}

#[test]
fn while_something_drains_and_the_agent_is_down_no_container_is_harmless() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    until_true("it drains", || a.holds()[0]["phase"] == "draining");
    let lock = keep_agent_down(&scene);
    let shared = Spec::new("shared").create(&scene);
    shared.assert_waits("the agent is being started");
    scene.guest(&format!("kill {lock}"));
    assert_eq!(shared.started().cpus, "0-3");
}

#[test]
fn an_upgrade_and_a_deleted_pod_keep_the_one_connection() {
    let scene = Scene::new();
    let (a, b) = holdover_and_waiter(&scene);
    let connection = scene.connection();
    while_nudging(&b, || {
        let pid = scene.supervisor_pid();
        scene.changed().install(&[r#"podLabels={"upgraded":"yes"}"#]);
        await_other_agent(&scene, &pid);

        let pid = scene.supervisor_pid();
        scene.kubectl("--namespace=holdover delete pods --all --wait=false");
        await_other_agent(&scene, &pid);
        scene.await_rollout();
    });
    assert_handover(&a, &b);
    assert_eq!(scene.connection(), connection);
}

#[test]
fn an_upgrade_whose_agent_refuses_to_start_or_keeps_dying_leaves_the_old_pod_in_charge() {
    let scene = Scene::new();
    let (a, b) = holdover_and_waiter(&scene);
    let (connection, pid, pod) =
        (scene.connection(), scene.supervisor_pid(), scene.agent_pod()["metadata"]["name"].take());
    let assert_old_pod_goes_on = |failures| {
        until_true("the new pod has failed", || {
            container_restarts(&scene).as_u64() >= Some(failures)
        });
        until_true("the old one has an agent", || {
            scene.try_guest(&format!("pgrep -P {pid} && holdover status")).is_ok()
        });
        let old = scene.agent_pods().remove(0)["metadata"].take();
        assert!(old["name"] == pod && old["deletionTimestamp"].is_null(), "{old}");
    };
    // Only the agent finds this out, after its supervisor has taken over.
    scene.changed().helm(&[r#"config="socket = '/proc/none/socket'""#]);
    while_nudging(&b, || assert_old_pod_goes_on(2));

    let kills = format!(
        "while sleep 0.5; do for one in $(pgrep -f '{AGENT}'); do grep -qx 'PPid:.{pid}' /proc/$one/status || kill -KILL $one || true; done; done"
    );
    let killer = scene.guest(&format!("({kills}) </dev/null >/dev/null 2>&1 & echo $!"));
    let failed = scene.agent_pod()["metadata"]["name"].take();
    scene.helm(&[r#"podLabels={"dies":"yes"}"#]);
    let starts = || {
        scene.try_guest(&format!(
            "cat /var/log/pods/holdover_{}_*/agent/*.log | grep -c 'is started again'",
            scene.agent_pod()["metadata"]["name"].as_str().unwrap()
        ))
    };
    until_true("it has been tried often", || {
        scene.agent_pod()["metadata"]["name"] != failed
            && starts().is_ok_and(|count| count.parse::<u32>().unwrap() > 20)
    });
    let outcome =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| assert_old_pod_goes_on(1)));
    scene.guest(&format!("kill {killer}"));
    outcome.unwrap();
    scene.install(&[]);
    assert_handover(&a, &b);
    assert_eq!(scene.connection(), connection);
}

#[test]
fn an_upgrade_from_the_last_release_has_no_gap() {
    if runtime_lacks(Needs::PluginToConnectWhileAContainerStops) {
        return;
    }
    let scene = Scene::new();
    scene.changed().uninstall();
    // As on a node that has never had this version.
    scene.guest("holdover cleanup");
    scene.install_release();
    let (a, b) = holdover_and_waiter(&scene);
    let (id, version) = (a.holds()[0]["id"].take(), || scene.status()["version"].take());
    assert_ne!(version(), env!("CARGO_PKG_VERSION"));
    while_nudging(&b, || {
        scene.install(&[]);
        until_true("the new agent answers", || version() == env!("CARGO_PKG_VERSION"));
    });
    assert_eq!((&a.holds()[0]["id"], container_restarts(&scene)), (&id, json!(0)));
    assert_handover(&a, &b);
}

#[test]
fn a_first_install_waits_for_a_pod_that_is_stopping_and_holds_up_no_other() {
    let scene = Scene::new();
    scene.changed().uninstall();
    scene.guest("holdover cleanup");
    let [a] = scene.run([Spec::new("a")]);
    scene.kubectl("delete pod/a --wait=false");
    scene.helm(&[]);
    until_true("status names it", || {
        scene.status()["caveats"].to_string().contains("when default/a has stopped")
    });
    let writer = scene.export("once", "ReadWriteOnce").writer("writer");
    let [b, writer] = scene.run([Spec::new("b"), writer]);
    until_true("the writer has a Lease", || scene.writers() == ["node"]);
    writer.finish();
    until_true("its Lease is gone", || scene.writers().is_empty());
    a.assert_running();
    a.finish();
    scene.await_gate();
    assert_eq!(b.holds()[0]["phase"], "running");
}

#[test]
fn a_supervisor_that_returns_beside_a_holdover_is_connected_or_says_that_the_runtime_waits() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    scene.remove_agent();
    scene.allow_agent();
    until_true("the gate is shut, one way or the other", || {
        scene.status()["caveats"].to_string().contains("starts none until that has exited")
            || scene.metric("holdover_gate_connected") == 1.0
    });
    let b = Spec::new("b").cpus(4).create(&scene);
    b.await_admission();
    assert_handover(&a, &b);
}

#[test]
fn with_every_process_of_ours_dead_a_holdovers_device_stays_closed_until_it_exits() {
    let scene = Scene::new();
    let [device, _] = scene.groups();
    // It notes each time that it can open the device, and does not keep it.
    let opener = |name: &str| {
        let tries = format!(
            "while :; do if (: <{device}) 2>/dev/null; then echo yes; else echo no; fi >>/run/traces/{name}.opens; sleep 0.3; done"
        );
        let script = format!("{tries} & exec workload /run/traces/{name} slow stubborn");
        Spec::new(name).device("vfio").main("command", json!(["sh", "-c", script]))
    };
    let opens = |name: &str| {
        let read = || scene.try_guest(&format!("cat /run/traces/{name}.opens")).unwrap_or_default();
        let before = read().lines().count();
        until("it tries again", || Some(read()).filter(|all| all.lines().count() > before + 2))
    };
    let [a] = scene.run([opener("a")]);
    a.force_delete();
    until_true("it drains", || a.holds()[0]["phase"] == "draining");
    // That passes the gate, which must not make the pod seem to share the device on purpose.
    let mut sidecar = Spec::container("sidecar", "b-sidecar", "stubborn");
    sidecar["restartPolicy"] = "Always".into();
    let b = opener("b").with("initContainers", json!([sidecar])).create(&scene);
    b.assert_waits("default/a");
    scene.remove_agent();
    while_nudging(&b, || b.started());
    assert!(!opens("b").contains("yes") && !opens("a").contains("no"));
    scene.allow_agent();
    until_true("the agent has taken it on", || {
        b.holds().iter().any(|hold| hold["devices"].to_string().contains(&device))
    });
    assert!(!opens("b").contains("yes"));
    if !runtime_lacks(Needs::PluginToConnectWhileAContainerStops) {
        scene.remove_agent();
    }
    a.finish();
    until_true("it can open the device", || opens("b").ends_with("yes"));
    scene.restore_agent();
    let fence = || {
        scene.guest("ls -d /sys/fs/bpf/holdover-fence:*/v1/fence_devices_link 2>/dev/null || true")
    };
    assert_ne!(fence(), "");
    scene.changed().uninstall();
    assert_eq!(fence(), "");
}
