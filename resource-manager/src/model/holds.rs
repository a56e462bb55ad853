//! The ledger's holds, with indexes that keep a step's cost from growing with those that it does not concern.
//!
//! A hold that is borrowed for a change goes into every index, and [`Holds::reindex`] takes it out of those
//! where it does not belong. So an index never lacks a hold, and each reader checks what it finds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::{DeviceRequest, Grant, Hold, HoldId, Moment, Pages, Phase, UserId};

/// A part of the queue that is served in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// Pods and acquired holds, whose own managers decide what is fair.
    Managed,
    /// One user's jobs of one priority.
    Jobs(Reverse<i32>, UserId),
}

type Place = (Lane, u64, HoldId);

#[derive(Clone, Debug, Default)]
pub(crate) struct Holds {
    all: BTreeMap<HoldId, Hold>,
    /// Changed, added or removed since the last [`Holds::reindex`].
    touched: BTreeSet<HoldId>,
    queued: BTreeSet<Place>,
    /// By arrival, the pods that wait for what the kubelet has assigned.
    assigned: BTreeSet<(u64, HoldId)>,
    granted: BTreeSet<HoldId>,
    resource_holders: BTreeSet<HoldId>,
    /// This, `memory` and `awaited` leave out the holds in `touched`.
    deadlines: BTreeSet<(Moment, HoldId)>,
    /// Wide enough for any sum, so that what is added can be taken away again.
    memory: BTreeMap<Pages, u128>,
    /// How often the waiters in the queue ask for each. None is 0.
    awaited: BTreeMap<DeviceRequest, usize>,
}

impl Hold {
    /// It must not change while the hold is among [`Holds`].
    pub(crate) fn lane(&self) -> Lane {
        if self.is_pod() || self.request.open_ended {
            return Lane::Managed;
        }
        Lane::Jobs(Reverse(self.priority), self.request.user)
    }

    fn place(&self) -> Place {
        (self.lane(), self.seq, self.id)
    }

    fn is_queued(&self) -> bool {
        (self.phase == Phase::Waiting && !self.is_pod()) || self.needs_cpus()
    }

    fn lacks_assigned(&self) -> bool {
        self.is_live_pod() && (self.phase == Phase::Waiting || !self.outstanding().is_empty())
    }

    pub(crate) fn waits(&self) -> bool {
        self.is_queued() || self.lacks_assigned()
    }

    /// Whether it drains, or has more than memory. Most pods do neither.
    pub(crate) fn holds_resources(&self) -> bool {
        let Some(Grant { cpus, devices, volumes, ports, .. }) = self.grant() else { return false };
        let bare = cpus.is_empty() && devices.is_empty() && volumes.is_empty() && ports.is_empty();
        self.drain().is_some() || !bare
    }
}

impl Holds {
    pub fn get(&self, id: &HoldId) -> Option<&Hold> {
        self.all.get(id)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &Hold> + Clone {
        self.all.values()
    }

    pub fn get_mut(&mut self, id: &HoldId) -> Option<&mut Hold> {
        let hold = self.all.get(id)?;
        if !self.touched.contains(id) {
            if let Some(at) = hold.deadline() {
                self.deadlines.remove(&(at, *id));
            }
            for (pages, bytes) in memory_of(hold) {
                *self.memory.entry(pages).or_default() -= bytes;
            }
            for wanted in awaited_by(hold) {
                match self.awaited.get_mut(wanted) {
                    Some(count @ 2..) => *count -= 1,
                    _ => drop(self.awaited.remove(wanted)),
                }
            }
            self.touch(hold.place());
        }
        self.all.get_mut(id)
    }

    pub fn insert(&mut self, hold: Hold) {
        self.remove(&hold.id);
        self.touch(hold.place());
        self.all.insert(hold.id, hold);
    }

    fn touch(&mut self, place @ (_, seq, id): Place) {
        self.touched.insert(id);
        self.queued.insert(place);
        self.assigned.insert((seq, id));
        self.granted.insert(id);
        self.resource_holders.insert(id);
    }

    pub fn remove(&mut self, id: &HoldId) -> Option<Hold> {
        let place @ (_, seq, _) = self.get_mut(id)?.place();
        self.queued.remove(&place);
        self.assigned.remove(&(seq, *id));
        self.granted.remove(id);
        self.resource_holders.remove(id);
        self.all.remove(id)
    }

    /// Ends a step. Returns the ids of the holds that it touched.
    pub fn reindex(&mut self) -> BTreeSet<HoldId> {
        let touched = std::mem::take(&mut self.touched);
        for (&id, hold) in touched.iter().filter_map(|id| self.all.get_key_value(id)) {
            keep_if(&mut self.queued, hold.place(), hold.is_queued());
            keep_if(&mut self.assigned, (hold.seq, id), hold.lacks_assigned());
            keep_if(&mut self.granted, id, hold.grant().is_some());
            keep_if(&mut self.resource_holders, id, hold.holds_resources());
            self.deadlines.extend(hold.deadline().map(|at| (at, id)));
            for (pages, bytes) in memory_of(hold) {
                *self.memory.entry(pages).or_default() += bytes;
            }
            for wanted in awaited_by(hold) {
                *self.awaited.entry(wanted.clone()).or_default() += 1;
            }
        }
        touched
    }

    /// The lanes that have a waiter.
    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        let after = |lane: &Lane| {
            let end = Bound::Excluded((*lane, u64::MAX, HoldId(u64::MAX)));
            Some(self.queued.range((end, Bound::Unbounded)).next()?.0)
        };
        let indexed = std::iter::successors(self.queued.first().map(|place| place.0), after);
        indexed.filter(|lane| self.queued(*lane).next().is_some())
    }

