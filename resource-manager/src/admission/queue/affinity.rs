//! Where a request that names a class can have its members and its CPUs together.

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
    /// A device that is in no NUMA node is at home anywhere.
    pub fn has(&self, device: &Device) -> bool {
        device.numa.is_none_or(|node| self.nodes.contains(&node))
    }

    /// Those that have all that the request wants when they are idle, smallest first. `None` if there
    /// is nothing to keep together.
    pub fn all(request: &Request, node: &Node, inventory: &Inventory) -> Option<Vec<Self>> {
        let (policy, classes) = (request.policy, request.class_counts());
        let count = cpus_to_choose(request);
        let is_choice = |member: &&Device| {
            request.may_have(member) && !request.exact_devices().any(|it| it.conflicts_with(member))
        };
        let members = |class| inventory.get(class).into_iter().flatten().filter(is_choice);
        let nodes = &Device::nodes_of(classes.iter().flat_map(|(class, _)| members(*class)))
            & &node.topology.nodes_of(node.topology.online());
        let wished = count > 0 && policy.numa != Numa::None && policy.nodes != Nodes::Spread;
        let enough = classes.iter().all(|(class, wanted)| members(*class).count() >= *wanted);
        if nodes.is_empty() || !enough || !(wished || policy.insists_on_numa()) {
            return None;
        }
        let mut sets: Vec<NumaSet> = nodes.iter().map(|node| [*node].into()).collect();
        if policy.aligns_sockets() && policy.numa != Numa::Single {
            let sockets: std::collections::BTreeSet<_> =
                nodes.iter().map(|it| node.topology.socket_around(*it)).collect();
            sets.extend(sockets.into_iter().filter(|socket| socket.len() > 1));
        }
        let pool = node.pool_for(policy);
        let affinity = |nodes: NumaSet| {
            let cpus =
                nodes.iter().fold(CpuSet::default(), |all, it| &all | &node.topology.cpus_in(*it));
            Self { cpus: &cpus & &pool, nodes }
        };
        let fits = |affinity: &Self| {
            request.exact_devices().all(|device| affinity.has(device))
                && classes.iter().all(|(class, wanted)| {
                    members(*class).filter(|it| affinity.has(it)).count() >= *wanted
                })
                && node
                    .topology
                    .place(
                        &affinity.cpus,
                        &affinity.cpus,
                        &CpuQuery { count, policy, near: NumaSet::new() },
                    )
                    .is_some()
        };
        Some(sets.into_iter().map(affinity).filter(fits).collect())
    }
}

impl Pass<'_> {
    /// Tries each home, and then the whole node, unless the policy insists on a home and there is one.
    pub(super) fn try_cpus_and_devices(&self, request: &Request) -> Attempt {
        let (policy, insists) = (request.policy, request.policy.insists_on_numa());
        let count = cpus_to_choose(request);
        let hopeful = insists || (&self.spare & &self.node.pool_for(policy)).len() >= count;
        let affinities = hopeful
            .then(|| Affinity::all(request, self.node, &self.scans.latest.inventory))
            .flatten();
        let (mut all, mut failed) = (Attempt::default(), Vec::new());
        for affinity in affinities.iter().flatten() {
            match self.try_in(request, Some(affinity)) {
                found if found.obstacles.is_empty() => return found,
                // Its classes overlap, so it was no home after all.
                short
                    if short
                        .obstacles
                        .iter()
                        .any(|it| matches!(it, Obstacle::ClassShort { .. })) => {}
                attempt => failed.push(attempt),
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
        failed.into_iter().for_each(|attempt| all.absorb(attempt));
        all
    }

    fn try_in(&self, request: &Request, affinity: Option<&Affinity>) -> Attempt {
        let (mut cpus, mut devices) = (Attempt::default(), Attempt::default());
        self.try_devices(request, affinity, &mut devices);
        let near = match devices.obstacles.is_empty() {
            true => Device::nodes_of(&devices.wants.devices),
            false => Device::nodes_of(request.exact_devices()),
        };
        let within = affinity.filter(|_| cpus_to_choose(request) > 0);
        let pool = within
            .map_or_else(|| self.node.pool_for(request.policy), |affinity| affinity.cpus.clone());
        self.try_cpus(request, pool, near, &mut cpus);
        cpus.indefinite |= devices.indefinite;
        cpus.absorb(devices);
        cpus
    }
}

fn cpus_to_choose(request: &Request) -> usize {
    if let CpuRequest::Count(count) = request.cpus { count.get() } else { 0 }
}
