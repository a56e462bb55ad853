//! Exclusive CPUs for a pod's containers. All get theirs at once, or none does.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::CpuQuery;
use crate::{CpuSet, Nodes, Numa, NumaSet, Policy, Scope, Topology};

/// A container that has CPUs to itself. A list of them is in the order in which they start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuAssignment {
    /// What tells it from the others, and stays when it restarts.
    pub name: String,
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
    /// Assigns CPUs to each container that lacks them: those of init containers where it can, and else `free` ones.
    pub fn allocate(
        &self,
        assignments: &[CpuAssignment],
        mut policy: Policy,
        free: &CpuSet,
        pool: &CpuSet,
    ) -> Option<Vec<CpuAssignment>> {
        let (mut free, mut beside) = (free.clone(), NumaSet::new());
        let allocated = CpuAssignment::cpus_of(assignments);
        if policy.scope == Scope::Pod && allocated.is_empty() {
            let near = assignments.iter().flat_map(|entry| &entry.near).copied().collect();
            let query = CpuQuery { count: CpuAssignment::peak(assignments), policy, near };
            free = self.place(&free, pool, &query)?;
            policy = Policy { nodes: Nodes::Pack, ..lenient(policy) };
        } else if policy.scope == Scope::Pod {
            beside = self.nodes_of(&allocated);
        }
        // Containers with the least choice go first. That is a heuristic, so the pod's own order is tried next.
        let mut given: Vec<_> = (0..assignments.len()).collect();
        given.retain(|at| !assignments[*at].is_allocated());
        let mut best = given.clone();
        best.sort_by_key(|at| {
            let CpuAssignment { is_init, near, count, .. } = &assignments[*at];
            (*is_init, near.is_empty(), Reverse(*count))
        });
        let allocate = |order| {
            self.allocate_in_order(assignments.to_vec(), order, policy, &beside, free.clone(), pool)
        };
        match allocate(&best) {
            None if policy.is_strict() && given != best => allocate(&given),
            found => found,
        }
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
            for other in (0..assignments.len()).filter(|other| *other != at) {
                let ends_first = assignments[at.min(other)].is_init;
                let set = if ends_first { &mut reusable } else { &mut barred };
                *set = &*set | &assignments[other].cpus;
            }
            let CpuAssignment { count, is_init, near, cpus: own, .. } = &assignments[at];
            let query = CpuQuery { count: *count, policy, near: near | beside };
            let reusable = &reusable - &barred;
            let open = &free | &reusable;
            // A running container is not moved: its threads may be pinned, and its memory stays where it is.
            let cpus = if own.len() > *count {
                self.place(own, own, &CpuQuery { policy: lenient(policy), ..query })
            } else if !own.is_empty() {
                self.grow(own, &(&open - own), pool, &query)
            } else if *is_init {
                self.place(&reusable, pool, &query)
                    .or_else(|| self.grow(&reusable, &free, pool, &query))
                    .or_else(|| self.place(&open, pool, &query))
            } else {
                self.place(&open, pool, &query)
            }?;
            free = &free - &cpus;
            assignments[at].cpus = cpus;
        }
        Some(assignments)
    }

    /// Adds free CPUs to `own`, as close to them as there are, if the whole then keeps to the policy.
    fn grow(&self, own: &CpuSet, free: &CpuSet, pool: &CpuSet, query: &CpuQuery) -> Option<CpuSet> {
        let near = if own.is_empty() { query.near.clone() } else { self.nodes_of(own) };
        let policy = Policy { numa: Numa::BestEffort, ..query.policy };
        let count = query.count.checked_sub(own.len())?;
        let more = self.place(free, free, &CpuQuery { count, policy, near })?;
        self.place(&(own | &more), pool, query)
    }
}

fn lenient(policy: Policy) -> Policy {
    if policy.insists_on_numa() { Policy { numa: Numa::BestEffort, ..policy } } else { policy }
}
