//! Keeps the kernel's device fence as the pod policy says.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use holdover_ebpf::{DeviceFence, FenceRules};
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
        if let Some(top) = devices.values().flatten().find_map(|holder| pods_cgroup(holder)) {
            let top = host.cgroup(top).unified();
            self.fence.attach(File::open(&top)?.as_fd()).map_err(io::Error::other)?;
            let is_closed =
                |node| self.wanted.as_ref().is_some_and(|old| old.devices.contains_key(node));
            if !devices.keys().all(is_closed) {
                rules.newest = newest_cgroup(top)?;
            }
        }
        self.fence.set(&rules).map_err(io::Error::other)
    }
}

/// By the kernel's word, since the agent may have yet to hear of a container that runs.
fn newest_cgroup(top: PathBuf) -> io::Result<u64> {
    let all = cgroups::subtree(top).map_err(io::Error::other)?;
    Ok(all.iter().filter_map(|dir| Some(dir.metadata().ok()?.ino())).max().unwrap_or_default())
}

/// The cgroup that has every pod, given a container's. It has nothing else, so the host's processes pass no filter.
fn pods_cgroup(container: &Path) -> Option<&Path> {
    container.ancestors().filter(|path| path.to_string_lossy().contains("kubepods")).last()
}
