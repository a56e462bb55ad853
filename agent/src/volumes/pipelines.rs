//! The processes that end only after some command of holdover's, which may be waiting for the volume that they write to.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::linux::family::lineage;
use crate::linux::process::Membership;

/// What a standard descriptor leads to.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Channel {
    /// A pipe or a FIFO, as procfs names it.
    Named(PathBuf),
    /// Some shells join their children with sockets, whose two ends procfs does not match. With that shell.
    Socket(Option<u32>),
}

struct Stage {
    pid: u32,
    stdin: Option<Channel>,
    stdout: Option<Channel>,
    stderr: Option<Channel>,
}

impl Stage {
    fn of(pid: u32) -> Self {
        let [stdin, stdout, stderr] =
            [0, 1, 2].map(|fd| match fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()? {
                device if device.starts_with("/dev") && !device.starts_with("/dev/shm") => None,
                socket if socket.as_os_str().as_bytes().starts_with(b"socket:") => {
                    Some(Channel::Socket(lineage(pid).nth(1)))
                }
                named => Some(Channel::Named(named)),
            });
        Self { pid, stdin, stdout, stderr }
    }
}

/// `commands`, those of `others` that feed them or are fed by them through any number of stages, and what has started any of those.
pub fn around(commands: &BTreeSet<u32>, others: impl Iterator<Item = u32>) -> BTreeSet<u32> {
    let stages = Vec::from_iter(others.chain(commands.iter().copied()).map(Stage::of));
    let follow = |from: fn(&Stage) -> Vec<&Channel>, to: fn(&Stage) -> Option<&Channel>| {
        let mut found = commands.clone();
        loop {
            let open: HashSet<_> =
                stages.iter().filter(|stage| found.contains(&stage.pid)).flat_map(from).collect();
            let before = found.len();
            found.extend(
                stages
                    .iter()
                    .filter(|stage| to(stage).is_some_and(|end| open.contains(end)))
                    .map(|stage| stage.pid),
            );
            if found.len() == before {
                return found;
            }
        }
    };
    let fed = follow(
        |stage| stage.stdout.iter().chain(&stage.stderr).collect(),
        |stage| stage.stdin.as_ref(),
    );
    let feeding = follow(|stage| stage.stdin.iter().collect(), |stage| stage.stdout.as_ref());
    fed.union(&feeding).flat_map(|pid| lineage(*pid)).collect()
}

/// A Slurm job's cgroup. Its script waits for its steps, though it is not their parent.
pub fn slurm_job(pid: u32) -> Option<PathBuf> {
    Membership::of(pid)
        .ok()
        .filter(Membership::is_in_slurm_job)?
        .workload()
        .ok()
        .map(Path::to_owned)
}
