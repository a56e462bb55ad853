//! Wakes the engine when a cgroup may have lost its last task.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use holdover_ebpf::CgroupEvent::{Emptied, Lost, Populated, Removed};
use holdover_ebpf::{CgroupId, CgroupProbe};
use nix::sys::inotify::{AddWatchFlags, Inotify, WatchDescriptor};
use resource_manager::HoldId;
use tokio::io::Interest;

use super::cgroups::Occupancy;
use super::readiness::{Readiness, inotify};
use crate::util::lock;

enum Channel {
    Probe(Box<CgroupProbe>),
    /// Notifications on `cgroup.events`, which the kernel delays by up to 20 ms.
    Files(Inotify),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Cgroup(CgroupId),
    File(WatchDescriptor),
}

struct State {
    channel: Channel,
    /// A unit that is restarted can have one cgroup for an old hold and a new one.
    holds: HashMap<Key, Vec<HoldId>>,
    lost: u64,
}

/// Each kind of workload has a clone, to add its own cgroups. Only one may wait for events.
#[derive(Clone)]
pub struct TaskWatch {
    state: Arc<Mutex<State>>,
    readiness: Arc<Readiness>,
}

/// A cgroup that is watched until this is dropped.
pub struct Watched {
    pub occupancy: Occupancy,
    id: HoldId,
    key: Option<Key>,
    state: Arc<Mutex<State>>,
}

impl Watched {
    /// Whether an event will tell when it is empty. If not, it has to be polled.
    pub fn has_events(&self) -> bool {
        self.key.is_some()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            lock(&self.state).remove(self.id, key);
        }
    }
}

impl TaskWatch {
    /// Uses the probe if there is one, else `cgroup.events`.
    pub fn new(probe: Option<CgroupProbe>) -> io::Result<Self> {
        let channel = match probe {
            Some(probe) => Channel::Probe(probe.into()),
            None => Channel::Files(inotify()?),
        };
        let fd = match &channel {
            Channel::Probe(probe) => probe.as_fd(),
            Channel::Files(files) => files.as_fd(),
        };
        let readiness = Readiness::new(fd, Interest::READABLE)?.into();
        let state = State { channel, holds: HashMap::new(), lost: 0 };
        Ok(Self { state: Mutex::new(state).into(), readiness })
    }

    pub fn uses_probe(&self) -> bool {
        matches!(lock(&self.state).channel, Channel::Probe(_))
    }

    /// How many events the kernel has dropped.
    pub fn lost(&self) -> u64 {
        lock(&self.state).lost
    }

    /// Has the hold `id` woken when a cgroup may have become empty.
    pub fn watch(&self, id: HoldId, occupancy: Occupancy) -> Watched {
        let state = &mut *lock(&self.state);
        let (cgroup, path) = (occupancy.id, &occupancy.path);
        let key = match &mut state.channel {
            Channel::Probe(probe) => {
                probe.watch(cgroup).map(|()| Key::Cgroup(cgroup)).map_err(io::Error::other)
            }
            Channel::Files(files) => {
                files.add_watch(path, AddWatchFlags::IN_MODIFY).map(Key::File).map_err(Into::into)
            }
        };
        match &key {
            Ok(key) => state.holds.entry(*key).or_default().push(id),
            Err(error) => tracing::warn!("{id} will be polled while it drains: {error}"),
        }
        Watched { occupancy, id, key: key.ok(), state: self.state.clone() }
    }

    /// The holds whose cgroups may have become empty. After a lost event, all of them.
    pub async fn next(&self) -> Vec<HoldId> {
        self.readiness.edge().await;
        self.take()
    }

    /// [`Self::next`] without waiting. A ring that has an unread event sends no more wake-ups.
    pub fn take(&self) -> Vec<HoldId> {
        lock(&self.state).read()
    }
}

impl State {
    fn remove(&mut self, id: HoldId, key: Key) {
        let holds = self.holds.entry(key).or_default();
        if let Some(index) = holds.iter().position(|other| *other == id) {
            holds.swap_remove(index);
        }
        if !holds.is_empty() {
            return;
        }
        self.holds.remove(&key);
        match (&mut self.channel, key) {
            (Channel::Probe(probe), Key::Cgroup(cgroup)) => probe.unwatch(cgroup),
            (Channel::Files(files), Key::File(watch)) => drop(files.rm_watch(watch)),
            _ => {}
        }
    }

    fn read(&mut self) -> Vec<HoldId> {
        let (mut keys, mut lost) = (Vec::new(), 0);
        match &mut self.channel {
            Channel::Probe(probe) => {
                for event in probe.read() {
                    match event {
                        Emptied(id) | Removed(id) => keys.push(Key::Cgroup(id)),
                        Populated(_) => {}
                        Lost(count) => lost += count,
                    }
                }
            }
            Channel::Files(files) => {
                for event in std::iter::from_fn(|| files.read_events().ok()).flatten() {
                    lost += u64::from(event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW));
                    keys.push(Key::File(event.wd));
                }
            }
        }
        self.lost += lost;
        if lost > 0 {
            return self.holds.values().flatten().copied().collect();
        }
        keys.iter().filter_map(|key| self.holds.get(key)).flatten().copied().collect()
    }
}
