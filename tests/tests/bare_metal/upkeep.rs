//! The agent reloads its config, and makes again what is removed under it.

use std::fs;

use holdover_tests::{GROUP, LoopDevice, Node, Signal, send, until_true};

#[track_caller]
fn reload(node: &Node, config: &str, logged: &str) {
    let before = node.log().matches(logged).count();
    fs::write(node.path("config.toml"), config).unwrap();
    send(node.agent_pid(), Signal::SIGHUP);
    until_true(&format!("it logs {logged:?}"), || node.log().matches(logged).count() > before);
}

#[test]
fn a_hangup_reloads_the_config_and_a_bad_one_changes_nothing() {
    let (disk, node) = (LoopDevice::attach(), Node::with_config("require.links = ['nonesuch']"));
    let mut waiter = node.submit("waiter", "", "brief");
    waiter.assert_waits("nonesuch");
    let config =
        format!("group = {GROUP}\nmemory_pool = '64MiB'\ndevices.disk.paths = ['{disk}']\n");
    reload(&node, &config, "is reloaded");
    assert!(waiter.returned().success());
    node.user(61001).holdover("run --memory 65MiB -- true").assert_fails(125, "can never fit");

    reload(&node, "\ngraze = 1", "config.toml:2: unknown key `graze`");
    until_true("status says so", || {
        node.status()["caveats"].to_string().contains("the old config stays")
    });
    node.holdover("run --device disk -- true").ok();
    reload(&node, &format!("ebpf = false\n{config}"), "it takes a restart to change ebpf");
    until_true("that is over", || {
        !node.status()["caveats"].to_string().contains("the old config stays")
    });
}

#[test]
fn a_socket_and_a_state_directory_that_are_removed_come_back() {
    let node = Node::start();
    let mut job = node.running("job", "--cpus 1", "");
    for _ in 0..2 {
        fs::remove_file(node.path("socket")).unwrap();
        fs::rename(node.path("state"), node.path("old"))
            .and_then(|()| fs::remove_dir_all(node.path("old")))
            .unwrap();
        until_true("both are back", || {
            let journal = fs::read_to_string(node.path("state/holds.jsonl"));
            journal.is_ok_and(|text| text.contains(&job.started().id))
                && node.holdover("status").status.success()
        });
    }
    job.finish();
    assert!(job.returned().success());
    assert!(node.holdover("events --all").ok().contains("released"));
}
