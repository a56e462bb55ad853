// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Follows each file that is opened for writing on a filesystem with a held volume, to its last release.
//!
//! These maps are pinned. A change to their layout or meaning needs a new `PIN_FORMAT`.

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_get_current_comm;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_ktime_get_ns, bpf_probe_read_kernel_str,
};
use aya_ebpf::macros::{fentry, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::FEntryContext;

use crate::abi::{Names, WrittenFile};
use crate::ancestors::find_in_ancestors;
use crate::cgroups::TASK_TGID;
use crate::field::{field, typed_field};
use crate::files::{FILE_INODE, INODE_MODE, S_IFMT};

const FMODE_WRITE: u32 = 2;
const S_IFREG: u16 = 0o100_000;
/// NFS and Lustre, whose volumes are known by their paths on the server.
const REMOTE: [u64; 2] = [0x6969, 0x0bd0_0bd0];
const MAX_DEPTH: usize = 32;

/// Offsets of the kernel's fields, which the loader sets.
#[unsafe(no_mangle)]
static FILE_MODE: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static INODE_SB: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static INODE_INO: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static SB_DEV: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
pub static TASK_LEADER: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
pub static TASK_START: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static SB_MAGIC: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static FILE_DENTRY: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static DENTRY_PARENT: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static DENTRY_NAME: Global<u64> = Global::new(0);

/// The filesystems to follow, each with the time since which none of its files has been left out.
#[map]
static FILESYSTEMS: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);
/// From a cgroup's id to its hold's.
#[map]
static HOLDS: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);
/// By the address of the `struct file`. Never an LRU: it is the proof.
#[map]
static WRITTEN: HashMap<u64, WrittenFile> = HashMap::with_max_entries(1, 0);

#[fentry(function = "security_file_open")]
fn write_opened(ctx: FEntryContext) -> i32 {
    if is_writable(ctx.arg(0)) {
        let _ = opened(ctx.arg(0));
    }
    0
}

#[inline(always)]
pub fn is_writable(file: u64) -> bool {
    typed_field::<u32>(file, &FILE_MODE) & FMODE_WRITE != 0
}

#[inline(always)]
fn opened(file: u64) -> Option<()> {
    let whole_since = FILESYSTEMS.get_ptr_mut(filesystem_of(file)?)?;
    let hold = find_in_ancestors(|id| HOLDS.get_ptr(id));
    // SAFETY: map values stay valid for as long as this program runs, and the helper takes nothing.
    let (hold, task) = unsafe { (hold.map_or(0, |hold| *hold), bpf_get_current_task()) };
    let comm = bpf_get_current_comm().unwrap_or_default();
    if WRITTEN.insert(file, WrittenFile { hold, comm, ..describe(file, task)? }, 0).is_err() {
        // SAFETY: as above.
        unsafe { *whole_since = bpf_ktime_get_ns() };
    }
    Some(())
}

/// `None` unless it is a regular file.
#[inline(always)]
fn filesystem_of(file: u64) -> Option<u64> {
    let inode: u64 = field(file, &FILE_INODE)?;
    field::<u16>(inode, &INODE_MODE).filter(|mode| mode & S_IFMT == S_IFREG)?;
    field::<u32>(field(inode, &INODE_SB)?, &SB_DEV).map(u64::from)
}

/// A regular file of a task's, without the hold and the task's name.
#[inline(always)]
pub fn describe(file: u64, task: u64) -> Option<WrittenFile> {
    let (filesystem, inode) = (filesystem_of(file)?, field::<u64>(file, &FILE_INODE)?);
    let is_remote = REMOTE.contains(&field(field(inode, &INODE_SB)?, &SB_MAGIC)?);
    Some(WrittenFile {
        filesystem,
        inode: field(inode, &INODE_INO)?,
        hold: 0,
        born: field(field(task, &TASK_LEADER)?, &TASK_START)?,
        pid: field::<u32>(task, &TASK_TGID)?.into(),
        comm: [0; 16],
        above: if is_remote { Names::ANY } else { names_above(file).unwrap_or(Names::ANY) },
    })
}

/// Its own name is among them, since a volume can be one file.
#[inline(always)]
fn names_above(file: u64) -> Option<Names> {
    let (mut names, mut dentry) = (Names::default(), field::<u64>(file, &FILE_DENTRY)?);
    for _ in 0..MAX_DEPTH {
        let parent = field(dentry, &DENTRY_PARENT)?;
        if parent == dentry {
            return Some(names);
        }
        let (mut name, text) = ([0_u64; 4], field::<u64>(dentry, &DENTRY_NAME)?);
        // SAFETY: the helper checks the address, and writes no more than the array's size.
        unsafe {
            bpf_probe_read_kernel_str(
                (&raw mut name).cast(),
                size_of_val(&name) as u32,
                text as *const _,
            )
        };
        names.add(&name);
        dentry = parent;
    }
    None
}

/// A mapping keeps its file, so this runs after the last is gone too.
#[fentry(function = "security_file_free")]
fn write_freed(ctx: FEntryContext) -> i32 {
    let file: u64 = ctx.arg(0);
    // A lookup takes no lock, unlike a removal.
    if is_writable(file) && WRITTEN.get_ptr(file).is_some() {
        let _ = WRITTEN.remove(file);
    }
    0
}
