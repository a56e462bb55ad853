//! The node itself, for an agent that runs in a container on it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

/// The inode numbers that the kernel reserves for the first pid and cgroup namespaces.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
const FIRST_CGROUP_NAMESPACE: u64 = 0xefff_fffb;

static CONTAINED: AtomicBool = AtomicBool::new(false);

/// The agent would not see every process and cgroup as the node does.
#[derive(Debug, thiserror::Error)]
#[error("the agent is in a private {0} namespace, and {1}")]
pub struct PrivateNamespace(&'static str, &'static str);

/// From now on, takes the node's files and mounts to be those of its first process.
pub fn use_init_mounts() -> Result<(), PrivateNamespace> {
    if namespace("self", "pid").ok() != Some(FIRST_PID_NAMESPACE) {
        return Err(PrivateNamespace("pid", "cannot see the node's processes; set hostPID: true"));
    }
    if namespace("self", "cgroup").ok() != Some(FIRST_CGROUP_NAMESPACE) {
        let effect = "cannot tell whose a process is; set privileged: true";
        return Err(PrivateNamespace("cgroup", effect));
    }
    let ours = namespace("self", "mnt").ok();
    CONTAINED.store(namespace("1", "mnt").is_ok_and(|init| Some(init) != ours), Ordering::Relaxed);
    Ok(())
}

/// The inode number of one of a process's namespaces.
pub fn namespace(process: &str, kind: &str) -> std::io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino())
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
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let root = File::open(path("/")).ok()?;
    let file = openat2(root, linked, how.resolve(ResolveFlag::RESOLVE_IN_ROOT)).ok()?;
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
