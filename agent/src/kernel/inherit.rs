//! What a process would escape by leaving its cgroup for a job's, and so is put on the job's too.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use holdover_ebpf::DeviceFilter;

use super::cgroups::Cgroup;
use super::process::Membership;
use super::{During, Result, is_gone, read, write};

const LIMITS: [&str; 4] = ["memory.max", "memory.high", "memory.swap.max", "pids.max"];

/// Whether a job's process is to join the job's cgroup in the v1 device hierarchy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DevicesV1 {
    Join,
    Stay,
}

/// A path from `/proc/PID/cgroup`, fit to join to its hierarchy's top.
pub(super) fn relative(path: Option<&str>) -> &Path {
    Path::new(path.unwrap_or_default().trim_start_matches('/'))
}

/// Gives `job` the tightest limits between a process's cgroup and the top.
pub fn limits(job: &Cgroup, from: &Membership) -> Result<()> {
    for limit in LIMITS {
        // A limit that cannot be read must not pass for none.
        let value = |dir| match read(job.hierarchy().unified.join(dir).join(limit)) {
            Err(error) if is_gone(&error.source) => None,
            text => text.map(|it| it.parse::<u64>().ok()).transpose(),
        };
        let values =
            relative(from.unified()).ancestors().filter_map(value).collect::<Result<Vec<_>>>()?;
        if let Some(tightest) = values.into_iter().min() {
            write(job.unified().join(limit), &tightest.to_string())?;
        }
    }
    Ok(())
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
