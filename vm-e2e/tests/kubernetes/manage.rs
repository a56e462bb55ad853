//! The agent chooses CPUs. The pool is 2-3 in the first NUMA node, and 4-7 in the second.

use holdover_tests::{cpus, until, until_true};
use holdover_vm_e2e::cluster::{Pod, Spec};
use serde_json::json;

use crate::lifecycle::pinned;
use crate::scene::{Scene, assert_handover, assert_unharmed};

fn free(scene: &Scene) -> String {
    scene.status()["cpus"]["free"].as_str().unwrap().to_owned()
}

/// The quotas of its container's cgroup and of its pod's.
fn quotas(pod: &Pod) -> [String; 2] {
    ["cpu.max", "../cpu.max"]
        .map(|file| pod.cgroup_file(file).split(' ').next().unwrap().to_owned())
}

pub fn resize(scene: &Scene, pod: &Pod, cpu: &str) {
    let resources = json!({"requests": {"cpu": cpu}, "limits": {"cpu": cpu}});
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": resources}]}});
    scene.kubectl(&format!("patch pod/{} --subresource=resize -p {patch}", pod.name));
}

#[test]
fn a_successor_starts_at_once_on_spare_cpus_and_waits_when_there_are_none() {
    let scene = Scene::managed(&[]);
    let [a, shared] = scene.run([Spec::new("a").cpus(4), Spec::new("shared")]);
    assert_eq!((a.started().cpus, shared.cpus()), ("4-7".into(), vec![0, 1, 2, 3]));
    assert_eq!(quotas(&a), ["max", "max"]);
    a.force_delete();
    let [b] = scene.run([Spec::new("b").cpus(2)]);
    assert_eq!((b.started().cpus, shared.cpus()), ("2-3".into(), vec![0, 1]));
    scene.assert_never_refused(&b);

    let c = Spec::new("c").cpus(2).create(&scene);
    c.assert_waits("is draining and still holds CPUs 4-7");
    assert_handover(&a, &c);
    assert!(c.object()["metadata"]["annotations"]["holdover/retry"].is_string());
    assert_eq!((c.started().cpus, shared.cpus()), ("4-5".into(), vec![0, 1, 6, 7]));
}

#[test]
fn an_init_containers_cpus_are_reused_and_the_rest_returned() {
    let scene = Scene::managed(&[]);
    let mut sidecar = pinned("sidecar", "a-sidecar", "stubborn", 2);
    sidecar["restartPolicy"] = "Always".into();
    let a = Spec::new("a")
        .cpus(1)
        .with("initContainers", json!([sidecar, pinned("init", "a-init", "stubborn", 4)]))
        .create(&scene);
    let (sidecar, init) = (a.traced("a-sidecar"), a.traced("a-init"));
    let [of_sidecar, of_init] = [&sidecar, &init].map(|container| cpus(&container.started().cpus));
    assert!(of_sidecar.iter().all(|cpu| !of_init.contains(cpu)) && free(&scene).is_empty());
    init.finish();
    let own = cpus(&a.started().cpus);
    assert!(own.len() == 1 && of_init.contains(&own[0]));
    assert_eq!((cpus(&free(&scene)).len(), sidecar.cpus()), (3, of_sidecar));
}

#[test]
fn a_pod_gets_its_whole_need_at_its_first_container_or_nothing() {
    let scene = Scene::managed(&[]);
    let [a] = scene.run([Spec::new("a").cpus(5)]);
    a.force_delete();
    let b = Spec::new("b")
        .cpus(2)
        .with("initContainers", json!([pinned("init", "b-init", "brief", 1)]))
        .create(&scene);
    let init = b.traced("b-init");
    init.assert_waits("default/a");
    assert_eq!(cpus(&free(&scene)).len(), 1);
    assert_handover(&a, &b);
    assert!(b.cpus().contains(&cpus(&init.started().cpus)[0]));
}

#[test]
fn nobody_slips_in_while_a_container_restarts() {
    let scene = Scene::managed(&[]);
    let [a] = scene.run([Spec::new("a").cpus(3).with("restartPolicy", "Always".into())]);
    let b = Spec::new("b").cpus(3).annotated("numa", "single-numa-node").create(&scene);
    b.assert_waits("will not fit until a live owner ends");
    let before = a.started();
    scene.guest(&format!("kill -KILL {}", a.pid().unwrap()));
    let after = until("it is restarted", || a.start().filter(|start| start.first > before.first));
    assert_eq!(after.cpus, before.cpus);
    assert!(b.start().is_none());
}

