//! Drives the built `holdover` binary on the real kernel, and judges it from outside.
//!
//! Each [`Node`] is a private agent with its own socket, state and cgroups. Each [`Job`] runs the
//! `workload` program, whose [`Trace`] of its own clock is what overlap is judged by.

pub mod bpf;
mod browser;
mod crowd;
mod device;
mod job;
mod mount;
mod node;
pub mod sabotage;
pub mod shard;
mod terminal;
mod trace;
mod user;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use browser::Browser;
pub use crowd::Crowd;
pub use device::LoopDevice;
pub use job::Job;
pub use mount::Mount;
pub use nix::sys::signal::Signal;
use nix::sys::signal::{SigHandler, kill, signal};
use nix::time::ClockId;
use nix::unistd::Pid;
pub use node::{Node, Outcome, Plan, Reaped};
pub use terminal::Terminal;
pub use trace::{Start, Trace, overlap};
pub use user::{GROUP, Pest, User};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The binary under test: `$HOLDOVER_BIN`, or else the one that was built with the tests.
pub fn holdover() -> &'static PathBuf {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| {
        std::env::var_os("HOLDOVER_BIN").map_or_else(|| beside("holdover"), PathBuf::from)
    })
}

pub fn workload() -> PathBuf {
    beside("workload")
}

/// A program that cargo builds beside this one or one directory up.
pub fn beside(name: &str) -> PathBuf {
    let exe = std::env::current_exe().unwrap();
    let mut places = exe.ancestors().skip(1).take(2).map(|dir| dir.join(name));
    places
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("no {name} program; run: make programs"))
}

/// Waits for a condition, and panics with `what` if it never comes.
///
/// The limit is only there to end a failing test. `$HOLDOVER_TEST_TIMEOUT` sets it, in seconds.
#[track_caller]
pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let seconds = std::env::var("HOLDOVER_TEST_TIMEOUT").map_or(60, |text| text.parse().unwrap());
    let (deadline, mut pause) =
        (Instant::now() + Duration::from_secs(seconds), Duration::from_millis(1));
    loop {
        assert!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        let asked = Instant::now();
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "never happened: {what}");
        // A costly check would take the CPU from what it waits for.
        let longest =
            (3 * asked.elapsed()).clamp(Duration::from_millis(50), Duration::from_secs(1));
        std::thread::sleep(pause);
        pause = (pause * 2).min(longest);
    }
}

/// [`until`] for a plain yes or no.
#[track_caller]
pub fn until_true(what: &str, mut check: impl FnMut() -> bool) {
    until(what, || check().then_some(()));
}

/// Makes Ctrl-C a panic in the next wait, so that every `Drop` cleans up.
fn unwind_on_interrupt() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for stop in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(stop, SigHandler::Handler(note)) }.unwrap();
    }
}

/// Runs a command that must succeed, and gives its stdout.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// [`run`] for a line of shell.
#[track_caller]
pub fn sh(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]))
}

pub fn send(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

/// A field of `/proc/PID/status`, if the process is there.
pub fn proc_status(pid: u32, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// The kernel's letter for a process's state, or `X` if it is gone.
pub fn state(pid: u32) -> char {
    proc_status(pid, "State").and_then(|state| state.chars().next()).unwrap_or('X')
}

pub fn is_alive(pid: u32) -> bool {
    !matches!(state(pid), 'Z' | 'X')
}

/// The CPUs in a list such as `0-3,8`.
pub fn cpus(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    list.trim().split(',').filter(|part| !part.is_empty()).flat_map(range).collect()
}

/// The metrics that a text names. A histogram's series count as one.
pub fn metrics_in(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| c != '_' && !c.is_ascii_lowercase());
    let family = |name: &str| {
        let stem = ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end));
        stem.unwrap_or(name).to_owned()
    };
    words.filter(|word| word.starts_with("holdover_")).map(family).collect()
}

/// The metrics that have a sample on a page that the agent served.
pub fn metrics_served(page: &str) -> BTreeSet<String> {
    page.lines().filter(|line| !line.starts_with('#')).flat_map(metrics_in).collect()
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
pub fn now() -> u64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().unwrap()).as_nanos() as u64
}

/// Freezes or thaws the cgroup of a process, which unlike a stop does not show in its state.
pub fn freeze(pid: u32, frozen: bool) {
    let dir = sh(&format!(
        "echo $(findmnt -nfo TARGET -t cgroup2)$(sed -n 's/^0:://p' /proc/{pid}/cgroup)"
    ));
    assert!(dir.contains("holdover-test-"), "{dir} is not a test's");
    std::fs::write(format!("{dir}/cgroup.freeze"), if frozen { "1" } else { "0" }).unwrap();
    until_true("the freezer has acted", || {
        std::fs::read_to_string(format!("{dir}/cgroup.events"))
            .map_or(!frozen, |events| events.contains("frozen 1") == frozen)
    });
}
