//! Keeps the kernel's device fence as the pod policy says.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use holdover_ebpf::{CgroupId, DeviceFence, FenceRules};
use resource_manager::pods::Fence;

use super::NodeHost;
use crate::linux::cgroups;
use crate::linux::devices::number;

pub struct KernelFence {
    fence: DeviceFence,
    /// What the kernel has, if that is known.
    wanted: Option<Fence>,
}

impl KernelFence {
    pub fn new(fence: DeviceFence) -> Self {
        Self { fence, wanted: None }
    }

    /// `None` if that is no change.
    pub fn set(&mut self, host: &NodeHost, wanted: Fence) -> Option<io::Result<()>> {
        if self.wanted.as_ref() == Some(&wanted) {
            return None;
        }
        let written = self.write(host, &wanted);
        self.wanted = written.is_ok().then_some(wanted);
        Some(written)
    }

    fn write(&mut self, host: &NodeHost, Fence { devices, admitted }: &Fence) -> io::Result<()> {
        let id = |path: &PathBuf| host.cgroup(path).id().ok();
        let mut rules = FenceRules::default();
        rules.admitted.extend(admitted.iter().filter_map(id));
        for (node, holders) in devices {
            rules.devices.insert(number(*node), holders.iter().filter_map(id).collect());
        }
        let top = devices.values().flatten().find_map(|holder| pods_cgroup(holder));
        let top = top.map(|top| host.cgroup(top).unified());
        if let Some(top) = &top {
            self.fence.attach(File::open(top)?.as_fd()).map_err(io::Error::other)?;
        }
        self.fence
            .set(&rules, || top.map_or(Ok(CgroupId(0)), newest_cgroup))
            .map_err(io::Error::other)
    }
}

/// By the kernel's word, since the agent may have yet to hear of a container that runs.
fn newest_cgroup(top: PathBuf) -> io::Result<CgroupId> {
    let all = cgroups::subtree(top).map_err(io::Error::other)?;
    let ids = all.iter().filter_map(|dir| Some(dir.metadata().ok()?.ino()));
    Ok(CgroupId(ids.max().unwrap_or_default()))
}

/// The cgroup that has every pod, given a container's. It has nothing else, so the host's processes pass no filter.
fn pods_cgroup(container: &Path) -> Option<&Path> {
    container.ancestors().filter(|path| path.to_string_lossy().contains("kubepods")).last()
}