#[test]
fn a_misfit_is_told_never_after_the_drain_or_after_a_live_owner() {
    let scene = Scene::managed(&[]);
    let single = |name, count| Spec::new(name).cpus(count).annotated("numa", "single-numa-node");
    let never = single("never", 5).create(&scene);
    never.assert_waits("can never fit");
    scene.await_event(&never, "HoldoverCannotFit");
    never.forget();

    let [a] = scene.run([Spec::new("a").cpus(3)]);
    let b = single("b", 3).create(&scene);
    b.assert_waits("will not fit until a live owner ends");
    a.force_delete();
    b.assert_waits("will fit when draining ends");
    assert_handover(&a, &b);
    assert_eq!(
        (b.started().cpus, b.cgroup_file("cpuset.mems.effective")),
        ("4-6".into(), "1".into())
    );
}

#[test]
fn a_bad_annotation_is_named_with_the_accepted_values_and_can_be_mended() {
    let scene = Scene::managed(&[]);
    let a = Spec::new("a").cpus(2).annotated("cores", "half").create(&scene);
    let [shared] = scene.run([Spec::new("shared").annotated("core", "whole")]);
    let event = scene.await_event(&a, "HoldoverBadAnnotation");
    assert!(event.contains("holdover/cores") && event.contains("pack, whole, spread"), "{event}");
    assert!(
        scene.await_event(&shared, "HoldoverBadAnnotation").contains("holdover/core is unknown")
    );
    a.assert_waits("holdover/cores");
    scene.kubectl("annotate pod/a --overwrite holdover/cores=Spread");
    assert_eq!(a.started().cpus, "4,6");
    assert_unharmed(&a);
}

#[test]
fn a_resize_keeps_its_cpus_and_takes_none_of_a_holdovers() {
    let scene = Scene::managed(&[]);
    let ([a], [b]) = (scene.run([Spec::new("a").cpus(4)]), scene.run([Spec::new("b").cpus(2)]));
    let pid = b.pid();
    a.force_delete();
    resize(&scene, &b, "4");
    assert!(scene.await_event(&b, "HoldoverResizeWaiting").contains("default/a"));
    assert_eq!(b.cpus(), [2, 3]);
    a.finish();
    until_true("it has grown", || b.cpus() == [2, 3, 4, 5]);
    resize(&scene, &b, "1");
    until_true("it has shrunk", || b.cpus().len() == 1 && cpus(&free(&scene)).len() == 5);
    until_true("the kubelet is done, and nothing throttles it", || {
        b.object()["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"] == "1"
            && quotas(&b) == ["max", "max"]
    });
    resize(&scene, &b, "1500m");
    until_true("it is a shared one", || b.cpus().len() == 8 && quotas(&b)[0] == "150000");
    assert_eq!((b.pid(), free(&scene)), (pid, "2-7".into()));
}

#[test]
fn pods_from_before_the_agent_are_adopted_where_they_are_or_given_cpus() {
    let scene = Scene::managed(&[]);
    let [old] = scene.run([Spec::new("old").cpus(2).annotated("cores", "spread")]);
    scene.remove_agent();
    scene.guest("rm -r /run/holdover/state");
    let [new, shared] = scene.run([Spec::new("new").cpus(2), Spec::new("shared")]);
    assert_eq!(new.cpus().len(), 8);
    scene.restore_agent();
    assert_eq!([&old, &new, &shared].map(Pod::cpus), [vec![4, 6], vec![2, 3], vec![0, 1, 5, 7]]);
    assert_eq!(quotas(&new), ["max", "max"]);
    scene.crash_agent();
    assert_eq!([&old, &new].map(Pod::cpus), [[4, 6], [2, 3]]);

    // What systemd does when it reloads, for a node that has none.
    let undo = |pod: &Pod| {
        format!(
            "cd /sys/fs/cgroup$(cut -d: -f3- /proc/{}/cgroup); echo 0-7 >cpuset.cpus; echo 50000 >../cpu.max",
            pod.pid().unwrap()
        )
    };
    scene.guest(&format!(
        "{}; {}; [ ! -d /run/systemd/system ] || systemctl daemon-reload",
        undo(&new),
        undo(&shared)
    ));
    until_true("it is put right", || {
        (new.cpus(), shared.cpus()) == (vec![2, 3], vec![0, 1, 5, 7])
            && quotas(&new) == ["max", "max"]
    });
}

