//! The choice of CPUs under a [`Policy`]: first sockets, then NUMA nodes, then caches and cores.
//!
//! No step tries every subset of the nodes. The work is at most cubic in the nodes, and near linear in the CPUs.

mod assignments;
mod cover;
mod fill;
mod partition;
mod policy;

use std::cmp::Reverse;
use std::collections::BTreeSet;

pub use self::assignments::CpuAssignment;
use self::fill::{Group, Level, Slot, even_shares, fill, groups, room, whole_cores};
pub use self::partition::{BadPartition, Partition, PartitionFallback, Partitions};
pub use self::policy::{
    Align, BadPolicy, Cores, Mems, NodePolicy, Nodes, Numa, Partitioning, Policy, Pool, Scope,
};
use crate::{CpuSet, NumaSet, Topology};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuQuery {
    pub count: usize,
    pub policy: Policy,
    /// The NUMA nodes of the devices that they will work with.
    pub near: NumaSet,
}

impl Topology {
    /// Chooses from `free` as the policy says, or not at all. `pool` is what an idle node has free.
    pub fn place(&self, free: &CpuSet, pool: &CpuSet, query: &CpuQuery) -> Option<CpuSet> {
        if free.len() < query.count || query.count == 0 {
            return (query.count == 0).then(CpuSet::default);
        }
        let search = Search::new(self, query);
        let cpus = search.best(free)?;
        if query.policy.numa == Numa::Restricted && free != pool {
            let level = if query.policy.aligns_sockets() { Level::Socket } else { Level::Node };
            let (ours, ideal) = (search.spread(&cpus, level), search.best(&(pool | free))?);
            let ideal = search.spread(&ideal, level);
            return (ours.0 <= ideal.0 && ours.1 <= ideal.1).then_some(cpus);
        }
        Some(cpus)
    }

    /// Chooses `count` CPUs of `free`: in one NUMA node if any has room, else in as few as possible.
    pub fn pick(&self, free: &CpuSet, count: usize) -> Option<CpuSet> {
        self.place(free, free, &CpuQuery { count, ..CpuQuery::default() })
    }

    /// The CPUs of `pool` that the query could ever be given.
    pub(crate) fn usable(&self, pool: &CpuSet, query: &CpuQuery) -> CpuSet {
        if query.policy.numa != Numa::Single {
            return pool.clone();
        }
        let by_node = self.nodes_of(pool).into_iter().map(|node| pool & &self.cpus_in(node));
        let fitting = by_node.filter(|cpus| self.place(cpus, cpus, query).is_some());
        fitting.fold(CpuSet::default(), |all, cpus| &all | &cpus)
    }
}

struct Search<'a> {
    topology: &'a Topology,
    count: usize,
    policy: Policy,
    /// The NUMA nodes to be beside, and their sockets. A node with no CPU is left out.
    near: NumaSet,
    near_sockets: BTreeSet<u32>,
}

impl<'a> Search<'a> {
    fn new(topology: &'a Topology, CpuQuery { count, policy, near }: &CpuQuery) -> Self {
        let is_near = |node| policy.numa != Numa::None && near.contains(node);
        let cores = topology.cores.iter().filter(|core| is_near(&core.node));
        let (near, near_sockets) = cores.map(|core| (core.node, core.socket)).unzip();
        Self { topology, count: *count, policy: *policy, near, near_sockets }
    }

    fn near(&self, level: Level) -> &BTreeSet<u32> {
        if level == Level::Socket { &self.near_sockets } else { &self.near }
    }

    /// How many of `cpus` are away from the devices, and how many groups they are in.
    fn spread(&self, cpus: &CpuSet, level: Level) -> (usize, usize) {
        let (near, mut far, mut touched) = (self.near(level), 0, BTreeSet::new());
        for core in self.topology.cores_of(cpus) {
            touched.insert(level.of(core));
            if !near.is_empty() && !near.contains(&level.of(core)) {
                far += core.cpus.iter().filter(|cpu| cpus.contains(**cpu)).count();
            }
        }
        (far, touched.len())
    }

