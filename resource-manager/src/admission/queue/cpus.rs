//! The walk's CPUs: which a waiter gets, or who has them.

use super::{Attempt, Claim, Decision, Pass};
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
        let (candidates, query, pick) = match &request.cpus {
            CpuRequest::Shared if !shareable.is_empty() => return,
            CpuRequest::Shared => (
                topology.online() - &self.node.isolated,
                CpuQuery { count: 1, ..CpuQuery::default() },
                None,
            ),
            CpuRequest::Count(count) => {
                let query = CpuQuery { count: count.get(), policy, near };
                let pick = topology.place(&free, &pool, &query);
                (pool.clone(), query, pick)
            }
            CpuRequest::Exact(cpus) => {
                let query = CpuQuery { count: cpus.len(), ..CpuQuery::default() };
                (cpus & &pool, query, cpus.is_subset(&free).then(|| cpus.clone()))
            }
        };
        match (pick, self.sharer) {
            (Some(pick), Some(by)) if shareable.is_subset(&pick) && shareable.intersects(&pick) => {
                let resource = Resource::Cpus(pick);
                attempt.note(Obstacle::Hold { resource, by, state: HolderState::Sharing });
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
                let fits = |free: &CpuSet| match query.policy.is_strict() {
                    true => topology.place(free, &pool, &query).is_some(),
                    false => free.len() >= query.count,
                };
                attempt.wants.cpus = topology.usable(&candidates, &query);
                let usable = attempt.wants.cpus.clone();
                self.explain(self.claims.iter(), &usable, &query, fits, attempt);
            }
        }
    }

    /// Decides for an assigned hold that has all but the CPUs of some parts.
    pub fn allocate(&mut self, hold: &Hold) -> Decision {
        let (Request { assignments, policy, .. }, topology) = (&hold.request, &self.node.topology);
        let pool = self.node.pool_for(*policy);
        let allocate = |free: &CpuSet| topology.allocate(assignments, *policy, free, &pool);
        let (free, own) = (&pool & &self.spare, CpuAssignment::cpus_of(assignments));
        let mut attempt = Attempt::default();
        if let Some(assignments) = allocate(&free) {
            attempt.wants.cpus = &CpuAssignment::cpus_of(&assignments) - &own;
            self.claim(hold, HolderState::Live, attempt.wants);
            return Decision::AssignCpus(assignments);
        }
        let query = CpuQuery {
            count: CpuAssignment::peak(assignments),
            policy: *policy,
            near: NumaSet::new(),
        };
        let others = self.claims.iter().filter(|claim| claim.by != hold.id);
        self.explain(
            others.clone(),
            &(&pool - &own),
            &query,
            |it| allocate(it).is_some(),
            &mut attempt,
        );
        // It earmarks only what it needs besides the draining CPUs, so that a later one need not wait too.
        let draining = &pool & &cpus_of(others.filter(|it| it.state == HolderState::Draining));
        if allocate(&draining).is_none()
            && let Some(assignments) = allocate(&(&draining | &free))
        {
            let spare = &CpuAssignment::cpus_of(&assignments) & &free;
            let needed = query.count.saturating_sub((&draining | &own).len());
            attempt.wants.cpus =
                if policy.is_strict() { spare } else { spare.iter().take(needed).collect() };
            self.claim(hold, HolderState::Ahead, attempt.wants);
        }
        Decision::Wait(attempt.obstacles)
    }

    /// Notes who has `candidates`, and whether their going would be enough.
    fn explain<'c>(
        &self,
        claims: impl Iterator<Item = &'c Claim> + Clone,
        candidates: &CpuSet,
        query: &CpuQuery,
        fits: impl Fn(&CpuSet) -> bool,
        attempt: &mut Attempt,
    ) {
        let no_fit = |fits| Obstacle::NoFit { count: query.count, policy: query.policy, fits };
        if !fits(candidates) {
            return attempt.stall(no_fit(Fits::Never));
        }
        let mut claims: Vec<_> = claims.filter(|it| it.grant.cpus.intersects(candidates)).collect();
        let fits_without = |stays: fn(&Claim) -> bool| {
            fits(&(candidates - &cpus_of(claims.iter().copied().filter(|it| stays(it)))))
        };
        attempt.indefinite |= !fits_without(Claim::is_indefinite);
        if query.policy.is_strict() && !fits_without(|it| it.state != HolderState::Ahead) {
            let after_drain = fits_without(|it| it.state == HolderState::Live);
            attempt.note(no_fit(if after_drain { Fits::AfterDrain } else { Fits::AfterLive }));
            claims.retain(|it| !after_drain || it.state != HolderState::Live);
        }
        // On a node of many pods, the few that are on their way out are the news.
        claims.sort_by_key(|it| (it.state == HolderState::Ahead, it.is_live_pod()));
        for Claim { by, state, grant, .. } in claims {
            let resource = Resource::Cpus(&grant.cpus & candidates);
            attempt.note(Obstacle::Hold { resource, by: *by, state: *state });
        }
    }
}

fn cpus_of<'c>(claims: impl Iterator<Item = &'c Claim>) -> CpuSet {
    claims.fold(CpuSet::default(), |all, claim| &all | &claim.grant.cpus)
}
