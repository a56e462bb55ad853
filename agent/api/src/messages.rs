//! Methods of the generated messages, and conversions from the resource manager's types.

use nix::sys::signal::Signal;
use resource_manager::{Memory, Pages};

use crate::text::label;
use crate::{Named, v1};

impl v1::Cause {
    /// The cause as a clause, such as "it was deleted".
    pub fn phrase(self) -> &'static str {
        let known =
            resource_manager::Cause::ALL.into_iter().find(|cause| *cause as i32 == self as i32);
        known.map_or("it ended", resource_manager::Cause::phrase)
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

impl v1::Job {
    /// How its main process ended, such as "status 1" or "SIGKILL".
    pub fn exit(&self) -> Option<String> {
        let name = |number| {
            Signal::try_from(number).map_or(format!("signal {number}"), |known| known.to_string())
        };
        self.exit_code.map(|code| format!("status {code}")).or(self.signal.map(name))
    }

    /// What there is to add to its outcome, in a few words.
    pub fn detail(&self) -> String {
        let cause = !matches!(self.cause(), v1::Cause::Unspecified | v1::Cause::Exited);
        let cause = cause.then(|| self.cause().word().replace('_', " "));
        let memory = (self.oom_kills > 0).then(|| "out of memory".to_owned());
        let exit = self.exit().filter(|_| self.outcome() != v1::Outcome::Succeeded);
        crate::text::list([memory, cause, exit].into_iter().flatten())
    }
}

impl std::fmt::Display for v1::Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (job, detail) = (label(&self.name, &self.id), self.detail());
        match self.outcome() {
            v1::Outcome::Unspecified => write!(f, "{job} has not finished"),
            v1::Outcome::Succeeded => write!(f, "{job} succeeded"),
            v1::Outcome::Failed if detail.is_empty() => {
                write!(f, "{job} ended, and its status is unknown")
            }
            v1::Outcome::Failed => write!(f, "{job} failed: {detail}"),
            v1::Outcome::Cancelled => write!(f, "{job} did not start: {}", self.cause().phrase()),
            v1::Outcome::Lost => {
                write!(f, "{job} was lost while the agent was down, as in a reboot")
            }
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
