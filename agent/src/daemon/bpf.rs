//! What this kernel lets the agent do with BPF, and what is lost where it does not.

use std::path::{Path, PathBuf};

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

/// Each part, or why the kernel refused it.
pub struct Abilities {
    pub tasks: Result<CgroupProbe, String>,
    /// Not tried where the v1 controller does its job.
    pub filter: Option<Result<DeviceFilter, String>>,
    pub files: Result<(FileProbe, Closes), String>,
}

impl Abilities {
    /// The file probes are pinned in `pins`, or taken over from there.
    pub fn load(
        hierarchy: &Hierarchy,
        root: &RootName,
        open_files: u32,
        pins: Option<PathBuf>,
    ) -> Self {
        let settings = Settings {
            cgroups: MAX_HOLDS as u32,
            device_nodes: 8192,
            open_files,
            ring_bytes: 256 << 10,
            job_level: root.depth() + 1,
            pins,
        };
        let mut probes = match Probes::load(settings) {
            Ok(probes) => probes,
            Err(error) => return Self::none(hierarchy, &error.to_string()),
        };
        let words = |error: holdover_ebpf::Error| error.to_string();
        Self {
            tasks: CgroupProbe::attach(&mut probes).map_err(words),
            filter: hierarchy
                .devices_v1
                .is_none()
                .then(|| DeviceFilter::load(&mut probes).map_err(words)),
            files: FileProbe::load(probes).map_err(words),
        }
    }

    pub fn none(hierarchy: &Hierarchy, cause: &str) -> Self {
        let filter = hierarchy.devices_v1.is_none().then(|| Err(cause.to_owned()));
        Self { tasks: Err(cause.to_owned()), filter, files: Err(cause.to_owned()) }
    }

    pub fn caveats(&self) -> Vec<String> {
        let lack = |what, cause: Option<&String>, effect| {
            cause.map(|cause| format!("no {what} ({cause}): {effect}"))
        };
        let unpinned = self.files.as_ref().is_ok_and(|(probe, _)| !probe.is_pinned());
        let caveats = [
            lack("eBPF", self.tasks.as_ref().err(), WITHOUT_TASK_PROBE),
            lack(
                "device filter",
                self.filter.as_ref().and_then(|it| it.as_ref().err()),
                WITHOUT_DEVICE_FILTER,
            ),
            lack("file probes", self.files.as_ref().err(), WITHOUT_FILE_PROBES),
            unpinned.then(|| format!("no bpffs on {BPFFS}: {WITHOUT_PINS}")),
        ];
        caveats.into_iter().flatten().collect()
    }
}

/// Where the agent of this root pins its probes, if bpffs is mounted.
pub fn pins(root: &RootName) -> Option<PathBuf> {
    let mounted =
        rustix::fs::statfs(BPFFS).is_ok_and(|it| it.f_type as u32 == libc::BPF_FS_MAGIC as u32);
    // bpffs allows no dot in a name.
    let name = format!("holdover:{root}").replace('/', ":").replace('.', ",");
    mounted.then(|| Path::new(BPFFS).join(name))
}
