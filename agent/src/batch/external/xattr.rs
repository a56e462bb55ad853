//! The second copy of an accepted hold: an xattr on an empty cgroup, which outlasts the state directory.

use resource_manager::Hold;

use super::ExternalHolds;
use crate::linux;
use crate::linux::cgroups::Cgroup;
use crate::state::{Custody, Owner, Record};

impl ExternalHolds {
    /// Does nothing for a hold that ends with its callers.
    pub(super) fn write_xattr(&self, hold: &Hold, custody: &Custody) -> linux::Result<()> {
        if matches!(custody, Custody::Awaited(_)) {
            return Ok(());
        }
        let cgroup = self.root.acquired(hold.id);
        cgroup.create_bare()?;
        let record = Record { hold: hold.clone(), owner: Owner::Acquired(custody.clone()) };
        cgroup.set_xattr(&record.into_xattr())
    }
}

/// Puts the records in the xattrs under `root` in place of the journal's, which can be behind.
pub fn merge_xattrs(root: &Cgroup, stored: &mut Vec<Record>) -> linux::Result<()> {
    for id in root.all_acquired()? {
        match root.acquired(id).xattr().as_deref().and_then(Record::from_xattr) {
            Some(newer) => {
                stored.retain(|record| record.hold.id != id);
                stored.push(newer);
            }
            // A crash came before the xattr, so nobody was told that the hold is theirs.
            None => root.acquired(id).remove_if_unused(),
        }
    }
    Ok(())
}
