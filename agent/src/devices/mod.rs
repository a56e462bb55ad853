//! Looks at the node on the ledger's order. Each step is an errand, so a hang becomes a finding.

mod allow;
mod classes;
mod conditions;
mod marks;
mod reset;
mod reset_command;
mod service;
mod tracker;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdover_ebpf::CgroupId;
pub use resource_manager::Inventory;
use resource_manager::{
    Condition, Device, DeviceNode, DeviceState, DeviceUser, Hold, HoldId, NotReset, Scan,
    ScanRequest,
};
use tracing::warn;

pub use self::allow::AllowList;
pub use self::classes::Classes;
pub use self::reset::{Resets, remove_resets};
pub use self::tracker::{Tracker, Trust};
pub use self::users::Users;
use crate::config::{Foreign, Parsed, Require};
use crate::linux::devices;
use crate::linux::devices::Test;
use crate::linux::process::{Membership, ProcessId};
use crate::util::Current;
use crate::util::deadline::{Kind, run_with_deadline};

/// What the adapters know that helps to tell whose an open file is.
#[derive(Clone, Default)]
pub struct ScanContext {
    /// By pid. A launcher opens what its caller redirects, and keeps stderr.
    pub launchers: BTreeMap<u32, HoldId>,
    /// The started jobs, each with its devices, by the cgroup that the file probes record. Jobs that
    /// share their caller's limits have the same.
    jobs: BTreeMap<CgroupId, Vec<(HoldId, Vec<Device>)>>,
    /// The cgroups of pods' containers and of acquired holds, from the top of the hierarchy.
    pub containers: BTreeMap<PathBuf, HoldId>,
    /// Pods that are wanted. What they have open is in no other pod's way.
    pub tenants: BTreeSet<HoldId>,
    /// Those of them that count as on the allow-list, and abandoned holds.
    pub exempt: BTreeSet<HoldId>,
    /// A device may be taken at any moment without a grant, so it is neither opened nor reset.
    pub passive: bool,
    /// Some class lets a process outside every hold have its devices open.
    lenient: bool,
    /// Holds that have run nothing yet.
    pub waiting: BTreeSet<HoldId>,
    /// Every granted device.
    pub held: Vec<Device>,
    /// Those of them whose jobs may still have tasks.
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
        self.exempt.extend(hold.is_abandoned().then_some(hold.id));
        self.held.extend(grant.devices.iter().cloned());
        self.live.extend(hold.owned_devices().filter(|_| !hold.is_vacated()).cloned());
    }

    pub fn add_job(&mut self, cgroup: CgroupId, hold: &Hold) {
        self.jobs
            .entry(cgroup)
            .or_default()
            .push((hold.id, hold.owned_devices().cloned().collect()));
    }

    /// The job that opened a node from this cgroup: the node's owner, if that is among those there.
    fn job_in(&self, cgroup: CgroupId, node: DeviceNode) -> Option<HoldId> {
        let jobs = self.jobs.get(&cgroup)?;
        let owner = jobs
            .iter()
            .find(|(_, devices)| devices.iter().any(|device| device.nodes.contains(&node)));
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

/// A survey, and what it rests on.
pub struct Report {
    pub survey: Scan,
    /// The file probes vouched for every device in it.
    pub vouched: bool,
}

impl Scanner {
    /// Answers an order. `known` stands in for an inventory that cannot be taken.
    pub async fn survey(
        self: Arc<Self>,
        order: ScanRequest,
        known: Inventory,
        context: ScanContext,
    ) -> Report {
        let inventory = self.classes.get().inventory().await.unwrap_or(known);
        let unmet = if order.conditions { self.unmet().await } else { Vec::new() };
        self.resets.review(&inventory, &context).await;
        let (states, vouched) =
            self.look(order.devices(&inventory), &inventory, context, true).await;
        Report { survey: Scan { id: order.id, inventory, states, unmet }, vouched }
    }

    /// Who or what uses each device. It starts no reset.
    pub async fn inspect(
        &self,
        wanted: BTreeSet<Device>,
        inventory: &Inventory,
        context: ScanContext,
    ) -> BTreeMap<Device, DeviceState> {
        self.look(wanted, inventory, context, false).await.0
    }

    async fn unmet(&self) -> Vec<Condition> {
        let (require, mut unmet) = (self.require.get(), Vec::new());
        for (path, space) in &require.free_disk {
            let (dir, space, shown) = (path.0.0.clone(), space.0, path.0.0.display());
            let check =
                run_with_deadline(Kind::Scan, &shown, move || conditions::free_disk(&dir, space));
            let hung = |_| {
                Some(Condition::DiskUnknown(
                    shown.to_string(),
                    "its filesystem does not answer".into(),
                ))
            };
            unmet.extend(check.await.unwrap_or_else(hung));
        }
        for Parsed(name) in &require.links {
            let link = name.clone();
            let check = run_with_deadline(Kind::Scan, format!("link {name}"), move || {
                conditions::link_up(link)
            });
            let hung =
                |_| Some(Condition::LinkUnknown(name.clone(), "the kernel does not answer".into()));
            unmet.extend(check.await.unwrap_or_else(hung));
        }
        unmet
    }

    /// With `act`, a device that is unused and dirty has its reset started.
    async fn look(
        &self,
        mut wanted: BTreeSet<Device>,
        inventory: &Inventory,
        mut context: ScanContext,
        act: bool,
    ) -> (BTreeMap<Device, DeviceState>, bool) {
        let classes = self.classes.get();
        context.lenient =
            wanted.iter().any(|device| classes.foreign(inventory, device) == Foreign::Warn);
        // The reset command has the device open, and is no holder.
        let mut states: BTreeMap<_, _> =
            wanted.iter().filter_map(|it| Some((it.clone(), self.resets.progress(it)?))).collect();
        wanted.retain(|device| !states.contains_key(device));
        let members = inventory.values().flatten().cloned().collect();
        let (found, vouched) = self.users.find(wanted, members, context.clone(), act).await;
        for (device, users) in found {
            let device_state = match users {
                Err(cause) => DeviceState::Unknown(cause),
                Ok(users) => self.judge(&device, users, inventory, &context, act).await,
            };
            states.insert(device, device_state);
        }
        (states, vouched)
    }

    async fn judge(
        &self,
        device: &Device,
        mut users: Vec<DeviceUser>,
        inventory: &Inventory,
        context: &ScanContext,
        act: bool,
    ) -> DeviceState {
        let policy = self.classes.get().foreign(inventory, device);
        if policy != Foreign::Block {
            users.retain(|user| user.service.is_none());
        }
        let opened = !users.is_empty();
        // No policy lets a device be reset under a user's process that has it open.
        if policy == Foreign::Warn && !self.resets.is_dirty(device) {
            for DeviceUser { pid, comm, .. } in users.extract_if(.., |user| user.hold.is_none()) {
                if act {
                    warn!("{} is open in pid {pid} ({comm}); its class allows that", device.path);
                }
            }
        }
        let excused = |id| context.waiting.contains(&id) || context.tenants.contains(&id);
        if !users.iter().all(|user| user.hold.is_some_and(excused)) {
            // What they leave on it is not for the next owner either.
            if act {
                self.resets.mark_dirty(device);
            }
            // A file that no process shows may be a loop device's, which says more.
            let claim = match users.iter().all(|user| user.unseen) {
                true => Some(probe(device, Test::Look).await),
                false => None,
            };
            return claim
                .filter(|it| matches!(it, DeviceState::Claimed(_)))
                .unwrap_or(DeviceState::Used(users));
        }
        let runs = |user: &DeviceUser| user.hold.is_some_and(|id| !context.waiting.contains(&id));
        if users.iter().any(runs) && self.resets.is_dirty(device) {
            return DeviceState::Dirty(NotReset::OpenInPod);
        }
        let test = match (act && !context.passive, opened) {
            (false, _) => Test::Look,
            (true, true) => Test::OpenIfBlock,
            (true, false) => Test::Open,
        };
        let device_state = match probe(device, test).await {
            DeviceState::Clear => self.resets.require(device, context, act),
            device_state => device_state,
        };
        // One of those waiters may have started since, which the ledger knows.
        if device_state == DeviceState::Clear && !users.is_empty() {
            DeviceState::Used(users)
        } else {
            device_state
        }
    }
}

async fn probe(device: &Device, test: Test) -> DeviceState {
    let probed = device.clone();
    let device_state =
        run_with_deadline(Kind::Scan, &device.path, move || devices::probe(&probed, test));
    device_state.await.unwrap_or_else(|_| DeviceState::Unknown("its driver does not answer".into()))
}
