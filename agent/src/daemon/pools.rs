//! Which CPUs may be granted, from the flags, the config and the kernel.

use resource_manager::pods::Mode;
use resource_manager::{CpuSet, Topology};

use crate::config::Config;
use crate::linux::cgroups::Cgroup;
use crate::linux::topology;
use crate::util::failure::{Failure, refuse};

#[derive(Clone)]
pub struct Flags {
    pub cpu_pool: Option<CpuSet>,
    pub mode: Option<Mode>,
}

pub struct Pools {
    pub topology: Topology,
    pub ordinary: CpuSet,
    pub isolated: CpuSet,
}

impl Pools {
    /// An offline CPU may be in a pool: the agent must start after a CPU has failed.
    pub fn new(flags: &Flags, config: &mut Config) -> Result<Self, Failure> {
        let (topology, present, isolcpus) =
            (topology::read()?, topology::present()?, topology::isolated());
        let given = flags.cpu_pool.clone().or(config.cpu_pool.take().map(|pool| pool.0));
        let reserved = config.reserved_cpus.take().map(|cpus| cpus.0);
        for (what, cpus) in [("the CPU pool", &given), ("reserved_cpus", &reserved)] {
            let absent = &cpus.clone().unwrap_or_default() - &present;
            if !absent.is_empty() {
                refuse!("{what} has CPU {absent}, which does not exist; choose from {present}");
            }
        }
        let set_apart = config.isolated_pool.take().map(|pool| pool.0);
        let isolated = set_apart.clone().unwrap_or(given.as_ref().unwrap_or(&isolcpus) & &isolcpus);
        if !isolated.is_subset(&isolcpus) {
            let others = &isolated - &isolcpus;
            refuse!(
                "isolated_pool has CPU {others}, which is not in isolcpus=; choose from {isolcpus:?}"
            );
        }
        let all = match (&given, &reserved) {
            (Some(pool), _) => pool.clone(),
            (None, Some(_)) => &present - &isolcpus,
            (None, None) => {
                &(&topology.default_pool() | &(&present - topology.online())) - &isolcpus
            }
        };
        let kept = reserved.clone().unwrap_or_default();
        let ordinary = &(&all - &kept) - &set_apart.unwrap_or_default();
        if ordinary.is_empty() && (given.is_some() || reserved.is_some()) {
            refuse!("the CPU pool is empty; choose from this node's CPUs, {present}");
        }
        // Containers cannot wait in a queue for the shared CPUs, as jobs can, so there must always be one.
        if flags.mode == Some(Mode::Manage) && (topology.online() - &isolcpus).is_subset(&ordinary)
        {
            refuse!(
                "the CPU pool has every CPU, and shared containers need one; set reserved_cpus"
            );
        }
        Ok(Self { topology, ordinary, isolated: &isolated - &kept })
    }

    /// Checks that the agent's root cgroup has the pool's CPUs. On cgroup v2 a lack may be a partition's, which ends.
    pub fn fit(&self, root: &Cgroup) -> Result<(), Failure> {
        let lacking = &(&self.ordinary & self.topology.online()) - &root.cpus().unwrap_or_default();
        if root.hierarchy().cpuset_v1.is_some() && !lacking.is_empty() {
            let root = root.path().display();
            refuse!(
                "the parent of the cgroup {root} lacks CPU {lacking}; narrow --cpu-pool, or choose another --cgroup-root"
            );
        }
        Ok(())
    }
}
