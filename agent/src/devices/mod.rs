//! Scans the node's devices for the ledger. Each step has a deadline, so a hang becomes a device's state.

mod allow;
mod classes;
mod conditions;
mod is_free;
mod marks;
mod reset;
mod reset_command;
mod service;
mod tracker;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use holdover_ebpf::CgroupId;
pub use resource_manager::Inventory;
use resource_manager::{Device, DeviceNode, DeviceState, Hold, HoldId, Scan, ScanRequest};

pub use self::allow::AllowList;
pub use self::classes::Classes;
pub use self::reset::{Resets, remove_resets};
pub use self::tracker::Tracker;
use self::users::Query;
pub use self::users::Users;
use crate::config::{Foreign, Require};
use crate::linux::process::{Membership, ProcessId};
use crate::util::Current;

/// What the workloads know that helps to tell whose an open file is.
#[derive(Default)]
pub struct ScanContext {
    /// By pid. A launcher opens what its caller redirects, and keeps stderr.
    pub launchers: FnvHashMap<u32, HoldId>,
    /// The started jobs, each with its devices, by the cgroup that the file probes record. Jobs that
    /// share their caller's limits have the same.
    jobs: BTreeMap<CgroupId, Vec<(HoldId, Vec<Device>)>>,
    /// The cgroups of pods' containers and of acquired holds, from the top of the hierarchy.
    pub containers: FnvHashMap<PathBuf, HoldId>,
    pub pods: FnvHashSet<HoldId>,
    /// Pods that are not deleted. What they have open is in no other pod's way.
    pub live_pods: FnvHashSet<HoldId>,
    /// Live pods that count as on the allow-list, and abandoned holds.
    pub exempt: BTreeSet<HoldId>,
    /// A device may be taken at any moment without a grant, so it is neither opened nor reset.
    pub passive: bool,
    /// Holds that have run nothing yet.
    pub waiting: FnvHashSet<HoldId>,
    /// The launchers and main processes of the jobs among those.
    pub waiters: FnvHashSet<u32>,
    pub held: Vec<Device>,
    /// The granted devices whose jobs may still have tasks.
    pub live: Vec<Device>,
    /// The devices of jobs that ended with nothing signalled, with the main process, which has the status.
    pub exited: Vec<(Device, ProcessId)>,
}

impl ScanContext {
    pub fn add_devices(&mut self, hold: &Hold) {
        let Some(grant) = hold.grant() else {
            self.waiting.insert(hold.id);
            return;
        };
        if hold.is_abandoned() {
            self.exempt.insert(hold.id);
        }
        self.held.extend(grant.devices.iter().cloned());
        if !hold.is_vacated() {
            self.live.extend(hold.owned_devices().cloned());
        }
    }

    pub fn add_job(&mut self, cgroup: CgroupId, hold: &Hold) {
        let devices = hold.owned_devices().cloned().collect();
        self.jobs.entry(cgroup).or_default().push((hold.id, devices));
    }

    /// Whether a hold's processes may have a device open without keeping it from the next owner.
    fn is_excused(&self, id: HoldId) -> bool {
        self.waiting.contains(&id) || self.live_pods.contains(&id)
    }

    /// The job that opened a node from this cgroup: the node's owner, if that is among those there.
    fn job_in(&self, cgroup: CgroupId, node: DeviceNode) -> Option<HoldId> {
        let jobs = self.jobs.get(&cgroup)?;
        let has_node = |device: &Device| device.nodes.contains(&node);
        let owner = jobs.iter().find(|(_, devices)| devices.iter().any(has_node));
        owner.or(jobs.first()).map(|(id, _)| *id)
    }

    /// The pod or acquired hold that a process belongs to.
    fn pod_of(&self, membership: &Membership) -> Option<HoldId> {
        let path = Path::new(membership.unified()?.trim_start_matches('/'));
        path.ancestors().find_map(|cgroup| self.containers.get(cgroup)).copied()
    }
}

pub struct Scanner {
    pub classes: Current<Classes>,
    pub users: Arc<Users>,
    pub resets: Arc<Resets>,
    pub require: Current<Require>,
}

pub struct Report {
    pub scan: Scan,
    /// The file probes knew every open file of every device in the scan.
    pub is_from_probes: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// For the ledger: the probes follow the devices, and resets are marked and started.
    Allocate,
    /// For an answer or for advice: nothing is changed.
    Inspect,
}

impl Scanner {
    /// `known` stands in for an inventory that cannot be listed.
    pub async fn scan(
        self: Arc<Self>,
        request: ScanRequest,
        known: Inventory,
        context: Arc<ScanContext>,
    ) -> Report {
        let inventory = self.classes.get().inventory().await.unwrap_or(known);
        let require = self.require.get();
        let unmet = if request.conditions { conditions::unmet(&require).await } else { Vec::new() };
        self.resets.update_marks(&inventory, &context).await;
        let wanted = request.devices(&inventory);
        let (states, is_from_probes) =
            self.states(wanted, &inventory, context, Purpose::Allocate).await;
        Report {
            scan: Scan { id: request.id, inventory, states, unmet, ..Scan::default() },
            is_from_probes,
        }
    }

    /// Who or what uses each device. It starts no reset.
    pub async fn inspect(
        &self,
        wanted: BTreeSet<Device>,
        inventory: &Inventory,
        context: Arc<ScanContext>,
    ) -> BTreeMap<Device, DeviceState> {
        self.states(wanted, inventory, context, Purpose::Inspect).await.0
    }

    async fn states(
        &self,
        mut wanted: BTreeSet<Device>,
        inventory: &Inventory,
        context: Arc<ScanContext>,
        purpose: Purpose,
    ) -> (BTreeMap<Device, DeviceState>, bool) {
        let foreign = |device: &Device| self.classes.get().foreign(inventory, device);
        let is_lenient = wanted.iter().any(|device| foreign(device) == Foreign::Warn);
        // The reset command has the device open, and is no holder.
        let resetting = |device: &Device| Some((device.clone(), self.resets.progress(device)?));
        let mut states: BTreeMap<_, _> = wanted.iter().filter_map(resetting).collect();
        wanted.retain(|device| !states.contains_key(device));
        let members = inventory.values().flatten().cloned().collect();
        let query = Query { wanted, members, context: context.clone(), purpose, is_lenient };
        let (found, is_from_probes) = self.users.find(query).await;
        for (device, users) in found {
            let state = match users {
                Ok(users) => {
                    self.is_free(&device, users, foreign(&device), &context, purpose).await
                }
                Err(error) => DeviceState::Unknown(error.to_string()),
            };
            states.insert(device, state);
        }
        (states, is_from_probes)
    }
}
