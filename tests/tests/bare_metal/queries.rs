//! `status`, `why` and `events`.

use holdover_tests::{Job, LoopDevice, Node, Outcome, Signal, metrics_in, metrics_served};
use serde_json::{Value, json};

#[test]
fn status_and_why_show_a_holdover() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let data = node.directory("data");
    let mut a = node.running(
        "train",
        &format!("--cpus 1 --device {disk} --volume {data} --grace 10m"),
        "stubborn",
    );
    node.holdover("delete train --force").ok();
    a.await_signal(Signal::SIGTERM);
    let b = node.submit("next", "--cpus 1", "");
    b.assert_waits("is draining");

    let (holds, start) = (node.holds(), a.started());
    let fields =
        ["id", "name", "phase", "cpus", "devices", "volumes"].map(|field| holds[0][field].clone());
    assert_eq!(
        json!(fields),
        json!([start.id, "train", "draining", node.cpu.to_string(), [disk.to_string()], [data]])
    );
    let blocker = &holds[0]["blockers"][0];
    assert_eq!((&blocker["pid"], &blocker["comm"]), (&json!(start.pid), &json!("workload")));
    assert!(["R", "S", "D"].contains(&blocker["state"].as_str().unwrap()));
    assert_eq!(
        (&holds[1]["phase"], &holds[1]["obstacles"][0]["holder"]),
        (&json!("waiting"), &json!(start.id))
    );

    for subject in [
        "train",
        "next",
        &start.id,
        &node.cpu.to_string(),
        &disk.to_string(),
        &node.directory("data/sub"),
    ] {
        let why = node.holdover(&format!("why {subject}")).ok();
        assert!(
            why.contains("it was force-deleted") && why.contains(&format!("pid {}", start.pid)),
            "{subject}: {why}"
        );
    }
    a.finish();
    a.returned();
    assert!(node.holdover("why train").ok().contains("was released"));
    assert_eq!(node.holdover(&format!("why {data}")).ok(), format!("no job holds {data}\n"));
}

#[test]
fn events_can_be_followed() {
    let node = Node::start();
    node.holdover("run --name before -- true").ok();
    let script = "$H events -f -o json | { head -1; $H run --name after -- true; sed '/released.*after/q'; pkill -P $$ holdover; }";
    let kinds = |line: &str| {
        serde_json::from_str::<Value>(line)
            .ok()
            .filter(|event| event["name"] == "after")
            .map(|event| event["kind"].clone())
    };
    let followed: Vec<_> = node.bash(script).stdout.lines().filter_map(kinds).collect();
    assert_eq!(followed, ["submitted", "reserved", "running", "draining", "released"]);
}

#[test]
fn odd_names_and_paths_stay_text() {
    let node = Node::start();
    let volume = node.directory("a\x1b[2J\nb");
    let mut run = node.command("run --name ../$(id)\"\u{202e} --volume");
    let inside = Outcome::of(run.arg(&volume).arg(holdover_tests::holdover()).arg("status")).ok();
    for shown in [inside, node.holdover("events").ok(), node.log()] {
        assert!(shown.contains("a\\u{1b}[2J\\nb") && shown.contains("../$(id)\""), "{shown}");
        assert!(!shown.contains(['\x1b', '\u{202e}']), "{shown}");
    }
}

#[test]
fn why_names_those_outside_a_job_who_reach_its_volume_or_device() {
    let (disk, node) = (LoopDevice::attach(), Node::start());
    let (data, elsewhere) = (node.directory("data"), node.directory("elsewhere"));
    std::fs::write(node.path("data/log"), "").unwrap();
    let a = node.running(
        "a",
        &format!("--volume {data} --device {disk}"),
        &format!("open={data}/log open={disk}"),
    );
    let reader = node.stranger("reader", &format!("open={data}/log open={disk}"));
    let mut bind = node.shell(&format!(
        "exec unshare -m sh -c 'mount --bind {data} {elsewhere}; exec \"$@\"' sh \"$@\""
    ));
    bind.arg("bash");
    let mounter = Job::spawn(bind, node.trace("mounter"), "");

    let [own, reader, mounter] =
        [&a, &reader, &mounter].map(|job| format!("pid {} (workload) has", job.started().pid));
    let why = node.holdover("why a").ok();
    for line in [
        format!("{reader} {data}/log open"),
        format!("{reader} {disk} open"),
        format!("{mounter} {data} mounted at {elsewhere}"),
    ] {
        assert!(why.contains(&line), "no {line:?} in {why}");
    }
    assert!(!why.contains(&own), "{why}");
}

#[test]
fn doctor_agrees_with_the_agent_and_says_how_to_mend_the_rest() {
    let node = Node::start();
    let check = |report: Outcome, name: &str| {
        let report: Value = serde_json::from_str(&report.ok()).unwrap();
        report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == name)
            .unwrap()
            .clone()
    };
    for (name, lack) in [("tasks", "no eBPF"), ("files", "no file probes")] {
        let works = check(node.holdover("doctor -o json"), name)["verdict"] == "ok";
        assert_eq!(works, !node.status()["caveats"].to_string().contains(lack), "{name}");
    }
    let refused =
        check(node.bash("setpriv --bounding-set -bpf,-sys_admin $H doctor -o json"), "tasks");
    assert!(
        refused["verdict"] == "weak" && refused["remedy"].as_str().unwrap().contains("CAP_BPF"),
        "{refused}"
    );
    assert_eq!(check(node.holdover("doctor -o json --socket absent"), "agent")["verdict"], "weak");

    let hopeless = node.bash("unshare -m sh -c 'umount -R /sys/fs/cgroup; $H doctor'");
    assert!(
        hopeless.stdout.contains("FAIL  cpus") && hopeless.stdout.contains("mount -t cgroup2"),
        "{hopeless:?}"
    );
    hopeless.assert_fails(125, "cannot run on this node");
}

#[test]
fn metrics_and_health_are_served_past_idle_connections() {
    let node = Node::with(holdover_tests::Plan {
        config: r#"metrics_address = "127.0.0.1:9477""#.into(),
        wrapper: r#"exec unshare -n sh -ec 'ip link set lo up; exec "$@"' sh"#.into(),
        ..Default::default()
    });
    let get = |idle: u32, path: &str| {
        let script = format!(
            r#"for _ in $(seq {idle}); do exec {{fd}}<>/dev/tcp/127.0.0.1/9477; done
            exec 3<>/dev/tcp/127.0.0.1/9477; printf "GET {path} HTTP/1.0\r\n\r\n" >&3; cat <&3"#
        );
        holdover_tests::sh(&format!("nsenter -t {} -n bash -ec '{script}'", node.agent_pid()))
    };
    let _a = node.running("a", "--cpus 1", "");
    node.submit("b", "--cpus 1", "").assert_waits("is running on");
    let page = get(0, "/metrics");
    assert!(page.contains("holdover_holds{phase=\"running\"} 1\n"), "{page}");
    assert!(!page.contains("holdover_gate_connected"), "{page}");
    let everywhere = include_str!("../../../docs/metrics.md").split("## Only with").next().unwrap();
    assert_eq!(metrics_served(&page), metrics_in(everywhere));
    assert!(get(300, "/readyz").contains("200 OK"));
    assert!(get(0, "/other").contains("404"));
}