    /// In order of arrival.
    pub fn queued(&self, lane: Lane) -> impl Iterator<Item = &Hold> {
        let places = (lane, 0, HoldId(0))..=(lane, u64::MAX, HoldId(u64::MAX));
        self.among(self.queued.range(places).map(|(.., id)| id), Hold::is_queued)
    }

    /// Exact between steps.
    pub fn queue_length(&self) -> usize {
        self.queued.len()
    }

    /// The pods that wait for what the kubelet has assigned, in order of arrival.
    pub fn lacking_assigned(&self) -> impl Iterator<Item = &Hold> {
        self.among(self.assigned.iter().map(|(_, id)| id), Hold::lacks_assigned)
    }

    pub fn granted(&self) -> impl Iterator<Item = &Hold> + Clone {
        self.among(self.granted.iter(), |hold| hold.grant().is_some())
    }

    pub fn resource_holders(&self) -> impl Iterator<Item = &Hold> + Clone {
        self.among(self.resource_holders.iter(), Hold::holds_resources)
    }

    /// Soonest first. Only between steps.
    pub fn deadlines(&self) -> impl Iterator<Item = (Moment, HoldId)> {
        self.deadlines.iter().copied()
    }

    /// The devices and classes that the waiters in the queue ask for. Only between steps.
    pub fn awaited_devices(&self) -> impl Iterator<Item = &DeviceRequest> {
        debug_assert!(
            self.awaited.keys().eq(BTreeSet::from_iter(self.values().flat_map(awaited_by)))
        );
        self.awaited.keys()
    }

    /// The bytes that they all have.
    pub fn memory(&self, pages: Pages) -> u128 {
        let touched = self.touched.iter().filter_map(|id| self.all.get(id)).flat_map(memory_of);
        let touched = touched.filter(|(kind, _)| *kind == pages).map(|(_, bytes)| bytes);
        touched.sum::<u128>() + self.memory.get(&pages).unwrap_or(&0)
    }

    fn among<'a>(
        &'a self,
        ids: impl Iterator<Item = &'a HoldId> + Clone,
        belongs: fn(&Hold) -> bool,
    ) -> impl Iterator<Item = &'a Hold> + Clone {
        ids.filter_map(|id| self.all.get(id)).filter(move |hold| belongs(hold))
    }
}

fn keep_if<T: Ord>(index: &mut BTreeSet<T>, key: T, belongs: bool) {
    if !belongs {
        index.remove(&key);
    }
}

fn awaited_by(hold: &Hold) -> &[DeviceRequest] {
    if hold.phase == Phase::Waiting && !hold.is_pod() { &hold.request.devices } else { &[] }
}

fn memory_of(hold: &Hold) -> impl Iterator<Item = (Pages, u128)> {
    let amounts = hold.grant().into_iter().flat_map(|grant| grant.memory.iter());
    amounts.map(|(pages, bytes)| (pages, bytes.into()))
}
