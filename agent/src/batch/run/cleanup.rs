//! What is left to do for a finished job: tell its launcher, and remove its cgroup.
//! Both would take a CPU from a successor that is starting, and so wait for that.

use std::sync::Arc;

use resource_manager::Moment;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{info, warn};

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
    removals: Vec<Removal>,
}

type Removal = (Cgroup, Option<Arc<Process>>, Option<JoinHandle<Cgroup>>);

impl Cleanup {
    pub fn report(&mut self, reporter: Reporter, last: Progress) {
        match last {
            // The reply to its `Submit` has to say so.
            Progress::Rejected(_) => reporter.send(last),
            _ => self.reports.push((reporter, last)),
        }
    }

    pub fn remove(
        &mut self,
        cgroup: Cgroup,
        main: Option<Arc<Process>>,
        placing: Option<JoinHandle<Cgroup>>,
    ) {
        self.removals.push((cgroup, main, placing));
    }

    /// A job has been told to start. Of several in a row, only the first puts anything off.
    pub fn put_off(&mut self) {
        if self.after == Moment::default() {
            self.after = now() + HEAD_START;
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        (!self.reports.is_empty() || !self.removals.is_empty()).then_some(self.after)
    }

    pub fn end_step(&mut self) {
        if self.deadline().is_none_or(|at| at <= now()) {
            self.run();
        }
    }

    pub fn run(&mut self) {
        self.after = Moment::default();
        for (reporter, last) in self.reports.drain(..) {
            reporter.send(last);
        }
        for (cgroup, main, placing) in self.removals.drain(..) {
            tokio::spawn(remove(cgroup, main, placing));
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
    while let Ok(Some(tenant)) = {
        let cgroup = cgroup.clone();
        spawn_blocking(move || remove_unless_occupied(&cgroup)).await
    } {
        tenant.exited().await;
    }
}

/// Returns a process to wait for before the next try. A crash can leave a waiting one that no record names.
fn remove_unless_occupied(cgroup: &Cgroup) -> Option<Process> {
    let remove = || {
        partition::undo(cgroup)
            .and_then(|()| cgroup.remove())
            .map(|()| limits::remove_above(cgroup))
    };
    remove().err()?;
    let pids = cgroup.tenants().unwrap_or_default().into_iter();
    let tenant = pids.filter_map(|pid| Process::open(pid).ok()).find(|it| !it.has_exited());
    match &tenant {
        Some(it) => info!("{} stays until pid {} has exited", cgroup.unified().display(), it.pid()),
        // It may have left since the first try.
        None => remove().unwrap_or_else(|error| warn!("{error}")),
    }
    tenant
}
