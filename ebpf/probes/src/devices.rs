// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! The device cgroup on cgroup v2: a job may open an owned device only if it is the owner.

use aya_ebpf::macros::{cgroup_device, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::DeviceContext;

use crate::abi::device_key;
use crate::ancestors::find_in_ancestors;

pub const ALLOW: i32 = 1;
pub const DENY: i32 = 0;

/// From a device node to the id of the cgroup that may open it. The loader sets the size.
#[map]
static OWNERS: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);

#[cgroup_device]
fn guard_devices(ctx: DeviceContext) -> i32 {
    // SAFETY: the kernel passes a valid context, and the verifier checks each field read.
    let (access, major, minor) =
        unsafe { ((*ctx.device).access_type, (*ctx.device).major, (*ctx.device).minor) };
    let Some(owner) = OWNERS.get_ptr(device_key(access & 0xffff, major, minor)) else {
        return ALLOW;
    };
    // SAFETY: map values stay readable for as long as this program runs.
    let owner = unsafe { *owner };
    find_in_ancestors(|id| (id == owner).then_some(ALLOW)).unwrap_or(DENY)
}
