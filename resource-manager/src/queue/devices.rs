//! The walk's devices: which a waiter gets, or who has them.

use super::{Attempt, Claim, Walk, is_indefinite};
use crate::{
    Ask, ClassName, CpuRequest, Device, Finding, Numa, NumaSet, Obstacle, Policy, Request,
    Resource, Standing,
};

impl Walk<'_> {
    /// The NUMA nodes that, when idle, have all the CPUs and devices of a request that names a class.
    pub(super) fn homes(&self, request: &Request) -> NumaSet {
        let (CpuRequest::Count(count), false) = (&request.cpus, request.policy.numa == Numa::None)
        else {
            return NumaSet::new();
        };
        let (classes, pool) = (request.class_counts(), self.node.pool_for(request.policy));
        let mut homes =
            Device::nodes_of(classes.iter().flat_map(|(class, _)| self.members(class, None)));
        homes.retain(|home| {
            let policy = Policy { numa: Numa::Single, ..request.policy };
            let near = &Device::nodes_of(request.exact_devices()) | &[*home].into();
            let ask = Ask { count: count.get(), policy, near };
            classes
                .iter()
                .all(|(class, wanted)| self.members(class, Some(*home)).count() >= *wanted)
                && self.node.topology.place(&pool, &pool, &ask).is_some()
        });
        homes
    }

    /// One who waits at a cap earmarks nothing: the cap is there so that other users can go first.
    pub(super) fn try_caps(&mut self, request: &Request, attempt: &mut Attempt) {
        for (class, cap) in self.node.caps() {
            let inventory = &self.outside.latest.inventory;
            let wanted = request.count_of(class, inventory);
            if wanted == 0 {
                continue;
            }
            let own = |it: &&Claim| it.user == Some(request.user) && it.standing != Standing::Ahead;
            let held = self.claims.iter().filter(own).flat_map(|claim| &claim.grant.devices);
            let held = Device::count_among(held, class, inventory);
            let key = (request.user, class.clone());
            let queued = self.capped.contains(&key);
            if queued || held + wanted > cap {
                attempt.require(Obstacle::Capped { class: class.clone(), held, cap });
                self.capped.extend((!queued && wanted <= cap).then_some(key));
            }
        }
    }

    pub(super) fn try_devices(&self, request: &Request, home: Option<u32>, attempt: &mut Attempt) {
        for device in request.exact_devices() {
            attempt.wants.devices.push(device.clone());
            if let Some(obstacle) = self.device_obstacle(device) {
                attempt.require(obstacle);
            }
        }
        // Classes may overlap, so the one with the least to spare chooses first.
        let mut classes = request.class_counts();
        classes.sort_by_key(|(class, wanted)| {
            self.members(class, home).count().saturating_sub(*wanted)
        });
        let mut could_use = Vec::new();
        for (class, wanted) in classes {
            could_use.extend(self.try_class(class, wanted, home, attempt));
        }
        attempt.wants.devices.extend(could_use);
    }

    /// Adds the members chosen to `attempt`. If too few are free, returns all that it could use.
    fn try_class(
        &self,
        class: &ClassName,
        wanted: usize,
        home: Option<u32>,
        attempt: &mut Attempt,
    ) -> Vec<Device> {
        let (mut free, mut busy) = (Vec::<Device>::new(), Vec::new());
        for member in self.members(class, home) {
            if attempt.wants.devices.iter().chain(&free).any(|ours| ours.conflicts_with(member)) {
                continue;
            }
            match self.device_obstacle(member) {
                Some(obstacle) => busy.push((member.clone(), obstacle)),
                None => free.push(member.clone()),
            }
            if free.len() == wanted {
                attempt.wants.devices.append(&mut free);
                return Vec::new();
            }
        }
        let present = free.len() + busy.len();
        if present < wanted {
            attempt.require(Obstacle::ClassShort { class: class.clone(), present, wanted });
        }
        let coming = busy.iter().filter(|(_, obstacle)| !is_indefinite(obstacle)).count();
        attempt.indefinite |= free.len() + coming < wanted;
        for (member, obstacle) in busy {
            attempt.note(obstacle);
            free.push(member);
        }
        free
    }

    fn device_obstacle(&self, device: &Device) -> Option<Obstacle> {
        let held = self.claims.iter().find_map(|Claim { by, standing, grant, .. }| {
            let theirs = grant.devices.iter().find(|theirs| theirs.conflicts_with(device))?;
            let resource = Resource::Device(theirs.path.clone());
            Some(Obstacle::Hold { resource, by: *by, standing: *standing })
        });
        let usable = |finding: &Finding| {
            *finding != Finding::Missing && finding.is_unused(|user| self.waiting.contains(&user))
        };
        let finding = self.finding(device).filter(|finding| !usable(finding));
        held.or_else(|| Some(Obstacle::Device(device.clone(), finding?.clone())))
    }

    /// With a `home`, those that are in that NUMA node or in none.
    fn members(&self, class: &ClassName, home: Option<u32>) -> impl Iterator<Item = &Device> {
        let all = self.outside.latest.inventory.get(class).into_iter().flatten();
        all.filter(move |device| device.numa.zip(home).is_none_or(|(node, home)| node == home))
    }
}
