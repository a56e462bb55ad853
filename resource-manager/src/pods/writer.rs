//! Pods that write to a claim which several nodes can mount, and when one waits for another.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// What a pod's Lease says. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub mounts: Vec<WriterMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriterMount {
    pub container: String,
    /// The persistent volume's name.
    pub volume: String,
    /// Empty for the whole volume.
    pub sub_path: String,
    /// Not even a live pod may share it.
    pub exclusive: bool,
}

/// A writer whose Lease is another node's.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherWriter {
    pub writer: Writer,
    pub node: String,
    /// The API server no longer has the pod, or says that it has finished.
    pub is_forgotten: bool,
    pub state: WriterState,
}

/// Whether a Lease still counts. Time never ends one.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum WriterState {
    #[default]
    Held,
    /// It counts, and its node is not ready, so that node may never remove it.
    Unreachable,
    Rebooted,
    OutOfService,
    NodeDeleted,
    /// With who did it, and why.
    Abandoned(String),
}

impl Writer {
    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn has(&self, volume: &str) -> bool {
        self.mounts.iter().any(|mount| mount.volume == volume)
    }
}

impl WriterMount {
    /// As `status` has it, such as `pv/data/db`.
    pub fn path(&self) -> String {
        format!("pv/{}/{}", self.volume, self.sub_path).trim_end_matches('/').to_owned()
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (Path::new(&self.sub_path), Path::new(&other.sub_path));
        self.volume == other.volume && (ours.starts_with(theirs) || theirs.starts_with(ours))
    }
}

impl OtherWriter {
    /// The mount of `newcomer`'s that this pod is in the way of, if its Lease counts.
    pub fn conflict<'a>(&self, newcomer: &'a Writer) -> Option<&'a WriterMount> {
        newcomer.mounts.iter().find(|ours| {
            let mut overlapping = self.writer.mounts.iter().filter(|theirs| theirs.overlaps(ours));
            overlapping.any(|theirs| self.is_forgotten || ours.exclusive || theirs.exclusive)
        })
    }

    pub fn counts(&self) -> bool {
        matches!(self.state, WriterState::Held | WriterState::Unreachable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writer(volume: &str, sub_path: &str, exclusive: bool) -> Writer {
        let (volume, sub_path, container) = (volume.into(), sub_path.into(), String::new());
        let mounts = vec![WriterMount { container, volume, sub_path, exclusive }];
        Writer { mounts, ..Writer::default() }
    }

    #[test]
    fn only_the_same_files_conflict_and_a_live_pod_only_if_either_is_exclusive() {
        for (ours, theirs, is_forgotten, conflicts) in [
            (("a", "", false), ("a", "db", false), true, true),
            (("a", "db/wal", false), ("a", "db", false), true, true),
            (("a", "db-1", true), ("a", "db", true), true, false),
            (("a", "", true), ("b", "", true), true, false),
            (("a", "", false), ("a", "", false), false, false),
            (("a", "", true), ("a", "", false), false, true),
            (("a", "", false), ("a", "", true), false, true),
        ] {
            let [newcomer, writer] = [ours, theirs].map(|(pv, path, one)| writer(pv, path, one));
            let (node, state) = Default::default();
            let other = OtherWriter { writer, node, is_forgotten, state };
            assert_eq!(other.conflict(&newcomer).is_some(), conflicts, "{ours:?} {theirs:?}");
        }
    }
}
