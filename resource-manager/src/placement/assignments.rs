//! CPUs for a workload of several parts, such as a pod. All are seated at once, or none.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::CpuQuery;
use crate::{CpuSet, Nodes, Numa, NumaSet, Policy, Scope, Topology};

/// One of a workload's parts that has CPUs to itself. A list of them is in the order in which they start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuAssignment {
    /// What tells it from the others, and stays when it restarts.
    pub name: String,
    /// How many CPUs it wants.
    pub count: usize,
    /// It ends before the next one starts, so the later ones can have its CPUs too.
    #[serde(rename = "passing")]
    pub is_init: bool,
    /// The NUMA nodes of its devices.
    pub near: NumaSet,
    /// Those that it has. When `count` changes, it keeps as many of them as it can use.
    pub cpus: CpuSet,
}

impl CpuAssignment {
    /// Whether it has as many CPUs as it wants.
    pub fn is_allocated(&self) -> bool {
        self.cpus.len() == self.count
    }

    /// The CPUs of them all.
    pub fn cpus_of(assignments: &[Self]) -> CpuSet {
        assignments.iter().fold(CpuSet::default(), |all, assignment| &all | &assignment.cpus)
    }

    /// The most CPUs that they want at one time.
    pub fn peak(assignments: &[Self]) -> usize {
        let (mut lasting, mut peak) = (0_usize, 0);
        for assignment in assignments {
            let now = lasting.saturating_add(assignment.count);
            (lasting, peak) = (if assignment.is_init { lasting } else { now }, peak.max(now));
        }
        peak
    }
}

impl Topology {
    /// Seats every part that is not seated, on the others' CPUs where it can and else on `free` ones.
    pub fn allocate(
        &self,
        assignments: &[CpuAssignment],
        mut policy: Policy,
        free: &CpuSet,
        pool: &CpuSet,
    ) -> Option<Vec<CpuAssignment>> {
        let (mut free, mut beside) = (free.clone(), NumaSet::new());
        match CpuAssignment::cpus_of(assignments) {
            _ if policy.scope == Scope::Container => {}
            allocated if allocated.is_empty() => {
                let near =
                    assignments.iter().flat_map(|assignment| &assignment.near).copied().collect();
                free = self.place(
                    &free,
                    pool,
                    &CpuQuery { count: CpuAssignment::peak(assignments), policy, near },
                )?;
                policy = Policy { nodes: Nodes::Pack, ..lenient(policy) };
            }
            allocated => beside = self.nodes_of(&allocated),
        }
        // Those with the least choice go first. Packing is no exact science, so then try the order given.
        let given: Vec<_> =
            (0..assignments.len()).filter(|at| !assignments[*at].is_allocated()).collect();
        let mut best = given.clone();
        best.sort_by_key(|at| {
            (
                assignments[*at].is_init,
                assignments[*at].near.is_empty(),
                Reverse(assignments[*at].count),
            )
        });
        let allocate = |order| {
            self.allocate_in_order(assignments.to_vec(), order, policy, &beside, free.clone(), pool)
        };
        allocate(&best)
            .or_else(|| (policy.is_strict() && given != best).then(|| allocate(&given))?)
    }

    fn allocate_in_order(
        &self,
        mut assignments: Vec<CpuAssignment>,
        order: &[usize],
        policy: Policy,
        beside: &NumaSet,
        mut free: CpuSet,
        pool: &CpuSet,
    ) -> Option<Vec<CpuAssignment>> {
        for &at in order {
            let (mut reusable, mut barred) = (CpuSet::default(), CpuSet::default());
            for (other, assignment) in
                assignments.iter().enumerate().filter(|(other, _)| *other != at)
            {
                let set =
                    if assignments[at.min(other)].is_init { &mut reusable } else { &mut barred };
                *set = &*set | &assignment.cpus;
            }
            let (reusable, assignment) = (&reusable - &barred, &assignments[at]);
            let query =
                CpuQuery { count: assignment.count, policy, near: &assignment.near | beside };
            let open = &free | &reusable;
            let cpus = match assignment.cpus.is_empty() {
                // What runs is not moved: its threads may be pinned, and its memory is where it is.
                false => self.resize(&assignment.cpus, &(&open - &assignment.cpus), pool, &query),
                true if !assignment.is_init => self.place(&open, pool, &query),
                true => (self.place(&reusable, pool, &query))
                    .or_else(|| self.grow(&reusable, &free, pool, &query))
                    .or_else(|| self.place(&open, pool, &query)),
            }?;
            free = &free - &cpus;
            assignments[at].cpus = cpus;
        }
        Some(assignments)
    }

    fn resize(
        &self,
        own: &CpuSet,
        free: &CpuSet,
        pool: &CpuSet,
        query: &CpuQuery,
    ) -> Option<CpuSet> {
        match own.len() > query.count {
            true => {
                self.place(own, own, &CpuQuery { policy: lenient(query.policy), ..query.clone() })
            }
            false => self.grow(own, free, pool, query),
        }
    }

    /// Adds free CPUs to `own`, as close to them as there are, if the whole then keeps to the policy.
    fn grow(&self, own: &CpuSet, free: &CpuSet, pool: &CpuSet, query: &CpuQuery) -> Option<CpuSet> {
        let near = if own.is_empty() { query.near.clone() } else { self.nodes_of(own) };
        let policy = Policy { numa: Numa::BestEffort, ..query.policy };
        let more = self.place(
            free,
            free,
            &CpuQuery { count: query.count.checked_sub(own.len())?, policy, near },
        )?;
        self.place(&(own | &more), pool, query)
    }
}

fn lenient(policy: Policy) -> Policy {
    if policy.insists_on_numa() { Policy { numa: Numa::BestEffort, ..policy } } else { policy }
}
