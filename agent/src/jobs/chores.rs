//! What is left to do for a finished job, and can wait until its successor has started.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Jobs, Progress, drain};
use crate::kernel::cgroups::Cgroup;
use crate::kernel::process::Process;

type Removal = (Cgroup, Option<Arc<Process>>, Option<JoinHandle<()>>);

#[derive(Default)]
pub(super) struct Chores {
    /// A job was let run in this step.
    pub started: bool,
    pub farewells: Vec<(watch::Sender<Progress>, Progress)>,
    pub removals: Vec<Removal>,
}

impl Jobs {
    /// Tells launchers at once that their jobs have finished, unless their exit would compete with a start.
    pub fn end_step(&mut self) {
        let (started, farewells) =
            (std::mem::take(&mut self.chores.started), &mut self.chores.farewells);
        let can_wait = |last: &Progress| started && matches!(last, Progress::Finished(_));
        for (listeners, last) in farewells.extract_if(.., |(_, last)| !can_wait(last)) {
            listeners.send_replace(last);
        }
    }

    pub fn has_chores(&self) -> bool {
        !(self.chores.farewells.is_empty() && self.chores.removals.is_empty())
    }

    pub fn do_chores(&mut self) {
        self.end_step();
        for (cgroup, main, placing) in self.chores.removals.drain(..) {
            tokio::spawn(drain::remove(cgroup, main, placing));
        }
    }
}
