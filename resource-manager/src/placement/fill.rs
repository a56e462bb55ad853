//! Takes a count of CPUs from some cores.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::resources::Core;
use crate::{Cores, Cpu, CpuSet};

/// A core with a free thread.
pub(super) struct Slot<'a> {
    core: &'a Core,
    pub free: Vec<Cpu>,
}

impl<'a> Slot<'a> {
    pub fn of(core: &'a Core, free: &CpuSet) -> Option<Self> {
        let free: Vec<_> = core.cpus.iter().copied().filter(|cpu| free.contains(*cpu)).collect();
        (!free.is_empty()).then_some(Self { core, free })
    }

    pub fn is_whole(&self) -> bool {
        self.free.len() == self.core.cpus.len()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    Socket,
    Node,
    Cache,
}

impl Level {
    pub fn of(self, core: &Core) -> u32 {
        match self {
            Self::Socket => core.socket,
            Self::Node => core.node,
            Self::Cache => core.cache,
        }
    }
}

/// The slots of one socket, NUMA node or cache.
pub(super) struct Group<'a> {
    pub key: u32,
    pub slots: Vec<&'a Slot<'a>>,
    pub room: usize,
}

pub(super) fn groups<'a>(slots: &[&'a Slot<'a>], level: Level) -> Vec<Group<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for run in slots.chunk_by(|a, b| level.of(a.core) == level.of(b.core)) {
        groups.entry(level.of(run[0].core)).or_default().extend(run);
    }
    groups.into_iter().map(|(key, slots)| Group { key, room: room(&slots), slots }).collect()
}

pub(super) fn room(slots: &[&Slot<'_>]) -> usize {
    slots.iter().map(|slot| slot.free.len()).sum()
}

/// What each group gives when they give `unit` CPUs in turn. It falls short if they run out.
pub(super) fn even_shares(groups: &[&Group<'_>], mut need: usize, unit: usize) -> Vec<usize> {
    let (mut shares, mut before) = (vec![0; groups.len()], usize::MAX);
    while need < before {
        before = need;
        for (share, group) in shares.iter_mut().zip(groups) {
            if unit <= need && *share + unit <= group.room {
                (*share, need) = (*share + unit, need - unit);
            }
        }
    }
    shares
}

/// Takes `need` CPUs from as few groups of each level in turn as it can.
pub(super) fn fill(slots: &[&Slot], need: usize, levels: &[Level], cores: Cores) -> Option<CpuSet> {
    let Some((level, inner)) = levels.split_first() else {
        let cpus = match cores {
            Cores::Pack => packed(slots, need),
            Cores::Spread => spread(slots, need),
            Cores::Whole => whole_cores(slots, need)?,
        };
        return Some(cpus).filter(|cpus| cpus.len() == need);
    };
    let aligned = || {
        let (mut groups, mut cpus) = (groups(slots, *level), CpuSet::default());
        while let left @ 1.. = need - cpus.len() {
            let next = (0..groups.len()).min_by_key(|at| fit(groups[*at].room, left))?;
            let group = groups.remove(next);
            cpus = &cpus | &fill(&group.slots, group.room.min(left), inner, cores)?;
        }
        Some(cpus)
    };
    aligned().or_else(|| fill(slots, need, inner, cores))
}

/// Sorts the tightest that has room first, and then the roomiest that has not.
fn fit(room: usize, need: usize) -> Result<usize, Reverse<usize>> {
    room.checked_sub(need).ok_or(Reverse(room))
}

/// Whole cores first. The remainder comes from cores that are already split, to keep the rest whole.
fn packed(slots: &[&Slot<'_>], need: usize) -> CpuSet {
    let (mut slots, mut cpus) = (slots.to_vec(), Vec::new());
    slots.sort_by_key(|slot| Reverse(slot.free.len()));
    slots.retain(|slot| {
        let taken = slot.is_whole() && cpus.len() + slot.free.len() <= need;
        if taken {
            cpus.extend(&slot.free);
        }
        !taken
    });
    slots.sort_by_key(|slot| (fit(slot.free.len(), need - cpus.len()), slot.is_whole()));
    cpus.into_iter().chain(slots.iter().flat_map(|slot| &slot.free).copied()).take(need).collect()
}

/// One thread of each core in turn, and cores that nobody else is on first.
fn spread(slots: &[&Slot<'_>], need: usize) -> CpuSet {
    let mut slots = slots.to_vec();
    slots.sort_by_key(|slot| !slot.is_whole());
    let threads = slots.iter().map(|slot| slot.free.len()).max().unwrap_or(0);
    let round = |thread| slots.iter().filter_map(move |slot| slot.free.get(thread)).copied();
    (0..threads).flat_map(round).take(need).collect()
}

/// The greatest number that divides every slot's size.
pub(super) fn common_size<'a>(slots: impl Iterator<Item = &'a Slot<'a>>) -> usize {
    let gcd = |mut a: usize, mut b: usize| {
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    slots.map(|slot| slot.free.len()).fold(0, gcd).max(1)
}

/// Slots whose sizes add up to exactly `need`, if any do, from as early in the list as possible.
pub(super) fn whole_cores(slots: &[&Slot<'_>], need: usize) -> Option<CpuSet> {
    let unit = common_size(slots.iter().copied());
    if !need.is_multiple_of(unit) {
        return None;
    }
    // For each sum, the slot that first made it. No sum above `reached` has been made.
    let (mut made_by, mut reached) = (vec![None::<&Slot<'_>>; need + 1], 0);
    // Every sum below `gap` has been, or never will be.
    let mut gap = 0;
    for slot in slots {
        while gap <= need && (gap == 0 || made_by[gap].is_some()) {
            gap += unit;
        }
        let size = slot.free.len();
        reached = need.min(reached + size);
        for sum in (gap.max(size)..=reached).rev() {
            if made_by[sum].is_none() && (sum == size || made_by[sum - size].is_some()) {
                made_by[sum] = Some(slot);
            }
        }
    }
    let mut cpus = Vec::<Cpu>::new();
    while cpus.len() < need {
        cpus.extend(&made_by[need - cpus.len()]?.free);
    }
    Some(cpus.into_iter().collect())
}
