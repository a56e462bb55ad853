//! Moves a process that a user has started into one of the agent's cgroups, which exists.

use std::io;

use resource_manager::enforcement::Cpuset;

use crate::enforce::{cpuset, inherit};
use crate::linux::cgroups::{Cgroup, DevicesV1, Occupancy};
use crate::linux::process::{Membership, Process};
use crate::linux::{self, During};

/// cgroups take only a pid, so the pidfd must show the process alive both before and after.
pub(super) fn place(
    cgroup: &Cgroup,
    process: &Process,
    caller: &Membership,
    idle: &Cpuset,
    memory: u64,
    keeps_device_rules: bool,
) -> linux::Result<Occupancy> {
    let alive = || {
        let gone = io::Error::from_raw_os_error(libc::ESRCH);
        let found = if process.has_exited() { Err(gone) } else { Ok(()) };
        found.during("move a process to", cgroup.unified())
    };
    cpuset::leave_balancing_to_parent(cgroup);
    cpuset::apply(cgroup, idle)?;
    let devices =
        if keeps_device_rules { inherit::device_rules(cgroup, caller)? } else { DevicesV1::Join };
    alive()?;
    if memory > 0 {
        linux::memory::limit(cgroup, memory, process.pid())?;
    }
    cgroup.add(process.pid(), devices)?;
    alive()?;
    cgroup.occupancy()
}