#[test]
fn the_pool_and_the_policy_change_under_running_pods() {
    let scene = Scene::managed(&[]);
    let [a, shared] = scene.run([Spec::new("a").cpus(2), Spec::new("shared")]);
    let config = "reserved_cpus = '0-3'\nstrict_reservation = true\npolicy.cores = 'spread'";
    scene.changed().install(&[&format!("config={}", json!(config))]);
    assert_eq!([&a, &shared].map(Pod::cpus), [vec![2, 3], vec![4, 5, 6, 7]]);
    until_true("status warns", || {
        scene.status()["caveats"]
            .to_string()
            .contains("offers 6 CPUs to the scheduler and the pool has 4")
    });
    let [b] = scene.run([Spec::new("b").cpus(2)]);
    assert_eq!([&b, &shared].map(Pod::cpus), [[4, 6], [5, 7]]);
    scene.run([Spec::new("c").cpus(2)]);
    assert_eq!(shared.cpus(), [0, 1]);
}

#[test]
fn a_pod_can_be_a_partition_and_the_host_gets_its_cpus_back() {
    let scene = Scene::managed(&[]);
    let hosts = || scene.guest("cat /sys/fs/cgroup/cpuset.cpus.effective");
    let spec = |name| Spec::new(name).cpus(4).annotated("partition", "isolated");
    let [a] = scene.run([spec("a")]);
    assert_eq!(hosts(), "0-3");
    a.force_delete();
    let b = spec("b").create(&scene);
    b.assert_waits("default/a");
    assert_handover(&a, &b);
    assert_eq!((hosts(), b.cpus()), ("0-3".into(), vec![4, 5, 6, 7]));
    b.finish();
    until_true("the host has them back", || hosts() == "0-7");
    until_true("no cgroup names them", || {
        scene.guest("cat /sys/fs/cgroup/kubepods*/cpuset.cpus.exclusive").is_empty()
    });
}

#[test]
fn a_pod_that_loses_a_cpu_is_given_another() {
    let scene = Scene::managed(&[]);
    let [a] = scene.run([Spec::new("a").cpus(2)]);
    scene.guest("echo 0 >/sys/devices/system/cpu/cpu3/online");
    until_true("it has two again", || a.cpus() == [2, 4]);
    scene.guest("echo 1 >/sys/devices/system/cpu/cpu3/online");
    until_true("the other is free", || free(&scene) == "3,5-7");

    let ([_rest], [b]) =
        (scene.run([Spec::new("rest").cpus(3)]), scene.run([Spec::new("b").cpus(1)]));
    assert_eq!(b.cpus(), [3]);
    scene.guest("echo 0 >/sys/devices/system/cpu/cpu3/online");
    until_true("with none left, it is on nobody else's", || b.cpus() == [0, 1]);
    scene.guest("echo 1 >/sys/devices/system/cpu/cpu3/online");
    until_true("it has its own back", || b.cpus() == [3]);
}

#[test]
fn the_agent_does_not_manage_beside_the_static_policy() {
    let scene = Scene::managed(&[]);
    scene.changed();
    scene.guest("node policy static");
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    assert!(scene.status()["caveats"].to_string().contains("cpuManagerPolicy"));
    a.force_delete();
    Spec::new("b").cpus(4).create(&scene).assert_waits("default/a");

    let agent = "holdover agent --kubernetes manage --socket /tmp/s --state-dir /tmp/state --cgroup-root other";
    let refusal =
        scene.try_guest(&format!("KUBECONFIG=/share/kubeconfig timeout 60 {agent}")).unwrap_err();
    assert!(refusal.contains("cpuManagerPolicy is static"), "{refusal}");

    scene.guest("node policy none");
    scene.run([Spec::new("c")]);
    assert!(!scene.status()["caveats"].to_string().contains("cpuManagerPolicy"));
}

#[test]
fn an_exempt_pod_never_waits_and_a_debugger_takes_nothing_away() {
    let scene = Scene::managed(&[r#"exempt=["default/rescue-*"]"#]);
    let [a] = scene.run([Spec::new("rescue-a").cpus(4).annotated("mems", "local")]);
    assert_eq!((a.started().cpus, a.cgroup_file("cpuset.mems")), ("4-7".into(), "1".into()));
    a.force_delete();
    let [b] = scene.run([Spec::new("rescue-b").cpus(4)]);
    assert_eq!(b.started().cpus, "0-3");
    a.finish();
    until_true("it is moved", || b.cpus() == [4, 5, 6, 7]);

    let c = Spec::new("c")
        .cpus(2)
        .with("initContainers", json!([pinned("init", "c-init", "stubborn", 1)]))
        .create(&scene);
    c.traced("c-init").started();
    scene.kubectl("debug pod/c --profile=general --image=localhost/workload:1 --image-pull-policy=Never -- sleep 999");
    until_true("the debugger runs", || scene.try_guest("pgrep -fx 'sleep 999'").is_ok());
    assert_eq!(c.holds()[0]["containers"]["main"], "2-3");
    scene.guest("pkill -KILL -fx 'sleep 999'");
}
