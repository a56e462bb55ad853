//! Each policy's promise, over generated machines. The machine is the judge, not the `Topology`.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::Config;
use resource_manager::*;

use crate::properties::seeded;

#[derive(Clone, Copy, Debug)]
struct Thread {
    cpu: Cpu,
    core: u32,
    cache: u32,
    node: u32,
    socket: u32,
    in_pool: bool,
    free: bool,
}

/// The online threads.
#[derive(Clone, Debug)]
struct Machine(Vec<Thread>);

/// Uneven nodes with gaps in their numbers, SMT 1, 2 and 4, split caches, both numberings, offline CPUs.
fn any_machine() -> impl Strategy<Value = Machine> {
    let shape = (vec(1..=6u32, 1..=6), select(&[1u32, 2, 4]), 1..=3u32, 1..=3u32, any::<bool>());
    let odds = (select(&[0u8, 0, 25]), select(&[0u8, 30]), select(&[0u8, 40, 110]));
    (shape, odds, vec(any::<[u8; 3]>(), 6 * 6 * 4)).prop_map(
        |(shape, (offline, reserved, busy), dice)| {
            let (nodes, smt, per_cache, per_socket, interleaved) = shape;
            let mut cores: Vec<_> = (0..)
                .zip(&nodes)
                .flat_map(|(node, cores)| (0..*cores).map(move |at| (node, at)))
                .collect();
            if interleaved {
                cores.sort_by_key(|(node, at)| (*at, *node));
            }
            let (total, mut threads) = (cores.len() as u32, Vec::new());
            for (core, (node, at)) in (0..).zip(cores) {
                for thread in 0..smt {
                    let cpu = if interleaved { thread * total + core } else { core * smt + thread };
                    let [on, pooled, idle] = dice[cpu as usize];
                    let in_pool = pooled >= reserved;
                    threads.extend((on >= offline).then_some(Thread {
                        cpu: cpu as Cpu,
                        core,
                        cache: node * 10 + at / per_cache,
                        node: node * 2,
                        socket: node / per_socket,
                        in_pool,
                        free: in_pool && idle >= busy,
                    }));
                }
            }
            Machine(threads)
        },
    )
}

fn any_policy() -> impl Strategy<Value = Policy> {
    (select(Numa::ALL), select(Nodes::ALL), select(Cores::ALL), select(Align::ALL)).prop_map(
        |(numa, nodes, cores, align)| Policy { numa, nodes, cores, align, ..Policy::default() },
    )
}

fn any_count() -> impl Strategy<Value = usize> {
    prop_oneof![1..=8usize, 1..=40usize]
}

fn any_near() -> impl Strategy<Value = NumaSet> {
    btree_set((0..4u32).prop_map(|node| node * 2), 0..=2)
}

type Key = fn(&Thread) -> u32;
const CORE: Key = |thread| thread.core;
const CACHE: Key = |thread| thread.cache;
const NODE: Key = |thread| thread.node;
const SOCKET: Key = |thread| thread.socket;

impl Machine {
    fn cpus(&self, keep: impl Fn(&Thread) -> bool) -> CpuSet {
        self.0.iter().filter(|thread| keep(thread)).map(|thread| thread.cpu).collect()
    }

    fn free(&self) -> CpuSet {
        self.cpus(|thread| thread.free)
    }

    fn pool(&self) -> CpuSet {
        self.cpus(|thread| thread.in_pool)
    }

    fn topology(&self) -> Topology {
        let of = |cpu| self.0.iter().find(|thread| thread.cpu == cpu).unwrap();
        let first = |core| self.cpus(|thread| thread.core == core).iter().next().unwrap();
        let places = self.0.iter().map(|thread| CpuInfo {
            cpu: thread.cpu,
            core: first(thread.core),
            node: thread.node,
        });
        let pairs = (0..12u32).flat_map(|a| (0..12).map(move |b| ((a, b), 10 + a.abs_diff(b))));
        Topology::from_iter(places)
            .with_sockets(|cpu| of(cpu).socket)
            .with_caches(|cpu| of(cpu).cache)
            .with_distances(pairs)
    }

