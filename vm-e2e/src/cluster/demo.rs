//! Force deletes in a stock cluster of two nodes: without the agent, then with it.

use anyhow::{Result, ensure};
use holdover_tests::{until, until_true};

use super::{Cluster, Spec, overlap};

const GRACE: u32 = 45;

pub fn play(node: &Cluster) -> Result<()> {
    let other = node.second();
    other.power_on();
    println!("\n== Without holdover");
    let without = [database(node, &other, "old", false), job(node, &other, "old", false)];

    println!("\n== With holdover\n$ helm install holdover deploy/chart");
    node.install(&[]);
    let with = [database(node, &other, "new", true), job(node, &other, "new", true)];
    show(node, "holdover report");
    ensure!(
        without.iter().all(|both| *both > 0.0) && with == [0.0; 2],
        "that is not how the story goes"
    );
    Ok(())
}

fn show(cluster: &Cluster, args: &str) {
    println!("$ kubectl {args}\n{}", cluster.kubectl(args));
}

fn slow_to_stop(spec: Spec) -> Spec {
    spec.with("terminationGracePeriodSeconds", GRACE.into())
}

/// A StatefulSet's pod comes back on the other node. Returns for how many seconds both wrote.
fn database(node: &Cluster, other: &Cluster, round: &str, is_guarded: bool) -> f64 {
    let name = format!("{round}-db");
    let export = node.export(&name, "ReadWriteOncePod");
    let (spec, pod) = (slow_to_stop(export.writer(&name).preferring(node)), format!("{name}-0"));
    node.create(&spec.controller("StatefulSet"));
    export.await_write(node);
    println!(
        "\n{pod} on node writes to a ReadWriteOncePod claim on NFS, and takes {GRACE} s to stop."
    );
    show(node, "cordon node");
    println!("$ kubectl delete pod {pod}\n$ kubectl delete pod {pod} --force");
    let [old, new] = [node, other].map(|on| spec.clone().named(&pod).handle(on));
    old.force_delete();
    if is_guarded {
        new.assert_waits("on node is deleted");
        show(node, &format!("holdover why {pod}"));
    }
    until_true("the old pod ends", || old.pid().is_none());
    let both = export.two_writers(node, other).as_secs_f64();
    println!(
        "Its successor runs on node2. By the file server's clock, both wrote for {both:.1} s."
    );
    node.kubectl(&format!("delete statefulset/{name} --cascade=orphan"));
    new.forget();
    node.kubectl("uncordon node");
    both
}

/// A Job wants the CPUs of a pod that was force-deleted. Returns for how many seconds both ran on them.
fn job(node: &Cluster, other: &Cluster, round: &str, is_guarded: bool) -> f64 {
    let old = slow_to_stop(Spec::new(&format!("{round}-solver")).cpus(4).on(node)).create(node);
    println!(
        "\n{} on node has CPUs {} to itself, and takes {GRACE} s to stop.",
        old.name,
        old.started().cpus
    );
    println!("$ kubectl delete pod {0}\n$ kubectl delete pod {0} --force", old.name);
    old.force_delete();
    until_true("the agent has tainted the node", || {
        !is_guarded || node.get("node/node").to_string().contains("holdover/draining")
    });
    let spec = Spec::new(&format!("{round}-job")).cpus(4).preferring(node);
    println!("$ kubectl create -f job.yaml    # four CPUs, and on node if it can be");
    node.create(&spec.controller("Job"));
    let runs_on = until("the Job runs", || {
        [node, other].into_iter().find(|on| spec.handle(on).start().is_some())
    });
    let new = spec.handle(runs_on);
    if is_guarded {
        show(node, "holdover status");
    }
    let both = if runs_on.node() == node.node() { overlap(&old, &new).as_secs_f64() } else { 0.0 };
    println!(
        "The Job got CPUs {} of {}. By their own clocks, the two shared CPUs for {both:.1} s.",
        new.started().cpus,
        runs_on.node()
    );
    new.finish();
    both
}
