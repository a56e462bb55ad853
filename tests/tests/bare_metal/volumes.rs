//! A volume stays held whatever happens to its path, and a grant is for what the path means then.

use std::fs;
use std::time::Duration;

use holdover_tests::{Job, Mount, Node, overlap};

#[track_caller]
fn assert_held_by(node: &Node, holder: &Job, path: &str) {
    let next = node.submit("next", &format!("--volume {path}"), "brief");
    next.assert_waits("holder (");
    holder.finish();
    assert_eq!(overlap(holder, &next), Duration::ZERO);
}

#[test]
fn a_mount_on_a_held_volume_is_held_too() {
    let node = Node::start();
    let data = node.directory("data");
    let holder = node.running("holder", &format!("--volume {data}"), "");
    let _mount = Mount::new("-t tmpfs none", &data);
    assert_held_by(&node, &holder, &node.directory("data/inner"));
}

#[test]
fn a_held_volume_that_is_renamed_stays_held() {
    let node = Node::start();
    let holder = node.running("holder", &format!("--volume {}", node.directory("data")), "");
    fs::rename(node.path("data"), node.path("moved")).unwrap();
    assert_held_by(&node, &holder, &node.directory("moved/inner"));
}

#[test]
fn a_waiter_gets_what_its_path_means_at_its_turn_or_nothing() {
    let node = Node::start();
    let [held, bound, removed] = ["held", "bound", "removed"].map(|name| node.directory(name));
    let (holder, first) = (
        node.running("holder", &format!("--volume {held}"), ""),
        node.running("first", "--cpus 1", ""),
    );
    let [mut lost, mut changed] = [("lost", &removed), ("changed", &bound)].map(|(name, path)| {
        let job = node.submit(name, &format!("--cpus 1 --volume {path}"), "brief");
        job.assert_waits("first (");
        job
    });
    fs::remove_dir(&removed).unwrap();
    let _mount = Mount::new(&format!("--bind {held}"), &bound);
    first.finish();

    assert_eq!(lost.returned().code(), Some(125));
    assert!(lost.start().is_none() && lost.stderr().contains("No such file"));
    changed.assert_waits("holder (");
    holder.finish();
    assert_eq!(overlap(&holder, &changed), Duration::ZERO);
    assert!(changed.returned().success());
}

#[test]
fn one_path_in_two_mount_namespaces_can_be_two_volumes() {
    let node = Node::start();
    let data = node.directory("data");
    let _holder = node.running("holder", &format!("--volume {data}"), "");
    let apart = |setup: &str| {
        node.bash(&format!("unshare -m sh -ec '{setup}; $H run --no-wait --volume {data} -- true'"))
    };
    apart(&format!("mount -t tmpfs none {data}")).ok();
    apart("true").assert_fails(124, "holder (");
}

#[test]
fn a_waiter_whose_link_has_come_to_lead_elsewhere_does_not_start() {
    let node = Node::start();
    let ([old, new], link) = (["old", "new"].map(|name| node.directory(name)), node.path("link"));
    let point = |to: &str| holdover_tests::sh(&format!("ln -sfn {to} {link}"));
    point(&old);
    let holder = node.running("holder", &format!("--volume {old}"), "");
    let mut waiter = node.submit("waiter", &format!("--volume {link}"), "brief");
    waiter.assert_waits("holder (");
    point(&new);
    holder.finish();
    assert_eq!(waiter.returned().code(), Some(125));
    assert!(waiter.start().is_none() && waiter.stderr().contains(&format!("now leads to {new}")));
}
