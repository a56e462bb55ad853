//! The job queues that people use on one machine: task-spooler and pueue, beside `run --detach`.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use holdover_tests::{Node, Trace, now, until_true, workload};

use crate::handover::{flock, gap};
use crate::stats::{case, compare, rounds};

const JOBS: u32 = 20;

/// Each runs one job at a time, on one CPU.
struct Queue<'a> {
    name: &'static str,
    node: &'a Node,
    client: Box<dyn Fn() -> Command + 'a>,
    /// The client's words that queue a command.
    add: Vec<String>,
    /// Those that forget finished jobs, and that stop its server.
    clean: Option<&'static str>,
    stop: Option<&'static str>,
    server: Option<Child>,
}

pub fn run() {
    let node = Node::start();
    let queues =
        Vec::from_iter([holdover(&node)].into_iter().chain(spooler(&node)).chain(pueue(&node)));
    let mut cases = vec![case("flock + taskset", |round| flock(&node, round))];
    cases.extend(queues.iter().map(|queue| case(queue.name, |round| queue.hand_over(round))));
    compare("Handover in a queue", rounds() / 4, cases);

    let cases = queues.iter().map(|queue| case(queue.name, |round| queue.work_off(round)));
    let title = format!("One of {JOBS} empty jobs, from queueing the first to running the last");
    for row in compare(&title, rounds().div_ceil(40), cases.collect()) {
        println!("{}: {:.1} jobs a second", row.name, 1e3 / row.median);
    }
}

fn holdover(node: &Node) -> Queue<'_> {
    let client = || {
        let mut client = node.command("");
        client.env("XDG_STATE_HOME", node.path("logs"));
        client
    };
    Queue::new("holdover run --detach", node, client, "run --detach --cpus 1 --")
}

fn spooler(node: &Node) -> Option<Queue<'_>> {
    let client = || {
        let mut client = Command::new("tsp");
        client.env("TS_SOCKET", node.path("tsp.socket")).env("TMPDIR", node.directory("tsp"));
        client
    };
    is_installed("tsp").then(|| {
        let mut queue =
            Queue::new("task-spooler", node, client, &format!("taskset -c {}", node.cpu));
        (queue.clean, queue.stop) = (Some("-C"), Some("-K"));
        queue
    })
}

fn pueue(node: &Node) -> Option<Queue<'_>> {
    let with_config = |program| {
        let mut command = Command::new(program);
        command.args(["--config", &node.path("pueue.yml")]).env("HOME", node.directory("pueue"));
        command
    };
    is_installed("pueued").then(|| {
        let dir = node.directory("pueue");
        let config = format!("shared:\n  pueue_directory: {dir}\n  runtime_directory: {dir}\n");
        fs::write(node.path("pueue.yml"), config).unwrap();
        let add = format!("add --escape -- taskset -c {}", node.cpu);
        let mut queue = Queue::new("pueue", node, move || with_config("pueue"), &add);
        queue.server = Some(with_config("pueued").spawn().unwrap());
        queue.clean = Some("clean");
        until_true("pueued answers", || queue.call(["status"]));
        queue
    })
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there = std::env::split_paths(&path).any(|dir| dir.join(program).exists());
    if !is_there {
        println!("\nNOT MEASURED: {program} is not on the PATH");
    }
    is_there
}

impl<'a> Queue<'a> {
    fn new(
        name: &'static str,
        node: &'a Node,
        client: impl Fn() -> Command + 'a,
        add: &str,
    ) -> Self {
        let (client, add) = (Box::new(client), add.split(' ').map(str::to_owned).collect());
        Self { name, node, client, add, clean: None, stop: None, server: None }
    }

    fn call<'w>(&self, words: impl IntoIterator<Item = &'w str>) -> bool {
        let mut client = (self.client)();
        client.args(words).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        client.status().unwrap().success()
    }

    fn submit(&self, label: &str, behaviour: &str) -> Trace {
        let (trace, program) = (self.node.trace(label), workload());
        let job = [program.to_str().unwrap(), trace.0.to_str().unwrap(), behaviour];
        assert!(self.call(self.add.iter().map(String::as_str).chain(job)), "{}", self.name);
        trace
    }

    fn hand_over(&self, round: &str) -> Duration {
        let holder = self.submit(&format!("a{round}"), "slow");
        let next = self.submit(&format!("b{round}"), "brief");
        let gap = gap(&holder, &next);
        self.finish(&next);
        gap
    }

    fn work_off(&self, round: &str) -> Duration {
        let began = now();
        let jobs =
            Vec::from_iter((0..JOBS).map(|n| self.submit(&format!("j{round}-{n}"), "empty")));
        let last = jobs.iter().map(|job| job.started().first).max().unwrap();
        self.finish(&jobs[jobs.len() - 1]);
        Duration::from_nanos(last - began) / JOBS
    }

    fn finish(&self, last: &Trace) {
        last.await_end();
        // pueue looks for finished jobs every 300 ms, which must not count against its next turn.
        std::thread::sleep(Duration::from_millis(if self.server.is_some() { 350 } else { 20 }));
        assert!(self.clean.is_none_or(|word| self.call([word])));
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        self.stop.map(|word| self.call([word]));
        if let Some(server) = &mut self.server {
            let _ = (server.kill(), server.wait());
        }
    }
}
