//! The agent is killed at random while jobs come and go. `$CHURN` is `JOBS,KILLS`, and `$SEED` the seed.

use std::fs;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fastrand::Rng;
use holdover_tests::{
    Job, LoopDevice, Node, Outcome, Signal, Trace, bpf, holdover, proc_status, until, until_true,
};

const LANES: usize = 12;
const HISTORY: usize = 4096;
const CPU: u8 = 1;
const DEVICE: u8 = 2;
/// Two directories, which are both in a third.
const VOLUMES: [(&str, u8); 3] = [("data/a", 4), ("data/b", 8), ("data", 12)];

/// What one job had, and its first and last instruction.
struct Span(u8, u64, u64);

/// All that the lanes need of the node, which is busy being killed.
struct Churn {
    dir: String,
    disk: LoopDevice,
    seed: u64,
    next: AtomicUsize,
    /// Launches that found no agent, and said so.
    turned_away: AtomicUsize,
}

impl Churn {
    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(holdover());
        command.env("HOLDOVER_SOCKET", format!("{}socket", self.dir)).args(args.split_whitespace());
        command
    }

    fn await_agent(&self) {
        until_true("an agent listens", || {
            UnixStream::connect(format!("{}socket", self.dir)).is_ok()
        });
    }

    /// Runs jobs until `end` have been begun, while `meanwhile` runs.
    fn until(&self, end: usize, meanwhile: impl FnOnce()) -> Vec<Span> {
        let take = || {
            self.next
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| (n < end).then_some(n + 1))
                .ok()
        };
        let lane = || std::iter::from_fn(take).map(|number| self.job(number)).collect::<Vec<_>>();
        std::thread::scope(|scope| {
            let lanes: Vec<_> = (0..LANES).map(|_| scope.spawn(lane)).collect();
            meanwhile();
            lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
        })
    }

    fn job(&self, number: usize) -> Span {
        let mut rng = Rng::with_seed(self.seed << 32 | number as u64);
        let (volume, part) = rng.choice(VOLUMES).unwrap();
        let choices = [
            (2, CPU, "--cpus 1".to_owned()),
            (6, DEVICE, format!("--device {}", self.disk)),
            (2, part, format!("--volume {}{volume}", self.dir)),
            (8, 0, "--memory 64MiB".to_owned()),
        ];
        let chosen: Vec<_> = choices.into_iter().filter(|choice| rng.u8(..choice.0) == 0).collect();
        let has = chosen.iter().fold(0, |all, choice| all | choice.1);
        let flags: Vec<_> = chosen.into_iter().map(|choice| choice.2).collect();
        let flags = format!("run --name {number} --grace 1h {} --", flags.join(" "));
        // Those that are not brief are force-deleted, or leave a child, and outlive their SIGTERM.
        let behaviour =
            rng.choice(["brief", "brief", "brief", "stubborn", "stubborn daemon"]).unwrap();
        let trace = Trace(format!("{}jobs/{number}", self.dir).into());

        let mut job = loop {
            let mut job =
                Job::spawn(self.command(&flags), trace.clone(), &format!("count {behaviour}"));
            until_true("it starts or returns", || job.start().is_some() || job.has_returned());
            if job.start().is_some() {
                break job;
            }
            assert_eq!(job.returned().code(), Some(123), "job {number} was lost");
            self.turned_away.fetch_add(1, Ordering::Relaxed);
            self.await_agent();
        };
        if behaviour == "stubborn" {
            let delete = format!("delete --force {}", job.started().id);
            until_true("it is deleted", || {
                Outcome::of(&mut self.command(&delete)).status.success()
            });
        }
        if behaviour != "brief" {
            job.await_signal(Signal::SIGTERM);
            job.finish();
        }
        let status = job.returned();
        assert!(status.success(), "job {number}: {:?} {:?}", status.code(), status.signal());
        assert_eq!(job.runs(), 1, "job {number}");
        Span(has, job.started().first, job.last())
    }
}

