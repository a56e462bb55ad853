//! The kinds of workload that an agent has. This is the one place that lists them.

use resource_manager::{CpuSet, Hold};
use tracing::warn;

use crate::batch::external::ExternalHolds;
use crate::batch::run::{Jobs, Survivors};
use crate::engine::Workload;
use crate::kubernetes::Pods;
use crate::state::journal::Journal;
use crate::state::{Owner, Record};
use crate::util::failure::Result;

pub struct Kinds {
    pub jobs: Jobs,
    pub external: ExternalHolds,
    pub pods: Option<Pods>,
}

impl Kinds {
    /// Gives each stored record to its kind. Returns the kinds, and the holds for the ledger to open with,
    /// those that only the kernel remembers among them.
    pub async fn recover(
        mut self,
        records: Vec<Record>,
        survivors: Survivors,
        pool: &CpuSet,
        journal: &mut Journal,
    ) -> Result<(Vec<Box<dyn Workload>>, Vec<Hold>)> {
        let stored: Vec<_> = records.iter().map(|record| record.hold.id).collect();
        let (mut holds, mut jobs) = (Vec::new(), Vec::new());
        for Record { mut hold, owner } in records {
            match (owner, &mut self.pods) {
                (Owner::Job(record), _) => jobs.push((hold, record)),
                (Owner::Acquired(custody), _) => {
                    self.external.recover(&mut hold, custody).await?;
                    holds.push(hold);
                }
                (Owner::Pod(record), Some(pods)) => {
                    pods.manager.recover(&hold, record);
                    holds.push(hold);
                }
                (Owner::Pod(_), None) => {
                    warn!("without --kubernetes, the pod {} is no longer held", hold.request.name)
                }
            }
        }
        holds.extend(self.jobs.recover(jobs, survivors, pool).await?);
        let mut workloads: Vec<Box<dyn Workload>> =
            vec![Box::new(self.jobs), Box::new(self.external)];
        if let Some(pods) = self.pods {
            workloads.push(Box::new(pods));
        }
        for id in stored {
            if !workloads.iter().any(|workload| workload.has(id)) {
                journal.remove(id);
            }
        }
        Ok((workloads, holds))
    }
}
