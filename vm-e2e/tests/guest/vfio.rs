//! Real VFIO groups, which open only once.

use std::time::Duration;

use holdover_tests::{Job, Node, Signal, overlap, send, until_true};

use crate::machine::{Change, node};

/// The path and the PCI address of each group.
fn groups(node: &Node) -> Vec<(String, String)> {
    let status = node.status();
    let Some(class) =
        status["classes"].as_array().unwrap().iter().find(|class| class["name"] == "vfio")
    else {
        return Vec::new();
    };
    let texts = |field: &str| {
        class[field].as_array().unwrap().iter().map(|value| value.as_str().unwrap().to_owned())
    };
    texts("devices").zip(texts("ids")).collect()
}

/// Each owner is killed, and its group closes later than its cgroup empties.
#[test]
fn a_hundred_handovers_see_no_ebusy() {
    let node = node("", "");
    let (group, address) = groups(&node).remove(0);
    let submit = |n: usize| {
        let job = node.submit(
            &format!("owner{n}"),
            &format!("--device {}", [&group, &address][n % 2]),
            &format!("vfio={group}"),
        );
        until_true("it is queued", || job.start().is_some() || !job.stderr().is_empty());
        job
    };
    let mut owner = submit(0);
    for n in 1..=100 {
        let (pid, mut next) = (owner.started().pid, submit(n));
        send(pid, Signal::SIGKILL);
        until_true("the next has the group", || {
            assert!(!next.has_returned(), "handover {n}: {}", next.stderr());
            next.start().is_some()
        });
        assert_eq!(overlap(&owner, &next), Duration::ZERO);
        owner.returned();
        owner = next;
    }
}

/// The control: what procfs and `fuser` take for a free group is busy. The agent asks VFIO too.
#[test]
fn a_group_that_no_process_shows_is_busy_without_holdover_and_awaited_with_it() {
    for (config, reason) in
        [("", "where no process shows it"), ("file_probes = false", "VFIO says that it is busy")]
    {
        let node = node(config, "");
        let (group, _) = groups(&node).remove(0);
        node.holdover(&format!("run --device {group} -- true")).ok();
        let hider = node.stranger("hider", &format!("vfio={group}"));
        assert!(!node.bash(&format!("fuser {group}")).status.success());
        let mut unguarded = Job::spawn(
            std::process::Command::new("env"),
            node.trace("unguarded"),
            &format!("vfio={group}"),
        );
        assert!(!unguarded.returned().success() && unguarded.stderr().contains("ResourceBusy"));

        let job = node.submit("job", &format!("--device {group}"), &format!("vfio={group}"));
        job.assert_waits(reason);
        hider.finish();
        assert_eq!(overlap(&hider, &job), Duration::ZERO);
    }
}

#[test]
fn a_group_that_is_unplugged_leaves_its_class_and_comes_back() {
    let node = node("", "");
    let (_, address) = groups(&node).remove(1);
    let driver = "/sys/bus/pci/drivers/vfio-pci";
    let holder = node.running("holder", &format!("--device {address}"), "");
    let unplugged = Change::make(
        &format!("echo {address} >{driver}/unbind"),
        &format!("echo {address} >{driver}/bind"),
    );
    holder.finish();
    node.assert_nothing_left();
    assert_eq!(groups(&node).len(), 1);

    let job = node.submit("job", "--device vfio:2", "");
    job.assert_waits("the node has 1 device of class vfio");
    drop(unplugged);
    assert_eq!(job.started().devices.split(',').count(), 2);
}
