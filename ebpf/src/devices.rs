//! The device filter for cgroup v2, which has no device controller.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{HashMap, MapData};
use aya::programs::{CgroupDevice, ProgramFd};
use libc::{EINVAL, ENOSYS, EPERM};

use crate::abi::{BLOCK, CHAR, device_key};
use crate::object::program;
use crate::syscall::{attach_without_link, effective_filters, open_program};
use crate::{CgroupId, Error, Probes, during};

/// No cgroup has this id.
const NOBODY: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceNumber {
    Block(u32, u32),
    Char(u32, u32),
}

impl DeviceNumber {
    pub(crate) fn from_key(key: u64) -> Self {
        let (major, minor) = (key as u32 >> 20, key as u32 & 0xf_ffff);
        let kind = if key >> 32 == u64::from(BLOCK) { Self::Block } else { Self::Char };
        kind(major, minor)
    }

    pub(crate) fn key(self) -> u64 {
        match self {
            Self::Block(major, minor) => device_key(BLOCK, major, minor),
            Self::Char(major, minor) => device_key(CHAR, major, minor),
        }
    }
}

/// Lets only a node's owner open it. Nodes that it is not told of stay open to all.
pub struct DeviceFilter {
    owners: HashMap<MapData, u64, u64>,
    program: ProgramFd,
}

impl DeviceFilter {
    /// Loads the filter. It has no effect before [`Self::attach`].
    pub fn load(probes: &mut Probes) -> Result<Self, Error> {
        let program: &mut CgroupDevice = program(&mut probes.ebpf, "guard_devices")?;
        program.load().map_err(during("loading the device filter"))?;
        let program = program.fd().map_err(during("loading the device filter"))?;
        let program = program.try_clone().map_err(during("keeping the device filter"))?;
        Ok(Self { owners: probes.take_map("OWNERS")?, program })
    }

    /// Reserves a node for the tasks in and below `owner`, or with `None` for nobody.
    pub fn reserve(&mut self, node: DeviceNumber, owner: Option<CgroupId>) -> Result<(), Error> {
        let owner = owner.map_or(NOBODY, |cgroup| cgroup.0);
        self.owners.insert(node.key(), owner, 0).map_err(during("reserving a device"))
    }

    /// Opens a reserved node to all.
    pub fn release(&mut self, node: DeviceNumber) -> Result<(), Error> {
        self.owners.remove(&node.key()).map_err(during("releasing a device"))
    }

    /// Filters everything below `cgroup`, then takes off the filters that were on it before.
    ///
    /// The filter stays until the cgroup is removed, so it holds while the agent is down.
    pub fn attach(&self, cgroup: BorrowedFd<'_>) -> Result<(), Error> {
        let earlier = CgroupDevice::query(cgroup).map_err(during("listing device filters"))?;
        if let Err(error) = attach_without_link(self.program.as_fd(), cgroup) {
            // Dropping these detaches them, and an old filter is better than none.
            std::mem::forget(earlier);
            return Err(during("attaching the device filter")(error));
        }
        drop(earlier);
        Ok(())
    }

    /// Attaches to `to` each filter that is in effect on `from` and not on `to`, whoever loaded it.
    ///
    /// It does nothing where the kernel has no such filters, or does not let this process see them.
    pub fn inherit(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<(), Error> {
        let theirs = match effective_filters(from) {
            Err(error) if let Some(ENOSYS | EINVAL | EPERM) = error.raw_os_error() => return Ok(()),
            listed => listed.map_err(during("listing device filters"))?,
        };
        let ours = effective_filters(to).map_err(during("listing device filters"))?;
        for id in theirs.difference(&ours) {
            let program = open_program(*id).map_err(during("opening a device filter"))?;
            attach_without_link(program.as_fd(), to)
                .map_err(during("attaching a device filter"))?;
        }
        Ok(())
    }

    pub fn detach_all(cgroup: BorrowedFd<'_>) -> Result<(), Error> {
        CgroupDevice::query(cgroup).map(drop).map_err(during("listing device filters"))
    }
}
