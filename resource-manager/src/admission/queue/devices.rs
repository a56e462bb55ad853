//! Which devices a waiter gets, or who has them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Affinity, Attempt, Pass};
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
                attempt.indefinite |= self.is_indefinite(&obstacle);
                attempt.add(obstacle);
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
                let held = busy.iter().filter(|(_, why)| {
                    !matches!(why, Obstacle::Capped { .. } | Obstacle::Cordoned(..))
                });
                let all = free.iter().chain(held.map(|(member, _)| member));
                self.gathered(request.policy, all, wanted).1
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
            let named = Device::count_among(request.exact_devices(), class, self.inventory);
            let (present, wanted) = (present + named, wanted + named);
            attempt.stall(Obstacle::ClassShort { class: class.clone(), present, wanted });
        }
        let coming = busy.iter().filter(|(_, obstacle)| !self.is_indefinite(obstacle));
        let coming = coming.map(|(member, _)| member);
        attempt.indefinite |= !suffice(free.iter().chain(coming).collect());
        // A cordon is worth naming only where the other members are too few.
        let is_cordon = |(_, why): &(Device, Obstacle)| matches!(why, Obstacle::Cordoned(..));
        if present - busy.iter().filter(|one| is_cordon(one)).count() >= wanted {
            busy.retain(|one| !is_cordon(one));
        }
        for (member, obstacle) in busy {
            if !matches!(obstacle, Obstacle::Capped { .. }) {
                free.push(member);
            }
            attempt.add(obstacle);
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
        let socket_of = |node| self.node.topology.socket_around(node).first().copied();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (position, device) in devices.into_iter().enumerate() {
            let node = if policy.numa == Numa::None { None } else { device.numa };
            let domain = if policy.aligns_sockets() { node.and_then(socket_of) } else { node };
            groups.entry(domain).or_default().push((position, device));
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        // Among the groups that would do, the scan's order decides.
        groups.sort_by_key(|group| (Reverse(group.len().min(wanted)), group[0].0));
        let (mut chosen, mut spread) = (Vec::new(), 0);
        for group in groups {
            let missing = wanted - chosen.len();
            spread += usize::from(missing > 0);
            chosen.extend(group.into_iter().take(missing).map(|(_, device)| device.clone()));
        }
        (chosen, spread)
    }

    fn device_obstacle(&self, device: &Device) -> Option<Obstacle> {
        if let Some(reason) = self.node.cordons.of_device(device, self.inventory) {
            return Some(Obstacle::Cordoned(Resource::Device(device.path.clone()), reason.into()));
        }
        for taken in &self.reservations {
            let mut devices = taken.grant.devices.iter();
            if let Some(held) = devices.find(|held| held.conflicts_with(device)) {
                return Some(taken.obstacle(Resource::Device(held.path.clone())));
            }
        }
        let state = self.device_state(device)?;
        let is_free = *state != DeviceState::Missing && state.is_unused(|id| self.is_waiting(id));
        (!is_free).then(|| Obstacle::Device(device.clone(), state.clone()))
    }

    fn members(
        &self,
        request: &Request,
        class: &ClassName,
        affinity: Option<&Affinity>,
    ) -> impl Iterator<Item = &Device> {
        let all = self.inventory.get(class).into_iter().flatten();
        all.filter(move |member| {
            request.may_have(member) && affinity.is_none_or(|near| near.has(member))
        })
    }
}
