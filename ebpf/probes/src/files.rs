// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Follows each open file of a device from its open to its last release, wherever it travels.
//!
//! These maps are pinned. A change to their layout or meaning needs a new `PIN_FORMAT`.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::{bpf_get_current_ancestor_cgroup_id, bpf_ktime_get_boot_ns};
use aya_ebpf::helpers::{bpf_get_current_comm, bpf_get_current_pid_tgid};
use aya_ebpf::macros::{fentry, map};
use aya_ebpf::maps::{HashMap, RingBuf};
use aya_ebpf::programs::FEntryContext;

use crate::abi::{BLOCK, CHAR, OpenFile, device_key};
use crate::field::typed_field;

pub const S_IFMT: u16 = 0o170_000;
const S_IFBLK: u16 = 0o060_000;
const S_IFCHR: u16 = 0o020_000;

/// Offsets of `file.f_inode`, `inode.i_mode` and `inode.i_rdev`.
#[unsafe(no_mangle)]
pub static FILE_INODE: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
pub static INODE_MODE: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static INODE_RDEV: Global<u64> = Global::new(0);
/// How deep a job's cgroup is.
#[unsafe(no_mangle)]
static JOB_LEVEL: Global<u64> = Global::new(0);

/// The nodes to follow. A node's value becomes 1 when one of its files does not fit in `FILES`.
#[map]
static FOLLOWED: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);
/// Their open files, by the address of the `struct file`. Never an LRU: it is the proof.
#[map]
static FILES: HashMap<u64, OpenFile> = HashMap::with_max_entries(1, 0);
/// The node of each file released. Only a wake-up: when it is full, the reader is yet to come.
#[map]
static CLOSES: RingBuf = RingBuf::with_byte_size(16 << 10, 0);
/// The loader's own notes, which must last as long as the other maps.
#[map]
static NOTES: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);

/// Runs before the driver's open, and not for `O_PATH`. A file whose open fails is freed as any other.
#[fentry(function = "security_file_open")]
fn file_opened(ctx: FEntryContext) -> i32 {
    let _ = opened(ctx.arg(0));
    0
}

#[inline(always)]
fn opened(file: u64) -> Option<()> {
    let node = node_of(file)?;
    let overflowed = FOLLOWED.get_ptr_mut(node)?;
    // SAFETY: these helpers take no pointer.
    let (job, at) = unsafe {
        (bpf_get_current_ancestor_cgroup_id(JOB_LEVEL.load() as i32), bpf_ktime_get_boot_ns())
    };
    let (pid, comm) =
        (bpf_get_current_pid_tgid() >> 32, bpf_get_current_comm().unwrap_or_default());
    if FILES.insert(file, OpenFile { node, job, at, pid, comm }, 0).is_err() {
        // SAFETY: map values stay valid for as long as this program runs.
        unsafe { *overflowed = 1 };
    }
    Some(())
}

/// The [`device_key`] of a `struct file` that the verifier knows as one.
#[inline(always)]
pub fn node_of(file: u64) -> Option<u64> {
    let inode: u64 = typed_field(file, &FILE_INODE);
    let kind = match typed_field::<u16>(inode, &INODE_MODE) & S_IFMT {
        S_IFBLK => BLOCK,
        S_IFCHR => CHAR,
        _ => return None,
    };
    let number: u32 = typed_field(inode, &INODE_RDEV);
    Some(device_key(kind, number >> 20, number & 0xf_ffff))
}

/// Runs after the driver's release, unlike `security_file_release`. The address is only a key here.
#[fentry(function = "security_file_free")]
fn file_freed(ctx: FEntryContext) -> i32 {
    let file: u64 = ctx.arg(0);
    if let Some(open) = FILES.get_ptr(file) {
        // SAFETY: map values stay valid for as long as this program runs.
        let node = unsafe { (*open).node };
        let _ = FILES.remove(file);
        let _ = CLOSES.output::<u64>(&node, 0);
    }
    0
}
