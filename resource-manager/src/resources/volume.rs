//! Volumes, and when two are the same.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A directory tree within one filesystem.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The filesystem's major and minor number, as in mountinfo.
    pub filesystem: (u32, u32),
    /// The tree's path from that filesystem's own root.
    pub root: PathBuf,
}

impl Extent {
    /// Whether `other` is this tree or lies inside it.
    pub fn contains(&self, other: &Self) -> bool {
        self.filesystem == other.filesystem && other.root.starts_with(&self.root)
    }
}

/// One directory, wherever it is moved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DirectoryId(pub u64);

/// A directory and everything mounted beneath it.
///
/// It is known in three ways, and any of them makes a conflict. The extents hold across bind mounts,
/// the path across mounts made later, and the directories across renames.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// A full path, or what Kubernetes calls it, such as `pv/data/subdirectory`.
    pub path: String,
    /// The directory's own tree, then one for each mount beneath it.
    pub extents: Vec<Extent>,
    /// The mount namespace of `path`, if that is not the node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<u64>,
    /// In the node's namespace, `path` led elsewhere.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
    /// The directory, then each above it in its mount. Empty if the filesystem was not asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub directories: Vec<DirectoryId>,
}

impl Volume {
    /// One that is known by its path on the node, and by these extents.
    pub fn new(path: impl Into<String>, extents: Vec<Extent>) -> Self {
        Self { path: path.into(), extents, ..Self::default() }
    }

    /// Whether some file belongs to both volumes, or can come to.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.contains_part_of(other) || other.contains_part_of(self)
    }

    fn contains_part_of(&self, other: &Self) -> bool {
        let same_paths = self.namespace == other.namespace || !(self.private || other.private);
        self.extents.iter().any(|ours| other.extents.iter().any(|theirs| ours.contains(theirs)))
            || (same_paths && Path::new(&other.path).starts_with(&self.path))
            || self.directories.first().is_some_and(|own| other.directories.contains(own))
    }
}

/// With whom a pod shares a volume. Where two pods differ, the stricter counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    /// With other live pods, and not with a holdover.
    #[default]
    #[serde(rename = "while_wanted")]
    WhileLive,
    /// With anybody but its own predecessor.
    Shared,
    /// With nobody.
    Exclusive,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(path: &str, extents: &[(u32, &str)]) -> Volume {
        let extent =
            |&(minor, root): &(u32, &str)| Extent { filesystem: (8, minor), root: root.into() };
        Volume::new(path, extents.iter().map(extent).collect())
    }

    #[test]
    fn equal_and_nested_trees_conflict() {
        let data = volume("/a", &[(1, "/data"), (2, "/")]);
        for other in [(1, "/data"), (1, "/data/a/b"), (1, "/"), (2, "/mounted/inside")] {
            assert!(data.conflicts_with(&volume("/b", &[other])), "{other:?}");
        }
        for other in [(1, "/data2"), (3, "/data")] {
            assert!(!data.conflicts_with(&volume("/b", &[other])), "{other:?}");
        }
    }

    #[test]
    fn a_path_conflicts_in_its_own_namespace_whatever_is_mounted_there() {
        let (before, after) = (volume("/a", &[(1, "/a")]), volume("/a/b", &[(2, "/b")]));
        assert!(before.conflicts_with(&after) && after.conflicts_with(&before));
        let private = Volume { namespace: Some(7), private: true, ..after };
        assert!(!before.conflicts_with(&private));
        assert!(Volume { namespace: Some(7), ..before }.conflicts_with(&private));
    }
}
