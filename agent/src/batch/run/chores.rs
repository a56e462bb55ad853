//! What is left to do for a finished job, and can wait until its successor has started.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Jobs, Progress, drain};
use crate::linux::cgroups::Cgroup;
use crate::linux::process::Process;

type Removal = (Cgroup, Option<Arc<Process>>, Option<JoinHandle<Cgroup>>);

#[derive(Default)]
pub(super) struct Chores {
    /// A job was let run in this step.
    pub started: bool,
    /// This step's.
    pub new: List,
    put_off: List,
}

#[derive(Default)]
pub(super) struct List {
    pub farewells: Vec<(watch::Sender<Progress>, Progress)>,
    pub removals: Vec<Removal>,
}

impl List {
    fn run(&mut self) {
        for (listeners, last) in self.farewells.drain(..) {
            listeners.send_replace(last);
        }
        for (cgroup, main, placing) in self.removals.drain(..) {
            tokio::spawn(drain::remove(cgroup, main, placing));
        }
    }
}

impl Jobs {
    /// Tells launchers that their jobs have finished and removes the cgroups, unless that would compete with a start.
    pub fn end_step(&mut self) {
        let Chores { started, new, put_off } = &mut self.chores;
        if std::mem::take(started) {
            let finished = new.farewells.extract_if(.., |it| matches!(it.1, Progress::Finished(_)));
            put_off.farewells.extend(finished);
            put_off.removals.append(&mut new.removals);
        }
        new.run();
    }

    pub fn has_chores(&self) -> bool {
        !(self.chores.put_off.farewells.is_empty() && self.chores.put_off.removals.is_empty())
    }

    pub fn do_chores(&mut self) {
        self.chores.put_off.run();
    }
}
