//! Loads holdover's probes and turns them into typed events.
//!
//! The programs' source is in `probes/`, beside the object that is compiled from it and embedded
//! here. One object serves every kernel: field offsets are read from the kernel's BTF at load time.

#[path = "../probes/src/abi.rs"]
mod abi;
mod btf;
mod cgroups;
mod devices;
mod fence;
mod files;
mod hooks;
mod object;
mod pins;
mod syscall;
mod tasks;
mod writes;

pub use cgroups::{CgroupEvent, CgroupProbe};
pub use devices::{DeviceFilter, DeviceNumber};
pub use fence::{DeviceFence, FenceRules};
pub use files::{Closes, Doubt, FileProbe, OpenFile};
pub use object::{KernelTypes, Probes, Settings};
pub use pins::{PinDirs, unpin, unpin_unattached};
pub use tasks::{Activity, NodeUse, Process, TaskIterators};
pub use writes::{Filesystem, WriteProbe, WrittenFile, WrittenFiles};

/// A cgroup v2 directory's inode number. It is not used again before a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CgroupId(pub u64);

/// What went wrong, by the step that failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("reading the kernel's BTF: {0}")]
    Btf(String),
    #[error("{step}: {cause}")]
    Refused { step: &'static str, cause: String },
}

/// Names the step, and keeps only the innermost cause: aya's outer messages embed whole verifier logs.
fn during<E: std::error::Error + 'static>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |error| {
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        Error::Refused { step, cause: cause.to_string() }
    }
}

/// Removes a map's other keys.
fn retain<V: aya::Pod>(
    map: &mut aya::maps::HashMap<aya::maps::MapData, u64, V>,
    keep: impl Fn(u64) -> bool,
) {
    for key in Vec::from_iter(map.keys().flatten().filter(|key| !keep(*key))) {
        // A probe may have removed it meanwhile.
        let _ = map.remove(&key);
    }
}
