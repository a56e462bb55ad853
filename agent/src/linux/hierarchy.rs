//! Where this host has mounted the cgroup controllers that the agent needs.

use std::path::PathBuf;

use super::mounts;

#[derive(Clone, Debug, Default)]
pub struct Hierarchy {
    /// cgroup v2, which is the evidence on every host.
    pub unified: PathBuf,
    /// On a hybrid host, the v1 controllers.
    pub cpuset_v1: Option<PathBuf>,
    pub devices_v1: Option<PathBuf>,
    pub memory_v1: Option<PathBuf>,
    pub cpu_v1: Option<PathBuf>,
    pub freezer_v1: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum HierarchyError {
    #[error(transparent)]
    Unreadable(#[from] super::Error),
    #[error("cgroup v2 is not mounted; mount it: mount -t cgroup2 none /sys/fs/cgroup/unified")]
    NoUnified,
    #[error(
        "no cgroup hierarchy has the cpuset controller; run the agent on the host, on a kernel with CONFIG_CPUSETS"
    )]
    NoCpuset,
}

impl Hierarchy {
    pub fn discover() -> Result<Self, HierarchyError> {
        let mut mounts = mounts::of("self")?;
        mounts.retain(|mount| mount.root.as_os_str() == "/");
        let v1 = |controller| {
            let mut all = mounts.iter().filter(|mount| mount.kind == "cgroup");
            let found = all.find(|mount| mount.options.split(',').any(|name| name == controller));
            Some(found?.point.clone())
        };
        let unified = mounts.iter().find(|mount| mount.kind == "cgroup2");
        let hierarchy = Self {
            unified: unified.ok_or(HierarchyError::NoUnified)?.point.clone(),
            cpuset_v1: v1("cpuset"),
            devices_v1: v1("devices"),
            memory_v1: v1("memory"),
            cpu_v1: v1("cpu"),
            freezer_v1: v1("freezer"),
        };
        if hierarchy.cpuset_v1.is_none() && !hierarchy.offers("cpuset") {
            return Err(HierarchyError::NoCpuset);
        }
        Ok(hierarchy)
    }

    pub fn unified_only(&self) -> Self {
        Self { unified: self.unified.clone(), ..Self::default() }
    }

    pub fn offers(&self, controller: &str) -> bool {
        let listed = super::read(self.unified.join("cgroup.controllers")).unwrap_or_default();
        listed.split(' ').any(|name| name == controller)
    }
}
