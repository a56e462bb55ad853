//! The BPF calls on device filters that aya does not make.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const BPF_OBJ_PIN: libc::c_long = 6;
const BPF_PROG_ATTACH: libc::c_long = 8;
const BPF_PROG_GET_FD_BY_ID: libc::c_long = 13;
const BPF_PROG_QUERY: libc::c_long = 16;
const BPF_LINK_CREATE: libc::c_long = 28;
const BPF_F_QUERY_EFFECTIVE: u32 = 1;
/// The kernel allows 64 on each level.
const MAX_FILTERS: usize = 1024;
const BPF_CGROUP_DEVICE: u32 = 6;
const BPF_F_ALLOW_MULTI: u32 = 2;

/// Attaches a filter through a link that only its pin keeps. aya cannot pin a link of this kind.
pub fn attach_pinned(
    program: BorrowedFd<'_>,
    cgroup: BorrowedFd<'_>,
    pin: &Path,
) -> io::Result<()> {
    /// `bpf_attr` for the second command.
    #[repr(C)]
    struct Pin {
        path: u64,
        fd: u32,
        flags: u32,
    }
    let [cgroup, program] = [cgroup, program].map(|fd| fd.as_raw_fd().cast_unsigned());
    let (path, mut attr) =
        (CString::new(pin.as_os_str().as_bytes())?, [program, cgroup, BPF_CGROUP_DEVICE, 0]);
    // SAFETY: `attr` is the start of `bpf_attr` for this command, and the result is a new descriptor.
    let link = unsafe { OwnedFd::from_raw_fd(bpf(BPF_LINK_CREATE, &mut attr)?) };
    let mut attr =
        Pin { path: path.as_ptr() as u64, fd: link.as_raw_fd().cast_unsigned(), flags: 0 };
    // SAFETY: the kernel reads the C string, which outlives the call.
    unsafe { bpf(BPF_OBJ_PIN, &mut attr) }.map(drop)
}

/// aya attaches only through a link, which would end with this process unless bpffs were there to pin it.
pub fn attach_without_link(program: BorrowedFd<'_>, cgroup: BorrowedFd<'_>) -> io::Result<()> {
    let [cgroup, program] = [cgroup, program].map(|fd| fd.as_raw_fd().cast_unsigned());
    let mut attr: [u32; 4] = [cgroup, program, BPF_CGROUP_DEVICE, BPF_F_ALLOW_MULTI];
    // SAFETY: `attr` is the start of `bpf_attr` for this command, and has no pointers.
    unsafe { bpf(BPF_PROG_ATTACH, &mut attr) }.map(drop)
}

/// The ids of the filters on a cgroup and above it. aya lists only its own, as links that detach them.
pub fn effective_filters(cgroup: BorrowedFd<'_>) -> io::Result<BTreeSet<u32>> {
    /// `bpf_attr` for this command.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        cgroup: u32,
        kind: u32,
        flags: u32,
        attach_flags: u32,
        ids: u64,
        count: u32,
        /// Later kernels write here, whatever size they are given.
        rest: [u32; 9],
    }
    let mut ids = [0_u32; MAX_FILTERS];
    let mut query = Query {
        cgroup: cgroup.as_raw_fd().cast_unsigned(),
        kind: BPF_CGROUP_DEVICE,
        flags: BPF_F_QUERY_EFFECTIVE,
        ids: ids.as_mut_ptr() as u64,
        count: MAX_FILTERS as u32,
        ..Query::default()
    };
    // SAFETY: the kernel writes within `query`, and at most `count` ids to `ids`, which has that many.
    unsafe { bpf(BPF_PROG_QUERY, &mut query) }?;
    Ok(ids.into_iter().take(query.count as usize).collect())
}

pub fn open_program(mut id: u32) -> io::Result<OwnedFd> {
    // SAFETY: `bpf_attr` for this command starts with the id, and the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(BPF_PROG_GET_FD_BY_ID, &mut id)?)) }
}

/// Safety: `attr` must be a valid start of `bpf_attr` for `command`. The kernel takes the rest as zero.
unsafe fn bpf<T>(command: libc::c_long, attr: &mut T) -> io::Result<i32> {
    // SAFETY: the size is that of `attr`, and the caller guarantees its contents.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
