//! The agent is flooded, hangs or is stopped. A reply that missed NRI's deadline would let a container through.

use holdover_tests::until_true;
use holdover_vm_e2e::cluster::{Pod, Spec};

use crate::manage::resize;
use crate::scene::{Scene, assert_handover};

/// Programs in the background on the node, until this is dropped.
struct Background<'a>(&'a Scene, Vec<String>);

impl<'a> Background<'a> {
    fn start(scene: &'a Scene, commands: &[&str]) -> Self {
        let start = |command| {
            scene.guest(&format!("setsid {command} </dev/null >>/run/traces/said 2>&1 & echo $!"))
        };
        Self(scene, commands.iter().map(start).collect())
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_guest(&format!("kill -KILL {}", self.1.join(" ")));
    }
}

/// Halts the agent's first thread, which is the engine's.
fn hang_engine(scene: &Scene) -> Background<'_> {
    let halt = format!("workload /run/traces/halt slow halt={}", scene.agent_pid());
    let hang = Background::start(scene, &[&halt]);
    until_true("the engine hangs", || scene.try_guest("test -s /run/traces/halt.start").is_ok());
    hang
}

fn holdover(scene: &Scene) -> Pod {
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    a.force_delete();
    a
}

#[test]
fn while_the_engine_hangs_the_gate_answers_in_time_and_lets_nothing_through() {
    let scene = Scene::new();
    let (a, before) = (holdover(&scene), scene.connection());
    let hang = hang_engine(&scene);
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("too busy");
    drop(hang);

    b.assert_waits("default/a");
    assert_handover(&a, &b);
    assert_eq!(scene.connection(), before);
}

#[test]
fn a_resize_that_was_refused_while_the_engine_hung_has_not_happened() {
    let scene = Scene::managed(&[]);
    let [a] = scene.run([Spec::new("a").cpus(4)]);
    let (container, hang) = (a.container_id(), hang_engine(&scene));
    resize(&scene, &a, "2");
    until_true("it is refused", || {
        scene.try_guest("grep -rq 'UpdateContainer was answered without' /var/log/pods").is_ok()
    });
    // It would try again, and hide what the late call has done.
    scene.guest("node stop kubelet");
    // Calls are answered in turn, so a second try that was under way has been refused before this one.
    let refusal = scene.try_guest(&format!("cri move {container} 4-7")).unwrap_err();
    assert!(refusal.contains("too busy"), "{refusal}");
    drop(hang);
    until_true("the engine has acted on it", || {
        scene.try_guest("holdover events | grep -q ' freed .*default/a '").is_ok()
    });
    until_true("it has its four CPUs", || a.cpus().len() == 4 && a.holds()[0]["cpus"] == "4-7");
    scene.guest("node start kubelet");
    until_true("it has shrunk", || a.cpus().len() == 2);
}

#[test]
fn no_flood_of_the_socket_or_the_metrics_port_makes_a_reply_late() {
    let scene = Scene::new();
    let (a, before) = (holdover(&scene), scene.connection());
    // One at a time, the heaviest last: a first answer queues behind the same user's other calls.
    let pests = ["half 500", "deaf Events 60", "flood Why 200", "flood Status 2000", "junk"];
    let pests = Vec::from_iter(pests.iter().enumerate().map(|(before, words)| {
        let pest =
            Background::start(&scene, &[&format!("pest /run/holdover/holdover.sock {words}")]);
        until_true(&format!("{words} is at it"), || {
            let said = scene.guest("cat /run/traces/said 2>/dev/null || true");
            assert!(said.lines().all(|line| line == "ready"), "{said}");
            said.lines().count() > before
        });
        pest
    }));
    let scrapes =
        "sh -c 'while :; do busybox wget -qO/dev/null http://10.0.2.15:9477/metrics; done'";
    let scrapes = Background::start(&scene, &[scrapes]);

    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/a");
    assert_handover(&a, &b);
    assert_eq!(scene.guest("pgrep -cx pest"), "5");
    drop((pests, scrapes));
    assert_eq!(scene.connection(), before);
}

#[test]
fn a_stopped_supervisor_is_dropped_by_the_runtime_and_catches_up_when_it_goes_on() {
    let scene = Scene::new();
    let (a, before, supervisor) = (holdover(&scene), scene.connection(), scene.supervisor_pid());
    scene.guest(&format!("kill -STOP {supervisor}"));
    a.finish();
    until_true("it has ended", || a.pid().is_none());
    let [ungated] = scene.run([Spec::new("ungated").cpus(4)]);
    scene.guest(&format!("kill -CONT {supervisor}"));

    until_true(
        "only the newcomer is held",
        || matches!(&scene.holds()[..], [hold] if hold["pod"]["name"] == "ungated" && hold["cpus"] == "4-7"),
    );
    scene.await_gate();
    assert_ne!(scene.connection(), before);
    ungated.force_delete();
    let b = Spec::new("b").cpus(4).create(&scene);
    b.assert_waits("default/ungated");
    assert_handover(&ungated, &b);
    assert_eq!(scene.supervisor_pid(), supervisor);
}
