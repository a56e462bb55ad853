//! Which devices need a reset, and which of those are clean: a file for each, good for one boot.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use resource_manager::{ClassName, Device, DeviceKind, DeviceNode};
use serde::{Deserialize, Serialize};

pub const DIR: &str = "marks-v1";

/// A mark outlasts the member's place in its class: a link can vanish while the data stays.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub class: ClassName,
    pub member: Device,
    /// Tells the member from other hardware that comes to have its numbers.
    pub medium: String,
    pub clean: bool,
}

pub struct Marks {
    dir: PathBuf,
    by_key: BTreeMap<String, Mark>,
    /// Devices can be used while the agent is down, so none is stored as clean.
    stores_dirty: bool,
}

impl Marks {
    /// A mark that cannot be read is no mark, which leaves a member dirty.
    pub fn open(state_dir: &Path, boot: &str) -> Self {
        let all = state_dir.join(DIR);
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        for earlier in entries(&all).filter(|entry| entry.file_name() != boot) {
            let _ = fs::remove_dir_all(earlier.path());
        }
        let dir = all.join(boot);
        let files = entries(&dir).filter_map(|entry| fs::read(entry.path()).ok());
        let marks = files.filter_map(|bytes| serde_json::from_slice::<Mark>(&bytes).ok());
        let by_key = marks.map(|mark| (key(&mark.member), mark)).collect();
        Self { dir, by_key, stores_dirty: false }
    }

    pub fn store_as_dirty(&mut self) {
        if !std::mem::replace(&mut self.stores_dirty, true) {
            std::mem::take(&mut self.by_key).into_values().for_each(|mark| self.put(mark));
        }
    }

    pub fn all(&self) -> Vec<Mark> {
        self.by_key.values().cloned().collect()
    }

    /// The marks of every member that can be reached through `device`.
    pub fn of(&self, device: &Device) -> Vec<Mark> {
        self.by_key.values().filter(|mark| mark.member.conflicts_with(device)).cloned().collect()
    }

    pub fn get(&self, member: &Device) -> Option<&Mark> {
        self.by_key.get(&key(member))
    }

    pub fn put(&mut self, mark: Mark) {
        if self.get(&mark.member) != Some(&mark) {
            // Removing works on a full disk too, so an old "clean" never stays.
            self.remove(&mark.member);
            let stored = Mark { clean: mark.clean && !self.stores_dirty, ..mark.clone() };
            let (key, bytes) = (key(&mark.member), serde_json::to_vec(&stored).unwrap_or_default());
            let _ =
                fs::create_dir_all(&self.dir).and_then(|()| fs::write(self.dir.join(&key), bytes));
            self.by_key.insert(key, mark);
        }
    }

    pub fn remove(&mut self, member: &Device) {
        self.by_key.remove(&key(member));
        let _ = fs::remove_file(self.dir.join(key(member)));
    }
}

/// A member's first node, as a file name.
pub fn key(member: &Device) -> String {
    let name = |DeviceNode { kind, major, minor }: &DeviceNode| {
        format!("{}{major}:{minor}", if *kind == DeviceKind::Block { 'b' } else { 'c' })
    };
    member.nodes.first().map(name).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_in_its_own_boot_only() {
        let state = tempfile::tempdir().unwrap();
        let dir = state.path().join("marks-v1/boot");
        fs::create_dir_all(&dir).unwrap();
        fs::write(
            dir.join("b7:0"),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/mark-1.json")),
        )
        .unwrap();
        fs::write(dir.join("b7:1"), "{\"clean\": tr").unwrap();
        let marks = Marks::open(state.path(), "boot").all();
        assert_eq!(
            marks.iter().map(|mark| (key(&mark.member), mark.clean)).collect::<Vec<_>>(),
            [("b7:0".into(), true)]
        );
        assert!(Marks::open(state.path(), "later").all().is_empty() && !dir.exists());
    }
}
