//! The agent on bare metal, by its number of jobs: memory, wake-ups while idle, and the time to restart.

use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use holdover_tests::{Node, Plan, Signal, proc_status, sh};

use crate::handover::waiter;

const IDLE: Duration = Duration::from_secs(5);
pub const RESTARTS: usize = 5;

pub fn run() {
    let wrapper = "exec env NOTIFY_SOCKET={dir}/notify".to_owned();
    let mut node = Node::prepare(Plan { wrapper, ..Plan::default() });
    let notices = UnixDatagram::bind(node.path("notify")).unwrap();
    notices.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let start = |node: &mut Node| {
        let began = Instant::now();
        node.spawn_agent();
        notices.recv(&mut [0; 64]).unwrap();
        began.elapsed()
    };
    start(&mut node);
    println!(
        "\nOn bare metal\n{:>6} {:>12} {:>18} {:>20}",
        "jobs", "resident", "wake-ups in 5 s", "restart, median ms"
    );
    let mut jobs = Vec::new();
    for count in [0, 250, 2500] {
        jobs.extend((jobs.len()..count).map(|n| node.running(&format!("job{n}"), "", "still")));
        std::thread::sleep(Duration::from_secs(3));
        let before = switches(&node);
        std::thread::sleep(IDLE);
        let (wakes, memory) = (switches(&node) - before, resident(node.agent_pid()));
        let mut times = [(); RESTARTS].map(|()| {
            node.stop_agent(Signal::SIGKILL);
            start(&mut node)
        });
        times.sort();
        println!("{count:6} {memory:>12} {wakes:18} {:20}", times[RESTARTS / 2].as_millis());
    }
    drop((jobs, node));

    let node = Node::start();
    let _holder = node.running("first", "--cpus 1", "still");
    let _queue = Vec::from_iter((0..250).map(|n| waiter(&node, &format!("w{n}"), "--cpus 1")));
    std::thread::sleep(Duration::from_secs(3));
    println!("resident with 250 waiting: {}", resident(node.agent_pid()));
}

pub fn resident(pid: u32) -> String {
    let kib: f64 = proc_status(pid, "VmRSS").unwrap().trim_end_matches(" kB").parse().unwrap();
    format!("{:.1} MiB", kib / 1024.0)
}

fn switches(node: &Node) -> u64 {
    let counts =
        sh(&format!("grep -h ctxt_switches /proc/{}/task/*/status | cut -f2", node.agent_pid()));
    counts.lines().map(|count| count.parse::<u64>().unwrap()).sum()
}
