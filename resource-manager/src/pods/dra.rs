//! What a pod's ResourceClaims add to the device nodes that the runtime shows.

use serde::{Deserialize, Serialize};

use super::{ContainerSpec, Host, PodManager};
use crate::{Grant, Hold, HoldId, Input};

/// A device, as the scheduler knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DraDevice {
    pub driver: String,
    pub pool: String,
    pub device: String,
}

/// What a pod's ResourceClaims, or one of them, have been allocated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// Less those with admin access, which stay free for others.
    pub devices: Vec<DraDevice>,
    /// It has devices, and all of them with admin access.
    pub is_admin: bool,
}

impl Allocation {
    pub(super) fn is_empty(&self) -> bool {
        self.devices.is_empty() && !self.is_admin
    }
}

impl<H: Host> PodManager<H> {
    pub(super) fn dra_devices(&self, id: HoldId) -> impl Iterator<Item = &DraDevice> {
        self.record(id).into_iter().flat_map(|record| &record.allocation.devices)
    }

    /// Whether a pod only monitors devices, so that what it has open keeps nobody waiting.
    pub fn is_monitor(&self, id: HoldId) -> bool {
        self.record(id)
            .is_some_and(|pod| pod.allocation.is_admin || self.host.is_exempt(&pod.sandbox))
    }

    /// Keeps a pod's allocation in its record, because a force delete takes it from the claims.
    /// Returns whether the pod has admin access and nothing more.
    fn store_allocation(&mut self, id: HoldId) -> bool {
        let read = self.spec_of(id).and_then(|spec| {
            let all = spec.resource_claims.iter().map(|name| self.api.allocations.get(name));
            let all: Vec<_> = all.collect::<Option<_>>()?;
            let is_admin = !all.is_empty() && all.iter().all(|claim| claim.is_admin);
            let devices = all.iter().flat_map(|claim| claim.devices.clone()).collect();
            Some(Allocation { devices, is_admin: is_admin && !spec.has_extended_resources })
        });
        if let Some(read) = read.filter(|read| !read.is_empty())
            && self.record(id).is_some_and(|record| record.allocation != read)
            && let Some(pod) = self.pods.get_mut(id)
        {
            pod.record.allocation = read;
            self.changed.insert(id);
        }
        self.record(id).is_some_and(|record| record.allocation.is_admin)
    }

    /// Admin access is for looking at devices that are in use, so it neither waits for one nor holds one.
    pub(super) fn drop_admin_devices(&mut self, id: HoldId, spec: &mut ContainerSpec) {
        if self.store_allocation(id) {
            spec.devices.clear();
        }
    }

    /// A pod that was adopted before its claims were read has its devices already. They are scanned and reset all the same.
    pub(super) fn update_allocation(&mut self, hold: &Hold) {
        if self.store_allocation(hold.id) && hold.owned_devices().next().is_some() {
            let mut request = hold.request.clone();
            request.set_exact(Grant::default());
            request.unallocated =
                hold.devices().iter().flat_map(|device| device.nodes.clone()).collect();
            self.inputs.push_back(Input::Occupy(hold.id, request));
        }
    }
}
