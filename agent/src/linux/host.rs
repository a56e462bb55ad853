//! The node itself, for an agent that runs in a container on it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// The inode numbers that the kernel reserves for the first pid and cgroup namespaces.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
const FIRST_CGROUP_NAMESPACE: u64 = 0xefff_fffb;

static CONTAINED: AtomicBool = AtomicBool::new(false);

/// From now on, takes the node's files and mounts to be those of its first process.
///
/// Fails where the agent would not see every process and cgroup as the node does.
pub fn look_outward() -> Result<(), String> {
    let namespace =
        |of, kind| fs::metadata(format!("/proc/{of}/ns/{kind}")).map(|it| it.ino()).ok();
    if namespace("self", "pid") != Some(FIRST_PID_NAMESPACE) {
        return Err("the agent is in a private pid namespace, and cannot see the node's processes; set hostPID: true".into());
    }
    if namespace("self", "cgroup") != Some(FIRST_CGROUP_NAMESPACE) {
        return Err("the agent is in a private cgroup namespace, and cannot tell whose a process is; set privileged: true".into());
    }
    CONTAINED.store(
        namespace("1", "mnt").is_some_and(|it| Some(it) != namespace("self", "mnt")),
        Ordering::Relaxed,
    );
    Ok(())
}

/// The name under `/proc` of a process that has the node's mounts.
pub fn process() -> &'static str {
    if CONTAINED.load(Ordering::Relaxed) { "1" } else { "self" }
}

/// Where the agent finds one of the node's files.
pub fn path(path: impl AsRef<Path>) -> PathBuf {
    let root = if CONTAINED.load(Ordering::Relaxed) { "/proc/1/root" } else { "/" };
    Path::new(root).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

/// The node's mount namespace, if the agent is in another.
pub fn mount_namespace() -> std::io::Result<Option<File>> {
    CONTAINED.load(Ordering::Relaxed).then(|| File::open("/proc/1/ns/mnt")).transpose()
}

/// One of the node's paths without its symbolic links, which lead where they do on the node. Can block.
pub fn real_path(linked: &Path) -> Option<PathBuf> {
    let (root, flags) = (File::open(path("/")).ok()?, OFlags::PATH | OFlags::CLOEXEC);
    let file = openat2(root, linked, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
