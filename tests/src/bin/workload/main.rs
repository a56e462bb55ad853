//! A job that keeps a record of its own life: `workload TRACE [BEHAVIOUR]...`.
//! As `workload --after PID COMMAND...` it only waits for a process's exit, and execs. As `workload --reap` it reaps.
//!
//! It writes its clock every 2 ms, notes each signal, and exits with 0 on SIGUSR1. Behaviours:
//!
//! | Word | It |
//! | --- | --- |
//! | `stubborn` | Lives through SIGTERM, SIGINT and SIGHUP |
//! | `brief` | Exits after one beat |
//! | `empty` | Exits as soon as it has recorded its start |
//! | `slow` | Writes its clock every 20 ms, which spares an emulated machine |
//! | `still` | Writes it every 10 s, so that there can be thousands |
//! | `on:N` | Writes its clock only while the kernel lets it run on CPU N |
//! | `daemon` | Forks into a new session; the first process exits once the second is ready |
//! | `count` | Adds a byte to a file each time that it is run |
//! | `HOW=PATH` | Does something with a file first; see [`files`] |
//! | `WHAT=AMOUNT` | Takes memory, a port or pids first; see [`load`] and [`pids`] |

mod files;
mod load;
mod pids;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use holdover_tests::{Signal, Start, Trace, now, proc_status};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::sched_getaffinity;
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, fork, setsid};

fn main() {
    let first = now();
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args[0].as_str() {
        "--after" => pids::exec_after(args[1].parse().unwrap(), &args[2..]),
        "--reap" => pids::reap(),
        _ => {}
    }
    let (trace, has) = (Trace(args[0].clone().into()), |word| args.iter().any(|arg| arg == word));
    let noted = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];
    let noted = SigSet::from_iter(noted);
    noted.thread_block().unwrap();
    if has("count") {
        let runs = File::options().create(true).append(true).open(trace.0.with_extension("runs"));
        runs.unwrap().write_all(b"x").unwrap();
    }
    if has("daemon") {
        // SAFETY: there is only one thread so far.
        if unsafe { fork() }.unwrap().is_parent() {
            trace.started();
            return;
        }
        setsid().unwrap();
    }
    args[1..]
        .iter()
        .filter_map(|arg| arg.split_once('='))
        .filter(|(what, amount)| !load::act(what, amount) && !pids::act(what, amount, &trace))
        .for_each(|(how, path)| files::act(how, path, &trace));

    let beats = File::create(trace.0.with_extension("beat")).unwrap();
    let beat = |time: u64| beats.write_all_at(&time.to_le_bytes(), 0).unwrap();
    let mut log = File::create(trace.0.with_extension("signals")).unwrap();
    let (pid, env) = (std::process::id(), |name| std::env::var(name).unwrap_or_default());
    let cpus = proc_status(pid, "Cpus_allowed_list").unwrap();
    let start =
        Start { pid, first, cpus, id: env("HOLDOVER_ID"), devices: env("HOLDOVER_DEVICES") };
    beat(now());
    fs::write(trace.0.with_extension("start"), serde_json::to_vec(&start).unwrap()).unwrap();
    if has("empty") {
        return;
    }

    let signals = SignalFd::with_flags(&noted, SfdFlags::SFD_NONBLOCK).unwrap();
    let pause: u16 = if has("still") {
        10_000
    } else if has("slow") {
        20
    } else {
        2
    };
    let on: Option<usize> = args.iter().find_map(|arg| arg.strip_prefix("on:")?.parse().ok());
    let may_use = |cpu| sched_getaffinity(Pid::this()).unwrap().is_set(cpu).unwrap();
    // It ends with its test's directory, whatever became of the test.
    while trace.0.parent().unwrap().exists() {
        let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], pause);
        // The clock first, so that a beat is never later than the look that allowed it.
        let time = now();
        if on.is_none_or(may_use) {
            beat(time);
        }
        let signal = signals
            .read_signal()
            .unwrap()
            .map(|info| Signal::try_from(info.ssi_signo.cast_signed()).unwrap());
        match signal {
            Some(Signal::SIGUSR1) => return,
            None if has("brief") => return,
            None => {}
            Some(signal) => {
                log.write_all(format!("{signal}\n").as_bytes()).unwrap();
                if !has("stubborn") {
                    SigSet::from(signal).thread_unblock().and_then(|()| raise(signal)).unwrap();
                    // A container's first process is spared a signal that it does not handle.
                    return;
                }
            }
        }
    }
}
