//! The device rules that a process would escape by leaving its cgroup, and so are put on its job's too.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use holdover_ebpf::DeviceFilter;

use crate::linux::cgroups::{Cgroup, DevicesV1};
use crate::linux::process::Membership;
use crate::linux::{During, Result, read};

/// A path from `/proc/PID/cgroup`, fit to join to its hierarchy's top.
pub(super) fn relative(path: Option<&str>) -> &Path {
    Path::new(path.unwrap_or_default().trim_start_matches('/'))
}

/// Keeps `job` from the devices that a process's cgroups keep it from.
pub fn device_rules(job: &Cgroup, from: &Membership) -> Result<DevicesV1> {
    let open = |dir: &Path| File::open(dir).during("open", dir);
    let theirs = job.hierarchy().unified.join(relative(from.unified()));
    DeviceFilter::inherit(open(&theirs)?.as_fd(), open(&job.unified())?.as_fd())
        .map_err(io::Error::other)
        .during("copy the device rules of", theirs)?;

    let (Some(top), Some(ours)) = (&job.hierarchy().devices_v1, job.devices_v1()) else {
        return Ok(DevicesV1::Join);
    };
    // A list of what is allowed cannot be copied: lifting one of the agent's own rules would add to it.
    let list = |dir: &Path| read(dir.join("devices.list"));
    let confined = list(&top.join(relative(from.v1("devices"))))? != list(&ours)?;
    Ok(if confined { DevicesV1::Stay } else { DevicesV1::Join })
}
