//! A process's parents and children. None of these reads waits for the process.

use std::collections::BTreeSet;
use std::fs;

use super::numbered;
use super::process::status_field;

const MAX_ANCESTORS: usize = 64;
const MAX_DESCENDANTS: usize = 4096;

/// The process, its parent, and so on, short of the first process.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| status_field(*pid, "PPid:")?.parse().ok();
    std::iter::successors(Some(pid), parent).take_while(|pid| *pid > 1).take(MAX_ANCESTORS)
}

/// A thread's children, in the order in which they became that. `None` if it has gone, or the kernel does not tell.
pub fn children(tid: u32) -> Option<Vec<u32>> {
    let listed = fs::read_to_string(format!("/proc/{tid}/task/{tid}/children")).ok()?;
    Some(listed.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
}

/// These processes, and those below them, the nearest first.
pub fn descendants(tops: &[u32]) -> impl Iterator<Item = u32> + use<> {
    let mut seen = BTreeSet::from_iter(tops.to_vec());
    let (mut all, mut next) = (Vec::from_iter(seen.clone()), 0);
    let step = move || {
        let pid = *all.get(next)?;
        let threads = numbered(&format!("/proc/{pid}/task")).unwrap_or_default();
        all.extend(
            threads.into_iter().filter_map(children).flatten().filter(|child| seen.insert(*child)),
        );
        next += 1;
        Some(pid)
    };
    std::iter::from_fn(step).take(MAX_DESCENDANTS)
}
