//! The pods, with indexes that keep a decision's cost from growing with those that just run.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::refusal::Wait;
use super::{PodRecord, Sandbox, Warning};
use crate::{Grant, HoldId};

pub(super) struct Pod<W> {
    pub record: PodRecord,
    /// The cgroups of its containers, by the container's id.
    pub watches: HashMap<String, W>,
    /// What each refused container last asked for, by its name: every try has a new id.
    pub refused: BTreeMap<String, Grant>,
    /// There from a refusal until the kubelet has been told to try again.
    pub wait: Option<Wait>,
    /// Latest first.
    pub warned: VecDeque<Warning>,
    /// The containers whose CPUs the runtime has yet to be told.
    pub stale: BTreeSet<String>,
    /// The persistent volume that each of its block devices is, by the device's path.
    pub block_volumes: BTreeMap<String, String>,
}

impl<W> Pod<W> {
    pub fn new(record: PodRecord) -> Self {
        let (watches, refused, warned, stale, block_volumes) = Default::default();
        Self { record, watches, refused, wait: None, warned, stale, block_volumes }
    }
}

type Index = BTreeSet<(String, HoldId)>;

fn lookup<'a>(index: &'a Index, key: &str) -> impl Iterator<Item = HoldId> + use<'a> {
    let [first, last] = [u64::MIN, u64::MAX].map(|hold| (key.to_owned(), HoldId(hold)));
    index.range(first..=last).map(|(_, hold)| *hold)
}

/// It derefs to the pods, for reading. A pod that is borrowed for a change goes into `active` and `unsynced`,
/// and stays until their readers take it out, so neither can lack a pod.
pub(super) struct PodStore<W> {
    pods: BTreeMap<HoldId, Box<Pod<W>>>,
    by_sandbox: Index,
    by_uid: Index,
    /// Those that may be waiting, draining, or running nothing.
    active: BTreeSet<HoldId>,
    /// Those of whose CPUs the runtime may have a wrong record.
    unsynced: BTreeSet<HoldId>,
}

impl<W> std::ops::Deref for PodStore<W> {
    type Target = BTreeMap<HoldId, Box<Pod<W>>>;

    fn deref(&self) -> &Self::Target {
        &self.pods
    }
}

impl<W> PodStore<W> {
    pub fn new() -> Self {
        let (pods, by_sandbox, by_uid, active, unsynced) = Default::default();
        Self { pods, by_sandbox, by_uid, active, unsynced }
    }

    pub fn insert(&mut self, id: HoldId, pod: Pod<W>) {
        self.by_sandbox.insert((pod.record.sandbox.id.clone(), id));
        self.by_uid.insert((pod.record.sandbox.uid.clone(), id));
        self.pods.insert(id, pod.into());
        self.touch(id);
    }

    pub fn remove(&mut self, id: HoldId) {
        if let Some(pod) = self.pods.remove(&id) {
            self.by_sandbox.remove(&(pod.record.sandbox.id, id));
            self.by_uid.remove(&(pod.record.sandbox.uid, id));
            self.unsynced.remove(&id);
        }
    }

    /// Puts a pod in `active` and `unsynced`.
    pub fn touch(&mut self, id: HoldId) {
        self.active.insert(id);
        self.unsynced.insert(id);
    }

    pub fn get_mut(&mut self, id: HoldId) -> Option<&mut Pod<W>> {
        if self.pods.contains_key(&id) {
            self.touch(id);
        }
        self.pods.get_mut(&id).map(Box::as_mut)
    }

    pub fn of_sandbox(&self, id: &str) -> impl Iterator<Item = HoldId> {
        lookup(&self.by_sandbox, id)
    }

    pub fn of_uid(&self, uid: &str) -> impl Iterator<Item = HoldId> {
        lookup(&self.by_uid, uid)
    }

    pub fn matching(&self, matches: impl Fn(&Sandbox) -> bool) -> Vec<HoldId> {
        let matching = self.pods.iter().filter(|(_, pod)| matches(&pod.record.sandbox));
        matching.map(|(id, _)| *id).collect()
    }

    /// The hold of the pod that has this container.
    pub fn owner(&self, container: &str) -> Option<HoldId> {
        // The runtime mostly speaks of what has just changed.
        let mut pods = self.active().chain(self.pods.iter().map(|(id, pod)| (*id, &**pod)));
        let (id, _) =
            pods.find(|(_, pod)| pod.record.containers.iter().any(|known| known.id == container))?;
        Some(id)
    }

    pub fn active(&self) -> impl Iterator<Item = (HoldId, &Pod<W>)> {
        self.active.iter().filter_map(|id| Some((*id, &**self.pods.get(id)?)))
    }

    pub fn deactivate(&mut self, just_runs: impl Fn(HoldId, &Pod<W>) -> bool) {
        self.active.retain(|id| self.pods.get(id).is_some_and(|pod| !just_runs(*id, pod)));
    }

    /// Has the next reply tell the runtime this container's CPUs.
    pub fn mark_stale(&mut self, container: String) {
        if let Some(pod) = self.owner(&container).and_then(|id| self.get_mut(id)) {
            pod.stale.insert(container);
        }
    }

    pub fn mark_all_unsynced(&mut self) {
        self.unsynced = self.pods.keys().copied().collect();
    }

    /// `sync` returns whether a pod is done with. It must change only what the runtime is believed to have recorded.
    pub fn sync_each(&mut self, mut sync: impl FnMut(HoldId, &mut Pod<W>) -> bool) {
        self.unsynced.retain(|id| self.pods.get_mut(id).is_some_and(|pod| !sync(*id, pod)));
    }
}
