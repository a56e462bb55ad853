//! What the kernel still has of the last agent's jobs. Other threads read it while this one starts.

use std::collections::{BTreeMap, HashMap};

use resource_manager::{CpuSet, Hold, HoldId};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::linux;
use crate::linux::cgroups::{Cgroup, Occupancy};
use crate::linux::process::{Process, ProcessId};
use crate::state::{JobRecord, Owner, Record};

/// Why the last agent's workloads cannot be taken up.
#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error(transparent)]
    Kernel(#[from] linux::Error),
    #[error(transparent)]
    Thread(#[from] tokio::task::JoinError),
}

pub struct Survivors {
    processes: JoinHandle<Reopened>,
    cgroups: JoinHandle<linux::Result<BTreeMap<HoldId, Found>>>,
}

/// `None` for one that has exited. One that could not be opened is left out.
pub(super) type Reopened = HashMap<ProcessId, Option<Process>>;

/// A job's cgroup.
pub(super) struct Found {
    pub cgroup: Cgroup,
    pub has_note: bool,
    /// The note, if it can be read and is about this job.
    pub noted: Option<(Hold, JobRecord)>,
    pub occupancy: linux::Result<Occupancy>,
    pub cpus: linux::Result<CpuSet>,
}

impl Survivors {
    /// `root` must be locked, so that no other agent changes what is read.
    pub async fn start_reading(root: Cgroup, stored: &[Record]) -> Self {
        let processes = stored.iter().flat_map(|record| match &record.owner {
            Owner::Job(job) => [job.launcher, job.main],
            _ => [None; 2],
        });
        let processes = tokio::spawn(Process::reopen_all(processes.flatten().collect()));
        let cgroups = spawn_blocking(move || {
            Ok(root.jobs()?.into_iter().map(|(id, cgroup)| (id, Found::of(cgroup, id))).collect())
        });
        // So that the first one's thread starts.
        tokio::task::yield_now().await;
        Self { processes, cgroups }
    }

    pub(super) async fn finish(self) -> Result<(BTreeMap<HoldId, Found>, Reopened), RecoveryError> {
        let cgroups = self.cgroups.await?;
        Ok((cgroups?, self.processes.await.unwrap_or_default()))
    }
}

impl Found {
    fn of(cgroup: Cgroup, id: HoldId) -> Self {
        let note = cgroup.xattr();
        let noted = note.as_deref().and_then(Record::from_xattr).and_then(|it| match it {
            Record { hold, owner: Owner::Job(job) } if hold.id == id => Some((hold, job)),
            _ => None,
        });
        Self {
            has_note: note.is_some(),
            noted,
            occupancy: cgroup.occupancy(),
            cpus: cgroup.cpus(),
            cgroup,
        }
    }
}
