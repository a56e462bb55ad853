//! What is left to do for a finished job: tell its launcher, and remove its cgroup.
//! Both would take a CPU from a successor that is starting, and so wait for that.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use resource_manager::Moment;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{info, warn};

use super::Job;
use crate::enforce::limits;
use crate::engine::{HEAD_START, Progress, Reporter};
use crate::linux::cgroups::Cgroup;
use crate::linux::process::Process;
use crate::linux::{now, partition};

#[derive(Default)]
pub(super) struct Cleanup {
    /// When the job that was started last has had its head start.
    after: Moment,
    reports: Vec<(Reporter, Progress)>,
    removals: Vec<BoxFuture<'static, ()>>,
}

impl Cleanup {
    pub fn report(&mut self, reporter: Reporter, last: Progress) {
        match last {
            // The reply to its `Submit` has to say so.
            Progress::Rejected(_) => reporter.send(last),
            _ => self.reports.push((reporter, last)),
        }
    }

    pub fn remove_cgroup(&mut self, job: &mut Job) {
        let (watched, removal) =
            (job.watched.take(), remove(job.cgroup.clone(), job.main.take(), job.placing.take()));
        self.removals.push(Box::pin(async {
            drop(watched);
            removal.await
        }));
    }

    /// A job has been granted, or told to start. Of several in a row, only the first defers anything.
    pub fn defer(&mut self) {
        if self.after == Moment::default() {
            self.after = now() + HEAD_START;
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        (!self.reports.is_empty() || !self.removals.is_empty()).then_some(self.after)
    }

    /// Returns whether it has dealt with a finished job.
    pub fn end_step(&mut self) -> bool {
        let is_due = self.deadline().map(|at| at <= now());
        if is_due != Some(false) {
            self.run();
        }
        is_due == Some(true)
    }

    pub fn run(&mut self) {
        self.after = Moment::default();
        for (reporter, last) in self.reports.drain(..) {
            reporter.send(last);
        }
        for removal in self.removals.drain(..) {
            tokio::spawn(removal);
        }
    }
}

/// Removes a finished job's cgroup. A main process that never started is still in it, for a moment.
pub(super) async fn remove(
    mut cgroup: Cgroup,
    main: Option<Arc<Process>>,
    placing: Option<JoinHandle<Cgroup>>,
) {
    if let Some(placing) = placing {
        cgroup = placing.await.unwrap_or(cgroup);
    }
    if let Some(main) = main {
        main.exited().await;
    }
    let try_remove = |cgroup| spawn_blocking(move || remove_unless_occupied(&cgroup));
    while let Ok(Some(process)) = try_remove(cgroup.clone()).await {
        process.exited().await;
    }
}

/// Returns a process to wait for before the next try. A crash can leave a waiting one that no record names.
fn remove_unless_occupied(cgroup: &Cgroup) -> Option<Process> {
    let remove = || {
        partition::undo(cgroup)?;
        cgroup.remove().map(|()| limits::remove_above(cgroup))
    };
    remove().err()?;
    let pids = cgroup.tenants().unwrap_or_default().into_iter();
    let mut processes = pids.filter_map(|pid| Process::open(pid).ok());
    let Some(process) = processes.find(|process| !process.has_exited()) else {
        // The last process may have left since the first try.
        remove().unwrap_or_else(|error| warn!("{error}"));
        return None;
    };
    info!("{} stays until pid {} has exited", cgroup.unified().display(), process.pid());
    Some(process)
}