    fn place(&self, count: usize, policy: &str, near: &NumaSet) -> Option<CpuSet> {
        let query = CpuQuery { count, policy: policy.parse().unwrap(), near: near.clone() };
        self.topology().place(&self.free(), &self.pool(), &query)
    }

    /// How many of `cpus` each core, cache, node or socket has.
    fn tally(&self, cpus: &CpuSet, key: Key) -> BTreeMap<u32, usize> {
        let mut counts = BTreeMap::new();
        self.0
            .iter()
            .filter(|thread| cpus.contains(thread.cpu))
            .for_each(|thread| *counts.entry(key(thread)).or_default() += 1);
        counts
    }

    /// The fewest of them that have `count` of `cpus`, by trying every subset.
    fn fewest(&self, cpus: &CpuSet, key: Key, count: usize) -> Option<usize> {
        let rooms: Vec<_> = self.tally(cpus, key).into_values().collect();
        let room = |set: u32| {
            (0..)
                .zip(&rooms)
                .filter(|(at, _)| set >> at & 1 == 1)
                .map(|(_, room)| room)
                .sum::<usize>()
        };
        (0..1 << rooms.len())
            .filter(|set| room(*set) >= count)
            .map(|set| set.count_ones() as usize)
            .min()
    }

    /// The sizes of the cores that are wholly in `cpus`.
    fn whole(&self, cpus: &CpuSet) -> Vec<usize> {
        let sizes = self.tally(&self.cpus(|_| true), CORE);
        self.tally(cpus, CORE)
            .into_iter()
            .filter(|(core, has)| sizes[core] == *has)
            .map(|(_, size)| size)
            .collect()
    }

    /// Whether `cpus` has `count` that the policy for cores can use.
    fn has_room(&self, cpus: &CpuSet, count: usize, cores: Cores) -> bool {
        let add =
            |sums: BTreeSet<usize>, size| sums.iter().flat_map(|sum| [*sum, sum + size]).collect();
        match cores {
            Cores::Whole => self.whole(cpus).into_iter().fold([0].into(), add).contains(&count),
            _ => cpus.len() >= count,
        }
    }

    /// Those of `near` that exist.
    fn known(&self, near: &NumaSet) -> NumaSet {
        self.0.iter().map(NODE).filter(|node| near.contains(node)).collect()
    }
}

const NOWHERE: &NumaSet = &NumaSet::new();

