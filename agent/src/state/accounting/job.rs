//! What is kept of one job. This is a stored format, and its times are microseconds since 1970.

use std::collections::BTreeMap;

use resource_manager::{Cause, ClassName, ExitStatus, HoldId, Shares, UserId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEntry {
    pub id: HoldId,
    pub name: String,
    pub user: UserId,
    pub command: Vec<String>,
    pub detached: bool,
    pub cpus: u32,
    pub devices: BTreeMap<ClassName, u32>,
    pub shares: Shares,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed: Option<HoldId>,
    pub submitted_us: u64,
    pub started_us: Option<u64>,
    /// When it began to drain, and when its tasks were gone, if its devices or volumes outlasted those.
    pub ended_us: Option<u64>,
    pub vacated_us: Option<u64>,
    /// When it finished, or else when it was last seen.
    pub until_us: u64,
    pub state: JobState,
    pub exit: Option<ExitStatus>,
    pub oom_kills: u64,
    pub peak_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Unfinished,
    Finished(Cause),
    /// It had gone when the agent started, as after a reboot.
    Lost,
}

impl JobEntry {
    pub fn has_succeeded(&self) -> bool {
        matches!((self.state, self.exit), (JobState::Finished(cause), Some(exit)) if exit.is_success(cause))
    }
}
