//! A pod's start beside that with no agent, and a handover beside the kubelet's own retry.

use std::time::UNIX_EPOCH;

use anyhow::Result;
use holdover_tests::until_true;

use super::{Cluster, Spec};

const ROUNDS: usize = 5;

pub fn run(cluster: &Cluster) -> Result<()> {
    handover(cluster)?;
    start(cluster)?;
    across_nodes(cluster)
}

/// Beside the handover of the same claim on one node.
fn across_nodes(first: &Cluster) -> Result<()> {
    let second = first.second();
    second.power_on();
    first.install(&[]);
    println!(
        "Seconds from a writer's exit until its successor's container is created: least, median, most"
    );
    let mut medians = Vec::new();
    for (title, to) in [("same", first), ("other", &second)] {
        let (export, mut times) = (first.export(title, "ReadWriteOnce"), Vec::new());
        for round in 0..ROUNDS {
            let holder = export.writer(&format!("{title}-holder-{round}")).on(first).create(first);
            holder.started();
            holder.force_delete();
            let next = export.writer(&format!("{title}-next-{round}")).on(to).create(to);
            next.assert_waits(&holder.name);
            let pid = holder.pid().unwrap();
            first.guest(&format!("sleep {}", 1 + 2 * round));
            let exit: f64 =
                first.guest(&format!("kill -USR1 {pid}; echo $EPOCHREALTIME; sleep 3")).parse()?;
            next.started();
            times.push(
                creation_date(to, &next.name)? - clock_offset(to)? - (exit - clock_offset(first)?),
            );
            next.finish();
        }
        let times = spread(times);
        println!("on the {title:5} node {times:5.2?}");
        medians.push(times[1]);
    }
    println!("Across nodes takes {:.2} x.", medians[1] / medians[0]);
    Ok(())
}

/// How far a guest's clock is ahead of ours, in seconds, by the quickest of several answers.
fn clock_offset(node: &Cluster) -> Result<f64> {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let mut best = (f64::MAX, 0.0);
    for _ in 0..10 {
        let (before, theirs, after) =
            (now(), node.guest("echo $EPOCHREALTIME").parse::<f64>()?, now());
        if after - before < best.0 {
            best = (after - before, theirs - after);
        }
    }
    Ok(best.1)
}

/// The agent is installed and removed in turns, so that both meet the same machine.
fn start(cluster: &Cluster) -> Result<()> {
    let (mut times, export) = ([Vec::new(), Vec::new()], cluster.export("start", "ReadWriteOnce"));
    for turn in 0..4 {
        if turn % 2 == 0 {
            cluster.install(&[])
        } else {
            cluster.uninstall()
        }
        for round in 0..ROUNDS {
            let began: f64 = cluster.guest("sleep 2; cut -d' ' -f1 /proc/uptime").parse()?;
            let pod = export.writer(&format!("start-{turn}-{round}")).cpus(1).create(cluster);
            cluster
                .guest(&format!("until [ -s /run/traces/{}.start ]; do sleep 1; done", pod.name));
            times[turn % 2].push(pod.started().first as f64 / 1e9 - began);
            pod.finish();
            // Until then it has the claim, and the next could wait for it.
            until_true("it has ended", || pod.object()["status"]["phase"] == "Succeeded");
        }
    }
    let [with, without] = times.map(spread);
    println!(
        "Seconds from creating a pod with a Lease to its first instruction, with no conflict: least, median, most"
    );
    println!("with the agent {with:5.2?}, without {without:5.2?}: {:.2} x", with[1] / without[1]);
    Ok(())
}

fn handover(cluster: &Cluster) -> Result<()> {
    println!(
        "Seconds after the holder's last instruction, in {ROUNDS} rounds: least, median, most"
    );
    let mut medians = Vec::new();
    for (title, annotate) in [("with the annotation", true), ("the kubelet's own retry", false)] {
        cluster.install(&[&format!("retryAnnotation={annotate}")]);
        let spec = |round| Spec::new(&format!("{annotate}-{round}")).cpus(4);
        let mut holder = spec(0).create(cluster);
        holder.started();
        let (mut created, mut started) = (Vec::new(), Vec::new());
        for round in 1..=ROUNDS {
            let next = spec(round).create(cluster);
            holder.force_delete();
            next.assert_waits(&holder.name);
            // The refusal sets off work in the kubelet, and a poll of ours would take a CPU from it.
            let trace = format!("/run/traces/{}.start", next.name);
            let pid = holder.pid().unwrap();
            // The exits are spread over the kubelet's period.
            let delay = 1 + 2 * round;
            cluster.guest(&format!(
                "sleep {delay}; kill -USR1 {pid}; sleep 3; until [ -s {trace} ]; do sleep 1; done"
            ));
            let last = holder.last() as f64 / 1e9;
            created.push(creation(cluster, &next.name)? - last);
            started.push(next.started().first as f64 / 1e9 - last);
            holder = next;
        }
        holder.finish();
        let (created, started) = (spread(created), spread(started));
        println!("{title:24} container created {created:5.2?}, first instruction {started:5.2?}");
        medians.push(created[1]);
    }
    println!("The annotation is {:.0} x faster.", medians[1] / medians[0]);
    println!("{}", cluster.guest("ps -C holdover -o rss,args"));
    Ok(())
}

/// When containerd stored a pod's container, in seconds on the guest's monotonic clock.
fn creation(cluster: &Cluster, pod: &str) -> Result<f64> {
    let clocks = cluster.guest(r#"read -r up _ </proc/uptime; echo "$EPOCHREALTIME $up""#);
    let clocks: Vec<f64> = clocks.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    Ok(creation_date(cluster, pod)? - clocks[0] + clocks[1])
}

/// The same on its wall clock.
fn creation_date(cluster: &Cluster, pod: &str) -> Result<f64> {
    let script = format!(
        r#"id=$(ctr -n k8s.io containers list -q 'labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"==container')
        date +%s.%N -d "$(ctr -n k8s.io containers info "$id" | grep -m1 CreatedAt | cut -d'"' -f4)""#
    );
    Ok(cluster.guest(&script).parse()?)
}

fn spread(mut seconds: Vec<f64>) -> [f64; 3] {
    seconds.sort_by(f64::total_cmp);
    [0, seconds.len() / 2, seconds.len() - 1].map(|index| seconds[index])
}
