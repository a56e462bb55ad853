//! The walk's devices: which a waiter gets, or who has them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Affinity, Attempt, Claim, Pass};
use crate::{ClassName, Device, DeviceState, Numa, Obstacle, Policy, Request, Resource};

impl Pass<'_> {
    pub(super) fn try_devices(
        &self,
        request: &Request,
        affinity: Option<&Affinity>,
        attempt: &mut Attempt,
    ) {
        for device in request.exact_devices() {
            attempt.wants.devices.push(device.clone());
            if let Some(obstacle) = self.device_obstacle(device) {
                self.require(obstacle, attempt);
            }
        }
        // Classes may overlap, so the one with the least to spare chooses first.
        let mut classes = request.class_counts();
        classes.sort_by_key(|(class, wanted)| {
            self.members(request, class, affinity).count().saturating_sub(*wanted)
        });
        let mut could_use = Vec::new();
        for (class, wanted) in classes {
            could_use.extend(self.try_class(request, class, wanted, affinity, attempt));
        }
        attempt.wants.devices.extend(could_use);
    }

    /// Adds the members chosen to `attempt`. If too few are free, returns all that it could use.
    fn try_class(
        &self,
        request: &Request,
        class: &ClassName,
        wanted: usize,
        affinity: Option<&Affinity>,
        attempt: &mut Attempt,
    ) -> Vec<Device> {
        let (mut free, mut busy) = (Vec::<Device>::new(), Vec::new());
        for member in self.members(request, class, affinity) {
            let ours = attempt.wants.devices.iter().chain(&free);
            if ours.clone().any(|ours| ours.conflicts_with(member)) {
                continue;
            }
            let capped = || self.over_another_cap(request.user, class, ours.chain([member]));
            match self.device_obstacle(member).or_else(capped) {
                Some(obstacle) => busy.push((member.clone(), obstacle)),
                None => free.push(member.clone()),
            }
        }
        // Whether these are enough, and as close together as its policy asks.
        let suffice = |devices: Vec<&Device>| {
            let idle = || {
                let held = busy.iter().filter(|it| !matches!(it.1, Obstacle::Capped { .. }));
                self.gathered(request.policy, free.iter().chain(held.map(|it| &it.0)), wanted).1
            };
            devices.len() >= wanted
                && (!request.policy.insists_on_numa()
                    || self.gathered(request.policy, devices, wanted).1 <= idle())
        };
        if suffice(free.iter().collect()) {
            attempt.wants.devices.extend(self.gathered(request.policy, &free, wanted).0);
            return Vec::new();
        }
        let present = free.len() + busy.len();
        if present < wanted {
            let named =
                Device::count_among(request.exact_devices(), class, &self.scans.latest.inventory);
            let (present, wanted) = (present + named, wanted + named);
            attempt.stall(Obstacle::ClassShort { class: class.clone(), present, wanted });
        }
        let coming = busy.iter().filter(|(_, obstacle)| !self.is_indefinite(obstacle));
        attempt.indefinite |= !suffice(free.iter().chain(coming.map(|it| &it.0)).collect());
        for (member, obstacle) in busy {
            free.extend((!matches!(obstacle, Obstacle::Capped { .. })).then_some(member));
            attempt.note(obstacle);
        }
        free
    }

    /// Chooses `wanted` devices in the fewest NUMA nodes, or sockets, and says how many those are.
    fn gathered<'d>(
        &self,
        policy: Policy,
        devices: impl IntoIterator<Item = &'d Device>,
        wanted: usize,
    ) -> (Vec<Device>, usize) {
        let domain = |device: &Device| match device.numa.filter(|_| policy.numa != Numa::None)? {
            node if policy.aligns_sockets() => {
                self.node.topology.socket_around(node).first().copied()
            }
            node => Some(node),
        };
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        devices
            .into_iter()
            .enumerate()
            .for_each(|it| groups.entry(domain(it.1)).or_default().push(it));
        let mut groups: Vec<_> = groups.into_values().collect();
        // Among those that would do, the survey's order decides.
        groups
            .sort_by_key(|group| (Reverse(group.len().min(wanted)), group.first().map(|it| it.0)));
        let chosen: Vec<_> = groups
            .iter()
            .enumerate()
            .flat_map(|(at, all)| all.iter().map(move |it| (at, it.1)))
            .take(wanted)
            .collect();
        let spread = chosen.last().map_or(0, |(at, _)| at + 1);
        (chosen.into_iter().map(|(_, device)| device.clone()).collect(), spread)
    }

    fn device_obstacle(&self, device: &Device) -> Option<Obstacle> {
        let held = self.claims.iter().find_map(|Claim { by, state, grant, .. }| {
            let theirs = grant.devices.iter().find(|theirs| theirs.conflicts_with(device))?;
            let resource = Resource::Device(theirs.path.clone());
            Some(Obstacle::Hold { resource, by: *by, state: *state })
        });
        let usable = |device_state: &DeviceState| {
            *device_state != DeviceState::Missing
                && device_state.is_unused(|user| self.is_waiting(user))
        };
        let device_state = self.device_state(device).filter(|device_state| !usable(device_state));
        held.or_else(|| Some(Obstacle::Device(device.clone(), device_state?.clone())))
    }

    fn members(
        &self,
        request: &Request,
        class: &ClassName,
        affinity: Option<&Affinity>,
    ) -> impl Iterator<Item = &Device> {
        let all = self.scans.latest.inventory.get(class).into_iter().flatten();
        all.filter(move |device| {
            request.may_have(device) && affinity.is_none_or(|affinity| affinity.has(device))
        })
    }
}
