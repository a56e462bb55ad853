//! Hard admission: refuses what no amount of waiting would make fit.

use crate::queue::Home;
use crate::{
    Ask, ClassName, CpuRequest, CpuSet, Device, Hold, Inventory, Name, Node, Numa, Pages, Policy,
    Pool, Request,
};

/// The most unfinished holds on a node.
pub const MAX_HOLDS: usize = 4096;
/// The most devices in one request.
pub const MAX_DEVICES: usize = 64;
/// The most volumes in one request.
pub const MAX_VOLUMES: usize = 32;

/// Why a request was refused for good. Each message has the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Rejection {
    #[error(
        "the name {0} is taken by another of your jobs; choose another name, or delete that job"
    )]
    NameTaken(Name),
    #[error("the CPU list is empty; name at least one CPU")]
    NoCpus,
    #[error("{wanted} exclusive CPUs can never fit: the pool has {} ({pool:?}); ask for fewer, or widen the agent's --cpu-pool", pool.len())]
    TooManyCpus { wanted: usize, pool: CpuSet },
    #[error("{wanted} isolated CPUs can never fit: the node offers {}; ask for fewer, or for pool=ordinary", pool.len())]
    TooManyIsolated { wanted: usize, pool: CpuSet },
    #[error("{wanted} exclusive CPUs can never fit with {policy}, even on an idle node (its pool is {pool:?}){}; ask for something else, or change the policy", if *beside { ", beside these devices" } else { "" })]
    Misfit { wanted: usize, policy: Policy, pool: CpuSet, beside: bool },
    #[error("{} MiB of memory can never fit: jobs may have {} MiB in all; ask for less", wanted.div_ceil(1 << 20), total >> 20)]
    TooMuchMemory { pages: Pages, wanted: u64, total: u64 },
    #[error(
        "{wanted} devices of class {class} can never fit: one user may have {cap}; ask for fewer"
    )]
    OverCap { class: ClassName, wanted: usize, cap: usize },
    #[error(
        "no NUMA node has all of these devices and CPUs, so they can never fit with numa=single-numa-node; ask for fewer, or for numa=restricted"
    )]
    NoHome,
    #[error("CPU {0} is isolated; ask for it with the policy pool=isolated")]
    Isolated(CpuSet),
    #[error("CPU {cpus} is offline or does not exist; choose from the pool {pool:?}")]
    Offline { cpus: CpuSet, pool: CpuSet },
    #[error(
        "CPU {cpus} is left to the system and shared jobs; choose from the pool {pool:?}, or widen the agent's --cpu-pool"
    )]
    OutsidePool { cpus: CpuSet, pool: CpuSet },
    #[error(
        "there is no device class {class} (this node has: {known}); give a device's path, or add the class to the agent's config"
    )]
    UnknownClass { class: ClassName, known: String },
    #[error("{wanted} devices of class {class} can never fit: it has at most {max}; ask for fewer")]
    TooManyOfClass { class: ClassName, wanted: usize, max: usize },
    #[error("{0} and {1} are the same device; name it once")]
    DeviceTwice(String, String),
    #[error(
        "a job can have at most {MAX_DEVICES} devices and {MAX_VOLUMES} volumes; ask for fewer"
    )]
    TooLarge,
    #[error(
        "the node has its limit of {MAX_HOLDS} unfinished jobs; try again when some have finished"
    )]
    Full,
}

pub(crate) fn admit<'a>(
    request: &Request,
    node: &Node,
    inventory: &Inventory,
    mut holds: impl ExactSizeIterator<Item = &'a Hold>,
) -> Result<(), Rejection> {
    admit_cpus(request, node)?;
    admit_devices(request, node)?;
    admit_members(request, node, inventory)?;
    let counted = request.class_counts().into_iter().map(|(_, count)| count);
    if counted.fold(request.exact_devices().count(), usize::saturating_add) > MAX_DEVICES {
        return Err(Rejection::TooLarge);
    }
    if let Some((pages, _)) = request.memory.minus(&node.memory).iter().next() {
        let (wanted, total) = (request.memory.of(pages), node.memory.of(pages));
        return Err(Rejection::TooMuchMemory { pages, wanted, total });
    }
    if request.volumes.len() > MAX_VOLUMES {
        return Err(Rejection::TooLarge);
    }
    if holds.len() >= MAX_HOLDS {
        return Err(Rejection::Full);
    }
    let namesake = |hold: &Hold| {
        !hold.forgotten && hold.request.user == request.user && hold.request.name == request.name
    };
    if holds.any(namesake) {
        return Err(Rejection::NameTaken(request.name.clone()));
    }
    Ok(())
}

