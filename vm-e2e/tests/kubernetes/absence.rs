//! The agent, the kubelet, the runtime or the API server is down.

use holdover_tests::{until, until_true};
use holdover_vm_e2e::cluster::{Mode, Pod, Spec};
use serde_json::json;

use crate::scene::{Needs, Scene, assert_handover, not_tested, runtime_lacks};

fn caveats(scene: &Scene) -> String {
    scene.status()["caveats"].to_string()
}

/// Returns a check that these pods still run as the same processes, and the first on the same CPUs.
fn undisturbed(pods: &[Pod]) -> impl Fn() {
    let state = || (pods.iter().map(Pod::pid).collect::<Vec<_>>(), pods[0].cpus());
    let before = state();
    move || {
        pods.iter().for_each(Pod::assert_running);
        assert_eq!(state(), before);
    }
}

#[test]
fn a_killed_agent_catches_up_on_who_left_who_lives_and_who_got_in() {
    let scene = Scene::new();
    let [leaves, lives] =
        scene.run([Spec::new("leaves").device("vfio"), Spec::new("lives").cpus(4)]);
    leaves.force_delete();
    lives.force_delete();
    let waiter = Spec::new("waiter").device("vfio").create(&scene);
    waiter.assert_waits("default/leaves");

    scene.remove_agent();
    waiter.forget();
    scene.guest("pkill -KILL -f '^workload /run/traces/(leaves|waiter) '");
    let [ungated] = scene.run([Spec::new("ungated").cpus(4)]);
    scene.allow_agent();

    let phases = || {
        scene
            .holds()
            .iter()
            .map(|hold| format!("{} {}", hold["pod"]["name"], hold["phase"]))
            .collect::<Vec<_>>()
    };
    let phase = if scene.mode == Mode::Manage { "waiting" } else { "running" };
    until_true("only two are held", || {
        // The kubelet may have been starting it when it was deleted.
        scene.guest("pkill -KILL -f '^workload /run/traces/waiter ' || true");
        phases() == [r#""lives" "draining""#, &format!(r#""ungated" "{phase}""#)]
    });
    if scene.mode == Mode::Manage {
        assert_eq!(ungated.cpus(), [0, 1, 2, 3], "it is to wait on the shared CPUs");
    } else {
        assert_eq!(scene.metric("holdover_overlaps_seen_total"), 1.0);
        let event = scene.guest("holdover events | grep ' overlap '");
        assert!(event.contains("default/ungated") && event.contains("default/lives"), "{event}");
        assert_eq!((ungated.cpus(), lives.cpus()), (vec![4, 5, 6, 7], vec![0, 1, 2, 3]));
        assert!(scene.await_event(&ungated, "HoldoverWeakened").contains("default/lives"));
        let lasted = scene.metric("holdover_overlap_seconds_total");
        println!("the overlap ended {lasted} s after the agent had seen it");
        assert_eq!(scene.metric("holdover_overlap_seconds_total"), lasted, "it has not ended");
    }

    lives.finish();
    scene.await_gate();
    until_true("it has four CPUs to itself", || {
        ungated.holds()[0]["cpus"] == "4-7" && ungated.cpus() == [4, 5, 6, 7]
    });
    ungated.force_delete();
    let next = Spec::new("next").cpus(4).create(&scene);
    next.assert_waits("default/ungated");
    assert_handover(&ungated, &next);
}

#[test]
fn a_holdover_is_found_though_the_state_is_lost() {
    let scene = Scene::new();
    let data = scene.directory_claim("data");
    let spec = |name| Spec::new(name).mount("data", data.clone(), json!({}));
    let [a] = scene.run([spec("a")]);
    scene.remove_agent();
    a.force_delete();
    scene.guest("rm -r /run/holdover/state");
    scene.allow_agent();
    until_true("it has found the holdover", || {
        a.holds().iter().any(|hold| {
            hold["phase"] == "draining" && hold["volumes"].to_string().contains("pv/data")
        })
    });
    let b = spec("b").create(&scene);
    if runtime_lacks(Needs::PluginToConnectWhileAContainerStops) {
        b.await_admission();
    } else {
        b.assert_waits("is draining and still holds pv/data");
    }
    assert_handover(&a, &b);
}

#[test]
fn a_waiter_that_is_deleted_while_the_kubelet_is_down_is_gone_at_once() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    scene.guest("node stop kubelet");
    scene.kubectl("delete pod/b --wait=false");
    until_true("it holds nothing", || b.holds().is_empty());
    a.finish();
    until_true("nothing is held", || scene.holds().is_empty());
    scene.guest("node start kubelet");
    until_true("the kubelet has ended it", || b.object().is_null());
    assert!(b.start().is_none());
}

