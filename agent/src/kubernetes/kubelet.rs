//! What the kubelet keeps on disk, and the mount table.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use resource_manager::{CpuSet, DeviceNode, NumaSet};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use serde_json::Value;

use crate::config::Kubernetes;
use crate::linux;
use crate::linux::mounts::{self, Mount};

/// The kubelet uses this whatever its own directory is.
pub const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";

/// The node's files as the runtime sees them, each read at most once. Every method can block.
pub struct NodeFiles {
    runtime: u32,
    mounts: Option<Option<Vec<Mount>>>,
}

impl NodeFiles {
    pub fn new(runtime: u32) -> Self {
        Self { runtime, mounts: None }
    }

    pub fn mounts(&mut self) -> Option<&[Mount]> {
        self.mounts.get_or_insert_with(|| mounts::of(self.runtime).ok()).as_deref()
    }

    /// Symbolic links lead where they do for the runtime.
    fn open(&self, path: &Path, flags: OFlags) -> Option<File> {
        let root = File::open(format!("/proc/{}/root", self.runtime)).ok()?;
        openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)
            .ok()
            .map(File::from)
    }

    fn json(&self, path: &Path) -> Option<Value> {
        serde_json::from_reader(std::io::BufReader::new(self.open(path, OFlags::RDONLY)?)).ok()
    }

    fn cpu_manager(&self, config: &Kubernetes, key: &str) -> Option<String> {
        let checkpoint = self.json(&config.kubelet_dir.0.0.join("cpu_manager_state"))?;
        Some(checkpoint.get(key)?.as_str()?.to_owned())
    }

    /// The kubelet's `cpuManagerPolicy`, if it has ever run.
    pub fn cpu_policy(&self, config: &Kubernetes) -> Option<String> {
        self.cpu_manager(config, "policyName")
    }

    /// The NUMA nodes of the devices that any device plugin has given each container of a pod.
    pub fn neighbours(&self, uid: &str) -> BTreeMap<String, NumaSet> {
        let mut all = BTreeMap::<_, NumaSet>::new();
        for entry in self.device_entries(uid).unwrap_or_default() {
            if let Some(name) = entry["ContainerName"].as_str() {
                let nodes = entry["DeviceIDs"].as_object().into_iter().flatten();
                all.entry(name.to_owned())
                    .or_default()
                    .extend(nodes.filter_map(|(node, _)| node.parse::<u32>().ok()));
            }
        }
        all
    }

    /// The ids of the devices that device plugins have given a pod, unless that cannot be read.
    pub fn allocated(&self, uid: &str) -> Option<Vec<String>> {
        let entries = self.device_entries(uid)?;
        let by_node = entries
            .iter()
            .filter_map(|entry| entry["DeviceIDs"].as_object())
            .flat_map(|nodes| nodes.values());
        Some(
            by_node
                .filter_map(Value::as_array)
                .flatten()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
        )
    }

    fn device_entries(&self, uid: &str) -> Option<Vec<Value>> {
        let checkpoint =
            self.json(&Path::new(DEVICE_PLUGINS).join("kubelet_internal_checkpoint"))?;
        let entries = checkpoint["Data"]["PodDeviceEntries"].as_array().into_iter().flatten();
        Some(entries.filter(|entry| entry["PodUID"] == uid).cloned().collect())
    }

    /// The CPUs that the kubelet gives shared containers now.
    pub fn shared_pool(&self, config: &Kubernetes) -> Option<CpuSet> {
        self.cpu_manager(config, "defaultCpuSet")?.parse().ok()
    }

    /// Whether a mount's source is a CSI volume that is written into the pod's spec, and is no claim.
    pub fn is_inline(&self, source: &Path) -> bool {
        let data =
            source.ends_with("mount").then(|| self.json(&source.with_file_name("vol_data.json")));
        data.flatten().is_some_and(|data| data["volumeLifecycleMode"] == "Ephemeral")
    }

    /// The devices of a pod's block claims, each with its volume's name. The kubelet links each as `volumeDevices/PLUGIN/NAME`.
    pub fn block_claims(&self, pod_dir: &Path) -> BTreeMap<DeviceNode, String> {
        let list = |dir: PathBuf| {
            let opened = self.open(&dir, OFlags::RDONLY | OFlags::DIRECTORY);
            let entries =
                opened.and_then(|it| rustix::fs::Dir::new(it).ok()).into_iter().flatten().flatten();
            let names =
                entries.map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
            names
                .filter(|name| name != "." && name != "..")
                .map(|name| dir.join(name))
                .collect::<Vec<_>>()
        };
        let device = |link: PathBuf| {
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            let stat = statx(self.open(&link, OFlags::PATH)?, "", flags, StatxFlags::TYPE).ok()?;
            Some((linux::devices::node(&stat)?, link.file_name()?.to_string_lossy().into_owned()))
        };
        list(pod_dir.join("volumeDevices")).into_iter().flat_map(list).filter_map(device).collect()
    }
}
