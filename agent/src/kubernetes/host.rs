//! The kernel, as the pod policy sees it.

use std::path::Path;
use std::sync::Arc;

use resource_manager::enforcement::Cpuset;
use resource_manager::pods::{CgroupError, CgroupState, Host, Sandbox};
use resource_manager::{CpuSet, HoldId, Memory, Moment, Pages};

use super::kubelet;
use crate::config::{Kubernetes, Settings};
use crate::enforce::cpuset;
use crate::linux::cgroups::{self, Cgroup, Tasks};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::task_watch::{TaskWatch, Watched};
use crate::linux::{self, memory, partition};
use crate::util::Current;

#[derive(Clone)]
pub struct NodeHost {
    pub hierarchy: Hierarchy,
    pub watch: TaskWatch,
    pub config: Arc<Kubernetes>,
    pub settings: Current<Settings>,
}

impl NodeHost {
    pub(super) fn cgroup(&self, path: &Path) -> Cgroup {
        Cgroup::at(self.hierarchy.clone(), path.to_owned())
    }
}

impl From<linux::Error> for CgroupError {
    fn from(error: linux::Error) -> Self {
        if linux::is_gone(&error.source) { Self::Gone } else { Self::Failed(error.to_string()) }
    }
}

impl Host for NodeHost {
    type Watch = Watched;

    fn now(&self) -> Moment {
        linux::now()
    }

    fn new_id(&self) -> HoldId {
        linux::new_id()
    }

    fn is_exempt(&self, sandbox: &Sandbox) -> bool {
        self.config.exempts(&sandbox.label())
    }

    fn is_ignored(&self, volume: &str) -> bool {
        self.config.ignores(volume)
    }

    fn watch(&self, id: HoldId, cgroup: &Path) -> Result<Watched, CgroupError> {
        Ok(self.watch.watch(id, self.cgroup(cgroup).occupancy()?))
    }

    fn is_populated(&self, watched: &Watched) -> bool {
        !matches!(watched.occupancy.tasks(), Ok(Tasks::None))
    }

    fn state(&self, cgroup: &Path) -> CgroupState {
        let cgroup = self.cgroup(cgroup);
        match cgroup.occupancy().and_then(|occupancy| occupancy.tasks()) {
            Ok(Tasks::None) => CgroupState::Empty,
            Err(_) if cgroup.is_gone() => CgroupState::Gone,
            _ => CgroupState::Populated,
        }
    }

    fn is_gone(&self, cgroup: &Path) -> bool {
        self.cgroup(cgroup).is_gone()
    }

    fn populated_cgroups(&self, uid: &str) -> Result<Vec<String>, CgroupError> {
        let (top, mut names) = (self.cgroup(Path::new("")).unified(), Vec::new());
        let pods = kubelet::pod_cgroups(&top, uid)?;
        if pods.is_empty() {
            return Err(CgroupError::Gone);
        }
        for pod in pods {
            let children = cgroups::children(&pod)?;
            let paths = children.iter().filter_map(|dir| dir.strip_prefix(&top).ok());
            let populated = paths.filter(|path| self.state(path) == CgroupState::Populated);
            names.extend(
                populated.filter_map(Path::file_name).map(|name| name.display().to_string()),
            );
        }
        Ok(names)
    }

    fn cpus(&self, cgroup: &Path) -> Result<CpuSet, CgroupError> {
        let cgroup = self.cgroup(cgroup);
        Ok(cgroup.crun_leaf().unwrap_or(cgroup).cpus()?)
    }

    fn set_cpuset(&self, cgroup: &Path, cpuset: &Cpuset) -> Result<(), CgroupError> {
        Ok(cpuset::apply_to_container(&self.cgroup(cgroup), cpuset)?)
    }

    fn undo_partition(&self, cgroup: &Path, cpus: &CpuSet) -> Result<(), CgroupError> {
        Ok(partition::undo_removed(&self.cgroup(cgroup), cpus)?)
    }

    fn lift_quota(&self, cgroup: &Path) -> Result<(), CgroupError> {
        Ok(cpuset::lift_quota(&self.cgroup(cgroup))?)
    }

    fn memory_in_files(&self, cgroup: &Path, pages: Pages) -> Option<u64> {
        let bytes = memory::in_files(&self.cgroup(cgroup), pages).ok()?;
        Some(if pages == Pages::Normal && bytes < memory::NEGLIGIBLE { 0 } else { bytes })
    }

    fn allocatable_memory(&self) -> Memory {
        self.settings.get().memory_pool.of(memory::for_pods(&self.hierarchy))
    }

    fn numa_memory(&self, node: u32) -> Memory {
        memory::of_numa_node(node)
    }
}
