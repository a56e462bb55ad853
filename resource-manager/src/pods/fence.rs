//! Which devices of holdovers the kernel keeps closed to containers that get past the gate.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{Host, PodManager};
use crate::{Device, DeviceNode, Grant, Hold, HoldId, Ledger, Obstacle};

/// The devices that the kernel is to keep from containers that start while nothing answers the runtime.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fence {
    /// Each node, and the cgroups of the holdovers' containers that have it. It opens when those are empty.
    pub devices: BTreeMap<DeviceNode, BTreeSet<PathBuf>>,
    /// The cgroups of the containers that may open those, even if they are later than the fence.
    pub admitted: BTreeSet<PathBuf>,
}

impl<H: Host> PodManager<H> {
    pub fn fence(&self, ledger: &Ledger) -> Fence {
        let mut fence = Fence::default();
        for (node, holdover) in self.fenced_nodes(ledger) {
            for cgroup in self.started_cgroups(holdover) {
                fence.devices.entry(node).or_default().insert(cgroup.clone());
            }
        }
        if fence.devices.is_empty() {
            return fence;
        }
        for hold in self.pods.keys().filter_map(|id| ledger.hold(*id)) {
            let has_fenced = nodes(hold.devices()).any(|node| fence.devices.contains_key(&node));
            if !(has_fenced && hold.is_live_pod() && self.is_gated_pod(hold)) {
                fence.admitted.extend(self.started_cgroups(hold.id).cloned());
            }
        }
        fence
    }

    /// Each node of a holdover's that no live pod shares on purpose, and that holdover.
    fn fenced_nodes(&self, ledger: &Ledger) -> Vec<(DeviceNode, HoldId)> {
        let holders = || {
            let all = ledger.resource_holders();
            all.filter(|hold| !hold.devices().is_empty() && self.is_gated_pod(hold))
        };
        let shares = |live: &Hold, &(node, holdover): &(DeviceNode, HoldId)| {
            nodes(live.devices()).any(|own| own == node)
                && self.record(live.id).is_some_and(|pod| !pod.fenced_by.contains(&holdover))
        };
        holders()
            .filter(|hold| hold.drain().is_some())
            .flat_map(|hold| nodes(hold.devices()).map(|node| (node, hold.id)))
            .filter(|held| !holders().any(|live| live.is_live_pod() && shares(live, held)))
            .collect()
    }

    /// Call it before a pod occupies `devices`, or it would seem to share them on purpose.
    pub(super) fn note_fenced(&mut self, ledger: &Ledger, id: HoldId, devices: &[Device]) {
        let granted = ledger.hold(id).map(Hold::devices).unwrap_or_default();
        let new =
            Vec::from_iter(nodes(devices).filter(|node| nodes(granted).all(|old| old != *node)));
        if new.is_empty() {
            return;
        }
        for (node, holdover) in self.fenced_nodes(ledger) {
            if new.contains(&node)
                && let Some(pod) = self.pods.get_mut(id)
                && pod.record.fenced_by.insert(holdover)
            {
                self.changed.insert(id);
            }
        }
    }

    /// A holdover that still has a device which the pod has taken without the gate.
    pub(super) fn device_conflict(&self, ledger: &Ledger, id: HoldId) -> Option<Obstacle> {
        let fenced_by = Some(&self.record(id)?.fenced_by).filter(|all| !all.is_empty())?;
        let hold = ledger.hold(id)?;
        let devices = Grant { devices: hold.devices().to_vec(), ..Grant::default() };
        let mut conflicts = ledger.conflicts(hold, &devices).into_iter();
        conflicts.find(|obstacle| obstacle.holder().is_some_and(|by| fenced_by.contains(&by)))
    }

    fn started_cgroups(&self, id: HoldId) -> impl Iterator<Item = &PathBuf> {
        let started = self.containers(id).iter().filter(|known| !known.pending);
        started.filter_map(|known| known.cgroup.as_ref())
    }

    fn is_gated_pod(&self, hold: &Hold) -> bool {
        self.record(hold.id).is_some_and(|pod| self.is_gated(&pod.sandbox))
    }
}

fn nodes(devices: &[Device]) -> impl Iterator<Item = DeviceNode> {
    devices.iter().flat_map(|device| device.nodes.iter().copied())
}
