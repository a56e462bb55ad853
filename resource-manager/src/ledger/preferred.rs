//! Advice for another allocator: which of the devices that it takes for free would be ready soonest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Device, DeviceState, Hold, HolderState, Ledger, Stage};

/// Soonest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Free,
    /// No hold has it, and nobody has looked.
    Unseen,
    Resetting,
    Draining,
    /// A live hold or some other process has it, for who knows how long.
    Taken,
    Stuck,
}

/// What is known of the workload that the devices are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceQuery {
    /// How many devices.
    pub count: usize,
    /// It will wait for this many CPUs in the devices' own NUMA node, sooner than take others.
    pub cpus_beside: Option<usize>,
}

impl Ledger {
    /// Adds to `chosen` from `offered` until there are enough: the readiest, and among equals those in
    /// the fewest NUMA nodes, with the most free CPUs beside them. It changes nothing.
    pub fn prefer<'a>(
        &self,
        offered: &[&'a Device],
        mut chosen: Vec<&'a Device>,
        DeviceQuery { count, cpus_beside }: DeviceQuery,
        states: &BTreeMap<Device, DeviceState>,
    ) -> Vec<&'a Device> {
        let unchosen = offered.iter().filter(|it| !chosen.contains(it));
        let mut left: Vec<_> =
            unchosen.map(|it| (self.readiness(it, states.get(*it)), *it)).collect();
        left.sort_by_key(|(readiness, _)| *readiness);
        let pool = self.node().online_pool();
        let draining =
            self.holds.values().filter(|it| it.drain().is_some_and(|it| it.stage != Stage::Stuck));
        let free = &pool - &self.held_cpus();
        let soon = draining
            .filter_map(Hold::grant)
            .fold(free.clone(), |all, it| &all | &(&it.cpus & &pool));
        let room =
            |node| [&free, &soon].map(|cpus| (&self.node().topology.cpus_in(node) & cpus).len());
        let rooms: BTreeMap<_, _> =
            left.iter().filter_map(|it| it.1.numa).map(|it| (it, room(it))).collect();

        // The choice is final, so for such a workload a short wait beats a node where it can never start.
        if let Some(cpus) = cpus_beside {
            let affinity = |(node, [free, soon]): (&u32, &[usize; 2])| {
                let mut there = left.iter().filter(|it| it.1.numa == Some(*node));
                let last = there.nth(count.checked_sub(chosen.len() + 1)?)?.0;
                let wait = if *soon < cpus {
                    Readiness::Taken
                } else if *free < cpus {
                    Readiness::Draining
                } else {
                    Readiness::Free
                };
                chosen.iter().all(|it| it.numa == Some(*node)).then_some((
                    last.max(wait),
                    Reverse(*free),
                    *node,
                ))
            };
            let best = rooms.iter().filter_map(affinity).min();
            left.retain(|it| best.is_none_or(|(.., node)| it.1.numa == Some(node)));
        }
        while chosen.len() < count {
            let rank = |&(readiness, device): &(Readiness, &Device)| {
                let peers = left.iter().filter(|it| (it.0, it.1.numa) == (readiness, device.numa));
                let apart = !chosen.iter().any(|it| it.numa == device.numa);
                let peers = peers.count().min(count - chosen.len());
                (
                    readiness,
                    apart,
                    Reverse(peers),
                    Reverse(device.numa.and_then(|it| rooms.get(&it))),
                )
            };
            let Some(best) = (0..left.len()).min_by_key(|at| rank(&left[*at])) else { break };
            chosen.push(left.remove(best).1);
        }
        chosen
    }

    fn readiness(&self, device: &Device, device_state: Option<&DeviceState>) -> Readiness {
        let holders = self.holds.values().filter(|hold| {
            hold.grant().is_some_and(|it| it.devices.iter().any(|it| it.conflicts_with(device)))
        });
        let held = holders.map(|hold| match self.scans.state(hold, |_| false) {
            HolderState::Draining if hold.is_vacated() => Readiness::Resetting,
            HolderState::Draining => Readiness::Draining,
            HolderState::Stuck | HolderState::Leaked => Readiness::Stuck,
            _ => Readiness::Taken,
        });
        held.max().unwrap_or(match device_state {
            Some(DeviceState::Clear) => Readiness::Free,
            None => Readiness::Unseen,
            Some(DeviceState::Resetting | DeviceState::Dirty(_)) => Readiness::Resetting,
            Some(DeviceState::Used(_) | DeviceState::Claimed(_) | DeviceState::Unknown(_)) => {
                Readiness::Taken
            }
            Some(DeviceState::Missing) => Readiness::Stuck,
        })
    }
}
