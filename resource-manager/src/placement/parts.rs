//! CPUs for a workload of several parts, such as a pod. All are seated at once, or none.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::Ask;
use crate::{CpuSet, Nodes, Numa, NumaSet, Policy, Scope, Topology};

/// One of a workload's parts that has CPUs to itself. A list of them is in the order in which they start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// What tells it from the others, and stays when it restarts.
    pub name: String,
    /// How many CPUs it wants.
    pub count: usize,
    /// It ends before the next one starts, so the later ones can have its CPUs too.
    pub passing: bool,
    /// The NUMA nodes of its devices.
    pub near: NumaSet,
    /// Those that it has. When `count` changes, it keeps as many of them as it can use.
    pub cpus: CpuSet,
}

impl Part {
    /// Whether it has as many CPUs as it wants.
    pub fn is_seated(&self) -> bool {
        self.cpus.len() == self.count
    }

    /// The CPUs of them all.
    pub fn cpus_of(parts: &[Self]) -> CpuSet {
        parts.iter().fold(CpuSet::default(), |all, part| &all | &part.cpus)
    }

    /// The most CPUs that they want at one time.
    pub fn peak(parts: &[Self]) -> usize {
        let (mut lasting, mut peak) = (0_usize, 0);
        for part in parts {
            let now = lasting.saturating_add(part.count);
            (lasting, peak) = (if part.passing { lasting } else { now }, peak.max(now));
        }
        peak
    }
}

impl Topology {
    /// Seats every part that is not seated, on the others' CPUs where it can and else on `free` ones.
    pub fn seat(
        &self,
        parts: &[Part],
        mut policy: Policy,
        free: &CpuSet,
        pool: &CpuSet,
    ) -> Option<Vec<Part>> {
        let (mut free, mut beside) = (free.clone(), NumaSet::new());
        match Part::cpus_of(parts) {
            _ if policy.scope == Scope::Container => {}
            seated if seated.is_empty() => {
                let near = parts.iter().flat_map(|part| &part.near).copied().collect();
                free = self.place(&free, pool, &Ask { count: Part::peak(parts), policy, near })?;
                policy = Policy { nodes: Nodes::Pack, ..lenient(policy) };
            }
            seated => beside = self.nodes_of(&seated),
        }
        // Those with the least choice go first. Packing is no exact science, so then try the order given.
        let given: Vec<_> = (0..parts.len()).filter(|at| !parts[*at].is_seated()).collect();
        let mut best = given.clone();
        best.sort_by_key(|at| {
            (parts[*at].passing, parts[*at].near.is_empty(), Reverse(parts[*at].count))
        });
        let seat =
            |order| self.seat_in_order(parts.to_vec(), order, policy, &beside, free.clone(), pool);
        seat(&best).or_else(|| (policy.is_strict() && given != best).then(|| seat(&given))?)
    }

    fn seat_in_order(
        &self,
        mut parts: Vec<Part>,
        order: &[usize],
        policy: Policy,
        beside: &NumaSet,
        mut free: CpuSet,
        pool: &CpuSet,
    ) -> Option<Vec<Part>> {
        for &at in order {
            let (mut reusable, mut barred) = (CpuSet::default(), CpuSet::default());
            for (other, part) in parts.iter().enumerate().filter(|(other, _)| *other != at) {
                let set = if parts[at.min(other)].passing { &mut reusable } else { &mut barred };
                *set = &*set | &part.cpus;
            }
            let (reusable, part) = (&reusable - &barred, &parts[at]);
            let ask = Ask { count: part.count, policy, near: &part.near | beside };
            let open = &free | &reusable;
            let cpus = match part.cpus.is_empty() {
                // What runs is not moved: its threads may be pinned, and its memory is where it is.
                false => self.resize(&part.cpus, &(&open - &part.cpus), pool, &ask),
                true if !part.passing => self.place(&open, pool, &ask),
                true => (self.place(&reusable, pool, &ask))
                    .or_else(|| self.grow(&reusable, &free, pool, &ask))
                    .or_else(|| self.place(&open, pool, &ask)),
            }?;
            free = &free - &cpus;
            parts[at].cpus = cpus;
        }
        Some(parts)
    }

    fn resize(&self, own: &CpuSet, free: &CpuSet, pool: &CpuSet, ask: &Ask) -> Option<CpuSet> {
        match own.len() > ask.count {
            true => self.place(own, own, &Ask { policy: lenient(ask.policy), ..ask.clone() }),
            false => self.grow(own, free, pool, ask),
        }
    }

    /// Adds free CPUs to `own`, as close to them as there are, if the whole then keeps to the policy.
    fn grow(&self, own: &CpuSet, free: &CpuSet, pool: &CpuSet, ask: &Ask) -> Option<CpuSet> {
        let near = if own.is_empty() { ask.near.clone() } else { self.nodes_of(own) };
        let policy = Policy { numa: Numa::BestEffort, ..ask.policy };
        let more = self.place(
            free,
            free,
            &Ask { count: ask.count.checked_sub(own.len())?, policy, near },
        )?;
        self.place(&(own | &more), pool, ask)
    }
}

fn lenient(policy: Policy) -> Policy {
    if policy.insists_on_numa() { Policy { numa: Numa::BestEffort, ..policy } } else { policy }
}
