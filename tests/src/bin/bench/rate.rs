//! Empty jobs, each started when the last has returned.

use std::process::Command;
use std::time::{Duration, Instant};

use holdover_tests::Node;

use crate::stats::{case, compare, rounds};

const BURST: u32 = 20;

pub fn run() {
    let node = Node::start();
    let mut flock = Command::new("flock");
    flock.args([&node.path("lock"), "taskset", "-c", &node.cpu.to_string(), "true"]);
    let mut commands =
        [("flock + taskset", flock), ("holdover run", node.command("run --cpus 1 -- true"))];
    for (title, jobs, pause) in
        [("One empty job of a burst", BURST, 0), ("One empty job on an idle node", 1, 100)]
    {
        let cases = commands.iter_mut().map(|(name, command)| {
            case(name, move |_| {
                std::thread::sleep(Duration::from_millis(pause));
                let began = Instant::now();
                (0..jobs).for_each(|_| assert!(command.status().unwrap().success()));
                began.elapsed() / jobs
            })
        });
        for row in compare(title, rounds() / 4, cases.collect()).iter().filter(|_| jobs > 1) {
            println!("{}: {:.0} jobs a second", row.name, 1e3 / row.median);
        }
    }
}
