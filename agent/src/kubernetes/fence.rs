//! Keeps the kernel's device fence as the pod policy says.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use holdover_ebpf::{DeviceFence, FenceRules};
use resource_manager::pods::Fence;

use super::NodeHost;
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

    fn write(&mut self, host: &NodeHost, Fence { devices, containers }: &Fence) -> io::Result<()> {
        let id = |path: &PathBuf| host.cgroup(path).id().ok();
        let mut rules = FenceRules::default();
        for (cgroup, may_open) in
            containers.iter().filter_map(|(path, may_open)| Some((id(path)?, may_open)))
        {
            rules.newest = rules.newest.max(cgroup.0);
            rules.admitted.extend(may_open.then_some(cgroup));
        }
        for (node, holders) in devices {
            rules.devices.insert(number(*node), holders.iter().filter_map(id).collect());
        }
        if let Some(top) = devices.values().flatten().find_map(|holder| pods_cgroup(holder)) {
            self.fence
                .attach(File::open(host.cgroup(top).unified())?.as_fd())
                .map_err(io::Error::other)?;
        }
        self.fence.set(&rules).map_err(io::Error::other)
    }
}

/// The cgroup that has every pod, given a container's. It has nothing else, so the host's processes pass no filter.
fn pods_cgroup(container: &Path) -> Option<&Path> {
    container.ancestors().filter(|path| path.to_string_lossy().contains("kubepods")).last()
}
