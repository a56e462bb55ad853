//! Empty jobs, each started when the last has returned.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use holdover_tests::Node;

use crate::stats::{case, compare, rounds};

const BURST: u32 = 20;

pub fn run() {
    let node = Node::start();
    let mut flock = Command::new("flock");
    flock.args([&node.path("lock"), "taskset", "-c", &node.cpu.to_string(), "true"]);
    let mut ours = node.command("run --cpus 1 -- true");
    let cgroup = format!("{}/job", node.spare_cgroup(None));
    let mut contenders: [(_, &mut dyn FnMut()); 3] = [
        ("flock + taskset", &mut || assert!(flock.status().unwrap().success())),
        ("holdover run", &mut || assert!(ours.status().unwrap().success())),
        ("the floor: a move to a new cgroup", &mut || floor(&cgroup)),
    ];
    for (title, jobs, pause) in
        [("One empty job of a burst", BURST, 0), ("One empty job on an idle node", 1, 100)]
    {
        let cases = contenders.iter_mut().map(|(name, job)| {
            case(name, move |_| {
                std::thread::sleep(Duration::from_millis(pause));
                let began = Instant::now();
                (0..jobs).for_each(|_| job());
                began.elapsed() / jobs
            })
        });
        for row in compare(title, rounds() / 4, cases.collect()).iter().filter(|_| jobs > 1) {
            println!("{}: {:.0} jobs a second", row.name, 1e3 / row.median);
        }
    }
}

/// The least that it takes to put another's process in a cgroup of its own. `cat` ends with its input.
fn floor(cgroup: &str) {
    let mut job = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    fs::create_dir(cgroup).unwrap();
    fs::write(format!("{cgroup}/cgroup.procs"), job.id().to_string()).unwrap();
    assert!(job.wait().unwrap().success());
    fs::remove_dir(cgroup).unwrap();
}
