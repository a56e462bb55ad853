//! What the engine needs of each kind of workload: jobs, external holds and pods.

use std::any::Any;
use std::collections::BTreeSet;

use resource_manager::pods::Sandbox;
use resource_manager::{Effect, Grant, Hold, HoldId, Input, Ledger, Moment, Obstacle};

use super::progress::Updates;
use crate::devices::ScanContext;
use crate::linux::cgroups::Cgroup;
use crate::linux::paths::PathError;
use crate::state::Owner;

/// One kind of workload. It reads the ledger, and changes it only through [`Self::take_input`]. No method may block.
pub trait Workload: Any {
    /// Whether a hold is of this kind.
    fn has(&self, id: HoldId) -> bool;
    /// What the journal is to keep with a hold, if it is of this kind.
    fn save(&self, hold: &Hold) -> Option<Owner>;
    /// What `status` shows of a hold, if it is of this kind.
    fn describe(&self, ledger: &Ledger, id: HoldId) -> Option<Details>;
    /// The cgroup that all of a hold's tasks start in or below, if it is of this kind.
    fn cgroup(&self, id: HoldId) -> Option<Cgroup>;
    /// Adds what a scan needs to tell whose an open file is.
    fn add_to_scan(&self, ledger: &Ledger, context: &mut ScanContext);

    fn take_input(&mut self) -> Option<Input>;
    /// The holds that must be saved again, though the ledger has not changed them.
    fn take_changed(&mut self) -> BTreeSet<HoldId>;
    /// Carries out an effect that is about one of its holds.
    fn on_effect(&mut self, ledger: &Ledger, effect: Effect);
    /// A cgroup of one of its holds may have become empty.
    fn check_cgroups(&mut self, ledger: &Ledger, id: HoldId);
    fn next_deadline(&self) -> Option<Moment>;
    fn tick(&mut self, ledger: &Ledger);

    /// Catches up on what became of its holds while the agent was down.
    fn resume(&mut self, _: &Ledger) {}
    /// Ends a step, when no input is left. It may leave more.
    fn reconcile(&mut self, _: &Ledger) {}
    /// A hold of any kind now waits for these.
    fn on_wait(&mut self, _: &[Obstacle]) {}
    /// Some process of the node has been moved to another cgroup.
    fn on_moved(&mut self, _pid: u32) {}
    fn on_hotplug(&mut self, _: &Ledger, _: Hotplugged) {}
    fn shutdown(&mut self, _: &Ledger) {}
    /// Each way in which the guarantee is weaker now.
    fn caveats(&self, _: &Ledger) -> Vec<String> {
        Vec::new()
    }
    /// A workload of this kind that the kernel still shows on what a hold was granted, after one more try to move it.
    fn in_the_way(&mut self, _: &Ledger, _: HoldId, _: &Grant) -> Option<Obstacle> {
        None
    }

    /// The pids that wait for a hold in the queue.
    fn waiters(&self, _: HoldId) -> Vec<u32> {
        Vec::new()
    }
    /// Takes the outcome of the last checks on a hold that the queue has granted.
    fn after_preflight(&mut self, _: &Ledger, _: &Hold, _: Clearance) {}
}

#[derive(Clone, Copy)]
pub enum Hotplugged {
    /// The ledger is about to be given the new topology.
    CpusChanging,
    /// The ledger has the new topology.
    CpusChanged,
    Devices,
}

pub enum Clearance {
    Passed,
    /// Not yet. It is checked again.
    Blocked(Obstacle),
    /// One of its volumes is gone, so it never may.
    Failed(PathError),
}

/// What only its kind knows of a hold.
#[derive(Default)]
pub struct Details {
    pub cgroups: Vec<Cgroup>,
    /// What its waiters are told.
    pub progress: Option<Updates>,
    /// A job's main process and command.
    pub pid: Option<u32>,
    pub command: Vec<String>,
    /// A job's processes that have left its cgroup.
    pub strays: Vec<u32>,
    /// Slurm or systemd runs it.
    pub is_external: bool,
    pub sandbox: Option<Sandbox>,
    /// Why the gate last refused a pod that still waits.
    pub refusal: Option<String>,
}
