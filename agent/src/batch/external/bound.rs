//! The manager's cgroup: binding a hold to it, and the kernel's word on it.

use std::path::PathBuf;

use resource_manager::{Hold, HoldId, Input, Ledger, Obstacle};
use serde::{Deserialize, Serialize};

use super::{Acquired, Custody, orphan};
use crate::explain;
use crate::linux::cgroups::{Cgroup, Occupancy, Tasks};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::{self, is_gone};
use crate::util::text;

/// One incarnation of a cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    /// From the top of cgroup v2, with no slash before it.
    pub path: PathBuf,
    pub inode: u64,
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "/{}", self.path.display())
    }
}

impl Bound {
    /// In cgroup v2 alone: on v1 the same path can be anybody's.
    fn cgroup(&self, hierarchy: &Hierarchy) -> Cgroup {
        Cgroup::at(hierarchy.unified_only(), self.path.clone())
    }

    /// `None` if it has been removed, whatever has its name now.
    fn open(&self, hierarchy: &Hierarchy) -> linux::Result<Option<Occupancy>> {
        match self.cgroup(hierarchy).occupancy() {
            Err(error) if is_gone(&error.source) => Ok(None),
            opened => opened.map(|it| (it.id.0 == self.inode).then_some(it)),
        }
    }
}

impl Custody {
    /// Whether an agent that started now would keep a stored hold. Doubt means yes.
    pub fn keeps(&self, hold: &Hold, hierarchy: &Hierarchy) -> bool {
        let is_wanted = hold.drain().is_none();
        match self {
            Self::Awaited(_) => false,
            Self::Handed => is_wanted,
            Self::Bound(bound) => match bound.open(hierarchy) {
                Ok(Some(cgroup)) => {
                    is_wanted || !(hold.is_abandoned() || matches!(cgroup.tasks(), Ok(Tasks::None)))
                }
                opened => opened.is_err(),
            },
        }
    }
}

impl Acquired {
    pub fn bound(&self, id: HoldId) -> Option<&Bound> {
        if let Custody::Bound(bound) = self.custody(id)? { Some(bound) } else { None }
    }

    pub fn cgroup(&self, id: HoldId) -> Option<Cgroup> {
        self.bound(id).map(|bound| bound.cgroup(self.root.hierarchy()))
    }

    /// Returns each way in which the cgroup does not keep to the hold.
    pub fn bind(&mut self, ledger: &Ledger, id: HoldId, to: Bound) -> Result<Vec<String>, String> {
        let (Some(hold), Some(custody)) =
            (ledger.hold(id).filter(|it| it.drain().is_none()), self.custody(id))
        else {
            return Err(format!("the hold {id} has been released; acquire it again"));
        };
        match custody {
            Custody::Awaited(_) => {
                return Err(format!("{} is not granted yet; wait for that", explain::hold(hold)));
            }
            Custody::Bound(bound) if *bound != to => {
                return Err(format!(
                    "{} is bound to another cgroup, {bound}; release it first",
                    explain::hold(hold)
                ));
            }
            Custody::Bound(_) => {}
            Custody::Handed => {
                to.open(self.root.hierarchy()).map_err(|error| error.to_string())?.ok_or_else(|| {
                    format!("the agent sees no cgroup {to}; it has ended, or you are in another cgroup namespace")
                })?;
                self.entrust(hold, Custody::Bound(to.clone()))?;
                self.inputs.push_back(Input::Started(id));
                self.look(ledger, id);
            }
        }
        // A cgroup without the controller has its nearest ancestor's CPUs.
        let own = hold.cpus();
        let cpus = |path: &std::path::Path| {
            Cgroup::at(self.root.hierarchy().clone(), path.into()).cpus().ok()
        };
        let allowed =
            to.path.ancestors().find_map(cpus).filter(|it| !own.is_empty() && !it.is_subset(&own));
        let caveat = |allowed| {
            format!(
                "{to} may run on {}, and holds only {}; have its manager confine it",
                text::cpus(&allowed),
                text::cpus(&own)
            )
        };
        Ok(allowed.map(caveat).into_iter().collect())
    }

    /// Tells the ledger if a hold's cgroup has been removed, or if one that drains has no task left.
    pub fn look(&mut self, ledger: &Ledger, id: HoldId) {
        let Some(hold) = ledger.hold(id).filter(|it| self.has(id) && !it.is_vacated()) else {
            return;
        };
        self.doubts.remove(id);
        match (self.tasks(id), hold.drain().is_some()) {
            (Ok(None | Some(Tasks::None)), true) => self.inputs.push_back(Input::Vacated(id)),
            // It has only been reserved, and that never expires.
            (Ok(None), false) if self.bound(id).is_none() => {}
            (Ok(None), false) => self.inputs.push_back(orphan(id)),
            (Ok(Some(Tasks::Some)), false) if self.watch.is_watching(id) => {}
            // An empty cgroup may be filled again, and not every kernel tells of its removal.
            _ => self.doubts.add(id),
        }
    }

    /// Looks at those that are in a waiter's way, in case the kernel's news of them was lost.
    pub fn check_holders(&mut self, ledger: &Ledger, waiter: HoldId) {
        for holder in ledger.obstacles(waiter).iter().filter_map(Obstacle::holder) {
            if self.bound(holder).is_some() {
                self.doubts.add(holder);
            }
        }
    }

    /// `None` if it has no cgroup, or none any more.
    fn tasks(&mut self, id: HoldId) -> linux::Result<Option<Tasks>> {
        let Some(occupancy) =
            self.bound(id).map(|bound| bound.open(self.root.hierarchy())).transpose()?.flatten()
        else {
            return Ok(None);
        };
        if !self.watch.is_watching(id) {
            self.watch.watch(id, &occupancy);
        }
        occupancy.tasks().map(Some)
    }
}
