//! Init containers, sidecars, restarts, static pods, and deletions at awkward moments.

use std::time::Duration;

use holdover_tests::{cpus, until, until_true};
use holdover_vm_e2e::cluster::{Spec, overlap};
use serde_json::{Value, json};

use crate::scene::{Needs, Scene, assert_handover, runtime_lacks};

pub fn pinned(name: &str, trace: &str, behaviours: &str, count: u32) -> Value {
    let mut container = Spec::container(name, trace, behaviours);
    container["resources"] = json!({"limits": {"cpu": count, "memory": "64Mi"}});
    container
}

#[test]
fn a_pod_deleted_in_its_init_container_keeps_its_cpus_and_a_deleted_waiter_nothing() {
    let scene = Scene::new();
    let a = Spec::new("a")
        .cpus(4)
        .with("initContainers", json!([pinned("init", "a-init", "stubborn", 4)]))
        .create(&scene);
    let init = a.traced("a-init");
    init.started();
    init.force_delete();
    let never = Spec::new("never").cpus(4).create(&scene);
    never.assert_waits("default/a");
    never.forget();
    until_true("the waiter is gone", || never.holds().is_empty());

    let b = Spec::new("b")
        .cpus(4)
        .with("initContainers", json!([pinned("init", "b-init", "brief", 4)]))
        .create(&scene);
    b.traced("b-init").assert_waits("default/a");
    assert_handover(&init, &b);
    assert_eq!(overlap(&init, &b.traced("b-init")), Duration::ZERO);
    assert!(a.start().is_none() && never.start().is_none());
}

#[test]
fn a_pod_reuses_its_init_containers_cpus_and_a_sidecar_keeps_its_own() {
    let scene = Scene::new();
    let stopped = scene.metric("holdover_overlaps_stopped_total");
    let mut sidecar = pinned("sidecar", "a-sidecar", "stubborn", 2);
    sidecar["restartPolicy"] = "Always".into();
    let [a] = scene.run([Spec::new("a")
        .cpus(2)
        .with("initContainers", json!([pinned("init", "a-init", "brief", 1), sidecar]))]);
    assert_eq!(scene.metric("holdover_overlaps_stopped_total"), stopped, "it waited for itself");
    let (sidecar, held) = (a.traced("a-sidecar"), || cpus(a.holds()[0]["cpus"].as_str().unwrap()));
    let mut all = [a.cpus(), sidecar.cpus()].concat();
    all.sort_unstable();
    assert_eq!(held(), all);

    a.force_delete();
    a.finish();
    until_true("only the sidecar's are held", || held() == sidecar.cpus());
    let b = Spec::new("b").cpus(5).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&sidecar, &b);
}

#[test]
fn a_container_that_crashes_keeps_its_hold_and_gets_the_same_cpus() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4).with("restartPolicy", "Always".into())]);
    let (before, id) = (a.started(), a.holds().remove(0)["id"].take());
    scene.guest(&format!("kill -KILL {}", a.pid().unwrap()));
    let after = until("it is restarted", || {
        let hold = a.holds().remove(0);
        assert_eq!(
            (&hold["id"], &hold["phase"], &hold["cpus"]),
            (&id, &json!("running"), &json!(before.cpus))
        );
        a.start().filter(|start| start.first > before.first)
    });
    assert_eq!(after.cpus, before.cpus);
}

#[test]
fn a_static_pod_waits_and_when_it_is_put_back_waits_for_its_old_self() {
    let scene = Scene::new();
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    let spec = Spec::new("static").cpus(4).with("restartPolicy", "Always".into());
    let pod = spec.place(&scene);
    pod.assert_waits("default/a");
    assert_handover(&a, &pod);
    assert!(pod.object()["metadata"]["annotations"]["holdover/retry"].is_string());

    // Its mirror says nothing about it.
    let (old, pid) = (pod.holds().remove(0), pod.pid().unwrap());
    pod.forget();
    until_true("the mirror is back", || !pod.object().is_null());
    assert_eq!(pod.holds()[0]["phase"], "running");

    scene.guest("rm /etc/kubernetes/manifests/static.json; until grep -q SIGTERM /run/traces/static.signals; do sleep 0.2; done");
    scene.guest(
        "cd /run/traces; for kind in start beat signals; do mv static.$kind old.$kind; done",
    );
    spec.place(&scene);
    until_true("the kubelet wants it again", || {
        scene.kubectl("get --raw /api/v1/nodes/node/proxy/pods").contains("static-node")
    });
    // The kubelet itself holds the new one back. The agent must not take the two for one.
    assert!(pod.start().is_none());
    scene.guest(&format!("kill -USR1 {pid}"));
    let first = pod.started().first;
    assert!(pod.traced("old").last() < first);
    let new =
        until("only the new one is held", || Some(pod.holds()).filter(|holds| holds.len() == 1))
            .remove(0);
    assert_eq!((&new["pod"]["uid"], &new["phase"]), (&old["pod"]["uid"], &json!("running")));
    assert_ne!(new["pod"]["sandbox"], old["pod"]["sandbox"]);
}