/// What can be judged only when the members of each class are known.
pub(crate) fn admit_members(
    request: &Request,
    node: &Node,
    inventory: &Inventory,
) -> Result<(), Rejection> {
    for (class, _) in request.class_counts() {
        let wanted = request.count_of(class, inventory);
        if let Some(max) = node.classes.get(class).and_then(|known| known.max)
            && wanted > max
        {
            return Err(Rejection::TooManyOfClass { class: class.clone(), wanted, max });
        }
    }
    let is_whole = |(class, _): &(&ClassName, usize)| {
        node.classes
            .get(*class)
            .and_then(|it| it.max)
            .is_some_and(|max| inventory.get(*class).is_some_and(|it| it.len() >= max))
    };
    if request.policy.numa == Numa::Single
        && request.class_counts().iter().all(is_whole)
        && Home::all(request, node, inventory).is_some_and(|homes| homes.is_empty())
    {
        return Err(Rejection::NoHome);
    }
    for (class, cap) in node.caps() {
        let wanted = request.count_of(class, inventory);
        if wanted > cap {
            return Err(Rejection::OverCap { class: class.clone(), wanted, cap });
        }
    }
    Ok(())
}

fn admit_cpus(request: &Request, node: &Node) -> Result<(), Rejection> {
    let (online, policy) = (node.topology.online(), request.policy);
    let pool = node.pool_for(policy);
    match &request.cpus {
        CpuRequest::Count(count) if count.get() > pool.len() => Err(match policy.pool {
            Pool::Ordinary => Rejection::TooManyCpus { wanted: count.get(), pool },
            Pool::Isolated => Rejection::TooManyIsolated { wanted: count.get(), pool },
        }),
        CpuRequest::Count(count) if policy.is_strict() => {
            let ask =
                Ask { count: count.get(), policy, near: Device::nodes_of(request.exact_devices()) };
            let (wanted, beside) = (ask.count, !ask.near.is_empty() && policy.insists_on_numa());
            let placed = node.topology.place(&pool, &pool, &ask);
            placed.map(drop).ok_or(Rejection::Misfit { wanted, policy, pool, beside })
        }
        CpuRequest::Exact(cpus) if cpus.is_empty() => Err(Rejection::NoCpus),
        CpuRequest::Exact(cpus) if !cpus.is_subset(online) => {
            Err(Rejection::Offline { cpus: cpus - online, pool })
        }
        CpuRequest::Exact(cpus)
            if !cpus.is_subset(&pool) && cpus.is_subset(&node.isolated_pool) =>
        {
            Err(Rejection::Isolated(cpus.clone()))
        }
        CpuRequest::Exact(cpus) if !cpus.is_subset(&pool) => {
            Err(Rejection::OutsidePool { cpus: cpus - &pool, pool })
        }
        _ => Ok(()),
    }
}

fn admit_devices(request: &Request, node: &Node) -> Result<(), Rejection> {
    let exact: Vec<_> = request.exact_devices().collect();
    for (class, _) in request.class_counts() {
        if !node.classes.contains_key(class) {
            let names: Vec<_> = node.classes.keys().map(|name| name.0.as_str()).collect();
            let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            return Err(Rejection::UnknownClass { class: class.clone(), known });
        }
    }
    for (index, device) in exact.iter().enumerate() {
        if let Some(twin) = exact[..index].iter().find(|other| other.conflicts_with(device)) {
            return Err(Rejection::DeviceTwice(twin.path.clone(), device.path.clone()));
        }
    }
    Ok(())
}