    fn best(&self, free: &CpuSet) -> Option<CpuSet> {
        let usable = |slot: &Slot<'_>| slot.is_whole() || self.policy.cores != Cores::Whole;
        let slots = self.topology.cores.iter().filter_map(|core| Slot::of(core, free));
        let slots: Vec<_> = slots.filter(usable).collect();
        let slots: Vec<_> = slots.iter().collect();
        if room(&slots) < self.count {
            return None;
        }
        if self.policy.numa == Numa::Single {
            let nodes = groups(&slots, Level::Node);
            let beside = nodes.iter().filter(|node| self.near.iter().all(|near| *near == node.key));
            return self.best_of(beside.map(|node| vec![node]), |node| self.divide(node));
        }
        let found = if self.policy.aligns_sockets() && self.policy.nodes != Nodes::Spread {
            self.among(&slots, Level::Socket, |sockets| {
                let slots = sockets.iter().flat_map(|socket| &socket.slots);
                self.among_nodes(&slots.copied().collect::<Vec<_>>())
            })
        } else {
            self.among_nodes(&slots)
        };
        // Cores of different sizes may add up only in more nodes than their number alone would need.
        found.or_else(|| {
            let mut nodes = groups(&slots, Level::Node);
            nodes.sort_by_key(|node| (!self.near.contains(&node.key), Reverse(node.room)));
            whole_cores(&Vec::from_iter(nodes.into_iter().flat_map(|node| node.slots)), self.count)
        })
    }

    fn among_nodes(&self, slots: &[&Slot<'_>]) -> Option<CpuSet> {
        if self.policy.nodes != Nodes::Spread {
            return self.among(slots, Level::Node, |nodes| self.divide(nodes));
        }
        let nodes = groups(slots, Level::Node);
        let near: Vec<_> = nodes.iter().filter(|node| self.near.contains(&node.key)).collect();
        let fits_near = near.iter().map(|node| node.room).sum::<usize>() >= self.count;
        self.divide(&if fits_near { near } else { nodes.iter().collect() })
    }

    /// Has `take` choose within the fewest groups of a level that have room.
    fn among(
        &self,
        slots: &[&Slot<'_>],
        level: Level,
        take: impl Fn(&[&Group<'_>]) -> Option<CpuSet>,
    ) -> Option<CpuSet> {
        let groups = groups(slots, level);
        let distance = |a, b| if level == Level::Node { self.topology.distance(a, b) } else { 0 };
        let mut covers = cover::fewest(&groups, self.near(level), self.count, distance);
        if covers.iter().all(|cover| cover.len() == 1) {
            return self.best_of(covers.into_iter(), take);
        }
        if self.policy.nodes == Nodes::Even {
            covers.sort_by_cached_key(|cover| {
                let shares = even_shares(cover, self.count, 1);
                (shares.iter().copied().max(), Reverse(shares.iter().copied().min()))
            });
        }
        covers.iter().find_map(|cover| take(cover))
    }

    /// The tightest fit comes last among the reasons: it leaves roomier groups whole for larger requests.
    fn best_of<'g>(
        &self,
        covers: impl Iterator<Item = Vec<&'g Group<'g>>>,
        take: impl Fn(&[&Group<'_>]) -> Option<CpuSet>,
    ) -> Option<CpuSet> {
        let rank = |cover: &[&Group<'_>], cpus: &CpuSet| {
            let slots = cover.iter().flat_map(|group| &group.slots);
            let used = slots.filter(|slot| slot.free.iter().any(|cpu| cpus.contains(*cpu)));
            let used: Vec<_> = used.copied().collect();
            let caches = self.policy.aligns_caches().then(|| groups(&used, Level::Cache).len());
            let cores = match self.policy.cores {
                Cores::Spread => self.count - used.len(),
                Cores::Pack | Cores::Whole => used.len(),
            };
            let room: usize = cover.iter().map(|group| group.room).sum();
            (groups(&used, Level::Node).len(), caches, cores, room)
        };
        let taken = covers.filter_map(|cover| take(&cover).map(|cpus| (rank(&cover, &cpus), cpus)));
        taken.min_by_key(|(rank, _)| *rank).map(|(_, cpus)| cpus)
    }

    /// Shares the count out between these NUMA nodes, and takes each one's share.
    fn divide(&self, nodes: &[&Group<'_>]) -> Option<CpuSet> {
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|node| (!self.near.contains(&node.key), Reverse(node.room)));
        let shares = match (self.policy.nodes, self.policy.cores) {
            (Nodes::Pack, _) => {
                let mut need = self.count;
                let share = |node: &&Group<'_>| {
                    let share = node.room.min(need);
                    need -= share;
                    share
                };
                nodes.iter().map(share).collect()
            }
            (_, Cores::Whole) => {
                let slots = nodes.iter().flat_map(|node| &node.slots);
                even_shares(&nodes, self.count, fill::common_size(slots.copied()))
            }
            _ => even_shares(&nodes, self.count, 1),
        };
        let levels: &[Level] = match self.policy.align {
            Align::None => &[],
            Align::Socket => &[Level::Socket],
            Align::Cache => &[Level::Cache],
            Align::Both => &[Level::Socket, Level::Cache],
        };
        let mut cpus = CpuSet::default();
        for (node, share) in nodes.iter().zip(shares) {
            cpus = &cpus | &fill(&node.slots, share, levels, self.policy.cores)?;
        }
        Some(cpus).filter(|cpus| cpus.len() == self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuInfo;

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
