//! Has the probes follow the filesystems of the held volumes, and says whether their list can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use holdover_ebpf::{CgroupId, Error, Filesystem, WriteProbe, WrittenFile, WrittenFiles};
use resource_manager::{Hold, HoldId, KeptVolume, Moment, Volume};
use tracing::warn;

use crate::linux::now;
use crate::util::lock;

pub struct WriteTracker {
    state: Mutex<State>,
    files: WrittenFiles,
}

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
    pub fn new((probe, files): (WriteProbe, WrittenFiles)) -> Self {
        Self { state: Mutex::new(State { probe, holds: BTreeMap::new() }), files }
    }

    /// Call whenever a hold has changed, and before it runs on a new volume. `cgroup` has all of its tasks.
    pub fn follow(&self, hold: &Hold, cgroup: impl FnOnce() -> Option<CgroupId>) {
        lock(&self.state).follow(hold, hold.granted_at(), cgroup);
    }

    /// The same for the holds that an earlier agent has left, which have run meanwhile.
    pub fn resume<'a>(
        &self,
        holds: impl Iterator<Item = (&'a Hold, impl FnOnce() -> Option<CgroupId>)>,
    ) {
        let state = &mut *lock(&self.state);
        for (hold, cgroup) in holds {
            state.follow(hold, now(), cgroup);
        }
        let filesystems = state.holds.values().flat_map(|hold| hold.filesystems.clone()).collect();
        state
            .probe
            .retain(&filesystems, &state.holds.values().filter_map(|hold| hold.cgroup).collect());
    }

    pub fn forget(&self, id: HoldId) {
        let State { probe, holds } = &mut *lock(&self.state);
        let Some(Followed { cgroup, filesystems }) = holds.remove(&id) else { return };
        cgroup.into_iter().for_each(|cgroup| probe.disown(cgroup, id.0));
        for filesystem in filesystems {
            if !holds.values().any(|other| other.filesystems.contains(&filesystem)) {
                probe.forget(filesystem);
            }
        }
    }

    /// The files on the probes' list.
    pub(super) fn files(&self) -> Result<Vec<WrittenFile>, Error> {
        // The list first: a run that was missed while it was read then still counts against it.
        let files = self.files.read()?;
        lock(&self.state).probe.count_misses(now().0).map(|()| files)
    }

    /// Whether that list has been right about a volume ever since it was granted.
    pub(super) fn is_trusted(&self, kept: &KeptVolume) -> bool {
        let probe = &lock(&self.state).probe;
        filesystems(&kept.volume)
            .all(|one| probe.right_since(one).is_some_and(|at| at <= kept.granted.0))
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
        if hold.is_vacated() {
            // Whatever is in its cgroup from now on is another's.
            followed.cgroup.take().into_iter().for_each(|cgroup| probe.disown(cgroup, hold.id.0));
        } else if followed.cgroup.is_none()
            && let Some(cgroup) = cgroup()
        {
            followed.cgroup = Some(cgroup);
            outcome = probe.attribute(cgroup, hold.id.0);
        }
        for filesystem in volumes.iter().flat_map(filesystems) {
            if followed.filesystems.insert(filesystem) {
                outcome = outcome.and(probe.follow(filesystem, since.0, now().0));
            }
        }
        outcome.unwrap_or_else(|error| {
            warn!("procfs decides who writes to the volumes of {}: {error}", hold.id)
        });
    }
}
