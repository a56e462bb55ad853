// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Reports when a watched cgroup fills, empties or is removed, and when a process changes its cgroup.

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;

use crate::abi::{EMPTIED, MOVED, POPULATED, REMOVED};
use crate::field::field;
use crate::report::report;

/// Offsets of `cgroup.kn`, `kernfs_node.id` and `task_struct.tgid`. The loader sets them from the running kernel's BTF.
#[unsafe(no_mangle)]
static CGROUP_KN: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static KERNFS_NODE_ID: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
pub static TASK_TGID: Global<u64> = Global::new(0);
/// Its own moves are no news to it.
#[unsafe(no_mangle)]
static AGENT_PID: Global<u64> = Global::new(0);

/// The ids of the cgroups to report on. The loader sets the size.
#[map]
static WATCHED: HashMap<u64, u8> = HashMap::with_max_entries(1, 0);

#[btf_tracepoint(function = "cgroup_notify_populated")]
fn cgroup_populated(ctx: BtfTracePointContext) -> i32 {
    let populated: i32 = ctx.arg(2);
    notice(ctx.arg(0), if populated == 0 { EMPTIED } else { POPULATED });
    0
}

/// Fires on cgroup v1 too, where ids overlap with v2's. That is at worst a needless wake-up.
#[btf_tracepoint(function = "cgroup_rmdir")]
fn cgroup_removed(ctx: BtfTracePointContext) -> i32 {
    notice(ctx.arg(0), REMOVED);
    0
}

/// The tracepoint does not say where the process came from, so the agent goes by its parents.
#[btf_tracepoint(function = "cgroup_attach_task")]
fn process_moved(ctx: BtfTracePointContext) -> i32 {
    if bpf_get_current_pid_tgid() >> 32 != AGENT_PID.load()
        && let Some(pid) = field::<u32>(ctx.arg(2), &TASK_TGID)
    {
        report(MOVED, pid.into());
    }
    0
}

#[inline(always)]
fn notice(cgroup: u64, kind: u64) {
    if let Some(id) = id_of(cgroup).filter(|id| WATCHED.get_ptr(id).is_some()) {
        report(kind, id);
    }
}

#[inline(always)]
pub fn id_of(cgroup: u64) -> Option<u64> {
    field(field(cgroup, &CGROUP_KN)?, &KERNFS_NODE_ID)
}
