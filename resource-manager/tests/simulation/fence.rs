//! The device fence, which stays as the last agent left it.

use std::path::Path;

use resource_manager::Device;
use resource_manager::pods::Fence;

use crate::pod::Pod;
use crate::world::World;

impl World {
    /// A container with these devices has got in without the gate.
    pub fn meet_fence(&mut self, pod: usize, devices: &[Device]) {
        for device in devices {
            let holders = device.nodes.iter().filter_map(|node| self.fence.devices.get(node));
            let met = holders.flatten().map(|cgroup| (device.clone(), cgroup.clone()));
            self.pods[pod].shut_out.extend(met);
        }
    }

    /// The devices that a pod was shut out of, and whose holdover is still there. No third pod may share them.
    pub fn closed_to<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Device> {
        let still = pod.shut_out.iter().filter(move |(device, cgroup)| {
            let mut others = self.pods.iter().filter(|other| {
                !std::ptr::eq(*other, pod) && other.claims().devices.contains(device)
            });
            let cgroup = cgroup.to_str().unwrap();
            let is_holdover = |other: &Pod| {
                !other.is_abandoned && other.containers.iter().any(|it| it.cgroup == cgroup)
            };
            self.kernel().populated(cgroup).is_some()
                && others.next().is_some_and(is_holdover)
                && others.next().is_none()
        });
        still.map(|(device, _)| device)
    }

    pub fn set_fence(&mut self, fence: Fence) {
        for pod in self.pods.iter().filter(|pod| !pod.is_exempt() && !pod.is_terminating()) {
            for device in self.closed_to(pod) {
                let is_closed = device.nodes.iter().all(|node| fence.devices.contains_key(node));
                let mut users =
                    pod.containers.iter().filter(|it| it.declared.claims.devices.contains(device));
                let is_admitted = users.any(|it| fence.admitted.contains(Path::new(&it.cgroup)));
                assert!(
                    is_closed && !is_admitted,
                    "{} is opened to {}",
                    device.path,
                    pod.sandbox.id
                );
            }
        }
        self.fence = fence;
    }
}
