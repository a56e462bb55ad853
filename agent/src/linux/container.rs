//! A container's cgroup. With systemd, crun keeps its tasks and their limits one level further down.

use std::ops::Deref;
use std::path::PathBuf;

use resource_manager::CpuSet;

use super::cgroups::Cgroup;
use super::hierarchy::Hierarchy;
use super::{Result, quota, unless_gone};

const CRUN_LEAF: &str = "container";

/// It derefs to the cgroup that the runtime names, which has all the tasks in its subtree.
pub struct ContainerCgroup(Cgroup);

impl Deref for ContainerCgroup {
    type Target = Cgroup;

    fn deref(&self) -> &Cgroup {
        &self.0
    }
}

impl ContainerCgroup {
    pub fn at(hierarchy: Hierarchy, path: PathBuf) -> Self {
        Self(Cgroup::at(hierarchy, path))
    }

    /// The CPUs that its tasks may use.
    pub fn cpus(&self) -> Result<CpuSet> {
        self.0.child(CRUN_LEAF).cpus().or_else(|_| self.0.cpus())
    }

    pub fn pin(&self, cpus: &CpuSet) -> Result<()> {
        self.at_each_level(|cgroup| cgroup.pin(cpus))
    }

    pub fn confine(&self, cpus: &CpuSet) -> Result<()> {
        self.at_each_level(|cgroup| cgroup.confine(cpus))
    }

    pub fn lift_quota(&self) -> Result<()> {
        self.at_each_level(quota::lift)
    }

    fn at_each_level(&self, change: impl Fn(&Cgroup) -> Result<()>) -> Result<()> {
        let leaf = Some(self.0.child(CRUN_LEAF)).filter(|leaf| leaf.cpus().is_ok());
        change(&self.0).and_then(|()| leaf.map_or(Ok(()), |leaf| unless_gone(change(&leaf))))
    }
}
