//! The manager's cgroup that a hold is bound to, and whether it still has tasks.

use resource_manager::{Hold, HoldId, Input, Ledger};

use super::{ExternalHolds, orphan};
use crate::batch::RECHECK_PERIOD;
use crate::engine::Workload;
use crate::linux::cgroups::{Cgroup, Occupancy, Tasks};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::task_watch::Watched;
use crate::linux::{self, is_gone};
use crate::state::{Bound, Custody};

/// In cgroup v2 alone: on v1 the same path can be anybody's.
pub(super) fn cgroup(bound: &Bound, hierarchy: &Hierarchy) -> Cgroup {
    Cgroup::at(hierarchy.unified_only(), bound.path.clone())
}

/// `None` if the cgroup has been removed, whatever has its name now.
pub(super) fn open(bound: &Bound, hierarchy: &Hierarchy) -> linux::Result<Option<Occupancy>> {
    match cgroup(bound, hierarchy).occupancy() {
        Err(error) if is_gone(&error.source) => Ok(None),
        opened => opened.map(|occupancy| (occupancy.id.0 == bound.inode).then_some(occupancy)),
    }
}

/// Whether an agent that started now would keep a stored hold. A read error counts as yes.
pub fn is_kept(hold: &Hold, custody: &Custody, hierarchy: &Hierarchy) -> bool {
    let is_live = hold.drain().is_none();
    match custody {
        Custody::Awaited(_) => false,
        Custody::Handed => is_live,
        Custody::Bound(bound) => match open(bound, hierarchy) {
            Ok(Some(cgroup)) => {
                is_live || !(hold.is_abandoned() || matches!(cgroup.tasks(), Ok(Tasks::None)))
            }
            opened => opened.is_err(),
        },
    }
}

impl ExternalHolds {
    /// Tells the ledger if a hold's cgroup has been removed, or if one that drains has no task left.
    pub(super) fn check(&mut self, ledger: &Ledger, id: HoldId) {
        let hold = ledger.hold(id).filter(|hold| self.has(id) && !hold.is_vacated());
        let Some(hold) = hold else { return };
        self.rechecks.remove(id);
        let tasks = self.tasks(id);
        let watched = self.entries.get(&id).and_then(|entry| entry.watched.as_ref());
        match (tasks, hold.drain().is_some()) {
            (Ok(None | Some(Tasks::None)), true) => self.inputs.push_back(Input::Vacated(id)),
            // It has only been reserved, and that never expires.
            (Ok(None), false) if self.bound(id).is_none() => {}
            (Ok(None), false) => self.inputs.push_back(orphan(id)),
            (Ok(Some(Tasks::Some)), false) if watched.is_some_and(Watched::has_events) => {}
            // An empty cgroup may be filled again, and not every kernel tells of its removal.
            _ => self.rechecks.add(id, RECHECK_PERIOD),
        }
    }

    /// `None` if it has no cgroup, or none any more.
    fn tasks(&mut self, id: HoldId) -> linux::Result<Option<Tasks>> {
        let Some(bound) = self.bound(id) else { return Ok(None) };
        let Some(occupancy) = open(bound, self.root.hierarchy())? else { return Ok(None) };
        let Some(entry) = self.entries.get_mut(&id) else { return Ok(None) };
        if !entry.watched.as_ref().is_some_and(Watched::has_events) {
            entry.watched = Some(self.watch.watch(id, occupancy));
        }
        entry.watched.as_ref().map(|watched| watched.occupancy.tasks()).transpose()
    }
}
