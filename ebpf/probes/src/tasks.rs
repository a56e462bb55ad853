// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Iterators over the node's tasks, which run only while they are read. Each goes by rising pid.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated::bpf_seq_write;

use crate::abi::{NodeUse, Thread};
use crate::cgroups::TASK_TGID;
use crate::field::typed_field;
use crate::files::node_of;
use crate::writes::{TASK_LEADER, TASK_START, describe, is_writable};

const PF_KTHREAD: u32 = 0x0020_0000;
const O_PATH: u32 = 0o10_000_000;

/// Offsets of the kernel's fields, which the loader sets.
#[unsafe(no_mangle)]
static TASK_FLAGS: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_ON_CPU: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_NVCSW: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_NIVCSW: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_EXECS: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_FILES: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_MM: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static FILES_USERS: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static MM_USERS: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static FILE_FLAGS: Global<u64> = Global::new(0);
#[unsafe(no_mangle)]
static VMA_FILE: Global<u64> = Global::new(0);

/// `bpf_iter__task`, `bpf_iter__task_file` or `bpf_iter__task_vma`. Each is a row of words, and starts with a
/// `bpf_iter_meta` and the task. aya has no macro for these programs.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Context(*const u64);

impl Context {
    /// After the last item, the program runs once more with null pointers.
    #[inline(always)]
    fn pointer(self, index: usize) -> Option<u64> {
        // SAFETY: the verifier checks the index.
        Some(unsafe { self.0.add(index).read_volatile() }).filter(|pointer| *pointer != 0)
    }

    /// The file that an area maps.
    #[inline(always)]
    fn mapped_file(self) -> Option<u64> {
        Some(typed_field(self.pointer(2)?, &VMA_FILE)).filter(|file| *file != 0)
    }

    /// If the reader's buffer is full, the kernel runs the program again for the same item.
    #[inline(always)]
    fn write<T>(self, record: &T) {
        // SAFETY: the `seq_file` is the first word of `bpf_iter_meta`, and the helper reads only the record.
        unsafe {
            let file = (self.0.read() as *const u64).read();
            bpf_seq_write(file as *mut _, (&raw const *record).cast(), size_of::<T>() as u32);
        }
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn list_threads(ctx: Context) -> i32 {
    let Some(task) = ctx.pointer(1) else { return 0 };
    if typed_field::<u32>(task, &TASK_FLAGS) & PF_KTHREAD != 0 {
        return 0;
    }
    // Before the switches: a run that has ended by now is counted in those.
    let is_on_cpu = typed_field::<u8>(task, &TASK_ON_CPU) != 0;
    let leader: u64 = typed_field(task, &TASK_LEADER);
    let (files, mm): (u64, u64) = (typed_field(task, &TASK_FILES), typed_field(task, &TASK_MM));
    let users: u32 = typed_field(files, &FILES_USERS);
    let is_plain = !is_on_cpu
        && files == typed_field::<u64>(leader, &TASK_FILES)
        && users == typed_field::<u32>(mm, &MM_USERS);
    ctx.write(&Thread {
        pid: typed_field(task, &TASK_TGID),
        sharers: if is_plain { users } else { 0 },
        born: typed_field(task, &TASK_START),
        switches: typed_field::<u64>(task, &TASK_NVCSW) + typed_field::<u64>(task, &TASK_NIVCSW),
        execs: typed_field(task, &TASK_EXECS),
    });
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
extern "C" fn list_open(ctx: Context) -> i32 {
    if let Some(task) = ctx.pointer(1)
        && let Some(file) = ctx.pointer(3)
        && typed_field::<u32>(file, &FILE_FLAGS) & O_PATH == 0
        && let Some(node) = node_of(file)
    {
        // SAFETY: the third word starts with the descriptor's number.
        let fd = unsafe { ctx.0.add(2).cast::<i32>().read_volatile() };
        ctx.write(&NodeUse { node, pid: typed_field(task, &TASK_TGID), fd });
    }
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_vma")]
extern "C" fn list_mapped(ctx: Context) -> i32 {
    if let Some(task) = ctx.pointer(1)
        && let Some(file) = ctx.mapped_file()
        && let Some(node) = node_of(file)
    {
        ctx.write(&NodeUse { node, pid: typed_field(task, &TASK_TGID), fd: -1 });
    }
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
extern "C" fn list_written(ctx: Context) -> i32 {
    report_written(ctx, ctx.pointer(3))
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_vma")]
extern "C" fn list_written_maps(ctx: Context) -> i32 {
    report_written(ctx, ctx.mapped_file())
}

#[inline(always)]
fn report_written(ctx: Context, file: Option<u64>) -> i32 {
    if let Some(task) = ctx.pointer(1)
        && let Some(file) = file
        && is_writable(file)
        && let Some(written) = describe(file, task)
    {
        ctx.write(&written);
    }
    0
}