#[test]
fn a_pod_deleted_between_its_containers_creation_and_start_is_waited_for() {
    if runtime_lacks(Needs::ContainerWithoutATask) {
        return;
    }
    const SLOW_RUNC: &str = r#"#!/bin/bash
        if [[ $* =~ create.*--bundle\ ([^ ]*) ]] && grep -q traces/late "${BASH_REMATCH[1]}/config.json"; then
            touch /run/delay; while [ -e /run/delay ]; do sleep 0.2; done
        fi
        exec /usr/sbin/runc "$@""#;
    let scene = Scene::new();
    scene.guest(&format!(
        "cd /opt/holdover; cat >new <<'EOF'\n{SLOW_RUNC}\nEOF\nchmod +x new; mv new runc"
    ));
    let late = Spec::new("late").cpus(4).create(&scene);
    until_true("its container is created, and has no task", || {
        scene.try_guest("test -e /run/delay").is_ok()
    });
    late.forget();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/late");
    assert_eq!(late.holds()[0]["blockers"], json!([]));

    scene.guest("rm /run/delay");
    late.started();
    assert_eq!(overlap(&late, &b), Duration::ZERO);
}

#[test]
fn a_job_that_fills_the_node_loses_no_pod_while_others_are_deleted_at_any_moment() {
    const COMPLETIONS: usize = 24;
    let scene = Scene::new();
    let stopped = scene.metric("holdover_overlaps_stopped_total");
    let index = "job-$(JOB_COMPLETION_INDEX)";
    let mut pod = Spec::new("job").json["spec"].take();
    pod["containers"] = json!([pinned("main", index, "brief", 6)]);
    pod["initContainers"] = json!([pinned("init", &format!("{index}-init"), "brief", 6)]);
    let spec = json!({"completions": COMPLETIONS, "completionMode": "Indexed", "backoffLimit": 0, "template": {"spec": pod}});
    scene.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec}));

    let (mut seed, mut count) = (0x9e37_79b9_u32, 0);
    let done = || {
        let status = scene.get("job/job")["status"].take();
        assert!(status["failed"].is_null(), "{}", scene.kubectl("describe pods"));
        status["succeeded"] == COMPLETIONS
    };
    while !done() {
        (seed, count) = (seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223), count + 1);
        let name = format!("other-{count}");
        let init = pinned(
            "init",
            &format!("{name}-init"),
            if seed >> 31 == 0 { "brief" } else { "stubborn on:7" },
            6,
        );
        let spec = Spec::new(&name).cpus(6).does("on:7").with("initContainers", json!([init]));
        let other = spec.with("terminationGracePeriodSeconds", 8.into()).create(&scene);
        until_true("it has the node", || other.object()["spec"]["nodeName"].is_string());
        // The moment is the input here, and no condition is waited for.
        std::thread::sleep(Duration::from_millis(u64::from(seed >> 8) % 8000));
        let _ = scene.try_kubectl(&format!("delete pod/{name} --wait=false"), "");
        let _ = scene.try_kubectl(&format!("delete pod/{name} --force --grace-period=0"), "");
        let succeeded = scene.get("job/job")["status"]["succeeded"].take();
        until_true("the job goes on", || {
            done() || scene.get("job/job")["status"]["succeeded"] != succeeded
        });
    }

    // Each one's time on CPU 7. A container that the kubelet creates after its pod's deletion is a shared one.
    let lives = scene.guest(
        r#"cd /run/traces; for file in $(grep -l '7","id"' *.start); do echo $(grep -o '"first":[0-9]*' $file | cut -d: -f2) $(od -An -tu8 ${file%.*}.beat) $file; done | sort -n"#,
    );
    let lives: Vec<Vec<_>> = lives.lines().map(|line| line.split(' ').collect()).collect();
    for pair in lives.windows(2) {
        assert!(
            pair[0][1].parse::<u64>().unwrap() < pair[1][0].parse().unwrap(),
            "{pair:?} overlap"
        );
    }
    assert_eq!(lives.iter().filter(|life| life[2].starts_with("job-")).count(), 2 * COMPLETIONS);
    assert!(
        scene.metric("holdover_overlaps_stopped_total") > stopped,
        "no deletion made a pod wait"
    );
}
