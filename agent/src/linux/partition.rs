//! cpuset partitions, which take a job's CPUs from every other task on the host.
//!
//! Removing a cgroup that is a partition can lose its CPUs until a reboot, so [`undo`] comes first.

use std::io;
use std::path::{Path, PathBuf};

use resource_manager::{CpuSet, Partition};

use super::cgroups::{Cgroup, subtree};
use super::topology::read_list;
use super::{During, Result, is_gone, read, unless_gone, write};

const STATE: &str = "cpuset.cpus.partition";
/// It came with Linux 6.7. Before, a partition's parent had to be one too.
const EXCLUSIVE: &str = "cpuset.cpus.exclusive";

/// Whether an isolated partition can be made or undone while a process moves between cgroups.
///
/// Linux 6.12 starts a workqueue thread with the cpuset lock held, and a move holds up every fork while
/// it waits for that lock: the whole node stops. 7.3 is the oldest kernel that is known not to.
pub fn isolation_is_safe() -> bool {
    super::version() >= (7, 3)
}

/// Whether jobs under `root` can be partitions.
pub fn is_supported(root: &Cgroup) -> bool {
    root.unified().join(EXCLUSIVE).exists()
}

/// Makes a job that is pinned to `cpus` a partition. After an error it is none.
pub fn make(job: &Cgroup, cpus: &CpuSet, kind: Partition) -> Result<()> {
    let name = match kind {
        Partition::Member => return Ok(()),
        Partition::Root => "root",
        Partition::Isolated => "isolated",
    };
    let (dir, state) = (job.unified(), job.unified().join(STATE));
    if read(&state).is_ok_and(|now| now == name) && exclusive(&dir).is_ok_and(|now| now == *cpus) {
        return Ok(());
    }
    let make = || {
        // Its own first: after a crash, that is the record of what to take from the ancestors.
        set(&dir, cpus)?;
        ancestors(job).iter().rev().try_for_each(|dir| set(dir, &(&exclusive(dir)? | cpus)))?;
        write(&state, name)?;
        // The kernel takes any write, and says on reading whether it worked.
        match read(&state)? {
            outcome if outcome == name => Ok(()),
            outcome => Err(io::Error::other(outcome)).during("make a partition of", &dir),
        }
    };
    make().inspect_err(|_| drop(undo(job)))
}

/// Gives back the CPUs of every partition in a job's subtree, whoever made it, and confirms that.
pub fn undo(job: &Cgroup) -> Result<()> {
    if job.hierarchy().cpuset_v1.is_some() {
        return Ok(());
    }
    let is_member = |state: &Path| match read(state) {
        Err(error) if is_gone(&error.source) => Ok(true),
        state => state.map(|state| state == "member"),
    };
    for state in subtree(job.unified())?.iter().rev().map(|dir| dir.join(STATE)) {
        if !is_member(&state)? {
            write(&state, "member")?;
            if !is_member(&state)? {
                return Err(io::Error::other("it is still a partition")).during("undo", state);
            }
        }
    }
    // Left on the ancestors, these CPUs would be refused to every other partition.
    let cpus = exclusive(&job.unified())?;
    if cpus.is_empty() {
        return Ok(());
    }
    ancestors(job).iter().try_for_each(|dir| set(dir, &(&exclusive(dir)? - &cpus)))?;
    set(&job.unified(), &CpuSet::default())
}

/// [`undo`], for a cgroup that its runtime may have removed, and with it the record of its `cpus`.
pub fn undo_removed(container: &Cgroup, cpus: &CpuSet) -> Result<()> {
    unless_gone(undo(container))?;
    ancestors(container).iter().try_for_each(|dir| match exclusive(dir)? {
        theirs if theirs.intersects(cpus) => unless_gone(set(dir, &(&theirs - cpus))),
        _ => Ok(()),
    })
}

/// Nearest first, and without the top.
fn ancestors(job: &Cgroup) -> Vec<PathBuf> {
    let dir = job.unified();
    let below_top = dir.ancestors().skip(1).take_while(|dir| *dir != job.hierarchy().unified);
    below_top.map(Path::to_owned).collect()
}

fn exclusive(dir: &Path) -> Result<CpuSet> {
    unless_gone(read_list(dir.join(EXCLUSIVE)))
}

fn set(dir: &Path, cpus: &CpuSet) -> Result<()> {
    write(dir.join(EXCLUSIVE), &format!("{cpus}\n"))
}
