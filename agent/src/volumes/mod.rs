//! Finds who still writes to a volume whose holder has no task left.

mod pipelines;
mod search;
mod tracker;

use std::collections::BTreeMap;
use std::sync::Arc;

use resource_manager::{HoldId, KeptVolume, VolumeUse};
use tracing::warn;

use self::search::Search;
pub use self::tracker::WriteTracker;
use crate::devices::{ScanContext, Users};
use crate::linux::stalls::Stalls;

pub struct Writers {
    pub tracker: Option<WriteTracker>,
    users: Arc<Users>,
    stalls: Stalls,
}

impl Writers {
    pub fn new(tracker: Option<WriteTracker>, users: Arc<Users>) -> Arc<Self> {
        Arc::new(Self { tracker, users, stalls: Stalls::default() })
    }

    /// Those of the volumes that are not free, and whether the probes knew every written file of them all.
    pub async fn find(
        self: Arc<Self>,
        volumes: Vec<KeptVolume>,
        context: Arc<ScanContext>,
    ) -> (BTreeMap<(HoldId, String), VolumeUse>, bool) {
        if volumes.is_empty() {
            return (BTreeMap::new(), true);
        }
        let (this, asked) = (self.clone(), Arc::new((volumes, context)));
        let names =
            Vec::from_iter(asked.0.iter().map(|kept| (kept.hold, kept.volume.path.clone())));
        let scan = move |hung: &_, position: &_| {
            let (volumes, context) = &*asked;
            let mut search = Search::new(&this.users, context, hung, position);
            let listed = this.tracker.as_ref().and_then(|tracker| {
                let files = tracker
                    .files()
                    .inspect_err(|error| warn!("procfs decides who writes: {error}"));
                Some((tracker, files.ok()?))
            });
            let files = listed.as_ref().map_or(&[][..], |(_, files)| files);
            let is_trusted =
                |kept| listed.as_ref().is_some_and(|(tracker, _)| tracker.is_trusted(kept));
            let uses = volumes.iter().map(|kept| search.writers(kept, files, is_trusted(kept)));
            (Vec::from_iter(uses), volumes.iter().all(is_trusted))
        };
        let (uses, is_from_probes) =
            self.stalls.run("volumes", scan).await.unwrap_or_else(|cause| {
                (vec![Some(VolumeUse::Unknown(cause.to_string())); names.len()], false)
            });
        let in_use = names.into_iter().zip(uses).filter_map(|(name, found)| Some((name, found?)));
        (in_use.collect(), is_from_probes)
    }
}
