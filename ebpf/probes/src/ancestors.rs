// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! The cgroups that the current task is in.

use aya_ebpf::helpers::generated::bpf_get_current_ancestor_cgroup_id;

/// A workload's cgroup is no deeper than this; its tasks may be.
const MAX_DEPTH: i32 = 16;

/// The first thing that `find` gives for the id of one of them, from the top down.
#[inline(always)]
pub fn find_in_ancestors<T>(find: impl Fn(u64) -> Option<T>) -> Option<T> {
    for level in 1..=MAX_DEPTH {
        // SAFETY: the helper takes any level, and gives 0 for one below the task's cgroup.
        match unsafe { bpf_get_current_ancestor_cgroup_id(level) } {
            0 => break,
            id if let Some(found) = find(id) => return Some(found),
            _ => {}
        }
    }
    None
}
