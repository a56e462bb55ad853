//! Has the probes follow the filesystems of the held volumes, and says whether their list can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use holdover_ebpf::{CgroupId, Error, Filesystem, WriteProbe, WrittenFile};
use resource_manager::{Hold, HoldId, KeptVolume, Moment, Volume};
use tracing::warn;

use crate::linux::now;
use crate::util::lock;

pub struct WriteTracker(Mutex<State>);

struct State {
    probe: WriteProbe,
    holds: BTreeMap<HoldId, Followed>,
}

#[derive(Default)]
struct Followed {
    cgroup: Option<CgroupId>,
    filesystems: BTreeSet<Filesystem>,
}

fn filesystems(volume: &Volume) -> impl Iterator<Item = Filesystem> {
    volume.extents.iter().map(|extent| extent.filesystem)
}

impl WriteTracker {
    pub fn new(probe: WriteProbe) -> Self {
        Self(Mutex::new(State { probe, holds: BTreeMap::new() }))
    }

    /// Call whenever a hold has changed, and before it runs on a new volume. `cgroup` has all of its tasks.
    pub fn follow(&self, hold: &Hold, cgroup: impl FnOnce() -> Option<CgroupId>) {
        if let Some(started) = hold.started {
            lock(&self.0).follow(hold, started, cgroup);
        }
    }

    /// The same for the holds that an earlier agent has left, which have run meanwhile.
    pub fn resume<'a>(
        &self,
        holds: impl Iterator<Item = (&'a Hold, impl FnOnce() -> Option<CgroupId>)>,
    ) {
        let state = &mut *lock(&self.0);
        for (hold, cgroup) in holds.filter(|(hold, _)| hold.started.is_some()) {
            state.follow(hold, now(), cgroup);
        }
        let filesystems = state.holds.values().flat_map(|hold| hold.filesystems.clone()).collect();
        state
            .probe
            .retain(&filesystems, &state.holds.values().filter_map(|hold| hold.cgroup).collect());
    }

    pub fn forget(&self, id: HoldId) {
        let State { probe, holds } = &mut *lock(&self.0);
        let Some(Followed { cgroup, filesystems }) = holds.remove(&id) else { return };
        cgroup.into_iter().for_each(|cgroup| probe.disown(cgroup, id.0));
        for filesystem in filesystems {
            if !holds.values().any(|other| other.filesystems.contains(&filesystem)) {
                probe.forget(filesystem);
            }
        }
    }

    /// The files on the probes' list, and whether that has been right for these volumes since their holders started.
    pub(super) fn files(&self, volumes: &[KeptVolume]) -> Option<(Vec<WrittenFile>, bool)> {
        let probe = &mut lock(&self.0).probe;
        // The list first: a run that was missed while it was read then still counts against it.
        let files = probe.files().and_then(|files| probe.count_misses(now().0).map(|()| files));
        let files = files
            .inspect_err(|error| warn!("procfs decides who writes to volumes: {error}"))
            .ok()?;
        let is_right = |kept: &KeptVolume| {
            filesystems(&kept.volume)
                .all(|one| probe.right_since(one).is_some_and(|at| at <= kept.started.0))
        };
        Some((files, volumes.iter().all(is_right)))
    }
}

impl State {
    fn follow(&mut self, hold: &Hold, since: Moment, cgroup: impl FnOnce() -> Option<CgroupId>) {
        let Some(volumes) = hold.grant().map(|grant| &grant.volumes).filter(|all| !all.is_empty())
        else {
            return;
        };
        let (probe, followed) = (&mut self.probe, self.holds.entry(hold.id).or_default());
        let mut outcome: Result<(), Error> = Ok(());
        if followed.cgroup.is_none()
            && !hold.is_vacated()
            && let Some(cgroup) = cgroup()
        {
            followed.cgroup = Some(cgroup);
            outcome = probe.attribute(cgroup, hold.id.0);
        }
        for filesystem in volumes.iter().flat_map(filesystems) {
            if followed.filesystems.insert(filesystem) {
                outcome = outcome.and(probe.follow(filesystem, since.0));
            }
        }
        outcome.unwrap_or_else(|error| {
            warn!("procfs decides who writes to the volumes of {}: {error}", hold.id)
        });
    }
}
