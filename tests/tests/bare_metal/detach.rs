//! Submit and leave: `run --detach`, `logs` and `--after`.

use std::fs::{self, File};
use std::time::Duration;

use holdover_tests::{
    GROUP, LoopDevice, Node, Outcome, Signal, overlap, proc_status, sh, until_true,
};

const ONE: u32 = 61001;
const TWO: u32 = 61002;

fn node(config: &str) -> Node {
    Node::with_config(format!("group = {GROUP}\n{config}"))
}

#[test]
fn a_detached_job_and_a_waiter_outlive_their_login_and_the_agent() {
    let mut node = node("");
    let (login, user) = (node.spare_cgroup(None), node.user(ONE));
    let [a, b] = ["a", "b"].map(|name| {
        let mut job =
            user.submit_from(&login, name, &format!("--detach --name {name} --cpus 1"), "");
        assert!(job.returned().success());
        job
    });
    // As logind does with KillUserProcesses.
    fs::write(format!("{login}/cgroup.kill"), "1").unwrap();
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();

    a.assert_running();
    assert_eq!(node.await_phase("b", "waiting")["position"], 1);
    a.finish();
    assert_eq!(overlap(&a, &b), Duration::ZERO);
    b.finish();
    node.user(ONE).holdover("wait --check a b").ok();
    assert_eq!(a.signals(), [""; 0]);
    node.assert_nothing_left();
}

#[test]
fn logs_has_both_streams_and_follows_a_waiter_to_its_end() {
    let node = node("");
    let (user, holder) = (node.user(ONE), node.running("holder", "--cpus 1", ""));
    let id = user
        .detach_script("--name job --cpus 1", "echo out $HOLDOVER_ID; cat; echo err >&2; exit 3");
    assert_eq!(user.holdover("logs job").ok(), "");
    let mut follow = user.command("logs --follow job");
    let mut follow = follow.stdout(File::create(node.path("followed")).unwrap()).spawn().unwrap();
    holder.finish();
    until_true("logs returns", || follow.try_wait().unwrap().is_some());
    let expected = format!("out {id}\nerr\n");
    assert_eq!(fs::read_to_string(node.path("followed")).unwrap(), expected);
    assert_eq!(
        [&*id, "job"].map(|job| user.holdover(&format!("logs {job}")).ok()),
        [&*expected; 2]
    );
    node.holdover("logs holder").assert_fails(125, "was not detached");
}

#[test]
fn a_pipe_that_the_caller_had_is_closed_at_once_and_a_refusal_reaches_the_caller() {
    let node = node("");
    let printed =
        node.bash("$H run --detach --name job --cpus 1 -- sleep 1000 2>&1 7>&1 | cat").ok();
    assert_eq!(printed.trim(), node.await_phase("job", "running")["id"]);
    node.holdover("run --detach --name job -- true").assert_fails(125, "is taken");
    node.holdover("run --detach -- nonesuch").assert_fails(127, "cannot run");
    node.holdover("run --detach --no-wait --cpus 1 -- true").assert_fails(124, "is running on");
    node.holdover("run --detach --no-wait --name shared -- echo hello").ok();
    assert_eq!(node.holdover("logs -f shared").ok(), "hello\n");

    node.holdover("run --detach --wait 1ms --name late --cpus 1 -- true").ok();
    node.holdover("wait --check late").assert_fails(125, "did not start: it gave up waiting");
    node.holdover("delete job").ok();
    node.assert_nothing_left();
}

#[test]
fn the_caller_hears_of_a_job_that_needs_more_devices_than_there_are() {
    let disk = LoopDevice::attach();
    // A class with a pattern may yet gain members.
    let node = node(&format!("[devices.disk]\npaths = ['{disk}', '{{dir}}/later*']"));
    let said = |count| {
        node.bash(&format!("$H run --detach --device disk:{count} -- true 2>&1 >/dev/null"))
    };
    assert_eq!(said(1).ok(), "");
    assert!(said(2).ok().contains("has 1 device of class disk, and the job waits for 2"));
    node.holdover("delete --all").ok();
}

#[test]
fn nobody_reads_anothers_output_and_root_follows_no_users_link() {
    let node = node("");
    let (one, two) = (node.user(ONE), node.user(TWO));
    let id = one.detach_script("", "echo secret");
    assert_eq!(one.holdover(&format!("logs -f {id}")).ok(), "secret\n");
    two.holdover(&format!("logs {id}")).assert_fails(125, "theirs alone");
    let modes = sh(&format!("cd {}; stat -c '%a %u' holdover holdover/{id}.log", one.home()));
    assert_eq!(modes, format!("700 {ONE}\n600 {ONE}"));

    // As under `sudo -E`, with a link of the user's in place of the directory.
    let target = node.directory("target");
    sh(&format!("cd {}; ln -s {target} holdover; chown -h {TWO} holdover", two.home()));
    Outcome::of(node.command("run --detach -- true").env("XDG_STATE_HOME", two.home()))
        .assert_fails(125, "is not root's");
    sh(&format!("ln -s {} {}", two.home(), node.path("link")));
    Outcome::of(node.command("run --detach -- true").env("XDG_STATE_HOME", node.path("link")))
        .assert_fails(125, "is not root's");
    assert_eq!(fs::read_dir(target).unwrap().count(), 0);
}

