//! The agent is killed and upgraded at random, while holdovers and their waiters come and go.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{ScopedJoinHandle, scope, sleep};
use std::time::Duration;

use holdover_tests::{now, until_true};
use holdover_vm_e2e::cluster::{Cluster, Spec, overlap};

use crate::scene::{AGENT, Scene, assert_unharmed};
use crate::supervisor::while_nudging;

fn pause(at_most: Duration) {
    // The clock's last digits are as good as any, and no seed could replay an emulated node.
    sleep(Duration::from_millis(now() % 1_000_003 % at_most.as_millis() as u64));
}

/// Each pod is force-deleted, and lives on beside its successor's tries. Returns the number of handovers.
fn hand_over(
    cluster: &Cluster,
    lane: &str,
    wants: impl Fn(Spec) -> Spec,
    goes_on: impl Fn() -> bool,
) -> usize {
    let create = |turn: usize| wants(Spec::new(&format!("{lane}-{turn}"))).create(cluster);
    let (mut holder, mut turns) = (create(0), 0);
    while_nudging(&holder, || holder.started());
    while goes_on() {
        turns += 1;
        holder.force_delete();
        let waiter = create(turns);
        while_nudging(&waiter, || {
            waiter.assert_waits("");
            pause(Duration::from_secs(20));
            holder.finish();
            assert_eq!(overlap(&holder, &waiter), Duration::ZERO, "{}", waiter.name);
        });
        assert_unharmed(&waiter);
        holder = waiter;
    }
    turns
}

/// `CLUSTER_CHURN` is the number of kills and of upgrades.
#[test]
fn kills_and_upgrades_at_random_give_no_overlap_and_fail_no_pod() {
    let asked = std::env::var("CLUSTER_CHURN").unwrap_or("20,1".to_owned());
    let [kills, upgrades] =
        [0, 1].map(|at| asked.split(',').nth(at).unwrap().parse::<u32>().unwrap());
    let scene = Scene::new();
    let (data, connection, cluster) =
        (scene.directory_claim("data"), scene.connection(), scene.changed());
    let killed = AtomicU32::new(0);
    let is_upgrading = std::sync::atomic::AtomicBool::new(true);
    let goes_on = || killed.load(Ordering::Relaxed) < kills || is_upgrading.load(Ordering::Relaxed);
    scope(|scope| {
        let on_cpus = |spec: Spec| spec.cpus(4).device("cdi");
        let on_volume = |spec: Spec| spec.mount("data", data.clone(), serde_json::json!({}));
        let lanes = [
            scope.spawn(move || hand_over(cluster, "cpus", on_cpus, goes_on)),
            scope.spawn(move || hand_over(cluster, "volume", on_volume, goes_on)),
        ];
        let has_failed = || lanes.iter().any(ScopedJoinHandle::is_finished);
        let mut upgraded = 0;
        while (killed.load(Ordering::Relaxed) < kills || upgraded < upgrades) && !has_failed() {
            pause(Duration::from_secs(8));
            let is_hit = cluster.try_guest(&format!("pkill -KILL -f '{AGENT}'")).is_ok();
            let so_far = killed.fetch_add(is_hit.into(), Ordering::Relaxed);
            if upgraded < upgrades
                && so_far * upgrades >= upgraded * kills
                && cluster.agent_pods().len() == 1
            {
                upgraded += 1;
                let label = upgraded.to_string();
                cluster.helm(&[&format!(r#"podLabels={{"upgrade":"{label}"}}"#)]);
                until_true("the new pod is there", || {
                    cluster.agent_pod()["metadata"]["labels"]["upgrade"] == label
                });
            }
        }
        cluster.await_rollout();
        let all = killed.fetch_max(kills, Ordering::Relaxed);
        is_upgrading.store(false, Ordering::Relaxed);
        let handovers: usize = lanes.into_iter().map(|lane| lane.join().unwrap()).sum();
        println!("{all} kills, {upgraded} upgrades and {handovers} handovers");
        assert!(handovers >= 2);
    });
    assert_eq!(scene.connection(), connection);
}
