//! Hard admission: refuses what no amount of waiting would make fit.

use super::queue::Affinity;
use crate::{
    ClassName, CpuQuery, CpuRequest, Device, Hold, Inventory, MAX_DEVICES, MAX_HOLDS, MAX_VOLUMES,
    Node, Numa, Pool, Rejection, Request,
};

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
        hold.request.user == request.user && hold.current_name() == Some(request.name.as_str())
    };
    if holds.any(namesake) {
        return Err(Rejection::NameTaken(request.name.clone()));
    }
    Ok(())
}

/// What can be checked only when the members of each class are known.
pub(crate) fn admit_members(
    request: &Request,
    node: &Node,
    inventory: &Inventory,
) -> Result<(), Rejection> {
    let max_of = |class: &ClassName| node.classes.get(class)?.max;
    for (class, _) in request.class_counts() {
        let wanted = request.count_of(class, inventory);
        if let Some(max) = max_of(class).filter(|max| wanted > *max) {
            return Err(Rejection::TooManyOfClass { class: class.clone(), wanted, max });
        }
    }
    let is_whole = |(class, _): &(&ClassName, usize)| {
        max_of(class).zip(inventory.get(*class)).is_some_and(|(max, members)| members.len() >= max)
    };
    if request.policy.numa == Numa::Single
        && request.class_counts().iter().all(is_whole)
        && Affinity::all(request, node, inventory).is_some_and(|affinities| affinities.is_empty())
    {
        return Err(Rejection::NoNumaNode);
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
            let (wanted, near) = (count.get(), Device::nodes_of(request.exact_devices()));
            let beside = !near.is_empty() && policy.insists_on_numa();
            let query = CpuQuery { count: wanted, policy, near };
            let placed = node.topology.place(&pool, &pool, &query);
            placed.map(drop).ok_or(Rejection::NoFit { wanted, policy, pool, beside })
        }
        CpuRequest::Exact(cpus) if cpus.is_empty() => Err(Rejection::NoCpus),
        CpuRequest::Exact(cpus) if !cpus.is_subset(online) => {
            Err(Rejection::Offline { cpus: cpus - online, pool })
        }
        CpuRequest::Exact(cpus) if cpus.is_subset(&pool) => Ok(()),
        CpuRequest::Exact(cpus) if cpus.is_subset(&node.isolated_pool) => {
            Err(Rejection::Isolated(cpus.clone()))
        }
        CpuRequest::Exact(cpus) => Err(Rejection::OutsidePool { cpus: cpus - &pool, pool }),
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
