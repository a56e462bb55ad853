//! The stream of cgroup events.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use aya::maps::{HashMap, MapData, PerCpuArray, RingBuf};
use aya::programs::BtfTracePoint;

use crate::abi::{self, Record};
use crate::{CgroupId, Error, Probes, during};

/// Something that happened to a watched cgroup. It is a wake-up, not a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupEvent {
    Populated(CgroupId),
    /// Its subtree lost its last task.
    Emptied(CgroupId),
    Removed(CgroupId),
    /// Some process, with this pid, was moved from one cgroup to another.
    Moved(u32),
    /// The ring was full this many times since the last read. Any watched cgroup may have changed.
    Lost(u64),
}

/// Reports on the cgroups it is told to watch. Its descriptor is readable when there are events.
pub struct CgroupProbe {
    watched: HashMap<MapData, u64, u8>,
    ring: RingBuf<MapData>,
    lost: PerCpuArray<MapData, u64>,
    lost_seen: u64,
    attached: Arc<OnceLock<Attached>>,
}

type Attached = Result<[BtfTracePoint; 3], Arc<Error>>;

impl CgroupProbe {
    /// Starts to attach the probes, which stay until this is dropped. If another agent's have just gone, the kernel
    /// first waits for an RCU grace period.
    pub fn attach(probes: &mut Probes) -> Result<Self, Error> {
        let mut programs = [
            probes.load_tracepoint("cgroup_populated", "cgroup_notify_populated")?,
            probes.load_tracepoint("cgroup_removed", "cgroup_rmdir")?,
            probes.load_tracepoint("process_moved", "cgroup_attach_task")?,
        ];
        let (step, attached) = ("attaching to a tracepoint", Arc::<OnceLock<Attached>>::default());
        let outcome = attached.clone();
        let attach = move || {
            let all = programs.iter_mut().try_for_each(|program| program.attach().map(drop));
            let _ = outcome.set(all.map(|()| programs).map_err(during(step)).map_err(Arc::new));
        };
        std::thread::Builder::new().spawn(attach).map_err(during(step))?;
        Ok(Self {
            watched: probes.take_map("WATCHED")?,
            ring: probes.take_map("EVENTS")?,
            lost: probes.take_map("LOST")?,
            lost_seen: 0,
            attached,
        })
    }

    pub fn is_attached(&self) -> bool {
        self.attached.get().is_some_and(Result::is_ok)
    }

    /// Returns once it reports, or has failed to.
    pub fn wait_attached(&self) -> Result<(), Arc<Error>> {
        self.attached.wait().as_ref().map(drop).map_err(Arc::clone)
    }

    /// Starts reporting on a cgroup. Fails when [`Settings::cgroups`](crate::Settings) are watched.
    pub fn watch(&mut self, cgroup: CgroupId) -> Result<(), Error> {
        self.watched.insert(cgroup.0, 0, 0).map_err(during("watching a cgroup"))
    }

    pub fn unwatch(&mut self, cgroup: CgroupId) {
        // It fails only for one that was not watched.
        let _ = self.watched.remove(&cgroup.0);
    }

    pub fn read(&mut self) -> Vec<CgroupEvent> {
        let mut events = Vec::new();
        while let Some(item) = self.ring.next() {
            events.push(decode(&item).unwrap_or(CgroupEvent::Lost(1)));
        }
        match self.lost.get(&0, 0).map(|per_cpu| per_cpu.iter().sum::<u64>()) {
            Ok(lost) if lost == self.lost_seen => {}
            Ok(lost) => {
                events.push(CgroupEvent::Lost(lost.wrapping_sub(self.lost_seen)));
                self.lost_seen = lost;
            }
            Err(_) => events.push(CgroupEvent::Lost(1)),
        }
        events
    }
}

impl AsFd for CgroupProbe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn decode(bytes: &[u8]) -> Option<CgroupEvent> {
    let bytes: &[u8; size_of::<Record>()] = bytes.try_into().ok()?;
    // SAFETY: the array is as long as a `Record`, whose integers are valid for any bytes.
    let record = unsafe { bytes.as_ptr().cast::<Record>().read_unaligned() };
    let cgroup = CgroupId(record.subject);
    match record.kind {
        abi::POPULATED => Some(CgroupEvent::Populated(cgroup)),
        abi::EMPTIED => Some(CgroupEvent::Emptied(cgroup)),
        abi::REMOVED => Some(CgroupEvent::Removed(cgroup)),
        abi::MOVED => Some(CgroupEvent::Moved(record.subject as u32)),
        _ => None,
    }
}
