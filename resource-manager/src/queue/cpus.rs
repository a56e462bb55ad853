//! The walk's CPUs: which a waiter gets, or who has them.

use super::{Attempt, Claim, Verdict, Walk};
use crate::{
    Ask, CpuRequest, CpuSet, Hold, NumaSet, Obstacle, Outlook, Part, Request, Resource, Standing,
};

impl Walk<'_> {
    pub(super) fn try_cpus(
        &self,
        request: &Request,
        pool: CpuSet,
        near: NumaSet,
        attempt: &mut Attempt,
    ) {
        let (topology, policy) = (&self.node.topology, request.policy);
        let (shareable, free) = (&self.spare - &self.node.isolated, &pool & &self.spare);
        let (candidates, ask, pick) = match &request.cpus {
            CpuRequest::Shared if !shareable.is_empty() => return,
            CpuRequest::Shared => {
                (topology.online() - &self.node.isolated, Ask { count: 1, ..Ask::default() }, None)
            }
            CpuRequest::Count(count) => {
                let ask = Ask { count: count.get(), policy, near };
                let pick = topology.place(&free, &pool, &ask);
                (pool.clone(), ask, pick)
            }
            CpuRequest::Exact(cpus) => {
                let ask = Ask { count: cpus.len(), ..Ask::default() };
                (cpus & &pool, ask, cpus.is_subset(&free).then(|| cpus.clone()))
            }
        };
        match (pick, self.sharer) {
            (Some(pick), Some(by)) if shareable.is_subset(&pick) && shareable.intersects(&pick) => {
                let resource = Resource::Cpus(pick);
                attempt.note(Obstacle::Hold { resource, by, standing: Standing::Sharing });
                attempt.indefinite |= self.holds.get(&by).is_some_and(Hold::is_open_ended);
                attempt.wants.cpus = candidates;
            }
            (Some(pick), _) => attempt.wants.cpus = pick,
            (None, _) if candidates.len() < ask.count => {
                let asked = match &request.cpus {
                    CpuRequest::Exact(cpus) => cpus,
                    _ => self.node.whole_pool(policy),
                };
                attempt.stall(Obstacle::CpusAway(asked - &candidates));
            }
            (None, _) => {
                let fits = |free: &CpuSet| match ask.policy.is_strict() {
                    true => topology.place(free, &pool, &ask).is_some(),
                    false => free.len() >= ask.count,
                };
                attempt.wants.cpus = topology.usable(&candidates, &ask);
                let usable = attempt.wants.cpus.clone();
                self.explain(self.claims.iter(), &usable, &ask, fits, attempt);
            }
        }
    }

    /// Decides for an assigned hold that has all but the CPUs of some parts.
    pub fn seat(&mut self, hold: &Hold) -> Verdict {
        let (Request { parts, policy, .. }, topology) = (&hold.request, &self.node.topology);
        let pool = self.node.pool_for(*policy);
        let seat = |free: &CpuSet| topology.seat(parts, *policy, free, &pool);
        let (free, own) = (&pool & &self.spare, Part::cpus_of(parts));
        let mut attempt = Attempt::default();
        if let Some(parts) = seat(&free) {
            attempt.wants.cpus = &Part::cpus_of(&parts) - &own;
            self.claim(hold, Standing::Live, attempt.wants);
            return Verdict::Seat(parts);
        }
        let ask = Ask { count: Part::peak(parts), policy: *policy, near: NumaSet::new() };
        let others = self.claims.iter().filter(|claim| claim.by != hold.id);
        self.explain(others.clone(), &(&pool - &own), &ask, |it| seat(it).is_some(), &mut attempt);
        // It earmarks only what it needs besides the draining CPUs, so that a later one need not wait too.
        let draining = &pool & &cpus_of(others.filter(|it| it.standing == Standing::Draining));
        if seat(&draining).is_none()
            && let Some(parts) = seat(&(&draining | &free))
        {
            let spare = &Part::cpus_of(&parts) & &free;
            let needed = ask.count.saturating_sub((&draining | &own).len());
            attempt.wants.cpus =
                if policy.is_strict() { spare } else { spare.iter().take(needed).collect() };
            self.claim(hold, Standing::Ahead, attempt.wants);
        }
        Verdict::Wait(attempt.obstacles)
    }

    /// Notes who has `candidates`, and whether their going would be enough.
    fn explain<'c>(
        &self,
        claims: impl Iterator<Item = &'c Claim> + Clone,
        candidates: &CpuSet,
        ask: &Ask,
        fits: impl Fn(&CpuSet) -> bool,
        attempt: &mut Attempt,
    ) {
        let misfit = |outlook| Obstacle::Misfit { count: ask.count, policy: ask.policy, outlook };
        if !fits(candidates) {
            return attempt.stall(misfit(Outlook::Never));
        }
        let mut claims: Vec<_> = claims.filter(|it| it.grant.cpus.intersects(candidates)).collect();
        let fits_without = |stays: fn(&Claim) -> bool| {
            fits(&(candidates - &cpus_of(claims.iter().copied().filter(|it| stays(it)))))
        };
        attempt.indefinite |= !fits_without(Claim::is_endless);
        if ask.policy.is_strict() && !fits_without(|it| it.standing != Standing::Ahead) {
            let after_drain = fits_without(|it| it.standing == Standing::Live);
            attempt.note(misfit(if after_drain {
                Outlook::AfterDrain
            } else {
                Outlook::AfterLive
            }));
            claims.retain(|it| !after_drain || it.standing != Standing::Live);
        }
        // On a node of many pods, the few that are on their way out are the news.
        claims.sort_by_key(|it| (it.standing == Standing::Ahead, it.is_live_tenant()));
        for Claim { by, standing, grant, .. } in claims {
            let resource = Resource::Cpus(&grant.cpus & candidates);
            attempt.note(Obstacle::Hold { resource, by: *by, standing: *standing });
        }
    }
}

fn cpus_of<'c>(claims: impl Iterator<Item = &'c Claim>) -> CpuSet {
    claims.fold(CpuSet::default(), |all, claim| &all | &claim.grant.cpus)
}
