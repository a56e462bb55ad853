//! A device's next owner does not see what the last one left.

use std::fmt::Display;
use std::fs;

use holdover_tests::{LoopDevice, Node, Signal, is_alive, sh, until, until_true};

const WIPE: &str =
    "dd if=/dev/zero of=$HOLDOVER_DEVICE bs=512 count=1 conv=fsync,nocreat 2>/dev/null";

/// The class `disk`, whose reset runs `script` and counts its runs.
fn with_reset(glob: &dyn Display, script: &str, more: &str) -> Node {
    let command =
        format!("[\"sh\", \"-c\", 'echo $0 >>{{dir}}/runs; cd {{dir}}; {script}', \"{{device}}\"]");
    Node::with_config(format!(
        "[devices.disk]\npaths = [\"{glob}\"]\nreset = {{ command = {command}{more} }}"
    ))
}

fn runs(node: &Node) -> usize {
    fs::read_to_string(node.path("runs")).unwrap_or_default().lines().count()
}

#[test]
fn the_next_owner_gets_a_device_only_after_a_reset_that_succeeds() {
    let disk = LoopDevice::attach();
    let node = with_reset(
        &disk,
        &format!("if [ -e broken ]; then echo the card sulks >&2; exit 3; fi; {WIPE}"),
        "",
    );
    let mut a = node.running("a", "--cpus 1 --device disk --grace 0", "stubborn");
    // Nothing says that it was clean at boot.
    assert_eq!(fs::read_to_string(node.path("runs")).unwrap(), format!("{disk}\n"));
    sh(&format!("echo secret >{disk}; touch {}", node.path("broken")));
    node.holdover("delete a --force").ok();

    let mut read = node.shell(&format!(
        "exec $H run --device {disk} -- sh -c 'head -c6 {disk} >seen; exec \"$@\"' sh \"$@\""
    ));
    read.arg("bash");
    let b = holdover_tests::Job::spawn(read, node.trace("b"), "");
    b.assert_waits(
        "is not reset: its reset command ended with exit status: 3, saying: the card sulks",
    );
    node.await_phase("a", "resetting");
    assert!(node.holdover("status").ok().contains(&format!("{disk} is out of service")));
    node.holdover("run --cpus 1 --no-wait -- true").ok();
    assert!(!a.has_returned(), "run returned before its device was reset");

    fs::remove_file(node.path("broken")).unwrap();
    b.started();
    assert_eq!(fs::read(node.path("seen")).unwrap(), [0; 6]);
}

#[test]
fn a_reset_that_overruns_is_killed_with_its_children_and_tried_again() {
    let disk = LoopDevice::attach();
    let hang = "[ -e child ] || { setsid sleep 600 <$HOLDOVER_DEVICE & echo $! >child; wait; }";
    let node = with_reset(&disk, hang, ", timeout = \"2s\"");
    let job = node.submit("job", "--device disk", "");
    let child =
        until("it hangs", || fs::read_to_string(node.path("child")).ok()?.trim().parse().ok());
    job.started();
    assert!(!is_alive(child));
    assert!(node.log().contains("timed out after 2.0s"));
}

#[test]
fn when_unclean_skips_the_reset_only_after_an_exit_with_zero() {
    let disk = LoopDevice::attach();
    let node = with_reset(&disk, "true", ", when = \"unclean\"");
    for (script, resets) in [
        ("true", 1),
        ("true", 1),
        ("exit 1", 2),
        ("kill -9 $$", 3),
        ("true", 3),
        ("sleep 600 &", 4),
    ] {
        node.bash(&format!("$H run --device disk -- sh -c '{script}'"));
        assert_eq!(runs(&node), resets, "after {script}");
    }
    // It exits with 0, but was told to.
    let deleted = node.running("deleted", "--device disk", "stubborn");
    node.holdover("delete deleted --force").ok();
    deleted.finish();
    node.assert_nothing_left();
    assert_eq!(runs(&node), 5);
}