#[test]
fn a_launchers_cgroup_is_no_way_to_start_another_job() {
    let node = node("");
    let user = node.user(ONE);
    let job = user.detach("job", "", "");
    let cgroup = node.job_cgroup(&job).replace("hold-", "launcher-");
    let launcher = proc_status(job.started().pid, "PPid").unwrap();
    assert_eq!(fs::read_to_string(format!("{cgroup}/cgroup.procs")).unwrap().trim(), launcher);
    Outcome::of(&mut user.shell_in(&cgroup, "$H run -- true")).assert_fails(125, "already inside");
}

#[test]
fn a_waiters_log_in_a_volume_does_not_keep_that_volume_from_it() {
    let node = node("");
    let user = node.user(ONE);
    let wants = format!("--volume {}", user.home());
    let a = user.detach("a", &wants, "");
    a.started();
    let [b, c] = ["b", "c"].map(|name| user.detach(name, &wants, "brief"));
    a.finish();
    assert_eq!(overlap(&a, &b) + overlap(&b, &c), Duration::ZERO);
}

#[test]
fn a_job_runs_after_another_only_if_that_succeeds() {
    let mut node = node("");
    let user = node.user(ONE);
    let [good, bad] = ["good", "bad"].map(|name| user.detach(name, "", ""));
    let next = user.detach("next", "--after good --cpus 1", "brief");
    let never = user.detach("never", "--after good --after bad", "brief");
    user.detach("nor", "--after never", "brief");
    let why = user.holdover("why next").ok();
    assert!(why.contains("it is to run after good (") && !why.contains("holdover delete"), "{why}");
    node.holdover("run --no-wait --cpus 1 -- true").ok();

    let _ = (good.started(), bad.started());
    node.stop_agent(Signal::SIGKILL);
    good.finish();
    node.start_agent();
    assert_eq!(overlap(&good, &next), Duration::ZERO);
    holdover_tests::send(bad.started().pid, Signal::SIGKILL);
    let user = node.user(ONE);
    user.holdover("wait --check nor")
        .assert_fails(125, "a job that it was to run after did not succeed");
    assert!(never.start().is_none());

    user.holdover("run --after good -- true").ok();
    user.holdover("run --after bad -- true").assert_fails(125, "has not succeeded");
    node.user(TWO).holdover("run --after good -- true").assert_fails(125, "you have no job good");
}

/// `DETACHED=` sets how many.
#[test]
fn detached_waiters_are_small_and_keep_their_order_through_a_restart() {
    let count: usize = std::env::var("DETACHED").map_or(30, |text| text.parse().unwrap());
    let mut node = node("");
    let holder = node.user(ONE).detach("holder", "--cpus 1", "slow");
    holder.started();
    let kibibytes = |pids: &str| -> usize {
        let sum = "awk '/^(Pss_Anon|VmPTE):/ {sum += $2} END {print sum}'";
        sh(&format!(
            "for pid in {pids}; do cat /proc/$pid/smaps_rollup /proc/$pid/status; done | {sum}"
        ))
        .parse()
        .unwrap()
    };
    let agent = node.agent_pid().to_string();
    let before = kibibytes(&agent);
    let user = node.user(ONE);
    let ids = Vec::from_iter(
        (0..count).map(|_| user.detach_script("--cpus 1", "echo $HOLDOVER_ID >>order")),
    );
    let root = node.job_cgroup(&holder).rsplit_once('/').unwrap().0.to_owned();
    let pids = format!(
        "$(find {root} -name cgroup.procs -exec cat {{}} + | grep -vx {})",
        holder.started().pid
    );
    until_true("each waits in its cgroup", || {
        sh(&format!("find {root} -path '*/hold-*/cgroup.procs' -exec cat {{}} + | wc -l"))
            == (count + 1).to_string()
    });
    let each = (kibibytes(&format!("{agent} {pids}")) - before) / count;
    println!(
        "each of {count} takes {each} KiB of private memory and page tables, with its part of the agent's"
    );
    match std::env::var_os("HOLDOVER_BIN") {
        Some(_) => assert!(each < 2048, "{each} KiB"),
        None => eprintln!(
            "NOT TESTED: a waiter's size, which in a debug build is larger; use SHIPPED=1"
        ),
    }

    let others = node.user(TWO).detach("others", "--cpus 1", "slow");
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    holder.finish();
    let user = node.user(ONE);
    others.started();
    assert!(!fs::exists(format!("{}/order", user.home())).unwrap(), "the other user goes first");
    others.finish();
    ids.chunks(50)
        .for_each(|some| _ = user.holdover(&format!("wait --check {}", some[some.len() - 1])).ok());
    assert_eq!(sh(&format!("cat {}/order", user.home())), ids.join("\n"));
    node.assert_nothing_left();
}
