//! The cap on what one user's jobs may have of a class.
//!
//! A job at the cap earmarks nothing, so that other users go first. Its own user's later jobs do not.

use super::{Attempt, Pass, Reservation};
use crate::{ClassName, Device, HolderState, Obstacle, Request, UserId};

impl Pass<'_> {
    /// Why `user` may not have `wanted` more of a class.
    fn over_cap(&self, user: UserId, class: &ClassName, wanted: usize) -> Option<Obstacle> {
        let cap = self.node.classes.get(class)?.per_user?;
        if wanted == 0 {
            return None;
        }
        let own =
            |taken: &&Reservation| taken.user == Some(user) && taken.state != HolderState::Ahead;
        let held = self.reservations.iter().filter(own).flat_map(|taken| &taken.grant.devices);
        let held = Device::count_among(held, class, self.inventory);
        let queued = self.queued.get(&(user.0, class.clone())).copied().unwrap_or(0);
        let is_over = held + queued + wanted > cap;
        is_over.then(|| Obstacle::Capped { class: class.clone(), held, queued, cap })
    }

    /// Why these devices may not all be chosen as members of `through`, which another class can overlap.
    pub(super) fn over_another_cap<'d>(
        &self,
        user: UserId,
        through: &ClassName,
        devices: impl Iterator<Item = &'d Device> + Clone,
    ) -> Option<Obstacle> {
        self.node.caps().filter(|(class, _)| *class != through).find_map(|(class, _)| {
            let wanted = Device::count_among(devices.clone(), class, self.inventory);
            self.over_cap(user, class, wanted)
        })
    }

    /// Comes after all else: a job that has another wait with no end in sight holds nobody back.
    pub(super) fn try_caps(&mut self, request: &Request, attempt: &mut Attempt, waits: bool) {
        let keeps_place = !attempt.indefinite;
        let wanted = |(class, cap)| (class, cap, request.count_of(class, self.inventory));
        let wanted: Vec<_> = self.node.caps().map(wanted).collect();
        for (class, _, wanted) in &wanted {
            if let Some(obstacle) = self.over_cap(request.user, class, *wanted) {
                attempt.stall(obstacle);
            }
        }
        let is_queued = keeps_place && (waits || !attempt.obstacles.is_empty());
        for (class, cap, wanted) in wanted {
            if is_queued && (1..=cap).contains(&wanted) {
                *self.queued.entry((request.user.0, class.clone())).or_default() += wanted;
            }
        }
    }
}
