//! `GetPreferredAllocation` for the kubelet: which of the devices that it takes for free would be ready soonest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Ledger;
use crate::{Device, DeviceState, Hold, HolderState, Stage};

/// Soonest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Free,
    /// No hold has it, and it has not been scanned.
    Unscanned,
    Resetting,
    Draining,
    /// A live hold or some other process has it, with no end in sight.
    Taken,
    Stuck,
}

/// What is known of the workload that the devices are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceQuery {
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
        let unchosen = offered.iter().copied().filter(|device| !chosen.contains(device));
        let with_readiness = |device| (self.readiness(device, states.get(device)), device);
        let mut left: Vec<_> = unchosen.map(with_readiness).collect();
        left.sort_by_key(|(readiness, _)| *readiness);
        let (topology, pool) = (&self.node.topology, self.node.online_pool());
        let free = &pool - &self.held_cpus();
        let ends_soon = |hold: &&Hold| hold.stage().is_some_and(|stage| stage != Stage::Stuck);
        let draining = self.holds.values().filter(ends_soon);
        let soon = draining.fold(free.clone(), |all, hold| &all | &(&hold.cpus() & &pool));
        let room = |node| [&free, &soon].map(|cpus| (&topology.cpus_in(node) & cpus).len());
        let nodes = left.iter().filter_map(|(_, device)| device.numa);
        let rooms: BTreeMap<_, _> = nodes.map(|node| (node, room(node))).collect();

        // The choice is final, so for such a workload a short wait beats a node where it can never start.
        if let Some(cpus) = cpus_beside {
            let rank = |(&node, &[free, soon]): (&u32, &[usize; 2])| {
                let mut there = left.iter().filter(|(_, device)| device.numa == Some(node));
                let (last, _) = *there.nth(count.checked_sub(chosen.len() + 1)?)?;
                let wait = if soon < cpus {
                    Readiness::Taken
                } else if free < cpus {
                    Readiness::Draining
                } else {
                    Readiness::Free
                };
                let has_chosen = chosen.iter().all(|device| device.numa == Some(node));
                has_chosen.then_some((last.max(wait), Reverse(free), node))
            };
            if let Some((.., node)) = rooms.iter().filter_map(rank).min() {
                left.retain(|(_, device)| device.numa == Some(node));
            }
        }
        while chosen.len() < count {
            let rank = |&(readiness, &Device { numa, .. }): &(Readiness, &Device)| {
                let peers = left.iter().filter(|peer| (peer.0, peer.1.numa) == (readiness, numa));
                let peers = peers.count().min(count - chosen.len());
                let apart = !chosen.iter().any(|device| device.numa == numa);
                (readiness, apart, Reverse(peers), Reverse(numa.and_then(|node| rooms.get(&node))))
            };
            let Some(best) = (0..left.len()).min_by_key(|at| rank(&left[*at])) else { break };
            chosen.push(left.remove(best).1);
        }
        chosen
    }

    fn readiness(&self, device: &Device, state: Option<&DeviceState>) -> Readiness {
        let held = self.holders_of(device).map(|hold| match self.scans.state(hold, |_| false) {
            HolderState::Draining if hold.is_vacated() => Readiness::Resetting,
            HolderState::Draining => Readiness::Draining,
            HolderState::Stuck | HolderState::Leaked => Readiness::Stuck,
            _ => Readiness::Taken,
        });
        held.max().unwrap_or(match state {
            Some(DeviceState::Clear) => Readiness::Free,
            None => Readiness::Unscanned,
            Some(DeviceState::Resetting | DeviceState::Dirty(_)) => Readiness::Resetting,
            Some(DeviceState::Missing) => Readiness::Stuck,
            Some(_) => Readiness::Taken,
        })
    }
}
