//! Where a request that names a class can have its members and its CPUs together.

use std::collections::BTreeSet;

use super::{Attempt, Pass};
use crate::{
    CpuQuery, CpuRequest, CpuSet, Device, Fits, Inventory, Node, Nodes, Numa, NumaSet, Obstacle,
    Request,
};

/// One NUMA node, or those of one socket.
pub(crate) struct Affinity {
    pub nodes: NumaSet,
    pub cpus: CpuSet,
}

impl Affinity {
    /// A device that is in no NUMA node is in every affinity.
    pub fn has(&self, device: &Device) -> bool {
        device.numa.is_none_or(|node| self.nodes.contains(&node))
    }

    /// Those that have all that the request wants when they are idle, smallest first. `None` if there
    /// is nothing to keep together.
    pub fn all(request: &Request, node: &Node, inventory: &Inventory) -> Option<Vec<Self>> {
        let (policy, classes) = (request.policy, request.class_counts());
        let (count, topology) = (cpus_to_choose(request), &node.topology);
        let is_named = |ours: &Device| request.exact_devices().any(|one| one.conflicts_with(ours));
        let is_choice = |member: &&Device| request.may_have(member) && !is_named(member);
        let members = |class| inventory.get(class).into_iter().flatten().filter(is_choice);
        let nodes = &Device::nodes_of(classes.iter().flat_map(|(class, _)| members(*class)))
            & &topology.nodes_of(topology.online());
        let prefers = count > 0 && policy.numa != Numa::None && policy.nodes != Nodes::Spread;
        let enough = classes.iter().all(|(class, wanted)| members(*class).count() >= *wanted);
        if nodes.is_empty() || !enough || !(prefers || policy.insists_on_numa()) {
            return None;
        }
        let mut sets: Vec<NumaSet> = nodes.iter().map(|node| [*node].into()).collect();
        if policy.aligns_sockets() && policy.numa != Numa::Single {
            let sockets = BTreeSet::from_iter(nodes.iter().map(|id| topology.socket_around(*id)));
            sets.extend(sockets.into_iter().filter(|socket| socket.len() > 1));
        }
        let pool = node.pool_for(policy);
        let affinity = |nodes: NumaSet| {
            let cpus = nodes.iter().map(|id| topology.cpus_in(*id));
            let cpus = cpus.fold(CpuSet::default(), |all, cpus| &all | &cpus);
            Self { cpus: &cpus & &pool, nodes }
        };
        let query = CpuQuery { count, policy, near: NumaSet::new() };
        let fits = |affinity: &Self| {
            let count_of = |class| members(class).filter(|member| affinity.has(member)).count();
            request.exact_devices().all(|device| affinity.has(device))
                && classes.iter().all(|(class, wanted)| count_of(*class) >= *wanted)
                && topology.place(&affinity.cpus, &affinity.cpus, &query).is_some()
        };
        Some(sets.into_iter().map(affinity).filter(fits).collect())
    }
}

impl Pass<'_> {
    /// Tries each affinity, and then the whole node, unless the policy insists on an affinity and there is one.
    pub(super) fn try_cpus_and_devices(&self, request: &Request) -> Attempt {
        let (policy, insists) = (request.policy, request.policy.insists_on_numa());
        let count = cpus_to_choose(request);
        let may_fit = insists || (&self.spare & &self.node.pool_for(policy)).len() >= count;
        let affinities =
            if may_fit { Affinity::all(request, self.node, self.inventory) } else { None };
        let (mut all, mut failed) = (Attempt::default(), Vec::new());
        for affinity in affinities.iter().flatten() {
            let attempt = self.try_in(request, Some(affinity));
            if attempt.obstacles.is_empty() {
                return attempt;
            }
            // Where classes overlap, an affinity can have fewer members than it seemed to.
            if !attempt.obstacles.iter().any(|why| matches!(why, Obstacle::ClassShort { .. })) {
                failed.push(attempt);
            }
        }
        if policy.numa == Numa::Single && affinities.is_some() && failed.is_empty() {
            all.stall(Obstacle::NoFit { count, policy, fits: Fits::Never });
            return all;
        }
        if failed.is_empty() || !insists {
            return self.try_in(request, None);
        }
        all.indefinite = failed.iter().all(|attempt| attempt.indefinite);
        for attempt in failed {
            all.absorb(attempt);
        }
        all
    }

    fn try_in(&self, request: &Request, affinity: Option<&Affinity>) -> Attempt {
        let (mut cpus, mut devices) = (Attempt::default(), Attempt::default());
        self.try_devices(request, affinity, &mut devices);
        let near = if devices.obstacles.is_empty() {
            Device::nodes_of(&devices.wants.devices)
        } else {
            Device::nodes_of(request.exact_devices())
        };
        let pool = match affinity {
            Some(affinity) if cpus_to_choose(request) > 0 => affinity.cpus.clone(),
            _ => self.node.pool_for(request.policy),
        };
        self.try_cpus(request, pool, near, &mut cpus);
        cpus.indefinite |= devices.indefinite;
        cpus.absorb(devices);
        cpus
    }
}

fn cpus_to_choose(request: &Request) -> usize {
    if let CpuRequest::Count(count) = request.cpus { count.get() } else { 0 }
}
