//! What this kernel lets the agent do with BPF, and what is lost where it does not.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use holdover_ebpf::{
    CgroupProbe, Closes, DeviceFence, DeviceFilter, FileProbe, KernelTypes, PinDirs, Probes,
    Settings, TaskIterators, WriteProbe, WrittenFiles,
};
use resource_manager::MAX_HOLDS;

use crate::linux::cgroups::RootName;
use crate::linux::hierarchy::Hierarchy;

pub const DEFAULT_OPEN_FILES: u32 = 16384;
const BPFFS: &str = "/sys/fs/bpf";

pub const WITHOUT_TASK_PROBE: &str =
    "cgroup.events reports exits instead, as safely but up to 20 ms later";
const WITHOUT_ITERATORS: &str =
    "each scan reads every process, and fails if new ones start faster than that";
pub const WITHOUT_DEVICE_FILTER: &str = "a job can open a device that it does not hold";
pub const WITHOUT_FILE_PROBES: &str = "open files are found through procfs, which misses a descriptor in a socket queue or in io_uring, and a volume's file that was sent to an older process";
const WITHOUT_FENCE: &str =
    "a container that starts while the supervisor is down can open a holdover's device";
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
    pub iterators: Result<TaskIterators, Unavailable>,
    /// Not tried where the v1 controller does its job.
    pub filter: Option<Result<DeviceFilter, Unavailable>>,
    pub files: Result<(FileProbe, Closes, (WriteProbe, WrittenFiles)), Unavailable>,
    /// Tried only where it has a directory in bpffs.
    pub fence: Option<Result<DeviceFence, Unavailable>>,
}

impl Abilities {
    /// What outlasts the agent is pinned in `pins`, or taken over from there.
    pub fn load(
        types: Result<KernelTypes, holdover_ebpf::Error>,
        hierarchy: &Hierarchy,
        root: &RootName,
        files: u32,
        pins: PinDirs,
    ) -> Self {
        let settings = Settings {
            cgroups: MAX_HOLDS as u32,
            device_nodes: 8192,
            open_files: files,
            ring_bytes: 256 << 10,
            job_level: root.depth() + 1,
            pins,
        };
        let mut probes = match types.and_then(|types| Probes::load(types, settings)) {
            Ok(probes) => probes,
            Err(error) => return Self::none(hierarchy, Arc::new(error).into()),
        };
        let refused = |error| Unavailable::Refused(Arc::new(error));
        let tasks = CgroupProbe::attach(&mut probes).map_err(refused);
        let iterators = TaskIterators::load(&mut probes).map_err(refused);
        let load_filter = || DeviceFilter::load(&mut probes).map_err(refused);
        let filter = hierarchy.devices_v1.is_none().then(load_filter);
        let files = FileProbe::load(&mut probes)
            .and_then(|(devices, closes)| Ok((devices, closes, WriteProbe::load(&mut probes)?)));
        let fence = DeviceFence::load(&mut probes).map_err(refused).transpose();
        Self { tasks, iterators, filter, files: files.map_err(refused), fence }
    }

    pub fn none(hierarchy: &Hierarchy, cause: Unavailable) -> Self {
        let filter = hierarchy.devices_v1.is_none().then(|| Err(cause.clone()));
        Self {
            tasks: Err(cause.clone()),
            iterators: Err(cause.clone()),
            filter,
            files: Err(cause),
            fence: None,
        }
    }

    /// `guards_pods` says that the fence is wanted.
    pub fn caveats(&self, guards_pods: bool) -> Vec<String> {
        let mut caveats = Vec::new();
        if let Err(cause) = &self.tasks {
            caveats.push(no_task_probe(cause));
        }
        if let (Ok(_), Err(cause)) = (&self.tasks, &self.iterators) {
            caveats.push(format!("no task iterators ({cause}): {WITHOUT_ITERATORS}"));
        }
        if let Some(Err(cause)) = &self.filter {
            caveats.push(format!("no device filter ({cause}): {WITHOUT_DEVICE_FILTER}"));
        }
        match &self.files {
            Err(cause) => caveats.push(format!("no file probes ({cause}): {WITHOUT_FILE_PROBES}")),
            Ok((probe, ..)) if probe.is_pinned() => {}
            Ok(_) => caveats.push(format!("no bpffs on {BPFFS}: {WITHOUT_PINS}")),
        }
        match &self.fence {
            Some(Err(cause)) if guards_pods => {
                caveats.push(format!("no device fence ({cause}): {WITHOUT_FENCE}"))
            }
            None if guards_pods => {
                caveats.push(format!("no device fence (it takes eBPF and bpffs): {WITHOUT_FENCE}"))
            }
            _ => {}
        }
        caveats
    }
}

pub fn no_task_probe(cause: impl Display) -> String {
    format!("no eBPF ({cause}): {WITHOUT_TASK_PROBE}")
}

/// Where the agent of this root pins its probes, if bpffs is mounted.
pub fn pins(root: &RootName) -> PinDirs {
    let mounted =
        rustix::fs::statfs(BPFFS).is_ok_and(|fs| fs.f_type as u32 == libc::BPF_FS_MAGIC as u32);
    // bpffs allows no dot in a name.
    let root = root.to_string().replace('/', ":").replace('.', ",");
    let dir = |kind| mounted.then(|| Path::new(BPFFS).join(format!("{kind}:{root}")));
    PinDirs { files: dir("holdover"), writes: dir("holdover-writes"), fence: dir("holdover-fence") }
}
