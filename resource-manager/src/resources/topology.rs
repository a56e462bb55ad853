//! Where each online CPU sits: its core, cache, NUMA node and socket.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Cpu, CpuSet};

/// NUMA nodes, by the kernel's numbers.
pub type NumaSet = BTreeSet<u32>;

/// Where an online CPU sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuInfo {
    pub cpu: Cpu,
    /// Its core, named by the core's lowest CPU.
    pub core: Cpu,
    pub node: u32,
}

/// The online CPUs. Until it is told otherwise, each NUMA node is a socket with one cache.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    online: CpuSet,
    pub(crate) cores: Vec<Core>,
    distances: BTreeMap<(u32, u32), u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Core {
    first: Cpu,
    pub cpus: Vec<Cpu>,
    pub cache: u32,
    pub node: u32,
    pub socket: u32,
}

impl FromIterator<CpuInfo> for Topology {
    fn from_iter<I: IntoIterator<Item = CpuInfo>>(infos: I) -> Self {
        let mut cores = BTreeMap::<(u32, Cpu), CpuSet>::new();
        for CpuInfo { cpu, core, node } in infos {
            cores.entry((node, core)).or_default().insert(cpu);
        }
        let core = |(&(node, _), cpus): (&(u32, Cpu), &CpuSet)| {
            let first = cpus.iter().next()?;
            Some(Core { first, cpus: cpus.iter().collect(), cache: node, node, socket: node })
        };
        Self {
            online: cores.values().flat_map(CpuSet::iter).collect(),
            cores: cores.iter().filter_map(core).collect(),
            distances: BTreeMap::new(),
        }
    }
}

impl Topology {
    /// Gives each CPU's socket, by any number that tells it from the others.
    pub fn with_sockets(mut self, socket_of: impl Fn(Cpu) -> u32) -> Self {
        for core in &mut self.cores {
            core.socket = socket_of(core.first);
        }
        self
    }

    /// The same for its last-level cache.
    pub fn with_caches(mut self, cache_of: impl Fn(Cpu) -> u32) -> Self {
        for core in &mut self.cores {
            core.cache = cache_of(core.first);
        }
        self
    }

    /// Gives the distance from one NUMA node to another.
    pub fn with_distances(mut self, all: impl IntoIterator<Item = ((u32, u32), u32)>) -> Self {
        self.distances = all.into_iter().collect();
        self
    }

    /// Each core's NUMA node and online CPUs, by node.
    pub fn cores(&self) -> impl Iterator<Item = (u32, CpuSet)> {
        self.cores.iter().map(|core| (core.node, core.cpus.iter().copied().collect()))
    }

    pub fn online(&self) -> &CpuSet {
        &self.online
    }

    /// Every CPU but the lowest core's, which is left to the system. On one core, all but the lowest CPU.
    pub fn default_pool(&self) -> CpuSet {
        match self.cores.iter().min_by_key(|core| core.first) {
            Some(core) if self.cores.len() > 1 => {
                &self.online - &core.cpus.iter().copied().collect()
            }
            _ => self.online.iter().skip(1).collect(),
        }
    }

    /// The NUMA nodes that have any of `cpus`.
    pub fn nodes_of(&self, cpus: &CpuSet) -> NumaSet {
        self.cores_of(cpus).map(|core| core.node).collect()
    }

    pub fn cpus_in(&self, node: u32) -> CpuSet {
        let cores = self.cores.iter().filter(|core| core.node == node);
        cores.flat_map(|core| &core.cpus).copied().collect()
    }

    /// A NUMA node, and the others of its socket.
    pub(crate) fn socket_around(&self, node: u32) -> NumaSet {
        let socket = self.cores.iter().find(|core| core.node == node).map(|core| core.socket);
        let cores = self.cores.iter().filter(|core| Some(core.socket) == socket);
        cores.map(|core| core.node).chain([node]).collect()
    }

    pub(crate) fn cores_of<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = &'a Core> {
        self.cores.iter().filter(|core| core.cpus.iter().any(|cpu| cpus.contains(*cpu)))
    }

    pub(crate) fn distance(&self, from: u32, to: u32) -> u32 {
        self.distances.get(&(from, to)).copied().unwrap_or(0)
    }
}
