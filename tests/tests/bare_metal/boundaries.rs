//! What the agent's being root must not give to those who use it. The users are real and unprivileged.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use holdover_tests::{
    GROUP, LoopDevice, Node, Outcome, Signal, beside, bpf, holdover, sh, until_true,
};

const ONE: u32 = 61001;
const TWO: u32 = 61002;

fn node(config: &str) -> Node {
    Node::with_config(format!("group = {GROUP}\n{config}"))
}

#[test]
fn only_root_and_the_group_can_connect_and_only_root_can_read_the_state() {
    let node = node("");
    let job = node.running("job", "--cpus 1", "");
    let with_groups = |groups: &str, script: &str| {
        let copy = node.reachable(holdover());
        node.bash(&format!(
            "H={} setpriv --reuid {ONE} --regid {ONE} {groups} sh -c '{script}'",
            copy.display()
        ))
    };
    for command in ["status", "events", "why job", "delete job", "run -- true"] {
        with_groups("--clear-groups", &format!("$H {command}")).assert_fails(123, "join the group");
    }
    let member = format!("--groups {GROUP}");
    sh(&format!("install -d -m 750 -g {GROUP} {}", node.path("theirs")));
    with_groups(&member, &format!("$H run --volume {}/. -- true", node.path("theirs"))).ok();
    for script in ["cat state/holds.jsonl", "touch state/new", "rm -f socket"] {
        assert!(with_groups(&member, script).stderr.contains("Permission denied"), "{script}");
    }
    assert_eq!(job.signals(), [""; 0]);
}

#[test]
fn a_user_can_neither_end_nor_enter_anothers_job_nor_leave_their_own() {
    let node = node("");
    let (one, two) = (node.user(ONE), node.user(TWO));
    let job = one.submit("job", "--cpus 1", "");
    let id = job.started().id;
    for flags in ["", "--force", "--grace 1"] {
        two.holdover(&format!("delete {id} {flags}")).assert_fails(125, "another user's");
    }
    two.holdover("delete job").assert_fails(125, "you have no job");
    for user in [one, two] {
        assert!(user.call(&format!("call Enter {id} 1")).starts_with("7 only the child"));
    }
    // A job that nobody has entered yet, tried by a grandchild, another user, and a process of another job.
    let (pest, socket) = (node.reachable(&beside("pest")), node.path("socket"));
    let enter = format!("{} {socket} call Enter $1 1", pest.display());
    for (script, refusal) in [
        (format!("{enter}; true"), "7 only the child"),
        (
            format!("exec setpriv --reuid {TWO} --regid {GROUP} --clear-groups {enter}"),
            "7 only the child",
        ),
        (
            format!("echo $$ >{}/cgroup.procs; exec {enter}", node.job_cgroup(&job)),
            "3 this is already inside",
        ),
    ] {
        let said = Outcome::of(Command::new(&pest).args([&socket, "launch", &script])).ok();
        assert!(said.starts_with(refusal), "{script}: {said}");
    }
    for root in node.cgroups() {
        let join = format!("echo $$ >{}/hold-{id}/cgroup.procs", root.display());
        let joined = Outcome::of(one.command("run -- sh -c").arg(join));
        assert!(joined.stderr.contains("Permission denied"), "{joined:?}");
    }
    assert_eq!(node.await_phase("job", "running")["pid"], job.started().pid);
    assert_eq!(job.signals(), [""; 0]);
}

#[test]
fn a_connection_does_not_vouch_for_a_process_that_is_another_users() {
    let node = node("");
    let said = node.user(0).call(&format!("turncoat {ONE}"));
    assert!(said.starts_with("7 the process that connected is another user's"), "{said}");
}

#[test]
fn a_job_has_no_more_memory_than_its_caller_may() {
    let node = node("");
    let cage = node.spare_cgroup(Some("memory"));
    for (file, value) in [
        ("memory.max", "64M"),
        ("memory.swap.max", "0"),
        ("memory.limit_in_bytes", "64M"),
        ("memory.memsw.limit_in_bytes", "64M"),
    ] {
        Some(Path::new(&cage).join(file))
            .filter(|path| path.exists())
            .inspect(|path| fs::write(path, value).unwrap());
    }
    // The limit is on a cgroup above the caller's.
    let inner = format!("{cage}/session");
    fs::create_dir(&inner).unwrap();
    let user = node.user(ONE);
    for flags in ["", "--memory 512MiB"] {
        assert!(user.submit_from(&inner, "fits", flags, "memory=16 brief").returned().success());
        let over = user.submit_from(&inner, "over", flags, "memory=128 brief").returned();
        assert_eq!(over.signal(), Some(Signal::SIGKILL as i32), "{flags}");
    }
    node.assert_nothing_left();
}

/// Whether a job that is launched from `cgroup` can open `/dev/zero`, which its caller cannot.
fn job_opens_zero(node: &Node, cgroup: &str) -> bool {
    let script = "! head -c1 /dev/zero && $H run -- sh -c 'head -c1 /dev/urandom /dev/zero'";
    let ran = Outcome::of(&mut node.user(ONE).shell_in(cgroup, &format!("{script} >/dev/null")));
    assert!(ran.complaints().iter().all(|line| line.contains("/dev/zero")), "{ran:?}");
    assert!(ran.stderr.contains("Operation not permitted"), "{ran:?}");
    ran.status.success()
}

