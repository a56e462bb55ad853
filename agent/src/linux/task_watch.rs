//! Wakes the engine when a cgroup may have lost its last task, or a process has changed its cgroup.
//!
//! The probe is quick, but a kernel can skip its tracepoint and count no miss. So each cgroup's `cgroup.events` is
//! watched too, whose notifications the kernel delays by up to 20 ms.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use futures_util::future::OptionFuture;
use holdover_ebpf::CgroupEvent::{Emptied, Lost, Moved, Populated, Removed};
use holdover_ebpf::{CgroupId, CgroupProbe};
use nix::sys::inotify::{AddWatchFlags, Inotify, WatchDescriptor};
use resource_manager::HoldId;
use tokio::io::Interest;

use super::cgroups::Occupancy;
use super::readiness::{Readiness, inotify};
use crate::util::lock;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Cgroup(CgroupId),
    File(WatchDescriptor),
}

struct State {
    probe: Option<CgroupProbe>,
    files: Inotify,
    /// A unit that is restarted can have one cgroup for an old hold and a new one.
    holds: HashMap<Key, Vec<HoldId>>,
    lost: u64,
}

/// Each kind of workload has a clone, to add its own cgroups. Only one may wait for events.
#[derive(Clone)]
pub struct TaskWatch {
    state: Arc<Mutex<State>>,
    /// Of the files, and of the probe.
    readiness: Arc<(Readiness, Option<Readiness>)>,
}

#[derive(Default)]
pub struct Woken {
    /// The holds whose cgroups may have become empty, by the probe's word.
    pub by_probe: Vec<HoldId>,
    /// The same, by `cgroup.events`. After a lost event, all of them.
    pub by_file: Vec<HoldId>,
    pub moved: BTreeSet<u32>,
}

/// A cgroup that is watched until this is dropped.
pub struct Watched {
    pub occupancy: Occupancy,
    id: HoldId,
    keys: OnceCell<Vec<Key>>,
    state: Arc<Mutex<State>>,
}

impl Watched {
    /// Has its hold woken from now on, if it is not yet.
    pub fn listen(&self) {
        self.keys.get_or_init(|| lock(&self.state).add(self.id, &self.occupancy));
    }

    /// Whether an event will tell when it is empty. If not, it has to be polled.
    pub fn has_events(&self) -> bool {
        self.keys.get().into_iter().flatten().any(|key| match key {
            Key::File(_) => true,
            Key::Cgroup(_) => {
                lock(&self.state).probe.as_ref().is_some_and(CgroupProbe::is_attached)
            }
        })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        self.keys.get().into_iter().flatten().for_each(|key| state.remove(self.id, *key));
    }
}

impl TaskWatch {
    pub fn new(probe: Option<CgroupProbe>) -> io::Result<Self> {
        let (files, register) = (inotify()?, |fd| Readiness::new(fd, Interest::READABLE));
        let of_probe = probe.as_ref().map(|probe| register(probe.as_fd())).transpose()?;
        let readiness = (register(files.as_fd())?, of_probe).into();
        let state = State { probe, files, holds: HashMap::new(), lost: 0 };
        Ok(Self { state: Mutex::new(state).into(), readiness })
    }

    pub fn uses_probe(&self) -> bool {
        lock(&self.state).probe.is_some()
    }

    /// Waits until the probe is attached, and drops it if that fails. Until then the files alone tell of exits.
    pub fn confirm_probe(&self) -> Result<(), Arc<holdover_ebpf::Error>> {
        let probe = &mut lock(&self.state).probe;
        let attached = probe.as_ref().map_or(Ok(()), CgroupProbe::wait_attached);
        attached.inspect_err(|_| *probe = None)
    }

    /// How many events the kernel has dropped.
    pub fn lost(&self) -> u64 {
        lock(&self.state).lost
    }

    /// Has the hold `id` woken when a cgroup may have become empty.
    pub fn watch(&self, id: HoldId, occupancy: Occupancy) -> Watched {
        let watched = self.watch_later(id, occupancy);
        watched.listen();
        watched
    }

    /// The same, but only from the first [`Watched::listen`] on.
    pub fn watch_later(&self, id: HoldId, occupancy: Occupancy) -> Watched {
        Watched { occupancy, id, keys: OnceCell::new(), state: self.state.clone() }
    }

    pub async fn next(&self) -> Woken {
        let (files, probe) = &*self.readiness;
        tokio::select! {
            Some(()) = OptionFuture::from(probe.as_ref().map(Readiness::edge)) => {}
            () = files.edge() => {}
        }
        self.take()
    }

    /// [`Self::next`] without waiting. A ring that has an unread event sends no more wake-ups.
    pub fn take(&self) -> Woken {
        lock(&self.state).read()
    }
}

impl State {
    fn add(&mut self, id: HoldId, occupancy: &Occupancy) -> Vec<Key> {
        let by_probe = self.probe.as_mut().and_then(|probe| probe.watch(occupancy.id).ok());
        let by_file = self.files.add_watch(&occupancy.path, AddWatchFlags::IN_MODIFY);
        if let (None, Err(error)) = (by_probe, by_file) {
            tracing::warn!("{id} will be polled while it drains: {error}");
        }
        let keys = [by_probe.map(|()| Key::Cgroup(occupancy.id)), by_file.ok().map(Key::File)];
        let keys: Vec<_> = keys.into_iter().flatten().collect();
        keys.iter().for_each(|key| self.holds.entry(*key).or_default().push(id));
        keys
    }

    fn remove(&mut self, id: HoldId, key: Key) {
        let holds = self.holds.entry(key).or_default();
        if let Some(index) = holds.iter().position(|other| *other == id) {
            holds.swap_remove(index);
        }
        if !holds.is_empty() {
            return;
        }
        self.holds.remove(&key);
        match key {
            Key::Cgroup(cgroup) => self.probe.iter_mut().for_each(|probe| probe.unwatch(cgroup)),
            Key::File(watch) => drop(self.files.rm_watch(watch)),
        }
    }

    fn read(&mut self) -> Woken {
        let (mut woken, mut lost) = (Woken::default(), 0);
        let holds = |key| self.holds.get(&key).into_iter().flatten();
        // The files first: the probe has spoken by the time that they do.
        for event in std::iter::from_fn(|| self.files.read_events().ok()).flatten() {
            lost += u64::from(event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW));
            woken.by_file.extend(holds(Key::File(event.wd)));
        }
        for event in self.probe.iter_mut().flat_map(CgroupProbe::read) {
            match event {
                Emptied(id) | Removed(id) => woken.by_probe.extend(holds(Key::Cgroup(id))),
                Moved(pid) => drop(woken.moved.insert(pid)),
                Populated(_) => {}
                Lost(count) => lost += count,
            }
        }
        self.lost += lost;
        if lost > 0 {
            woken.by_file =
                Vec::from_iter(BTreeSet::from_iter(self.holds.values().flatten().copied()));
        }
        woken
    }
}
