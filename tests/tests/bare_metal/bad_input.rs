//! One line with the cause and the remedy, the right exit status, and nothing left held.

use holdover_tests::{Node, Outcome, Plan};

#[test]
fn a_bad_request_is_refused() {
    let node = Node::start();
    let taken = node.running("taken", "", "");
    for (args, text) in [
        ("run --cpuset 3-1 -- true", "runs backwards; write 1-3"),
        ("run --cpuset one -- true", "write a list such as"),
        ("run --cpuset= -- true", "the CPU list is empty"),
        ("run --cpuset 8000 -- true", "offline or does not exist; choose from"),
        ("run --cpuset 0 -- true", "left to the system"),
        ("run --cpus 0 -- true", "a whole number from 1"),
        ("run --cpus -1 -- true", "a whole number from 1"),
        ("run --cpus 4000 -- true", "can never fit"),
        ("run --cpus 1 --cpuset 1 -- true", "cannot be used with"),
        ("run --device /dev/absent -- true", "No such file or directory; check the path"),
        ("run --device /etc/passwd -- true", "is not a device; give"),
        ("run --device /etc -- true", "use --volume"),
        ("run --device /dev/null -- true", "cannot be held"),
        ("run --device tpu:1 -- true", "no device class tpu"),
        ("run --device 0000:ff:1f.7 -- true", "no device or class 0000:ff:1f.7"),
        ("run --device tpu:0 -- true", "a count of 1 or more"),
        ("run --volume /absent -- true", "No such file or directory"),
        ("run --volume /etc/passwd -- true", "is not a directory"),
        ("run --name taken -- true", "is taken by another of your jobs"),
        ("run --name= -- true", "a name must have"),
        ("run --grace soon -- true", "is not a duration"),
        ("run --cpu 1 -- true", "--cpus"),
        ("run", "<COMMAND>"),
        ("delete absent", "you have no job absent"),
        ("why absent", "there is no job"),
        ("statsu", "status"),
    ] {
        node.holdover(args).assert_fails(125, text);
    }
    node.bash("$H run --cpuset $(seq -s, 0 2 8190) -- true")
        .assert_fails(125, "choose from the pool");
    node.bash("$H run -- $H run -- true").assert_fails(125, "already inside job");
    assert_eq!(node.holds().len(), 1);
    taken.finish();
    node.assert_nothing_left();
}

#[test]
fn no_agent_is_123() {
    let node = Node::prepare(Plan::default());
    for args in ["run -- true", "status", "why a", "delete a", "events"] {
        node.holdover(args).assert_fails(123, "no agent is listening");
    }
}

#[test]
fn someone_who_is_not_root_is_told_so() {
    let node = Node::start();
    let nobody = |args| Outcome::of(&mut node.command_as(65534, 65534, args));
    nobody("doctor").assert_fails(125, "must be root");
    nobody("agent").assert_fails(125, "must be root");
    nobody("run -- true").assert_fails(123, "join the group");
}

#[test]
fn a_second_agent_may_share_nothing_with_the_first() {
    let (node, other) = (Node::start(), Node::prepare(Plan::default()));
    let job = node.running("job", "--cpus 1", "");
    for (socket, state, root, text) in [
        (&other, &node, &other, "running on the state"),
        (&node, &other, &other, "is listening on"),
        (&other, &other, &node, "running on the cgroup"),
    ] {
        let (socket, state, root) =
            (socket.path("socket"), state.path("state"), root.cgroup_root());
        other
            .holdover(&format!("agent --socket {socket} --state-dir {state} --cgroup-root {root}"))
            .assert_fails(125, text);
    }
    assert!(other.cgroups().is_empty());
    assert_eq!(node.await_phase("job", "running")["id"], job.started().id);
}

#[test]
fn a_bad_agent_setting_is_refused() {
    let node = Node::prepare(Plan::default());
    let (config, file) = (node.path("config.toml"), node.path("file"));
    std::fs::write(&config, "grace = 5\n\ncpu_pol = \"1\"\n").unwrap();
    std::fs::write(&file, "precious").unwrap();
    let agent =
        |args: &str| node.holdover(&format!("agent --state-dir {} {args}", node.path("state")));
    let root = format!("--cgroup-root {}", node.cgroup_root());
    agent(&format!("{root} --config {config}"))
        .assert_fails(125, "config.toml:3: unknown key `cpu_pol`");
    agent(&format!("{root} --config {config}.absent")).assert_fails(125, "No such file");
    std::fs::write(&config, "devices.gpu.reset.command = [\"true\"]").unwrap();
    std::os::unix::fs::chown(&config, Some(65534), None).unwrap();
    agent(&format!("{root} --config {config}")).assert_fails(125, "others can change it");
    agent(&format!("{root} --cpu-pool 8000")).assert_fails(125, "does not exist");
    agent(&format!("{root} --socket {file}")).assert_fails(125, "is not a socket");
    agent(&format!("--cgroup-root {}/..", node.cgroup_root()))
        .assert_fails(125, "cannot name a cgroup");
    assert_eq!(std::fs::read_to_string(file).unwrap(), "precious");
    assert!(node.cgroups().is_empty());
}

#[test]
fn a_config_is_checked_without_an_agent() {
    let node = Node::prepare(holdover_tests::Plan::default());
    let check = |text: &str| {
        std::fs::write(node.path("tried.toml"), text).unwrap();
        node.holdover(&format!("config check {}", node.path("tried.toml")))
    };
    check("grace = '1m'\nmax_runtime = 0")
        .assert_fails(125, "tried.toml:2: \"0\" cannot be a run time");
    check("cpu_pool = '8000'").assert_fails(125, "does not exist");
    assert!(
        check("devices.fpga.paths = ['/dev/nonesuch*']")
            .ok()
            .starts_with("warning: the class fpga matches no device")
    );
    assert_eq!((check("grace = '1m'").ok().lines().count(), node.cgroups().len()), (1, 0));
}
