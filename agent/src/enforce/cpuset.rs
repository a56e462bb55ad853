//! Writes cpusets, for jobs and containers alike. Each write is read back: the kernel can give less than it took.

use std::io;
use std::path::Path;

use cgroups_rs::fs::Controller;
use resource_manager::NumaSet;
use resource_manager::enforcement::Cpuset;

use crate::linux::cgroups::{Cgroup, cause};
use crate::linux::{During, Result, partition, read, topology, unless_gone, write};

const LOAD_BALANCE: &str = "cpuset.sched_load_balance";

pub fn apply(cgroup: &Cgroup, cpuset: &Cpuset) -> Result<()> {
    apply_with_leaf(cgroup, None, cpuset)
}

/// [`apply`] for a container, whose runtime may keep its tasks in a child.
pub fn apply_to_container(cgroup: &Cgroup, cpuset: &Cpuset) -> Result<()> {
    let leaf = cgroup.crun_leaf();
    // Where the top balances nothing, others turn the flags on and off for low latency, and the parent's may not last.
    if cgroup.hierarchy().cpuset_v1.as_deref().is_some_and(is_balanced) {
        leaf.iter().chain([cgroup]).for_each(leave_balancing_to_parent);
    }
    apply_with_leaf(cgroup, leaf, cpuset)
}

/// On cgroup v1, each write to a cpuset that asks for load balancing has the kernel walk all cpusets. Under a parent
/// that asks for it too, the flag makes no difference to the scheduler, so it is cleared. That walks them once.
pub fn leave_balancing_to_parent(cgroup: &Cgroup) {
    if let Some(dir) = cgroup.cpuset_v1()
        && is_balanced(&dir)
        && dir.parent().is_some_and(is_balanced)
    {
        // A failure costs only time.
        let _ = write(dir.join(LOAD_BALANCE), "0");
    }
}

fn is_balanced(cpuset: &Path) -> bool {
    read(cpuset.join(LOAD_BALANCE)).is_ok_and(|flag| flag == "1")
}

fn apply_with_leaf(cgroup: &Cgroup, leaf: Option<Cgroup>, cpuset: &Cpuset) -> Result<()> {
    write_cpus(cgroup, cpuset)?;
    if let Some(leaf) = leaf {
        unless_gone(write_cpus(&leaf, cpuset))?;
    }
    match cpuset {
        Cpuset::Exclusive(cpus, kind) => partition::make(cgroup, cpus, *kind),
        Cpuset::Shared(_) => Ok(()),
    }
}

fn write_cpus(cgroup: &Cgroup, cpuset: &Cpuset) -> Result<()> {
    let is_shared = matches!(cpuset, Cpuset::Shared(_));
    let mut cpus = cpuset.cpus().clone();
    // cgroup v1 refuses a CPU that the parent lacks.
    if is_shared && cgroup.cpuset_v1().is_some() {
        let parent = Cgroup::at(cgroup.hierarchy().clone(), cgroup.path().with_file_name(""));
        cpus = &cpus & &parent.cpus()?;
    }
    let (controller, doing) = (cgroup.cpuset(), format_args!("set CPUs {cpus} on"));
    controller.set_cpus(&cpus.to_string()).map_err(cause).during(doing, controller.path())?;
    let given = cgroup.cpus()?;
    if given == cpus || (is_shared && given.is_subset(&cpus)) {
        return Ok(());
    }
    Err(io::Error::other(format!("the kernel gave it {given:?}"))).during(doing, controller.path())
}

/// Binds a cgroup's memory to these NUMA nodes, if there are any. The kernel moves the pages that it has.
pub fn bind_memory(cgroup: &Cgroup, nodes: &NumaSet) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let (controller, list) = (cgroup.cpuset(), topology::list(nodes));
    let bound = controller.set_mems(&list).map_err(cause);
    bound.during(format_args!("set NUMA nodes {list} on"), controller.path())
}

/// Opens the agent's root to every CPU that its parent has. cgroup v1 does not follow hotplug.
pub fn widen_root(root: &Cgroup) -> Result<()> {
    let Some(dir) = root.cpuset_v1() else { return Ok(()) };
    write(dir.join("cpuset.cpus"), &read(dir.with_file_name("cpuset.cpus"))?)
}

/// Takes away a pod's or a container's CFS quota, which can only throttle one that has its CPUs to itself.
pub fn lift_quota(cgroup: &Cgroup) -> Result<()> {
    for cgroup in [cgroup].into_iter().chain(&cgroup.crun_leaf()) {
        let (file, none) = match cgroup.cpu_v1() {
            Some(dir) => (dir.join("cpu.cfs_quota_us"), "-1"),
            None => (cgroup.unified().join("cpu.max"), "max"),
        };
        let lift =
            |quota: String| if quota.starts_with(none) { Ok(()) } else { write(&file, none) };
        unless_gone(read(&file).and_then(lift))?;
    }
    Ok(())
}
