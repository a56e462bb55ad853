//! The CFS quota, which can only throttle a cgroup that has its CPUs to itself.

use super::cgroups::Cgroup;
use super::{Result, read, unless_gone, write};

/// Takes a cgroup's quota away, if it has one.
pub fn lift(cgroup: &Cgroup) -> Result<()> {
    let (file, none) = match cgroup.cpu_v1() {
        Some(dir) => (dir.join("cpu.cfs_quota_us"), "-1"),
        None => (cgroup.unified().join("cpu.max"), "max"),
    };
    let lift = |now: String| if now.starts_with(none) { Ok(()) } else { write(&file, none) };
    unless_gone(read(&file).and_then(lift))
}
