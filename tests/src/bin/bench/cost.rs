//! What the probes cost processes that have nothing to do with holdover.

use std::fs::File;
use std::time::{Duration, Instant};

use holdover_tests::{LoopDevice, Node, until_true};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use crate::devices::has_file_probes;
use crate::stats::{case, compare, rounds};

pub fn run() {
    let disk = LoopDevice::attach();
    for (title, work) in
        [("1000 forks and exits", forks as fn()), ("100,000 opens and closes", opens)]
    {
        let guarded = |_: &str| {
            let node = Node::with_config(format!("devices.disk.paths = ['{disk}']"));
            let _job = node.running("job", "--device disk", "still");
            timed(work)
        };
        let alone = |_: &str| {
            // The kernel takes a pinned program off its hook a moment after the pin has gone.
            let hooked = || {
                std::fs::read_to_string("/proc/kallsyms").unwrap().contains("_file_opened\t[bpf]")
            };
            until_true("the last agent's probes have gone", || !hooked());
            timed(work)
        };
        let cases = vec![
            case("no agent", alone),
            case("no agent, again", alone),
            case("an agent, with a device", guarded),
        ];
        compare(title, (rounds() / 10).max(5), cases);
    }
    let has = if has_file_probes(&Node::start(), &disk) { "allows" } else { "refuses" };
    println!("This kernel {has} the file probes.");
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
    for _ in 0..1000 {
        // SAFETY: the child makes one system call, which ends it.
        match unsafe { fork() }.unwrap() {
            // SAFETY: it runs nothing more.
            ForkResult::Child => unsafe { libc::_exit(0) },
            ForkResult::Parent { child } => drop(waitpid(child, None)),
        }
    }
}

fn opens() {
    (0..100_000).for_each(|_| drop(File::open("/etc/passwd").unwrap()));
}
