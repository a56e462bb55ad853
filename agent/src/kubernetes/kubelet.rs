//! What the kubelet keeps on disk, and the mount table.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use resource_manager::{CpuSet, DeviceNode};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::warn;

use crate::config::Kubernetes;
use crate::linux;
use crate::linux::mounts::{self, Mount};

/// The kubelet uses this whatever its own directory is.
pub const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";

/// The CPU manager's checkpoint.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuManagerState {
    pub policy_name: String,
    default_cpu_set: String,
}

/// The device manager's.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceCheckpoint {
    data: DeviceData,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceData {
    pod_device_entries: Option<Vec<PodDeviceEntry>>,
}

/// The devices of one resource that a container has been given.
#[derive(Deserialize)]
pub struct PodDeviceEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    #[serde(rename = "ContainerName")]
    pub container: String,
    /// By their NUMA node, which is -1 for none.
    #[serde(rename = "DeviceIDs")]
    pub ids: BTreeMap<i64, Vec<String>>,
}

/// The node's files as the runtime sees them. Every method can block.
pub struct NodeFiles {
    runtime: u32,
    mounts: OnceCell<Option<Vec<Mount>>>,
}

impl NodeFiles {
    pub fn new(runtime: u32) -> Self {
        Self { runtime, mounts: OnceCell::new() }
    }

    pub fn mounts(&self) -> Option<&[Mount]> {
        self.mounts.get_or_init(|| mounts::of(self.runtime).ok()).as_deref()
    }

    /// Symbolic links lead where they do for the runtime.
    pub fn open(&self, path: &Path, flags: OFlags) -> Option<File> {
        let root = File::open(format!("/proc/{}/root", self.runtime)).ok()?;
        let opened =
            openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
        opened.ok().map(File::from)
    }

    /// `None` if the kubelet has not written it, or in a form that is not known, which is logged.
    fn json<T: DeserializeOwned>(&self, path: &Path) -> Option<T> {
        let parsed = serde_json::from_reader(BufReader::new(self.open(path, OFlags::RDONLY)?));
        parsed.inspect_err(|error| warn!("cannot read {}: {error}", path.display())).ok()
    }

    pub fn cpu_manager(&self, config: &Kubernetes) -> Option<CpuManagerState> {
        self.json(&config.kubelet_dir.0.join("cpu_manager_state"))
    }

    /// The CPUs that the kubelet gives shared containers now.
    pub fn shared_pool(&self, config: &Kubernetes) -> Option<CpuSet> {
        self.cpu_manager(config)?.default_cpu_set.parse().ok()
    }

    pub fn devices(&self, uid: &str) -> Option<Vec<PodDeviceEntry>> {
        let path = Path::new(DEVICE_PLUGINS).join("kubelet_internal_checkpoint");
        let entries = self.json::<DeviceCheckpoint>(&path)?.data.pod_device_entries;
        Some(entries.into_iter().flatten().filter(|entry| entry.pod_uid == uid).collect())
    }

    /// Whether a mount's source is a CSI volume that is written into the pod's spec, and is no claim.
    pub fn is_inline(&self, source: &Path) -> bool {
        let data = || self.json::<Value>(&source.with_file_name("vol_data.json"));
        source.ends_with("mount")
            && data().is_some_and(|data| data["volumeLifecycleMode"] == "Ephemeral")
    }

    /// The devices of a pod's block claims, each with its volume's name. The kubelet links each as `volumeDevices/PLUGIN/NAME`.
    pub fn block_claims(&self, pod_dir: &Path) -> BTreeMap<DeviceNode, String> {
        let list = |dir: PathBuf| {
            let opened = self.open(&dir, OFlags::RDONLY | OFlags::DIRECTORY);
            let entries = opened.and_then(|dir| Dir::new(dir).ok()).into_iter().flatten().flatten();
            let names =
                entries.map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
            names.filter(|name| name != "." && name != "..").map(move |name| dir.join(name))
        };
        let device = |link: PathBuf| {
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            let stat = statx(self.open(&link, OFlags::PATH)?, "", flags, StatxFlags::TYPE).ok()?;
            Some((linux::devices::node(&stat)?, link.file_name()?.to_string_lossy().into_owned()))
        };
        list(pod_dir.join("volumeDevices")).flat_map(list).filter_map(device).collect()
    }
}

/// The cgroups beneath `dir` that the kubelet has made for a pod, under either driver and any `cgroupRoot`.
pub fn pod_cgroups(dir: &Path, uid: &str) -> crate::linux::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for child in crate::linux::cgroups::children(dir)? {
        let name = child.file_name().unwrap_or_default().to_string_lossy();
        let of_pod = name.strip_prefix("pod").or(name.split_once("-pod").map(|(_, rest)| rest));
        match of_pod.map(|rest| rest.trim_end_matches(".slice").replace('_', "-")) {
            Some(own) => found.extend((own == uid).then_some(child)),
            None if name.ends_with(".scope") || name.ends_with(".service") => {}
            None => found.extend(pod_cgroups(&child, uid)?),
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_cgroup_is_found_under_either_driver() {
        let top = tempfile::tempdir().unwrap();
        let own = ["kubepods/burstable/pod1-2", "root.slice/kubepods.slice/kubepods-pod1_2.slice"];
        for path in own.iter().chain(&["kubepods/pod1-23", "kubepods/pod3/pod1-2"]) {
            std::fs::create_dir_all(top.path().join(path).join("container")).unwrap();
        }
        let mut found = pod_cgroups(top.path(), "1-2").unwrap();
        found.sort();
        assert_eq!(found, own.map(|path| top.path().join(path)));
    }
}
