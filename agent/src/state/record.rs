//! What is stored of each hold, in the journal and in an xattr of a cgroup. These types are format 1.

use std::path::PathBuf;

use resource_manager::pods::PodRecord;
use resource_manager::{Hold, Moment};
use serde::{Deserialize, Serialize};

use super::files::line;
use crate::linux::process::ProcessId;

pub(super) const FORMAT: u32 = 1;

/// A hold, and what its kind of workload needs to find it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub hold: Hold,
    pub owner: Owner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Job(JobRecord),
    Pod(PodRecord),
    Acquired(Custody),
}

/// A record by itself, as the xattr of its cgroup.
#[derive(Serialize, Deserialize)]
struct Xattr {
    format: u32,
    record: Record,
}

impl Record {
    pub fn into_xattr(self) -> Vec<u8> {
        line(&Xattr { format: FORMAT, record: self })
    }

    /// One of a newer format is taken too if it can be read: the choice is to hold only its CPUs.
    pub fn from_xattr(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().map(|xattr: Xattr| xattr.record)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// Absent for a job that only the kernel remembers. It ends when its cgroup is empty.
    pub launcher: Option<ProcessId>,
    pub main: Option<ProcessId>,
    /// It was let run. Until then its main process is only holdover, waiting.
    pub started: bool,
    /// It has had its SIGTERM. Many programs take a second one as an order to stop uncleanly.
    pub terminated: bool,
    /// Its main process left others behind, which had to be signalled.
    pub untidy: bool,
    /// What it runs, for people to read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// Its launcher has a cgroup of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
    /// When its tasks were found gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vacated: Option<Moment>,
}

/// Who answers for a hold. This is what is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Custody {
    /// These processes wait for it, or have yet to accept it. It ends with the last, or it would be nobody's for ever.
    Awaited(Vec<ProcessId>),
    /// Its manager has it, and must release it.
    Handed,
    Bound(Bound),
}

/// One incarnation of a cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    /// From the top of cgroup v2, with no slash before it.
    pub path: PathBuf,
    pub inode: u64,
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "/{}", self.path.display())
    }
}
