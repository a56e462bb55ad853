//! Where each online CPU sits: its core, cache, NUMA node and socket.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Cpu, CpuSet};

/// NUMA nodes, by the kernel's numbers.
pub type NumaSet = BTreeSet<u32>;

/// Where an online CPU sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuInfo {
    /// The CPU.
    pub cpu: Cpu,
    /// Its core, named by the core's lowest CPU.
    pub core: Cpu,
    /// Its NUMA node.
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
    /// The lowest of them.
    first: Cpu,
    pub cpus: Vec<Cpu>,
    pub cache: u32,
    pub node: u32,
    pub socket: u32,
}

impl FromIterator<CpuInfo> for Topology {
    fn from_iter<I: IntoIterator<Item = CpuInfo>>(places: I) -> Self {
        let mut cores = BTreeMap::<(u32, Cpu), CpuSet>::new();
        for CpuInfo { cpu, core, node } in places {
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
        self.cores.iter_mut().for_each(|core| core.socket = socket_of(core.first));
        self
    }

    /// The same for its last-level cache.
    pub fn with_caches(mut self, cache_of: impl Fn(Cpu) -> u32) -> Self {
        self.cores.iter_mut().for_each(|core| core.cache = cache_of(core.first));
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

    /// Every online CPU.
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

    /// The online CPUs of a NUMA node.
    pub fn cpus_in(&self, node: u32) -> CpuSet {
        self.cores.iter().filter(|it| it.node == node).flat_map(|it| &it.cpus).copied().collect()
    }

    /// A NUMA node, and the others of its socket.
    pub(crate) fn socket_around(&self, node: u32) -> NumaSet {
        let socket = self.cores.iter().find(|core| core.node == node).map(|core| core.socket);
        self.cores
            .iter()
            .filter(|it| Some(it.socket) == socket)
            .map(|it| it.node)
            .chain([node])
            .collect()
    }

    pub(crate) fn cores_of<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = &'a Core> {
        self.cores.iter().filter(|core| core.cpus.iter().any(|cpu| cpus.contains(*cpu)))
    }

    pub(crate) fn distance(&self, from: u32, to: u32) -> u32 {
        self.distances.get(&(from, to)).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes of four cores, numbered as on x86: CPU `n` and `n + 8` share a core.
    fn two_sockets() -> Topology {
        (0..16).map(|cpu| CpuInfo { cpu, core: cpu % 8, node: u32::from(cpu % 8 / 4) }).collect()
    }

    fn pick(free: &str, count: usize) -> Option<String> {
        two_sockets().pick(&free.parse().unwrap(), count).map(|cpus| cpus.to_string())
    }

    #[test]
    fn takes_whole_cores_in_the_tightest_node() {
        assert_eq!(pick("0-6,8-14", 4).unwrap(), "4-5,12-13");
    }

    #[test]
    fn prefers_a_whole_core_to_a_tighter_node_of_split_ones() {
        assert_eq!(pick("0-1,4-7,12-15", 2).unwrap(), "4,12");
    }

    #[test]
    fn an_odd_cpu_comes_from_a_split_core() {
        assert_eq!(pick("0-2,8-9", 3).unwrap(), "0,2,8");
    }

    #[test]
    fn spans_nodes_only_when_none_has_room() {
        assert_eq!(pick("1-7,9-15", 10).unwrap(), "1,4-7,9,12-15");
        assert_eq!(pick("1-7,9-15", 15), None);
    }

    #[test]
    fn the_default_pool_leaves_a_core_to_the_system() {
        assert_eq!(two_sockets().default_pool().to_string(), "1-7,9-15");
        let one_core: Topology = (0..2).map(|cpu| CpuInfo { cpu, core: 0, node: 0 }).collect();
        assert_eq!(one_core.default_pool().to_string(), "1");
    }
}
