//! The limits that a process would escape by leaving its cgroup for a job's.
//!
//! Each cgroup above the caller that has a limit gets one copy under the agent's root, nested as the
//! originals are. Jobs go inside, so all that come from one user's slice share one limit between them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use resource_manager::HoldId;

use super::inherit::relative;
use crate::linux::cgroups::{Cgroup, LIMITS, is_copy};
use crate::linux::process::Membership;
use crate::linux::{During, Result, create_dir, digest, memory, read, unless_gone, write};
use crate::util::lock;

const V2: [&str; 6] =
    ["memory.max", "memory.high", "memory.swap.max", "pids.max", "cpu.max", "io.max"];
/// A job stays in its caller's cgroups of the other v1 controllers. The second may not be below the first.
const V1: [&str; 2] = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"];
/// cgroup v1 writes a number above this for no limit.
const V1_UNLIMITED: u64 = 1 << 62;
/// The device filter searches only so deep for a job. The outermost are kept: those are the operator's.
const MAX_COPIES: usize = 7;

/// Keeps a copy from being removed between its making and that of its job's cgroup.
static CHANGING: Mutex<()> = Mutex::new(());

/// A cgroup that has limits.
struct Original {
    inode: u64,
    /// Each file that has one, with its text.
    files: Vec<(&'static str, String)>,
}

/// Makes a job's cgroup, within its caller's limits. With `moves_memory` it leaves a v1 memory cgroup too.
pub fn create_job(
    root: &Cgroup,
    id: HoldId,
    caller: &Membership,
    moves_memory: bool,
) -> Result<Cgroup> {
    let hierarchy = root.hierarchy();
    let mut all = originals(&hierarchy.unified, caller.unified(), &V2)?;
    if moves_memory && let Some(top) = &hierarchy.memory_v1 {
        all.extend(originals(top, caller.v1("memory"), &V1)?);
    }
    let _changing = lock(&CHANGING);
    let mut parent = root.clone();
    for original in all.iter().take(MAX_COPIES) {
        parent = original.copy_into(&parent)?;
    }
    let job = parent.job(id);
    job.create()?;
    if moves_memory && let Some(dir) = job.memory_v1() {
        create_dir(&dir)?;
    }
    Ok(job)
}

/// Removes the copies above a removed job that have no other. Files in memory keep one, and count against it.
pub fn remove_above(job: &Cgroup) {
    let at = |path: &Path| Cgroup::at(job.hierarchy().clone(), path.to_owned());
    let mut is_any_kept = false;
    for above in job.path().ancestors().skip(1) {
        if !above.file_name().is_some_and(is_copy) {
            // Nothing tells when files go. So that kept copies cannot pile up, each removal checks the others.
            if is_any_kept {
                remove_unused(&at(above));
            }
            return;
        }
        if memory::has_files(&at(above)) { is_any_kept = true } else { remove(&at(above)) }
    }
}

/// Removes every copy that has neither a job nor files in memory.
pub fn remove_unused(root: &Cgroup) {
    let copies = root.copies().unwrap_or_default();
    copies.iter().rev().filter(|copy| !memory::has_files(copy)).for_each(remove);
}

/// Removes a copy, unless it has children.
pub fn remove(copy: &Cgroup) {
    let _changing = lock(&CHANGING);
    if fs::remove_dir(copy.unified()).is_ok() {
        let _ = copy.memory_v1().map(fs::remove_dir);
    }
}

/// Those from `top` down to `path`, outermost first.
fn originals(top: &Path, path: Option<&str>, names: &[&'static str]) -> Result<Vec<Original>> {
    let mut found = Vec::new();
    for dir in relative(path).ancestors().map(|path| top.join(path)) {
        let mut files = Vec::new();
        for &name in names {
            // A limit that cannot be read must not pass for none.
            let text = unless_gone(read(dir.join(name)))?;
            if is_limit(&text) {
                files.push((name, text));
            }
        }
        if !files.is_empty() {
            found.push(Original { inode: fs::metadata(&dir).during("stat", &dir)?.ino(), files });
        }
    }
    found.reverse();
    Ok(found)
}

fn is_limit(text: &str) -> bool {
    let is_v1_unlimited = text.parse().is_ok_and(|bytes: u64| bytes > V1_UNLIMITED);
    !(text.is_empty() || text.starts_with("max") || is_v1_unlimited)
}

impl Original {
    /// Changed limits get a new copy, so that the jobs which run keep what they started with.
    fn copy_into(&self, parent: &Cgroup) -> Result<Cgroup> {
        let copy = parent.child(format!("{LIMITS}{:016x}", digest((self.inode, &self.files))));
        copy.create_bare()?;
        for (name, text) in &self.files {
            let controller = name.split('.').next().unwrap_or(name);
            let dir = match copy.memory_v1() {
                Some(dir) if V1.contains(name) => create_dir(&dir).map(|()| dir)?,
                _ => parent.enable(&[controller]).map(|()| copy.unified())?,
            };
            // `io.max` has a line for each disk, and takes one at a time.
            text.lines().try_for_each(|line| write(dir.join(name), line))?;
        }
        copy.enable_controllers().map(|()| copy)
    }
}
