//! What this kernel lets the agent do with BPF, and what is lost where it does not.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdover_ebpf::{CgroupProbe, Closes, DeviceFilter, FileProbe, Probes, Settings};
use resource_manager::MAX_HOLDS;

use crate::linux::cgroups::RootName;
use crate::linux::hierarchy::Hierarchy;

pub const DEFAULT_OPEN_FILES: u32 = 16384;
const BPFFS: &str = "/sys/fs/bpf";

pub const WITHOUT_TASK_PROBE: &str =
    "cgroup.events reports exits instead, as safely but up to 20 ms later";
pub const WITHOUT_DEVICE_FILTER: &str = "a job can open a device that it does not hold";
pub const WITHOUT_FILE_PROBES: &str = "open files are found through procfs, which misses a descriptor in a socket queue or in io_uring";
pub const WITHOUT_PINS: &str = "the file probes forget what is open when the agent restarts";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("turned off in the config")]
    TurnedOff,
    #[error(transparent)]
    Refused(#[from] Arc<holdover_ebpf::Error>),
}

/// Each part, or why it is not there.
pub struct Abilities {
    pub tasks: Result<CgroupProbe, Unavailable>,
    /// Not tried where the v1 controller does its job.
    pub filter: Option<Result<DeviceFilter, Unavailable>>,
    pub files: Result<(FileProbe, Closes), Unavailable>,
}

impl Abilities {
    /// The file probes are pinned in `pins`, or taken over from there.
    pub fn load(hierarchy: &Hierarchy, root: &RootName, files: u32, pins: Option<PathBuf>) -> Self {
        let settings = Settings {
            cgroups: MAX_HOLDS as u32,
            device_nodes: 8192,
            open_files: files,
            ring_bytes: 256 << 10,
            job_level: root.depth() + 1,
            pins,
        };
        let mut probes = match Probes::load(settings) {
            Ok(probes) => probes,
            Err(error) => return Self::none(hierarchy, Arc::new(error).into()),
        };
        let refused = |error| Unavailable::Refused(Arc::new(error));
        let tasks = CgroupProbe::attach(&mut probes).map_err(refused);
        let load_filter = || DeviceFilter::load(&mut probes).map_err(refused);
        let filter = hierarchy.devices_v1.is_none().then(load_filter);
        Self { tasks, filter, files: FileProbe::load(probes).map_err(refused) }
    }

    pub fn none(hierarchy: &Hierarchy, cause: Unavailable) -> Self {
        let filter = hierarchy.devices_v1.is_none().then(|| Err(cause.clone()));
        Self { tasks: Err(cause.clone()), filter, files: Err(cause) }
    }

    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if let Err(cause) = &self.tasks {
            caveats.push(format!("no eBPF ({cause}): {WITHOUT_TASK_PROBE}"));
        }
        if let Some(Err(cause)) = &self.filter {
            caveats.push(format!("no device filter ({cause}): {WITHOUT_DEVICE_FILTER}"));
        }
        match &self.files {
            Err(cause) => caveats.push(format!("no file probes ({cause}): {WITHOUT_FILE_PROBES}")),
            Ok((probe, _)) if probe.is_pinned() => {}
            Ok(_) => caveats.push(format!("no bpffs on {BPFFS}: {WITHOUT_PINS}")),
        }
        caveats
    }
}

/// Where the agent of this root pins its probes, if bpffs is mounted.
pub fn pins(root: &RootName) -> Option<PathBuf> {
    let mounted =
        rustix::fs::statfs(BPFFS).is_ok_and(|fs| fs.f_type as u32 == libc::BPF_FS_MAGIC as u32);
    // bpffs allows no dot in a name.
    let name = format!("holdover:{root}").replace('/', ":").replace('.', ",");
    mounted.then(|| Path::new(BPFFS).join(name))
}
