// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Keeps a holdover's devices from containers that the agent has not let through. It ends with the holdover, agent or no.
//!
//! These maps are pinned. A change to their layout or meaning needs a new `PIN_FORMAT`.

use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use aya_ebpf::macros::{btf_tracepoint, cgroup_device, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{BtfTracePointContext, DeviceContext};

use crate::abi::{Fenced, device_key};
use crate::ancestors::find_in_ancestors;
use crate::cgroups::id_of;
use crate::devices::{ALLOW, DENY};

/// `BPF_DEVCG_ACC_READ | BPF_DEVCG_ACC_WRITE`, in place. A container whose node could not be made would not start.
const OPENS: u32 = 0b110 << 16;

/// By the device node.
#[map]
static FENCED: HashMap<u64, Fenced> = HashMap::with_max_entries(1, 0);
/// The holders' cgroups, for as long as they have tasks.
#[map]
static OCCUPIED: HashMap<u64, u32> = HashMap::with_max_entries(1, 0);
/// The cgroups of the containers that may open a fenced device.
#[map]
static ADMITTED: HashMap<u64, u32> = HashMap::with_max_entries(1, 0);

#[cgroup_device]
fn fence_devices(ctx: DeviceContext) -> i32 {
    // SAFETY: the kernel passes a valid context, and the verifier checks each field read.
    let (access, major, minor) =
        unsafe { ((*ctx.device).access_type, (*ctx.device).major, (*ctx.device).minor) };
    let Some(fenced) = FENCED.get_ptr(device_key(access & 0xffff, major, minor)) else {
        return ALLOW;
    };
    // SAFETY: map values stay readable for as long as this program runs, and the helper takes nothing.
    let (fenced, own) = unsafe { (&*fenced, bpf_get_current_cgroup_id()) };
    let is_held = fenced.holders.iter().any(|holder| OCCUPIED.get_ptr(holder).is_some());
    if access & OPENS == 0 || own <= fenced.newest || !is_held {
        return ALLOW;
    }
    find_in_ancestors(|id| ADMITTED.get_ptr(id).map(|_| ALLOW)).unwrap_or(DENY)
}

#[btf_tracepoint(function = "cgroup_notify_populated")]
fn fence_emptied(ctx: BtfTracePointContext) -> i32 {
    if ctx.arg::<i32>(2) == 0 {
        vacate(ctx.arg(0));
    }
    0
}

/// In case the kernel has skipped the other.
#[btf_tracepoint(function = "cgroup_rmdir")]
fn fence_removed(ctx: BtfTracePointContext) -> i32 {
    vacate(ctx.arg(0));
    0
}

#[inline(always)]
fn vacate(cgroup: u64) {
    if let Some(id) = id_of(cgroup) {
        let _ = OCCUPIED.remove(id);
    }
}
