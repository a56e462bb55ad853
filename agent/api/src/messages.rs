//! Methods of the generated messages, and conversions from the resource manager's types.

use resource_manager::{Memory, Pages};

use crate::v1;

impl From<resource_manager::Cause> for v1::Cause {
    fn from(cause: resource_manager::Cause) -> Self {
        use resource_manager::Cause;
        match cause {
            Cause::Exited => Self::Exited,
            Cause::Deleted => Self::Deleted,
            Cause::Orphaned => Self::Orphaned,
            Cause::Overran => Self::Overran,
            Cause::GaveUp => Self::GaveUp,
            Cause::Failed => Self::Failed,
            Cause::Stopped => Self::Stopped,
            Cause::Released => Self::Released,
        }
    }
}

impl v1::Cause {
    /// The cause as a clause, such as "it was deleted".
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Unspecified => "it ended",
            Self::Exited => "its main process exited",
            Self::Deleted => "it was deleted",
            Self::Orphaned => "its launcher is gone",
            Self::Overran => "it ran past its --max-runtime",
            Self::GaveUp => "it gave up waiting",
            Self::Failed => "the agent could not start it",
            Self::Stopped => "its sandbox stopped",
            Self::Released => "its manager gave it up",
        }
    }
}

impl v1::Obstacle {
    /// An obstacle with no holder and no remedy.
    pub fn plain(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }

    /// An obstacle that is another hold.
    pub fn held_by(holder: resource_manager::HoldId, reason: String) -> Self {
        Self { holder: Some(holder.to_string()), ..Self::plain(reason) }
    }
}

impl v1::Hold {
    /// Why the hold is draining, as a clause.
    pub fn because(&self) -> &'static str {
        match self.cause() {
            v1::Cause::Orphaned if self.acquired => {
                "its cgroup, or whoever was acquiring it, is gone"
            }
            _ if self.forgotten && !self.acquired && self.stage() != v1::Stage::Abandoned => {
                "it was force-deleted"
            }
            cause => cause.phrase(),
        }
    }
}

impl From<&Memory> for v1::Memory {
    fn from(memory: &Memory) -> Self {
        let mut message = Self::default();
        for (pages, bytes) in memory.iter() {
            match pages {
                Pages::Normal => message.bytes = bytes,
                Pages::Huge(size) => _ = message.hugepages.insert(size, bytes),
            }
        }
        message
    }
}

impl From<&v1::Memory> for Memory {
    fn from(memory: &v1::Memory) -> Self {
        let huge = memory.hugepages.iter().map(|(size, bytes)| (Pages::Huge(*size), *bytes));
        huge.chain([(Pages::Normal, memory.bytes)]).collect()
    }
}

impl std::fmt::Display for v1::Opener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device, pid, comm, owner, blocks } = self;
        let whose = if owner.is_empty() { String::new() } else { format!(" of {owner}") };
        let effect = if *blocks { "which would block it" } else { "which does not block it" };
        write!(f, "{device} is open in pid {pid} ({comm}){whose}, {effect}")
    }
}

impl v1::Start {
    /// The environment variables that tell a workload what it was granted.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let is_gpu = |id: &&String| id.starts_with("GPU-") || id.starts_with("MIG-");
        let gpus: Vec<_> = self.device_ids.iter().filter(is_gpu).cloned().collect();
        let mut variables = vec![
            ("HOLDOVER_ID", self.id.clone()),
            ("HOLDOVER_CPUS", self.cpus.clone()),
            ("HOLDOVER_DEVICES", self.devices.join(",")),
        ];
        if !gpus.is_empty() {
            variables.push(("CUDA_VISIBLE_DEVICES", gpus.join(",")));
        }
        variables
    }
}
