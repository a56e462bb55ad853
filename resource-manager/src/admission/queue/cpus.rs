//! Which CPUs a waiter gets, or who has them.

use super::{Attempt, Decision, Pass, Reservation};
use crate::{
    CpuAssignment, CpuQuery, CpuRequest, CpuSet, Fits, Hold, HolderState, NumaSet, Obstacle,
    Request, Resource,
};

impl Pass<'_> {
    pub(super) fn try_cpus(
        &self,
        request: &Request,
        pool: CpuSet,
        near: NumaSet,
        attempt: &mut Attempt,
    ) {
        let (topology, policy) = (&self.node.topology, request.policy);
        let (shareable, free) = (&self.spare - &self.node.isolated, &pool & &self.spare);
        let any = |count| CpuQuery { count, ..CpuQuery::default() };
        let (candidates, query, pick) = match &request.cpus {
            CpuRequest::Shared if !shareable.is_empty() => return,
            CpuRequest::Shared => (topology.online() - &self.node.isolated, any(1), None),
            CpuRequest::Count(count) => {
                let query = CpuQuery { count: count.get(), policy, near };
                let pick = topology.place(&free, &pool, &query);
                (pool.clone(), query, pick)
            }
            CpuRequest::Exact(cpus) => {
                (cpus & &pool, any(cpus.len()), cpus.is_subset(&free).then(|| cpus.clone()))
            }
        };
        match (pick, self.sharer) {
            (Some(pick), Some(by)) if shareable.is_subset(&pick) && shareable.intersects(&pick) => {
                let resource = Resource::Cpus(pick);
                attempt.add(Obstacle::Hold { resource, by, state: HolderState::Sharing });
                attempt.indefinite |= self.holds.get(&by).is_some_and(Hold::is_open_ended);
                attempt.wants.cpus = candidates;
            }
            (Some(pick), _) => attempt.wants.cpus = pick,
            (None, _) if candidates.len() < query.count => {
                let asked = match &request.cpus {
                    CpuRequest::Exact(cpus) => cpus,
                    _ => self.node.whole_pool(policy),
                };
                attempt.stall(Obstacle::CpusLost(asked - &candidates));
            }
            (None, _) => {
                let is_lenient = !query.policy.is_strict();
                let places = |free: &CpuSet| topology.place(free, &pool, &query).is_some();
                let fits =
                    |free: &CpuSet| free.len() >= query.count && (is_lenient || places(free));
                let usable = topology.usable(&candidates, &query);
                self.explain(self.reservations.iter(), &usable, &query, fits, attempt);
                attempt.wants.cpus = usable;
            }
        }
    }

    /// Decides for a pod that has all but the CPUs of some containers.
    pub fn allocate(&mut self, hold: &Hold) -> Decision {
        let (Request { assignments, policy, .. }, topology) = (&hold.request, &self.node.topology);
        let pool = self.node.pool_for(*policy);
        let allocate = |free: &CpuSet| topology.allocate(assignments, *policy, free, &pool);
        let (free, own) = (&pool & &self.spare, CpuAssignment::cpus_of(assignments));
        let mut attempt = Attempt::default();
        if let Some(assignments) = allocate(&free) {
            attempt.wants.cpus = &CpuAssignment::cpus_of(&assignments) - &own;
            self.reserve(hold, HolderState::Live, attempt.wants);
            return Decision::AssignCpus(assignments);
        }
        let count = CpuAssignment::peak(assignments);
        let query = CpuQuery { count, policy: *policy, near: NumaSet::new() };
        let others = self.reservations.iter().filter(|taken| taken.by != hold.id);
        let fits = |free: &CpuSet| allocate(free).is_some();
        self.explain(others.clone(), &(&pool - &own), &query, fits, &mut attempt);
        // It earmarks only what it needs besides the draining CPUs, so that a later one need not wait too.
        let draining = others.filter(|taken| taken.state == HolderState::Draining);
        let draining = &pool & &cpus_of(draining);
        if allocate(&draining).is_none()
            && let Some(assignments) = allocate(&(&draining | &free))
        {
            let spare = &CpuAssignment::cpus_of(&assignments) & &free;
            let needed = query.count.saturating_sub((&draining | &own).len());
            attempt.wants.cpus =
                if policy.is_strict() { spare } else { spare.iter().take(needed).collect() };
            self.reserve(hold, HolderState::Ahead, attempt.wants);
        }
        Decision::Wait(attempt.obstacles)
    }

    /// Records who has `candidates`, and whether their going would be enough.
    fn explain<'c>(
        &self,
        reservations: impl Iterator<Item = &'c Reservation> + Clone,
        candidates: &CpuSet,
        query: &CpuQuery,
        fits: impl Fn(&CpuSet) -> bool,
        attempt: &mut Attempt,
    ) {
        let no_fit = |fits| Obstacle::NoFit { count: query.count, policy: query.policy, fits };
        if !fits(candidates) {
            return attempt.stall(no_fit(Fits::Never));
        }
        let (all, candidates) = (candidates, &(candidates - &self.node.cordons.cpu_set()));
        if all != candidates && !fits(candidates) {
            return self.stall_on_cordons(&(all - candidates), attempt);
        }
        let mut reservations: Vec<_> = reservations.collect();
        reservations.retain(|taken| taken.grant.cpus.intersects(candidates));
        let fits_without = |stays: fn(&Reservation) -> bool| {
            fits(
                &(candidates - &cpus_of(reservations.iter().copied().filter(|taken| stays(taken)))),
            )
        };
        attempt.indefinite |= !fits_without(Reservation::is_indefinite);
        if query.policy.is_strict() && !fits_without(|taken| taken.state != HolderState::Ahead) {
            let after_drain = fits_without(|taken| taken.state == HolderState::Live);
            attempt.add(no_fit(if after_drain { Fits::AfterDrain } else { Fits::AfterLive }));
            reservations.retain(|taken| !after_drain || taken.state != HolderState::Live);
        }
        // On a node of many pods, the few that are draining must be named first.
        let is_live_pod =
            |taken: &Reservation| taken.user.is_none() && taken.state == HolderState::Live;
        reservations.sort_by_key(|taken| (taken.state == HolderState::Ahead, is_live_pod(taken)));
        for taken in reservations {
            attempt.add(taken.obstacle(Resource::Cpus(&taken.grant.cpus & candidates)));
        }
    }

    fn stall_on_cordons(&self, cordoned: &CpuSet, attempt: &mut Attempt) {
        let reasons =
            || cordoned.iter().filter_map(|cpu| Some((cpu, self.node.cordons.cpus.get(&cpu)?)));
        for (_, reason) in reasons() {
            let alike = reasons().filter(|(_, other)| *other == reason).map(|(cpu, _)| cpu);
            attempt.stall(Obstacle::Cordoned(Resource::Cpus(alike.collect()), reason.clone()));
        }
    }
}

fn cpus_of<'c>(reservations: impl Iterator<Item = &'c Reservation>) -> CpuSet {
    reservations.fold(CpuSet::default(), |all, taken| &all | &taken.grant.cpus)
}