#[test]
fn what_is_clean_and_what_is_dirty_outlasts_the_agent() {
    let disk = LoopDevice::attach();
    let mut node = with_reset(&disk, "true", "");
    node.holdover("run --device disk -- true").ok();
    assert_eq!(runs(&node), 2);
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    let a = node.running("a", "--device disk", "");
    assert_eq!(runs(&node), 2);

    node.stop_agent(Signal::SIGKILL);
    a.finish();
    node.start_agent();
    until_true("it is reset", || runs(&node) == 3);
    node.assert_nothing_left();
}

#[test]
fn each_member_within_a_disk_is_reset_and_none_while_a_job_has_the_disk() {
    let disk = LoopDevice::attach();
    let node = with_reset(&format!("{disk}p*"), WIPE, "");
    let a = node.running("a", &format!("--device {disk}"), "");
    disk.partition();
    sh(&format!("for p in p1 p2; do echo secret | dd of={disk}$p conv=nocreat; done"));
    node.holdover("run --device disk --no-wait -- true").assert_fails(124, "is running on");
    assert_eq!((runs(&node), sh(&format!("head -c6 {disk}p1"))), (0, "secret".to_owned()));

    a.finish();
    assert_eq!(
        node.holdover(&format!("run --device {disk} -- head -qc1 {disk}p1 {disk}p2")).ok(),
        "\0\0"
    );
}

#[test]
fn a_device_is_guarded_when_its_link_comes_and_stays_dirty_when_it_goes() {
    let disk = LoopDevice::attach();
    let mut node = with_reset(&"{dir}/links/*", WIPE, "");
    sh(&format!("ln -s {disk} {}/scratch", node.directory("links")));
    until_true("it is closed to jobs", || {
        !node.holdover(&format!("run -- head -c1 {disk}")).status.success()
    });
    let a = node.running("a", "--device disk", "");
    sh(&format!("echo secret >{disk}; rm {}", node.path("links/scratch")));
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();

    a.finish();
    assert_eq!(node.holdover(&format!("run --device {disk} -- head -c1 {disk}")).ok(), "\0");
}

#[test]
fn another_medium_in_a_clean_device_is_dirty() {
    let disk = LoopDevice::read_only();
    let (node, other) = (with_reset(&disk, "true", ""), tempfile::NamedTempFile::new().unwrap());
    node.holdover("run --device disk -- true").ok();
    assert_eq!(runs(&node), 2);
    disk.change_medium(other.as_file());
    node.running("next", "--device disk", "");
    assert_eq!(runs(&node), 3);
}

#[test]
fn a_reset_ends_with_the_agent_and_a_missing_one_is_a_caveat() {
    let disk = LoopDevice::attach();
    let mut node = with_reset(&disk, "echo $$ >pid; exec sleep 600", "");
    let _job = node.submit("job", "--device disk", "");
    let pid = until("it runs", || fs::read_to_string(node.path("pid")).ok()?.trim().parse().ok());
    node.stop_agent(Signal::SIGTERM);
    until_true("it is killed", || !is_alive(pid));

    let misspelt = Node::with_config("devices.gpu.reset.command = [\"blkdiscrad\"]");
    assert!(misspelt.holdover("doctor").ok().contains("blkdiscrad, was not found"));
}

#[test]
fn a_clean_device_that_a_stranger_has_used_or_may_have_is_reset_again() {
    let disk = LoopDevice::attach();
    let mut node = with_reset(&disk, "true", "");
    node.holdover("run --device disk -- true").ok();
    let stranger = node.stranger("stranger", &format!("open={disk}"));
    node.holdover("run --no-wait --device disk -- true").assert_fails(124, "is open in");
    stranger.finish();
    node.holdover("acquire job --device disk").ok();
    assert_eq!(runs(&node), 3);

    // Another manager goes on starting jobs while the agent is down.
    node.holdover("release job").ok();
    node.assert_nothing_left();
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    node.running("next", "--device disk", "");
    assert_eq!(runs(&node), 5);
}
