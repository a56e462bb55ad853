//! Which CPUs may be granted, from the flags, the config and the kernel.

use resource_manager::{CpuSet, Topology};

use crate::config::Config;
use crate::linux::cgroups::Cgroup;
use crate::linux::topology;

pub struct Pools {
    pub ordinary: CpuSet,
    pub isolated: CpuSet,
}

impl Pools {
    /// An offline CPU may be in a pool: the agent must start after a CPU has failed.
    pub fn new(
        flag: Option<CpuSet>,
        config: &mut Config,
        topology: &Topology,
    ) -> Result<Self, String> {
        let (present, quiet) =
            (topology::present().map_err(|it| it.to_string())?, topology::isolated());
        let given = flag.or(config.cpu_pool.take().map(|it| it.0));
        let reserved = config.reserved_cpus.take().map(|it| it.0);
        for (what, cpus) in [("the CPU pool", &given), ("reserved_cpus", &reserved)] {
            if let Some(strays) = cpus.as_ref().map(|it| it - &present).filter(|it| !it.is_empty())
            {
                return Err(format!(
                    "{what} has CPU {strays}, which does not exist; choose from {present}"
                ));
            }
        }
        let set_apart = config.isolated_pool.take().map(|it| it.0);
        let isolated = match set_apart.clone() {
            Some(pool) if !pool.is_subset(&quiet) => {
                return Err(format!(
                    "isolated_pool has CPU {}, which is not in isolcpus=; choose from {quiet:?}",
                    &pool - &quiet
                ));
            }
            Some(pool) => pool,
            None => given.as_ref().map_or(quiet.clone(), |pool| pool & &quiet),
        };
        let all = match (&given, &reserved) {
            (Some(pool), _) => pool.clone(),
            (None, Some(_)) => &present - &quiet,
            (None, None) => &(&topology.default_pool() | &(&present - topology.online())) - &quiet,
        };
        let kept = reserved.clone().unwrap_or_default();
        let pools = Self {
            ordinary: &(&all - &kept) - &set_apart.unwrap_or_default(),
            isolated: &isolated - &kept,
        };
        if pools.ordinary.is_empty() && (given.is_some() || reserved.is_some()) {
            return Err(format!("the CPU pool is empty; choose from this node's CPUs, {present}"));
        }
        Ok(pools)
    }

    /// Whether the agent's root cgroup has the pool's CPUs. On cgroup v2 a lack may be a partition's, which ends.
    pub fn fit(&self, root: &Cgroup, topology: &Topology) -> Result<(), String> {
        let lacking = &(&self.ordinary & topology.online()) - &root.cpus().unwrap_or_default();
        if root.hierarchy().cpuset_v1.is_none() || lacking.is_empty() {
            return Ok(());
        }
        Err(format!(
            "the parent of the cgroup {} lacks CPU {lacking}; narrow --cpu-pool, or choose another --cgroup-root",
            root.path().display()
        ))
    }

    /// Containers cannot wait in a queue for the shared CPUs, as jobs can, so there must always be one.
    pub fn leave_a_shared_cpu(&self, topology: &Topology) -> Result<(), String> {
        match (topology.online() - &topology::isolated()).is_subset(&self.ordinary) {
            true => {
                Err("the CPU pool has every CPU, and shared containers need one; set reserved_cpus"
                    .into())
            }
            false => Ok(()),
        }
    }
}