proptest! {
    #![proptest_config(Config { cases: seeded().cases * 4, ..seeded() })]

    #[test]
    fn every_policy_gives_the_count_from_free_cpus_and_a_lenient_one_never_waits_for_room(
        machine in any_machine(), count in any_count(), policy in any_policy(), near in any_near(),
    ) {
        let cpus = machine.place(count, &policy.to_string(), &near);
        if matches!(policy.numa, Numa::None | Numa::BestEffort) {
            prop_assert_eq!(cpus.is_some(), machine.has_room(&machine.free(), count, policy.cores));
        }
        if let Some(cpus) = cpus {
            prop_assert!(cpus.len() == count && cpus.is_subset(&machine.free()));
            prop_assert!(policy.cores != Cores::Whole || machine.whole(&cpus).iter().sum::<usize>() == count);
        }
    }

    #[test]
    fn best_effort_uses_the_fewest_nodes_and_takes_all_it_can_beside_the_devices(
        machine in any_machine(), count in any_count(), near in any_near(),
    ) {
        let Some(cpus) = machine.place(count, "", NOWHERE) else { return Ok(()) };
        prop_assert_eq!(Some(machine.tally(&cpus, NODE).len()), machine.fewest(&machine.free(), NODE, count));
        prop_assert_eq!(machine.place(count, "numa=none", &near), Some(cpus));
        let beside = machine.cpus(|thread| thread.free && near.contains(&thread.node));
        prop_assert_eq!((&machine.place(count, "", &near).unwrap() & &beside).len(), count.min(beside.len()));
    }

    #[test]
    fn single_numa_node_is_granted_exactly_when_the_devices_node_or_any_has_room(
        machine in any_machine(), count in any_count(), policy in any_policy(), near in any_near(),
    ) {
        let near = machine.known(&near);
        let cpus = machine.place(count, &Policy { numa: Numa::Single, ..policy }.to_string(), &near);
        let affinities: Vec<_> = (0..12).filter(|node| near.iter().all(|wanted| wanted == node))
            .map(|node| machine.cpus(|thread| thread.free && thread.node == node)).collect();
        prop_assert_eq!(cpus.is_some(), affinities.iter().any(|affinity| machine.has_room(affinity, count, policy.cores)));
        prop_assert!(cpus.is_none_or(|cpus| affinities.iter().any(|affinity| cpus.is_subset(affinity))));
    }

    #[test]
    fn restricted_is_granted_exactly_when_it_needs_no_more_nodes_or_sockets_than_on_an_idle_machine(
        machine in any_machine(), count in any_count(),
    ) {
        for (policy, key) in [("numa=restricted", NODE), ("numa=restricted,align=socket", SOCKET)] {
            let [now, idle] = [machine.free(), machine.pool()].map(|cpus| machine.fewest(&cpus, key, count));
            let used = machine.place(count, policy, NOWHERE).map(|cpus| machine.tally(&cpus, key).len());
            prop_assert_eq!(used, now.filter(|_| now == idle), "{}", policy);
        }
    }

    #[test]
    fn restricted_has_as_many_cpus_beside_the_devices_as_on_an_idle_machine(
        machine in any_machine(), count in any_count(), near in any_near(),
    ) {
        let beside = machine.cpus(|thread| thread.in_pool && near.contains(&thread.node));
        if let Some(cpus) = machine.place(count, "numa=restricted", &near) {
            prop_assert_eq!((&cpus & &beside).len(), count.min(beside.len()));
        }
    }

    #[test]
    fn even_and_spread_differ_by_one_except_where_a_node_is_full(
        machine in any_machine(), count in any_count(),
    ) {
        let rooms = machine.tally(&machine.free(), NODE);
        let nodes = [machine.fewest(&machine.free(), NODE, count).unwrap_or(0), count.min(rooms.len())];
        for (policy, nodes) in ["nodes=even", "nodes=spread"].into_iter().zip(nodes) {
            let Some(cpus) = machine.place(count, policy, NOWHERE) else { continue };
            let shares = machine.tally(&cpus, NODE);
            let most = *shares.values().max().unwrap();
            prop_assert_eq!(shares.len(), nodes);
            prop_assert!(shares.iter().all(|(node, share)| share + 1 >= most || *share == rooms[node]));
            // No other choice of as many nodes is more even.
            let mut sorted: Vec<_> = rooms.values().map(|room| (most - 1).min(*room)).collect();
            sorted.sort_unstable();
            prop_assert!(sorted.iter().rev().take(nodes).sum::<usize>() < count);
        }
    }

    #[test]
    fn spread_cores_doubles_up_only_when_a_nodes_cores_are_all_in_use(
        machine in any_machine(), count in any_count(),
    ) {
        let Some(cpus) = machine.place(count, "cores=spread", NOWHERE) else { return Ok(()) };
        for (node, share) in machine.tally(&cpus, NODE) {
            let free = machine.cpus(|thread| thread.free && thread.node == node);
            prop_assert_eq!(machine.tally(&(&cpus & &free), CORE).len(), share.min(machine.tally(&free, CORE).len()));
        }
    }

    #[test]
    fn alignment_uses_the_fewest_sockets_and_in_each_node_the_fewest_caches(
        machine in any_machine(), count in any_count(),
    ) {
        let Some(cpus) = machine.place(count, "align=socket+cache", NOWHERE) else { return Ok(()) };
        prop_assert_eq!(Some(machine.tally(&cpus, SOCKET).len()), machine.fewest(&machine.free(), SOCKET, count));
        for (node, share) in machine.tally(&cpus, NODE) {
            let free = machine.cpus(|thread| thread.free && thread.node == node);
            prop_assert_eq!(Some(machine.tally(&(&cpus & &free), CACHE).len()), machine.fewest(&free, CACHE, share));
        }
        let one_has_room = machine.tally(&machine.free(), CACHE).values().any(|room| *room >= count);
        prop_assert_eq!(machine.tally(&cpus, CACHE).len() == 1, one_has_room);
    }

    #[test]
    fn parts_share_only_with_those_that_have_ended_and_need_no_more_than_their_peak(
        machine in any_machine(), policy in any_policy(), scope in select(Scope::ALL),
        wants in vec((1..=6usize, any::<bool>()), 1..5),
    ) {
        let assignment = |(count, is_init)| CpuAssignment { count, is_init, ..CpuAssignment::default() };
        let (assignments, policy) = (Vec::from_iter(wants.into_iter().map(assignment)), Policy { scope, ..policy });
        let allocated = machine.topology().allocate(&assignments, policy, &machine.free(), &machine.pool());
        let lenient = matches!(policy.numa, Numa::None | Numa::BestEffort) && policy.cores != Cores::Whole;
        prop_assert!(!lenient || allocated.is_some() == (machine.free().len() >= CpuAssignment::peak(&assignments)));
        let Some(allocated) = allocated else { return Ok(()) };
        let all = CpuAssignment::cpus_of(&allocated);
        prop_assert!(all.is_subset(&machine.free()) && allocated.iter().all(CpuAssignment::is_allocated));
        prop_assert!(!lenient || all.len() == CpuAssignment::peak(&assignments), "{:?}", allocated);
        for (at, assignment) in allocated.iter().enumerate() {
            prop_assert!(assignment.is_init || !assignment.cpus.intersects(&CpuAssignment::cpus_of(&allocated[at + 1..])));
            let unit = if scope == Scope::Pod { &all } else { &assignment.cpus };
            prop_assert!(policy.numa != Numa::Single || machine.tally(unit, NODE).len() == 1);
        }
    }

    #[test]
    fn a_resize_keeps_what_it_can_and_the_policys_promise(
        machine in any_machine(), policy in any_policy(), before in 1..=8usize, after in 1..=8usize,
    ) {
        let Some(cpus) = machine.place(before, &policy.to_string(), NOWHERE) else { return Ok(()) };
        let assignments = [CpuAssignment { count: after, cpus: cpus.clone(), ..CpuAssignment::default() }];
        let Some(allocated) = machine.topology().allocate(&assignments, policy, &(&machine.free() - &cpus), &machine.pool()) else {
            prop_assert!(policy.cores == Cores::Whole || after > before);
            return Ok(());
        };
        let new = &allocated[0].cpus;
        prop_assert!(new.len() == after && (new & &cpus).len() == before.min(after) && new.is_subset(&machine.free()));
        prop_assert!(policy.numa != Numa::Single || machine.tally(new, NODE).len() == 1);
        prop_assert!(policy.cores != Cores::Whole || machine.whole(new).iter().sum::<usize>() == after);
    }
}

#[test]
fn among_equals_the_closest_nodes_are_chosen() {
    let places = (0..8).map(|cpu| CpuInfo { cpu, core: cpu, node: u32::from(cpu / 2) });
    let far = |a: u32, b: u32| if a % 2 == b % 2 { 12 } else { 32 };
    let pairs = (0..4).flat_map(|a| (0..4).map(move |b| ((a, b), far(a, b))));
    let topology = Topology::from_iter(places).with_distances(pairs);
    assert_eq!(topology.pick(topology.online(), 4).unwrap().to_string(), "0-1,4-5");
}