#[test]
fn restarts_and_an_upgrade_disturb_no_running_pod() {
    let scene = Scene::new();
    let pods = scene.run([
        Spec::new("a").cpus(4).device("vfio"),
        Spec::new("shared"),
        Spec::new("ends").cpus(1),
    ]);
    let (check, id) = (undisturbed(&pods[..2]), pods[0].holds().remove(0)["id"].take());
    scene.guest("node stop kubelet; node start kubelet");
    check();
    scene.guest("node stop runtime");
    until_true("the gate is down", || scene.metric("holdover_gate_connected") == 0.0);
    assert!(
        scene
            .try_guest("busybox wget -qO- http://10.0.2.15:9477/readyz")
            .unwrap_err()
            .contains("503")
    );
    scene.guest("busybox wget -qO- http://10.0.2.15:9477/healthz; node start runtime");
    scene.await_gate();
    check();
    scene.crash_agent();
    check();
    let old = scene.agent_pid();
    scene.changed().install(&[r#"podLabels={"upgraded":"yes"}"#]);
    assert_ne!(scene.agent_pid(), old);
    check();
    assert_eq!(
        (&pods[0].holds()[0]["id"], scene.metric("holdover_overlaps_seen_total")),
        (&id, 0.0)
    );

    // A restarted containerd does not report the end of a sandbox, and this pod is not deleted.
    pods[2].finish();
    until_true("the finished pod is released", || pods[2].holds().is_empty());
    pods[0].force_delete();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&pods[0], &b);
}

#[test]
fn with_the_api_server_away_cpus_stay_guarded_and_other_pods_run_and_start() {
    let scene = Scene::new();
    let pods = scene.run([Spec::new("running").cpus(1), Spec::new("a").cpus(4)]);
    let (a, check) = (&pods[1], undisturbed(&pods[..1]));
    a.force_delete();
    scene.guest("ip route add unreachable 10.0.2.1");
    scene.changed();
    scene.crash_agent();
    until_true("status says so", || caveats(&scene).contains("the API server is unreachable"));
    assert_eq!(scene.metric("holdover_api_connected"), 0.0);

    let guarded = json!({"hostPath": {"path": "/srv/guarded/own", "type": "DirectoryOrCreate"}});
    Spec::new("free").device("vfio").mount("own", guarded, json!({})).place(&scene).started();
    let b = Spec::new("b").cpus(4).place(&scene);
    until("b waits", || {
        b.holds().into_iter().find(|hold| hold["obstacles"].to_string().contains("default/a"))
    });
    a.assert_running();
    a.finish();
    assert!(holdover_vm_e2e::cluster::overlap(a, &b).is_zero());
    check();
    scene.guest("ip route del unreachable 10.0.2.1");
    until_true("the watch is back", || scene.metric("holdover_api_connected") == 1.0);
    check();
}

#[test]
fn a_deletion_that_the_agent_has_not_heard_of_still_keeps_a_volume() {
    let scene = Scene::new();
    let data = scene.directory_claim("data");
    let spec = |name| Spec::new(name).mount("data", data.clone(), json!({}));
    let [a] = scene.run([spec("a")]);
    scene.changed().kubectl("delete clusterrolebinding/holdover");
    scene.crash_agent();
    until_true("status says why", || caveats(&scene).contains("forbidden"));
    a.force_delete();
    let b = spec("b").create(&scene);
    b.assert_waits("the API server has yet to show whether it is deleted");
    scene.install(&[]);
    b.assert_waits("is draining and still holds pv/data");
    assert_handover(&a, &b);
}

#[test]
fn the_gate_fails_closed_only_where_the_runtime_is_set_up_for_it() {
    let manual = include_str!("../../../docs/supervisor.md");
    let configs = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let scene = Scene::with(&["failClosed=true"]);
    let status = scene.status()["kubernetes"].take();
    assert_eq!(status["fails_closed"], false);
    if caveats(&scene).contains("cannot fail closed") {
        return not_tested(&format!(
            "failing closed, which {} lacks; set RUNTIME",
            status["runtime"]
        ));
    }
    assert!(caveats(&scene).contains("does not have its validator require"));
    let (containerd, crio) = configs.split_once("# CRI-O").unwrap();
    let config = if status["runtime"].to_string().contains("CRI-O") { crio } else { containerd };
    scene.guest(&format!("echo '{config}' | node require plugin"));
    scene.await_gate();
    assert_eq!(scene.metric("holdover_gate_fails_closed"), 1.0);

    scene.remove_agent();
    let a = Spec::new("a").create(&scene);
    until_true("the runtime refuses it", || {
        a.object()["status"].to_string().contains("required plugin")
    });
    scene.restore_agent();
    a.started();
}

#[test]
fn a_kubelet_that_loses_its_state_can_give_live_pods_other_cpus() {
    let scene = Scene::guarded(&[]);
    let ([a], [b]) = (scene.run([Spec::new("a").cpus(2)]), scene.run([Spec::new("b").cpus(4)]));
    let (of_a, of_b) = (a.started().cpus, b.started().cpus);
    assert_eq!((&*of_a, &*of_b), ("2-3", "4-7"));
    // With no checksum, the kubelet takes the file as it is.
    let swap = r#"s/"2-3"/"6-7"/; s/"4-7"/"2-5"/; s/"checksum":[0-9]*/"checksum":0/"#;
    scene.guest(&format!(
        "node stop kubelet; sed -i '{swap}' /var/lib/kubelet/cpu_manager_state; node start kubelet"
    ));
    until_true("both have moved", || (a.cpus(), b.cpus()) == (vec![6, 7], vec![2, 3, 4, 5]));
}
