//! The device filter on the pods' cgroup, which goes on while no agent runs.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{HashMap, MapData, MapError};
use aya::programs::links::FdLink;
use aya::programs::{BtfTracePoint, CgroupDevice, ProgramFd};

use crate::object::{FENCE_FILTER, program};
use crate::pins::Pins;
use crate::{CgroupId, DeviceNumber, Error, Probes, abi, during, retain, syscall};

/// The programs that open a device when its holders have gone, and their tracepoints.
const OPENERS: [(&str, &str); 2] =
    [("fence_emptied", "cgroup_notify_populated"), ("fence_removed", "cgroup_rmdir")];

// SAFETY: it is `repr(C)` with no padding, and any bytes are valid for its integers.
unsafe impl aya::Pod for abi::Fenced {}

#[derive(Default)]
pub struct FenceRules {
    /// Each node to close, and the cgroups for as long as whose tasks. Only the first seven count.
    pub devices: BTreeMap<DeviceNumber, Vec<CgroupId>>,
    /// These may open any, however new they are.
    pub admitted: BTreeSet<CgroupId>,
}

/// It attaches nothing until it has a device to close.
pub struct DeviceFence {
    pins: Pins,
    filter: ProgramFd,
    openers: Vec<(&'static str, BtfTracePoint)>,
    fenced: HashMap<MapData, u64, abi::Fenced>,
    occupied: HashMap<MapData, u64, u32>,
    admitted: HashMap<MapData, u64, u32>,
}

impl DeviceFence {
    /// `None` if it has no directory in bpffs. It takes over what an earlier agent has pinned there.
    pub fn load(probes: &mut Probes) -> Result<Option<Self>, Error> {
        let Some(pins) = probes.fence_pins.take() else { return Ok(None) };
        let step = "loading the device fence";
        let mut openers = Vec::new();
        for (name, tracepoint) in OPENERS {
            let program: &mut BtfTracePoint = program(&mut probes.ebpf, name)?;
            let info = program.load(tracepoint, &probes.btf).and_then(|()| program.info());
            // SAFETY: it has just been loaded as a program of this kind.
            let own = info
                .and_then(|info| unsafe { BtfTracePoint::from_program_info(info, name.into()) });
            openers.push((name, own.map_err(during(step))?));
        }
        let filter: &mut CgroupDevice = program(&mut probes.ebpf, FENCE_FILTER)?;
        filter.load().map_err(during(step))?;
        Ok(Some(Self {
            pins,
            filter: filter.fd().map_err(during(step))?.try_clone().map_err(during(step))?,
            openers,
            fenced: probes.take_map("FENCED")?,
            occupied: probes.take_map("OCCUPIED")?,
            admitted: probes.take_map("ADMITTED")?,
        }))
    }

    /// Filters all below `cgroup` for as long as the pins are there. Does nothing if it is attached.
    pub fn attach(&mut self, cgroup: BorrowedFd<'_>) -> Result<(), Error> {
        if self.pins.are_whole() {
            return Ok(());
        }
        let step = "attaching the device fence";
        for (name, program) in &mut self.openers {
            let link =
                program.attach().and_then(|id| program.take_link(id)).map_err(during(step))?;
            let _ = std::fs::remove_file(self.pins.link(name));
            FdLink::from(link).pin(self.pins.link(name)).map_err(during(step))?;
        }
        syscall::attach_pinned(self.filter.as_fd(), cgroup, &self.pins.link(FENCE_FILTER))
            .map_err(during(step))
    }

    /// Whatever opens comes before whatever closes, so no container is shut out for a moment.
    ///
    /// A node that was open until now stays open to the `newest` cgroup, and to all older ones.
    pub fn set(
        &mut self,
        FenceRules { devices, admitted }: &FenceRules,
        newest: impl FnOnce() -> io::Result<CgroupId>,
    ) -> Result<(), Error> {
        let step = "updating the device fence";
        let newest = LazyCell::new(newest);
        retain(&mut self.fenced, |key| devices.contains_key(&DeviceNumber::from_key(key)));
        for cgroup in admitted {
            self.admitted.insert(cgroup.0, 0, 0).map_err(during(step))?;
        }
        for (node, holders) in devices {
            let newest = match self.fenced.get(&node.key(), 0) {
                Ok(earlier) => earlier.newest,
                Err(MapError::KeyNotFound) => match &*newest {
                    Ok(cgroup) => cgroup.0,
                    Err(error) => return Err(Error::Refused { step, cause: error.to_string() }),
                },
                Err(error) => return Err(during(step)(error)),
            };
            let holders = std::array::from_fn(|at| holders.get(at).map_or(0, |cgroup| cgroup.0));
            for holder in holders.iter().filter(|holder| **holder != 0) {
                self.occupied.insert(holder, 0, 0).map_err(during(step))?;
            }
            self.fenced
                .insert(node.key(), abi::Fenced { newest, holders }, 0)
                .map_err(during(step))?;
        }
        retain(&mut self.occupied, |id| {
            devices.values().any(|holders| holders.contains(&CgroupId(id)))
        });
        retain(&mut self.admitted, |id| admitted.contains(&CgroupId(id)));
        Ok(())
    }
}
