//! What is shared on purpose stays shared, and the shared pool keeps off held CPUs.

use holdover_tests::{cpus, until_true};
use holdover_vm_e2e::cluster::{Mode, Spec};
use serde_json::json;

use crate::scene::{Scene, assert_handover};
use crate::stuck::await_stuck;

fn disjoint(a: &[u32], b: &[u32]) -> bool {
    a.iter().all(|cpu| !b.contains(cpu))
}

/// Force-deletes a shared pod, and returns whether it is then on a newcomer's exclusive CPUs.
fn lodges(scene: &Scene) -> bool {
    let [a] = scene.run([Spec::new("a")]);
    until_true("it has every CPU", || a.cpus().len() == 8);
    a.force_delete();
    // The newcomer's first instruction writes down where the kernel has the holdover.
    let look = format!(
        "busybox grep Cpus_allowed_list /proc/{}/status >/run/traces/seen",
        a.pid().unwrap()
    );
    let command = json!(["sh", "-c", format!("{look}; exec workload /run/traces/b slow")]);
    let [b] =
        scene.run([Spec::new("b").cpus(4).with("hostPID", true.into()).main("command", command)]);
    let seen = cpus(&scene.guest("cut -f2 /run/traces/seen"));
    a.assert_running();
    !disjoint(&seen, &b.cpus()) || !disjoint(&a.cpus(), &b.cpus())
}

#[test]
fn core_a_force_deleted_shared_pod_is_moved_before_an_exclusive_one_starts() {
    assert!(!lodges(&Scene::new()));
}

#[test]
fn a_force_deleted_shared_pod_stays_put_when_the_agent_only_observes() {
    let scene = Scene::guarded(&[r#"mode="observe""#]);
    assert!(lodges(&scene));
    assert_eq!(scene.metric("holdover_overlaps_seen_total"), 1.0);
}

#[test]
fn shared_pods_keep_off_a_holdovers_cpus_and_get_them_back() {
    let scene = Scene::new();
    let [a, old] = scene.run([Spec::new("a").cpus(4), Spec::new("old")]);
    let held = a.cpus();
    a.force_delete();
    scene.await_forgetful_kubelet();
    let [new] = scene.run([Spec::new("new")]);
    assert!(disjoint(&cpus(&new.started().cpus), &held));
    until_true("the kubelet has tried to widen the old one", || {
        let state = scene.guest("grep -F default/old /run/holdover/state/holds.jsonl | tail -1");
        scene.mode == Mode::Manage || state.contains(r#""requested":"0-7""#)
    });
    scene.crash_agent();
    assert!(disjoint(&old.cpus(), &held) && disjoint(&new.cpus(), &held));
    a.finish();
    until_true("both have every CPU", || [&old, &new].iter().all(|pod| pod.cpus().len() == 8));
}

#[test]
fn live_pods_share_and_a_stuck_privileged_one_blocks_nobody() {
    let scene = Scene::new();
    let data = scene.directory_claim("data");
    let sharer = |name| {
        Spec::new(name).device("shared").does("open=/dev/loop0").mount(
            "data",
            data.clone(),
            json!({}),
        )
    };
    let root = scene
        .jammable(Spec::new("root"))
        .mount(
            "host",
            json!({"hostPath": {"path": "/"}}),
            json!({"mountPropagation": "HostToContainer"}),
        )
        .main("securityContext", json!({"privileged": true}))
        .with("terminationGracePeriodSeconds", 1.into());
    let unguarded = || scene.metric(r#"holdover_unguarded_containers_total{reason="privileged"}"#);
    let (stopped, before) = (scene.metric("holdover_overlaps_stopped_total"), unguarded());
    let [first, root] = scene.run([sharer("first"), root]);
    assert_eq!(unguarded(), before + 1.0);
    scene.jam();
    root.forget();
    await_stuck(&root);

    let guarded = json!({"hostPath": {"path": "/srv/guarded", "type": "DirectoryOrCreate"}});
    let [second, _] = scene.run([
        sharer("second"),
        Spec::new("other").cpus(4).device("vfio").mount("cache", guarded, json!({})),
    ]);
    assert_eq!(scene.metric("holdover_overlaps_stopped_total"), stopped);

    // Only the holdover is waited for, though the other sharer has the device open throughout.
    first.force_delete();
    let third = sharer("third").create(&scene);
    let message = third.assert_waits("default/first");
    assert!(!message.contains("default/second"), "{message}");
    assert_handover(&first, &third);
    second.assert_running();
}

#[test]
fn why_names_the_pod_in_whose_namespace_a_volume_stays_mounted() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").mount("data", scene.directory_claim("data"), json!({}))]);
    let kubelet = json!({"hostPath": {"path": "/var/lib/kubelet"}});
    let [monitor] =
        scene.run([Spec::new("monitor").mount("kubelet", kubelet, json!({"readOnly": true}))]);
    a.force_delete();
    for subject in ["default/a", "pv/data"] {
        let why = scene.guest(&format!("holdover why {subject}"));
        assert!(
            why.contains("(workload) of default/monitor has pv/data mounted at /kubelet/pods/"),
            "{why}"
        );
    }
    scene.guest(&format!("grep -q local-volume/data /proc/{}/mountinfo", monitor.pid().unwrap()));
}

/// With the systemd driver, crun puts a container's tasks in a cgroup beneath the one that the runtime names.
#[test]
fn a_container_under_crun_gets_its_cpus_back_too() {
    let scene = Scene::managed(&[]);
    scene.guest("ln -s /usr/bin/crun /opt/holdover/runc");
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    assert!(a.cgroup_file("cpu.max").starts_with("max"));
    let [shared] = scene.run([Spec::new("shared")]);
    assert!(disjoint(&shared.cpus(), &a.cpus()));
    a.finish();
    until_true("it has every CPU", || shared.cpus().len() == 8);
    scene.kubectl("delete pods --all --grace-period=1");
    until_true("crun is done", || scene.holds().is_empty());
}
