//! What a workload can do with pids.
//!
//! | Word | It |
//! | --- | --- |
//! | `pid=N` | Goes on in a child that has this pid |
//! | `halt=TID` | Keeps that one thread of another process from running |
//! | `storm=N` | Starts N processes that each fork and exit without end, and write the time to the trace's `storm` file |

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use holdover_tests::{Trace, now};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::ptrace;
use nix::sys::wait::wait;
use nix::unistd::{Pid, fork};
use rustix::process::{PidfdFlags, pidfd_open};

/// Returns whether `how` is one of these. There must be only one thread.
pub fn act(how: &str, number: &str, trace: &Trace) -> bool {
    match how {
        "pid" => take(number.parse().unwrap()),
        "halt" => halt(Pid::from_raw(number.parse().unwrap())),
        "storm" => storm(number.parse().unwrap(), trace),
        _ => return false,
    }
    true
}

pub fn exec_after(pid: libc::pid_t, command: &[String]) -> ! {
    let mut next = Command::new(&command[0]);
    next.args(&command[1..]);
    let pidfd =
        pidfd_open(rustix::process::Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
    panic!("{}", next.exec())
}

fn take(pid: libc::pid_t) {
    let args: [u64; 10] = [0, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, &raw const pid as u64, 1];
    // SAFETY: that is `clone_args` for a plain fork, with `set_tid`, and there is only one thread.
    let child = unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) };
    assert!(child >= 0, "{}", std::io::Error::last_os_error());
    if child > 0 {
        reap();
    }
}

fn halt(thread: Pid) {
    ptrace::seize(thread, ptrace::Options::empty())
        .and_then(|()| ptrace::interrupt(thread))
        .unwrap();
    wait().unwrap();
}

fn storm(count: usize, trace: &Trace) {
    // SAFETY: there is only one thread.
    let is_parent = || unsafe { fork() }.map(|forked| forked.is_parent());
    let clock = File::create(trace.0.with_extension("storm")).unwrap();
    if is_parent().unwrap() {
        return;
    }
    // The dead are reaped here, so that the storm takes no more of the machine's pids than it has runners.
    set_child_subreaper(true).unwrap();
    if (0..count).all(|_| is_parent().unwrap()) {
        // The exec leaves the files and mappings to the runners alone.
        panic!("{}", Command::new("/proc/self/exe").arg("--reap").exec());
    }
    while trace.0.parent().unwrap().exists() && is_parent() != Ok(true) {
        clock.write_all_at(&now().to_le_bytes(), 0).unwrap();
    }
    std::process::exit(0);
}

pub fn reap() -> ! {
    while wait().is_ok() {}
    std::process::exit(0)
}
