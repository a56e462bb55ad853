//! What goes into the ledger, and what comes out.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{
    Cause, Cordons, CpuAssignment, CpuSet, ExitStatus, Grant, Hold, HoldId, Memory, Node, Obstacle,
    Outcome, PastUse, Policy, Request, Scan, ScanRequest, Sharing, Suspension, Topology, Volume,
};

/// Something that happened. One that is repeated, or names a finished hold, changes nothing.
#[derive(Clone, Debug)]
pub enum Input {
    /// A workload asks for resources.
    Submit(HoldId, Request),
    /// The kubelet has given a pod these resources, besides those that it has. It is
    /// never rejected. It replaces whatever the hold was still waiting for.
    Assign(HoldId, Request),
    /// The same for resources that the pod is on, or is about to be, whoever else has them.
    Occupy(HoldId, Request),
    /// These are now a pod's containers that want CPUs chosen for them. The pod waits in the queue for
    /// those once it has the rest. CPUs that no container has any more stay until [`Input::ReleaseCpus`].
    RequestCpus(HoldId, Policy, Vec<CpuAssignment>),
    /// The kubelet now counts this much memory for a pod that has been granted. It waits for any increase.
    SetMemory(HoldId, Memory),
    /// This is now how a pod shares each volume, by its path.
    SetSharing(HoldId, BTreeMap<String, Sharing>),
    /// The pod watch has shown this pod, and so every deletion that came before it.
    Confirm(HoldId),
    /// These CPUs of a pod are no longer its own, and the kernel shows none of its
    /// tasks on them. The rest of it stays.
    ReleaseCpus(HoldId, CpuSet),
    /// A queued workload that has not been told to start cannot, for this reason. It gives back any grant,
    /// keeps its place, and is passed by others.
    Suspend(HoldId, Suspension),
    /// Such a workload goes back to its place in the queue, and these are now its volumes.
    Requeue(HoldId, Vec<Volume>),
    /// A reserved workload is about to run its first instruction.
    Started(HoldId),
    /// A workload no longer wants its resources, or its place in the queue.
    Drain {
        id: HoldId,
        cause: Cause,
        /// Replaces its own grace period. It can shorten a drain under way, never lengthen one.
        grace: Option<Duration>,
        /// Frees its name at once, and nothing else.
        force: bool,
    },
    /// [`Input::Drain`] of several that a user deletes, so that none is granted what another leaves.
    Delete {
        ids: Vec<HoldId>,
        grace: Option<Duration>,
        force: bool,
    },
    /// This is how a job's main process ended.
    Exited(HoldId, ExitStatus),
    /// An operator gives jobs that wait this priority.
    Prioritize(Vec<HoldId>, i32),
    /// An operator frees all of a draining workload's resources, without evidence.
    Abandon(HoldId),
    /// The kernel, asked after the drain began, shows no task of this workload.
    Vacated(HoldId),
    /// The same, but this much memory is still charged to it, as for files in memory. Report again when
    /// that has fallen.
    VacatedExcept(HoldId, Memory),
    /// The answer to [`Effect::Scan`].
    Scanned(Scan),
    /// Something that the last scan saw may have changed.
    Rescan,
    Topology(Topology),
    /// The memory that holds may have changed.
    Capacity(Memory),
    /// This much memory is now in files that finished workloads have left behind.
    Leftover(Memory),
    /// The operator has changed what the node offers. What is granted stays so.
    Configure(Box<Node>),
    /// These are now out of service.
    Cordon(Cordons),
    /// What jobs had that finished before this ledger was opened.
    PastUse(Vec<PastUse>),
    /// [`Ledger::next_deadline`](crate::Ledger::next_deadline) has come.
    Tick,
}

impl Input {
    /// [`Input::Drain`] with the workload's own grace period.
    pub fn drain(id: HoldId, cause: Cause) -> Self {
        Self::Drain { id, cause, grace: None, force: false }
    }
}

/// Something for the agent to do. Store the changed and finished holds first, then go in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Changed(HoldId, Change),
    Finished(Box<Hold>, Outcome),
    /// A waiter's obstacles changed.
    Explain(HoldId),
    /// A hold has occupied what these others still have.
    Overlap(HoldId, Vec<Obstacle>),
    /// Move a shared workload to these CPUs. Comes before the start that needs it; never empty.
    Repin(HoldId, CpuSet),
    /// Let the workload run, and answer with [`Input::Started`].
    Start(HoldId),
    /// Ask the workload to stop, and answer with [`Input::Vacated`] when it has.
    Terminate(HoldId),
    /// Kill every task of the workload.
    Kill(HoldId),
    /// Scan the node, and always answer with [`Input::Scanned`]. One is under way at a time.
    Scan(ScanRequest),
}

impl Effect {
    pub fn hold(&self) -> Option<HoldId> {
        match self {
            Self::Finished(hold, _) => Some(hold.id),
            Self::Changed(id, _) | Self::Overlap(id, _) | Self::Repin(id, _) => Some(*id),
            Self::Explain(id) | Self::Start(id) | Self::Terminate(id) | Self::Kill(id) => Some(*id),
            Self::Scan(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// It was admitted.
    Submitted,
    /// It was granted its resources.
    Reserved,
    /// It was granted these as well.
    Extended(Grant),
    /// The pod watch confirmed it, it asked for something else, or its place in the queue changed.
    Amended,
    Running,
    Draining(Cause),
    GraceShortened,
    /// It lost its name.
    Forgotten,
    /// Its grace period ended.
    Killed,
    /// Its tasks outlived the kill, or its devices outlived its tasks, for too long.
    Stuck,
    /// These resources left it, and it goes on.
    Freed(Grant),
    /// All its resources were taken from it. Move its tasks out of the way, if that can be done.
    Abandoned,
}
