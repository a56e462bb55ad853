//! What the probes cost processes that have nothing to do with holdover.
//!
//! Under `vm-e2e bench --count-instructions`, each nanosecond is one instruction.

use std::fs::File;
use std::time::{Duration, Instant};

use holdover_tests::{Job, LoopDevice, Node, bpf, until_true};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use crate::devices::has_file_probes;
use crate::stats::{case, compare, rounds};

const FORKS: u32 = 200;
const OPENS: u32 = 50_000;

pub fn run() {
    let disk = LoopDevice::attach();
    for (title, work, count) in [
        (format!("{FORKS} forks and exits"), forks as fn(), FORKS),
        (format!("{OPENS} opens and closes"), opens, OPENS),
    ] {
        let guarded = |has_volume| {
            until_true("the last agent's probes have gone", || !is_hooked());
            let _agent = guard(&disk, has_volume);
            timed(work)
        };
        let alone = |_: &str| {
            until_true("the last agent's probes have gone", || !is_hooked());
            timed(work)
        };
        let cases = vec![
            case("no agent", alone),
            case("no agent, again", alone),
            case("an agent, with a device", |_| guarded(false)),
            case("with a volume too", |_| guarded(true)),
        ];
        let rows = compare(&title, (rounds() / 10).max(3), cases);
        let each = Vec::from_iter(rows.iter().map(|row| row.median * 1e6 / f64::from(count)));
        println!("ns for each: {each:.0?}");
    }
    if has_file_probes(&Node::start(), &disk) {
        run_times(&disk);
    } else {
        println!("NOT MEASURED: this kernel refuses the file probes.");
    }
}

/// The kernel takes a pinned program off its hook a moment after the pin has gone.
fn is_hooked() -> bool {
    std::fs::read_to_string("/proc/kallsyms").unwrap().contains("_opened\t[bpf]")
}

fn guard(disk: &LoopDevice, has_volume: bool) -> (Job, Node) {
    let node = Node::with_config(format!("devices.disk.paths = ['{disk}']"));
    let volume =
        if has_volume { format!("--volume {}", node.directory("volume")) } else { String::new() };
    (node.running("job", &format!("--device disk {volume}"), "still"), node)
}

fn run_times(disk: &LoopDevice) {
    let ((_job, node), _stats) = (&guard(disk, true), bpf::enable_stats());
    let [devices, writes, _] = node.all_pins();
    println!("\nOne run by the kernel's statistics, which include one reading of its clock");
    for (dir, name) in [
        (&devices, "file_opened"),
        (&devices, "file_freed"),
        (&writes, "write_opened"),
        (&writes, "write_freed"),
    ] {
        let pin = dir.join("v1").join(name);
        let before = bpf::run_time(&pin);
        opens();
        let after = bpf::run_time(&pin);
        println!("{name:12} {:4} ns", (after[0] - before[0]) / (after[1] - before[1]));
    }
}

/// The quickest of three, since noise only adds.
fn timed(work: fn()) -> Duration {
    let once = |_| {
        let began = Instant::now();
        work();
        began.elapsed()
    };
    (0..3).map(once).min().unwrap()
}

fn forks() {
    for _ in 0..FORKS {
        // SAFETY: the child makes one system call, which ends it.
        match unsafe { fork() }.unwrap() {
            // SAFETY: it runs nothing more.
            ForkResult::Child => unsafe { libc::_exit(0) },
            ForkResult::Parent { child } => drop(waitpid(child, None)),
        }
    }
}

fn opens() {
    (0..OPENS).for_each(|_| drop(File::open("/etc/passwd").unwrap()));
}
