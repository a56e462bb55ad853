//! Advice for another allocator: which of the devices that it takes for free would be ready soonest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Device, Finding, Ledger, Standing};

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

impl Ledger {
    /// Adds to `chosen` from `offered` until there are `count`: the readiest, and among equals those
    /// in the fewest NUMA nodes, with the most free CPUs beside them. It changes nothing.
    pub fn prefer<'a>(
        &self,
        offered: &[&'a Device],
        mut chosen: Vec<&'a Device>,
        count: usize,
        findings: &BTreeMap<Device, Finding>,
    ) -> Vec<&'a Device> {
        let mut left: Vec<_> = offered.iter().filter(|it| !chosen.contains(it)).collect();
        let readiness: BTreeMap<_, _> =
            left.iter().map(|it| (**it, self.readiness(it, findings.get(*it)))).collect();
        let free = &self.node().online_pool() - &self.held_cpus();
        let cpus_beside = |node| (node, (&self.node().topology.cpus_in(node) & &free).len());
        let cpus: BTreeMap<_, _> = left.iter().filter_map(|it| it.numa).map(cpus_beside).collect();
        while chosen.len() < count {
            let rank = |device: &Device| {
                let ready = readiness.get(device);
                let peers =
                    left.iter().filter(|it| it.numa == device.numa && readiness.get(**it) == ready);
                let apart = !chosen.iter().any(|it| it.numa == device.numa);
                let peers = peers.count().min(count - chosen.len());
                (ready, apart, Reverse(peers), Reverse(device.numa.and_then(|it| cpus.get(&it))))
            };
            let Some(best) = (0..left.len()).min_by_key(|at| rank(left[*at])) else { break };
            chosen.push(left.remove(best));
        }
        chosen
    }

    fn readiness(&self, device: &Device, finding: Option<&Finding>) -> Readiness {
        let holders = self.holds.values().filter(|hold| {
            hold.grant().is_some_and(|it| it.devices.iter().any(|it| it.conflicts_with(device)))
        });
        let held = holders.map(|hold| match self.outside.standing(hold, |_| false) {
            Standing::Draining if hold.is_vacated() => Readiness::Resetting,
            Standing::Draining => Readiness::Draining,
            Standing::Stuck | Standing::Leaked => Readiness::Stuck,
            _ => Readiness::Taken,
        });
        held.max().unwrap_or(match finding {
            Some(Finding::Clear) => Readiness::Free,
            None => Readiness::Unseen,
            Some(Finding::Resetting | Finding::Dirty(_)) => Readiness::Resetting,
            Some(Finding::Used(_) | Finding::Claimed(_) | Finding::Unknown(_)) => Readiness::Taken,
            Some(Finding::Missing) => Readiness::Stuck,
        })
    }
}
