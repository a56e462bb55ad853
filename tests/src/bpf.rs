//! The few BPF calls with which tests look at, or crowd, their own agent and cgroups.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MAP_UPDATE: i32 = 2;
const MAP_DELETE: i32 = 3;
const PROG_LOAD: i32 = 5;
const OBJ_GET: i32 = 7;
const PROG_ATTACH: i32 = 8;
const MAP_BY_ID: i32 = 14;
const PROG_QUERY: i32 = 16;
const ENABLE_STATS: i32 = 32;
const DEVICE_PROGRAM: u64 = 15;
const DEVICE_HOOK: u64 = 6;
const ALLOW_MULTI: u64 = 2;

/// Gives the result, and `bpf_attr` as the kernel left it.
///
/// # Safety
///
/// Each address in `start` must be of as much memory as the command reads.
unsafe fn bpf(command: i32, start: &[u64]) -> io::Result<(i32, [u64; 16])> {
    let mut attr = [0; 16];
    attr[..start.len()].copy_from_slice(start);
    // SAFETY: the size is the array's, and the caller answers for the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attr, size_of_val(&attr)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok((result as i32, attr)),
    }
}

fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

/// An agent's map of watched cgroups, which is the one with values of one byte.
fn watched(pid: u32) -> OwnedFd {
    let all = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let mut all = all.filter_map(|fd| std::fs::read_to_string(fd.path()).ok());
    let info =
        all.find(|info| info.contains("key_size:\t8\nvalue_size:\t1\n")).expect("no such map");
    let id = info.lines().find_map(|line| line.strip_prefix("map_id:\t")).unwrap().parse().unwrap();
    // SAFETY: the call takes no address, and gives a new descriptor.
    unsafe { OwnedFd::from_raw_fd(bpf(MAP_BY_ID, &[id]).unwrap().0) }
}

pub fn fill_watched(pid: u32) {
    let map = watched(pid);
    let insert = |key: u64| {
        let address = &raw const key as u64;
        // SAFETY: it reads a key of 8 bytes, and a value of one.
        unsafe { bpf(MAP_UPDATE, &[map.as_raw_fd() as u64, address, address]) }.err()
    };
    assert_eq!((1 << 60..).find_map(insert).unwrap().raw_os_error(), Some(libc::E2BIG));
}

/// Makes an agent's probe silent about a cgroup, behind its back.
pub fn unwatch(pid: u32, cgroup: &str) {
    let (map, key) = (watched(pid), std::fs::metadata(cgroup).unwrap().ino());
    // SAFETY: it reads a key of 8 bytes.
    unsafe { bpf(MAP_DELETE, &[map.as_raw_fd() as u64, &raw const key as u64]) }.unwrap();
}

/// Takes away an agent's inotify watch on a cgroup's `cgroup.events`, behind its back. Returns its inotify.
pub fn unwatch_file(pid: u32, cgroup: &str) -> OwnedFd {
    let inode = std::fs::metadata(format!("{cgroup}/cgroup.events")).unwrap().ino();
    let mut all = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let (fd, watch) = all
        .find_map(|entry| {
            let info = std::fs::read_to_string(entry.path()).ok()?;
            let line = info.lines().find(|line| line.contains(&format!(" ino:{inode:x} ")))?;
            let watch =
                i32::from_str_radix(line.strip_prefix("inotify wd:")?.split(' ').next()?, 16);
            Some((entry.file_name().to_str()?.parse::<i32>().ok()?, watch.ok()?))
        })
        .expect("no such watch");
    // SAFETY: the calls take only integers, and the first two each give a new descriptor.
    unsafe {
        let process = OwnedFd::from_raw_fd(libc::syscall(libc::SYS_pidfd_open, pid, 0) as i32);
        let copy =
            OwnedFd::from_raw_fd(
                libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0) as i32
            );
        assert_eq!(libc::inotify_rm_watch(copy.as_raw_fd(), watch), 0);
        copy
    }
}

/// Keeps a cgroup from devices with this minor number, as systemd's `DevicePolicy` would.
pub fn deny_minor(cgroup: &str, minor: u64) {
    // r2 = the minor; r0 = 1; if r2 != minor, skip one; r0 = 0; exit.
    let code = [0x8_1261, pair(0xb7, 1), pair(0x1_0255, minor), 0xb7, 0x95];
    let cgroup = File::open(cgroup).unwrap();
    let load =
        [pair(DEVICE_PROGRAM, code.len() as u64), code.as_ptr() as u64, c"GPL".as_ptr() as u64];
    // SAFETY: the first call reads that many instructions and a C string, and gives a new descriptor.
    unsafe {
        let program = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load).unwrap().0);
        let both = pair(cgroup.as_raw_fd() as u64, program.as_raw_fd() as u64);
        bpf(PROG_ATTACH, &[both, pair(DEVICE_HOOK, ALLOW_MULTI)]).unwrap();
    }
}

/// The kernel times every BPF program for as long as this is open.
pub fn enable_stats() -> OwnedFd {
    // SAFETY: the call takes no address, and gives a new descriptor.
    unsafe { OwnedFd::from_raw_fd(bpf(ENABLE_STATS, &[]).unwrap().0) }
}

/// For how many nanoseconds a pinned program has run while it was timed, and how often.
pub fn run_time(pin: &Path) -> [u64; 2] {
    let path = CString::new(pin.as_os_str().as_encoded_bytes()).unwrap();
    // SAFETY: it reads the C string, and gives a new descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(OBJ_GET, &[path.as_ptr() as u64]).unwrap().0) };
    let info =
        std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd())).unwrap();
    ["run_time_ns:", "run_cnt:"].map(|key| {
        info.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().parse().unwrap()
    })
}

/// How many device filters a directory of cgroup v2 has. `None` for one of v1.
pub fn device_filters(cgroup: &Path) -> Option<u32> {
    let cgroup = File::open(cgroup).unwrap();
    // SAFETY: with no list to fill, it takes no address.
    let (_, attr) =
        unsafe { bpf(PROG_QUERY, &[pair(cgroup.as_raw_fd() as u64, DEVICE_HOOK)]) }.ok()?;
    Some(attr[3] as u32)
}
