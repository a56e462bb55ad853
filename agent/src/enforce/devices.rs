//! The device cgroup: keeps each job from opening devices that are not its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};
use holdover_ebpf::{CgroupId, DeviceFilter};
use resource_manager::enforcement::{DeviceOwners, device_owners};
use resource_manager::{DeviceKind, DeviceNode, Hold, HoldId, Inventory, Ledger};

use crate::linux::cgroups::{Cgroup, cause};
use crate::linux::devices::number;
use crate::linux::{During, Error, Result, devices, unless_gone};

type Nodes = BTreeSet<DeviceNode>;

/// Keeps the kernel's device rules as the ledger's grants say.
pub struct DeviceRules {
    guard: DeviceGuard,
    /// The partitions that held disks were last seen to have.
    partitions: BTreeMap<DeviceNode, Nodes>,
    /// What the kernel enforces, if that is known.
    applied: Option<DeviceOwners>,
    failure: Option<Error>,
}

impl DeviceRules {
    pub fn new(guard: DeviceGuard) -> Self {
        Self { guard, partitions: BTreeMap::new(), applied: None, failure: None }
    }

    /// Why the rules are out of date, if they are.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Call when a job has joined those that run.
    pub fn invalidate(&mut self) {
        self.applied = None;
    }

    /// Call after devices have come or gone: a held disk may have new partitions.
    pub fn read_partitions(&mut self, ledger: &Ledger) {
        let held = ledger.granted().filter_map(Hold::grant).flat_map(|grant| &grant.devices);
        let nodes = held.flat_map(|device| &device.nodes);
        let disks = nodes.filter(|node| node.kind == DeviceKind::Block);
        self.partitions = disks.map(|disk| (*disk, devices::partitions(*disk))).collect();
    }

    /// Writes the rules for the jobs that are `running` under `root`, if the grants have changed.
    pub fn apply(
        &mut self,
        root: &Cgroup,
        ledger: &Ledger,
        inventory: &Inventory,
        running: impl Iterator<Item = (HoldId, CgroupId)>,
    ) {
        let owners = device_owners(ledger, inventory, &self.partitions);
        if self.applied.as_ref() != Some(&owners) {
            self.failure = self.guard.sync(root, &owners, &running.collect()).err();
            self.applied = self.failure.is_none().then_some(owners);
        }
    }
}

/// Whichever way was last written stays in force while the agent is down.
pub enum DeviceGuard {
    /// The v1 controller, and the nodes that each job is denied.
    Lists(BTreeMap<HoldId, Nodes>),
    /// One BPF filter on the root, for cgroup v2.
    Filter { filter: DeviceFilter, owners: BTreeMap<DeviceNode, Option<CgroupId>>, attached: bool },
    /// cgroup v2 without BPF.
    Absent,
}

impl DeviceGuard {
    /// Uses the v1 controller if the host has one, else `filter`, else nothing.
    pub fn new(root: &Cgroup, filter: Option<DeviceFilter>) -> Self {
        if root.devices_v1().is_some() {
            return Self::Lists(BTreeMap::new());
        }
        if let Some(filter) = filter {
            return Self::Filter { filter, owners: BTreeMap::new(), attached: false };
        }
        // An earlier agent's filter would go on enforcing grants that have ended.
        if let Ok(dir) = File::open(root.unified()) {
            let _ = DeviceFilter::detach_all(dir.as_fd());
        }
        Self::Absent
    }

    /// Makes the kernel's rules for `jobs` match `wanted`. After an error, call it again.
    fn sync(
        &mut self,
        root: &Cgroup,
        wanted: &DeviceOwners,
        jobs: &BTreeMap<HoldId, CgroupId>,
    ) -> Result<()> {
        match self {
            Self::Lists(denied) => {
                denied.retain(|id, _| jobs.contains_key(id));
                for &id in jobs.keys() {
                    let others = wanted.iter().filter(|(_, owner)| **owner != Some(id));
                    let others = others.map(|(node, _)| *node).collect();
                    sync_list(&root.job(id), denied.entry(id).or_default(), &others)?;
                }
            }
            Self::Filter { filter, owners, attached } => {
                let synced = sync_filter(filter, owners, wanted, jobs).map_err(io::Error::other);
                synced.during("update the device filter of", root.unified())?;
                if !*attached {
                    // Only now: the filter that it replaces knew the owners all along.
                    let dir = File::open(root.unified()).during("open", root.unified())?;
                    let done = filter.attach(dir.as_fd()).map_err(io::Error::other);
                    done.during("filter the devices of", root.unified())?;
                    *attached = true;
                }
            }
            Self::Absent => {}
        }
        Ok(())
    }
}

fn sync_list(job: &Cgroup, denied: &mut Nodes, wanted: &Nodes) -> Result<()> {
    let Some(dir) = job.devices_v1() else { return Ok(()) };
    let controller = DevicesController::new(dir.clone(), dir.clone());
    for node in &*denied ^ wanted {
        let kind = match node.kind {
            DeviceKind::Block => DeviceType::Block,
            DeviceKind::Char => DeviceType::Char,
        };
        let deny = wanted.contains(&node);
        let rule =
            if deny { DevicesController::deny_device } else { DevicesController::allow_device };
        let (major, minor) = (node.major.into(), node.minor.into());
        let written = rule(&controller, kind, major, minor, &DevicePermissions::all());
        unless_gone(written.map_err(cause).during("set a device rule on", &dir))?;
        _ = if deny { denied.insert(node) } else { denied.remove(&node) };
    }
    Ok(())
}

fn sync_filter(
    filter: &mut DeviceFilter,
    owners: &mut BTreeMap<DeviceNode, Option<CgroupId>>,
    wanted: &DeviceOwners,
    jobs: &BTreeMap<HoldId, CgroupId>,
) -> Result<(), holdover_ebpf::Error> {
    let ended: Vec<_> = owners.keys().filter(|node| !wanted.contains_key(node)).copied().collect();
    for node in ended {
        filter.release(number(node))?;
        owners.remove(&node);
    }
    for (node, owner) in wanted {
        let owner = owner.and_then(|id| jobs.get(&id).copied());
        if owners.get(node) != Some(&owner) {
            filter.reserve(number(*node), owner)?;
            owners.insert(*node, owner);
        }
    }
    Ok(())
}