#[test]
fn a_job_keeps_its_callers_device_rules_unless_the_operator_says_otherwise() {
    for keeps in [true, false] {
        let node = node(&format!("keep_device_rules = {keeps}"));
        let cage = node.spare_cgroup(None);
        bpf::deny_minor(&cage, 5);
        assert_eq!(job_opens_zero(&node, &cage), !keeps);
        // On a hybrid host, the same for a list of what is allowed.
        if node.status()["enforcement"]["devices"] == "cgroup_v1" {
            let cage = node.spare_cgroup(Some("devices"));
            sh(&format!(
                "cd {cage}; echo a >devices.deny; for n in 3 9; do echo c 1:$n rw >devices.allow; done"
            ));
            assert_eq!(job_opens_zero(&node, &cage), !keeps);
        }
    }
}

#[test]
fn a_class_gives_nobody_a_device_that_they_could_not_open() {
    let disk = LoopDevice::attach();
    let node =
        node("devices.disk = { paths = ['{dir}/disk'], reset.command = ['touch', '{dir}/wiped'] }");
    let own = disk.node_at(&node.path("disk"), ONE);
    until_true("it is a member", || node.status()["classes"].to_string().contains(&own));
    let outsider = node.user(TWO);
    for device in ["disk", "disk:1", &own] {
        outsider
            .holdover(&format!("run --device {device} -- true"))
            .assert_fails(125, "you may not open");
    }
    sh(&format!("chmod o+r {own}"));
    for device in ["disk", &own] {
        outsider
            .holdover(&format!("run --device {device} -- true"))
            .assert_fails(125, "for writing");
    }
    assert!(!fs::exists(node.path("wiped")).unwrap());
    node.user(ONE).holdover("run --device disk -- true").ok();
    assert!(fs::exists(node.path("wiped")).unwrap());
}

#[test]
fn nobody_learns_of_a_path_that_they_could_not_reach() {
    let (disk, node) = (LoopDevice::attach(), node(""));
    let (one, two) = (node.user(ONE), node.user(TWO));
    let (secret, public) = (format!("{}/secret", one.home()), node.path(""));
    sh(&format!("mkdir {secret}; touch {secret}/secret-file"));
    let device = disk.node_at(&format!("{secret}-device"), ONE);
    let job = one.submit("job", &format!("--volume {secret} --device {device}"), "");
    let id = job.started().id;
    one.holdover(&format!("run --device {device} --device {device} -- true"))
        .assert_fails(125, "same device");
    let _reader = node.stranger("reader", &format!("open={secret}/secret-file"));
    let waiter = two.submit("waiter", &format!("--volume {public}"), "brief");
    waiter.assert_waits("is running on a hidden volume");

    let all_that = |run: &dyn Fn(&str) -> Outcome| {
        let looks = [
            "status",
            "events",
            "why job",
            "why waiter",
            "why 0",
            &format!("why {id}"),
            &format!("why {public}"),
            &format!("why {disk}"),
        ]
        .map(str::to_owned);
        let both = looks.iter().flat_map(|look| [run(look), run(&format!("{look} -o json"))]);
        both.map(Outcome::ok).collect::<String>()
    };
    let gave_up = two.holdover(&format!("run --no-wait --volume {public} -- true"));
    let shown = all_that(&|args| two.holdover(args)) + &gave_up.stderr + &waiter.stderr();
    assert!(!shown.contains("secret"), "{shown}");
    assert!(shown.contains("has a file of a hidden volume open"), "{shown}");

    let shown = all_that(&|args| one.holdover(args));
    assert!(shown.contains(&device) && !shown.contains("secret-file"), "{shown}");
    assert!(all_that(&|args| node.holdover(args)).contains("secret-file"));
    job.finish();
    node.assert_nothing_left();
    assert!(!two.holdover("events").ok().contains("secret"));
}

#[test]
fn a_users_text_stays_text_in_every_output_and_never_becomes_a_path() {
    const ODD: &str = "\u{1b}[2J\u{9b}\u{202e}\"'$(touch pwned)\nERROR forged";
    let disk = LoopDevice::attach();
    let node = node(&format!("devices.disk = {{ paths = ['{disk}'], foreign = 'warn' }}"));
    let user = node.user(ONE);
    let (volume, device) = (node.directory(ODD), node.path(&format!("device{ODD}")));
    disk.node_at(&device, ONE);
    let _opener = node.stranger("opener", &format!("open={disk}"));
    let name = "../../$(touch pwned)\"'\u{202e}";
    let mut run = user.command("run --name");
    run.args([name, "--volume", &volume, "--device", &device, "--", "sh", "-c"]);
    run.env("H", node.reachable(holdover()));
    let inside = Outcome::of(run.arg("$H status; $H why $HOLDOVER_ID; $H status -o json")).ok();

    let json: serde_json::Value = serde_json::from_str(inside.lines().last().unwrap()).unwrap();
    assert_eq!(
        (&json["holds"][0]["name"], &json["holds"][0]["volumes"][0]),
        (&name.into(), &volume.into())
    );
    let refused = Outcome::of(user.command("delete").arg(ODD)).stderr;
    until_true("the log has it", || node.log().contains("released"));
    assert!(node.log().contains("its class allows that"));
    for shown in [
        inside,
        refused,
        node.holdover("events").ok(),
        node.holdover("events -o json").ok(),
        node.log(),
    ] {
        assert!(shown.contains("forged") && !shown.contains("\nERROR forged"), "{shown}");
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
    assert_eq!(sh(&format!("find {} -name pwned", node.path(""))), "");
    Outcome::of(user.command("run --name").args(["a\nb", "--", "true"]))
        .assert_fails(125, "no control character");
    node.assert_nothing_left();
}