/// What would show a leak, once the agent has nothing to do.
#[derive(Debug, PartialEq)]
struct Belongings {
    descriptors: usize,
    pins: usize,
    device_filters: u32,
}

fn belongings(node: &Node) -> Belongings {
    let count = |dir: std::path::PathBuf| fs::read_dir(dir).map_or(0, Iterator::count);
    Belongings {
        descriptors: count(format!("/proc/{}/fd", node.agent_pid()).into()),
        pins: node.all_pins().into_iter().map(|dir| count(dir.join("v1")) + count(dir)).sum(),
        device_filters: node.cgroups().iter().filter_map(|dir| bpf::device_filters(dir)).sum(),
    }
}

fn heap_kib(node: &Node) -> u64 {
    proc_status(node.agent_pid(), "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn a_killed_agent_loses_no_job_runs_none_twice_and_leaves_nothing() {
    let scale = std::env::var("CHURN").unwrap_or("120,8".into());
    let [jobs, kills] =
        scale.split(',').map(|number| number.parse().unwrap()).collect::<Vec<usize>>()[..]
    else {
        panic!("CHURN is JOBS,KILLS")
    };
    let seed = std::env::var("SEED").map_or(1, |text| text.parse().unwrap());
    let (mut node, mut rng) = (Node::start(), Rng::with_seed(seed));
    ["jobs", VOLUMES[0].0, VOLUMES[1].0].iter().for_each(|name| drop(node.directory(name)));
    let (next, turned_away) = Default::default();
    let churn = Churn { dir: node.path(""), disk: LoopDevice::attach(), seed, next, turned_away };
    // The file probes are attached at the first device, and the first volume.
    let both = format!("--device {} --volume {}", churn.disk, node.path("data"));
    node.holdover(&format!("run {both} -- true")).ok();
    let mut usual = belongings(&node);

    let mut spans = churn.until(jobs, || {
        for kill in 0..kills {
            until_true("more jobs have run", || {
                churn.next.load(Ordering::SeqCst) > kill * jobs / kills
            });
            // These pauses only choose the moment.
            std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
            node.stop_agent(Signal::SIGKILL);
            if rng.u8(..4) == 0 {
                node.spawn_agent();
                std::thread::sleep(Duration::from_millis(rng.u64(..300)));
                node.stop_agent(Signal::SIGKILL);
            }
            node.start_agent();
        }
    });
    // A leak within one agent's life shows only if it lives. Its history fills in the first round.
    let heap = [1, 2].map(|round| {
        spans.extend(churn.until(jobs + round * jobs / 5, || ()));
        node.assert_nothing_left();
        heap_kib(&node)
    });

    for part in [CPU, DEVICE, VOLUMES[0].1, VOLUMES[1].1] {
        let mut on_it: Vec<_> =
            spans.iter().filter(|span| span.0 & part != 0).map(|span| (span.1, span.2)).collect();
        on_it.sort_unstable();
        assert!(on_it.len() > jobs / 12, "too few had resource {part}");
        assert_eq!(
            on_it.windows(2).filter(|two| two[0].1 >= two[1].0).count(),
            0,
            "overlaps on {part}"
        );
    }
    let left = until("the agent's descriptors are back to their usual number", || {
        Some(belongings(&node)).filter(|now| now.descriptors <= usual.descriptors)
    });
    usual.descriptors = left.descriptors;
    assert_eq!(left, usual);
    assert!(heap[1] < heap[0] + 1024, "the heap grew from {} to {} KiB", heap[0], heap[1]);
    assert!(node.events().len() <= HISTORY);
    let unannounced = node.log().matches("before any event").count();
    println!(
        "{} jobs, {kills} kills, {:?} launches found no agent, {unannounced} ends had no event; heap {heap:?} KiB; {left:?}",
        spans.len(),
        churn.turned_away
    );
}
