//! The pods, with indexes that keep a decision's cost from growing with those that are at rest.

use std::collections::{BTreeMap, BTreeSet};

use resource_manager::HoldId;

use super::Pod;

/// It derefs to the pods, for reading. One that is borrowed for a change is restless and unmoved
/// until its reader says otherwise, so neither index can lack a pod.
#[derive(Default)]
pub(super) struct Roster {
    pods: BTreeMap<HoldId, Pod>,
    sandboxes: BTreeSet<(String, HoldId)>,
    /// Those that may be waiting, draining, or running nothing.
    restless: BTreeSet<HoldId>,
    /// Those of whose CPUs the runtime may have a wrong record.
    unmoved: BTreeSet<HoldId>,
}

impl std::ops::Deref for Roster {
    type Target = BTreeMap<HoldId, Pod>;

    fn deref(&self) -> &Self::Target {
        &self.pods
    }
}

impl Roster {
    pub fn insert(&mut self, id: HoldId, pod: Pod) {
        self.sandboxes.insert((pod.record.sandbox.id.clone(), id));
        self.pods.insert(id, pod);
        self.get_mut(&id);
    }

    pub fn remove(&mut self, id: &HoldId) {
        self.pods.remove(id).map(|pod| self.sandboxes.remove(&(pod.record.sandbox.id, *id)));
        self.restless.remove(id);
        self.unmoved.remove(id);
    }

    pub fn get_mut(&mut self, id: &HoldId) -> Option<&mut Pod> {
        let pod = self.pods.get_mut(id)?;
        self.restless.insert(*id);
        self.unmoved.insert(*id);
        Some(pod)
    }

    /// The holds of a sandbox.
    pub fn of_sandbox(&self, id: &str) -> impl Iterator<Item = HoldId> {
        let [first, last] = [u64::MIN, u64::MAX].map(|hold| (id.to_owned(), HoldId(hold)));
        self.sandboxes.range(first..=last).map(|it| it.1)
    }

    pub fn restless(&self) -> impl Iterator<Item = (HoldId, &Pod)> {
        self.restless.iter().filter_map(|id| Some((*id, self.pods.get(id)?)))
    }

    pub fn calm(&mut self, is_at_rest: impl Fn(HoldId, &Pod) -> bool) {
        self.restless.retain(|id| self.pods.get(id).is_some_and(|pod| !is_at_rest(*id, pod)));
    }

    /// Call when the shared CPUs have changed.
    pub fn all_are_unmoved(&mut self) {
        self.unmoved = self.pods.keys().copied().collect();
    }

    /// `correct` returns whether a pod is done with. It must change only its containers' records.
    pub fn move_each(&mut self, mut correct: impl FnMut(HoldId, &mut Pod) -> bool) {
        self.unmoved.retain(|id| self.pods.get_mut(id).is_some_and(|pod| !correct(*id, pod)));
    }
}
