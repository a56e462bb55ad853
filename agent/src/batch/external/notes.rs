//! The second copy of an accepted hold: a note on an empty cgroup, which outlasts the state directory.

use resource_manager::Hold;

use super::{Acquired, Custody};
use crate::linux;
use crate::linux::cgroups::Cgroup;
use crate::state::journal::{Owner, Record};

impl Acquired {
    /// Changes a hold's custody, unless a restart could forget that.
    pub(super) fn entrust(&mut self, hold: &Hold, custody: Custody) -> Result<(), String> {
        let record = Record { hold: hold.clone(), owner: Owner::Acquired(custody.clone()) };
        self.note(record).map_err(|error| {
            format!("{error}, so the hold could be forgotten; see holdover doctor")
        })?;
        self.entries.entry(hold.id).and_modify(|entry| entry.custody = custody);
        self.changed.insert(hold.id);
        Ok(())
    }

    /// Leaves a record with the kernel, if it is of a hold that outlives its callers.
    pub fn note(&self, record: Record) -> linux::Result<()> {
        if !matches!(record.owner, Owner::Acquired(Custody::Handed | Custody::Bound(_))) {
            return Ok(());
        }
        let cgroup = self.root.acquired(record.hold.id);
        cgroup.create_bare().and_then(|()| cgroup.stamp(&record.into_stamp()))
    }
}

/// Puts the notes under `root` in place of what was stored, which can be behind.
pub fn merge_notes(root: &Cgroup, stored: &mut Vec<Record>) -> linux::Result<()> {
    for id in root.all_acquired()? {
        match root.acquired(id).stamped().as_deref().and_then(Record::from_stamp) {
            Some(noted) => {
                stored.retain(|record| record.hold.id != id);
                stored.push(noted);
            }
            // A crash came before the note, so nobody was told that the hold is theirs.
            None => root.acquired(id).remove_if_unused(),
        }
    }
    Ok(())
}
