//! The ledger's holds, with indexes that keep a step's cost from growing with those that it does not concern.
//!
//! A hold that is borrowed for a change goes into every index, and [`Holds::reindex`] takes it out of those
//! where it does not belong. So an index never lacks a hold, and each reader checks what it finds.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Hold, HoldId, Moment, Pages, Phase};

#[derive(Clone, Debug, Default)]
pub(crate) struct Holds {
    all: BTreeMap<HoldId, Hold>,
    /// Changed, added or removed since the last tidying.
    touched: BTreeSet<HoldId>,
    /// By arrival: those that the queue serves, and those that another allocator has assigned something.
    queued: BTreeSet<(u64, HoldId)>,
    assigned: BTreeSet<(u64, HoldId)>,
    granted: BTreeSet<HoldId>,
    resource_holders: BTreeSet<HoldId>,
    /// These two leave out the touched.
    deadlines: BTreeSet<(Moment, HoldId)>,
    /// Wide enough for any sum, so that what is added can be taken away again.
    memory: BTreeMap<Pages, u128>,
}

impl Hold {
    fn is_queued(&self) -> bool {
        (self.phase == Phase::Waiting && !self.is_pod()) || self.needs_cpus()
    }

    fn lacks_assigned(&self) -> bool {
        self.is_live_pod() && (self.phase == Phase::Waiting || !self.outstanding().is_empty())
    }

    pub(crate) fn waits(&self) -> bool {
        self.is_queued() || self.lacks_assigned()
    }

    /// Most pods are neither.
    fn holds_resources(&self) -> bool {
        self.drain().is_some()
            || self.grant().is_some_and(|it| {
                !(it.cpus.is_empty()
                    && it.devices.is_empty()
                    && it.volumes.is_empty()
                    && it.ports.is_empty())
            })
    }
}

impl Holds {
    pub fn get(&self, id: &HoldId) -> Option<&Hold> {
        self.all.get(id)
    }

    pub fn contains_key(&self, id: &HoldId) -> bool {
        self.all.contains_key(id)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &Hold> + Clone {
        self.all.values()
    }

    pub fn get_mut(&mut self, id: &HoldId) -> Option<&mut Hold> {
        let hold = self.all.get(id)?;
        if !self.touched.contains(id) {
            hold.deadline().map(|at| self.deadlines.remove(&(at, *id)));
            memory_of(hold)
                .for_each(|(pages, bytes)| *self.memory.entry(pages).or_default() -= bytes);
            self.touch(self.all.get(id)?.seq, *id);
        }
        self.all.get_mut(id)
    }

    pub fn insert(&mut self, hold: Hold) {
        self.remove(&hold.id);
        self.touch(hold.seq, hold.id);
        self.all.insert(hold.id, hold);
    }

    fn touch(&mut self, seq: u64, id: HoldId) {
        self.touched.insert(id);
        self.queued.insert((seq, id));
        self.assigned.insert((seq, id));
        self.granted.insert(id);
        self.resource_holders.insert(id);
    }

    pub fn remove(&mut self, id: &HoldId) -> Option<Hold> {
        let place = (self.get_mut(id)?.seq, *id);
        self.queued.remove(&place);
        self.assigned.remove(&place);
        self.granted.remove(id);
        self.resource_holders.remove(id);
        self.all.remove(id)
    }

    /// Ends a step. Returns the ids of the holds that it touched.
    pub fn reindex(&mut self) -> BTreeSet<HoldId> {
        let touched = std::mem::take(&mut self.touched);
        for (&id, hold) in touched.iter().filter_map(|id| self.all.get_key_value(id)) {
            (!hold.is_queued()).then(|| self.queued.remove(&(hold.seq, id)));
            (!hold.lacks_assigned()).then(|| self.assigned.remove(&(hold.seq, id)));
            hold.grant().is_none().then(|| self.granted.remove(&id));
            (!hold.holds_resources()).then(|| self.resource_holders.remove(&id));
            self.deadlines.extend(hold.deadline().map(|at| (at, id)));
            memory_of(hold)
                .for_each(|(pages, bytes)| *self.memory.entry(pages).or_default() += bytes);
        }
        touched
    }

    /// In order of arrival.
    pub fn queued(&self) -> impl Iterator<Item = &Hold> {
        self.among(self.queued.iter().map(|it| &it.1), Hold::is_queued)
    }

    /// Exact between steps.
    pub fn queue_length(&self) -> usize {
        self.queued.len()
    }

    /// Those that wait for what another allocator has assigned, in order of arrival.
    pub fn lacking_assigned(&self) -> impl Iterator<Item = &Hold> {
        self.among(self.assigned.iter().map(|it| &it.1), Hold::lacks_assigned)
    }

    pub fn granted(&self) -> impl Iterator<Item = &Hold> + Clone {
        self.among(self.granted.iter(), |hold| hold.grant().is_some())
    }

    /// Those that drain, or have more than memory.
    pub fn resource_holders(&self) -> impl Iterator<Item = &Hold> + Clone {
        self.among(self.resource_holders.iter(), Hold::holds_resources)
    }

    /// Soonest first. Only between steps.
    pub fn deadlines(&self) -> impl Iterator<Item = (Moment, HoldId)> {
        self.deadlines.iter().copied()
    }

    /// The bytes that they all have.
    pub fn memory(&self, pages: Pages) -> u128 {
        let touched = self.touched.iter().filter_map(|id| self.all.get(id)).flat_map(memory_of);
        let touched: u128 = touched.filter(|it| it.0 == pages).map(|it| it.1).sum();
        touched + self.memory.get(&pages).unwrap_or(&0)
    }

    fn among<'a>(
        &'a self,
        ids: impl Iterator<Item = &'a HoldId> + Clone,
        belongs: fn(&Hold) -> bool,
    ) -> impl Iterator<Item = &'a Hold> + Clone {
        ids.filter_map(|id| self.all.get(id)).filter(move |hold| belongs(hold))
    }
}

fn memory_of(hold: &Hold) -> impl Iterator<Item = (Pages, u128)> {
    hold.grant()
        .into_iter()
        .flat_map(|it| it.memory.iter())
        .map(|(pages, bytes)| (pages, bytes.into()))
}
