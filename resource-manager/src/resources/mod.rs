//! The things that can be held, and when two are the same.

mod cpuset;
mod device;
mod memory;
mod port;
mod topology;
mod volume;

pub use cpuset::{Cpu, CpuListError, CpuSet};
pub use device::{ClassName, Device, DeviceKind, DeviceNode, Inventory};
pub use memory::{Memory, Pages};
pub use port::{Port, Protocol};
pub(crate) use topology::Core;
pub use topology::{CpuInfo, NumaSet, Topology};
pub use volume::{DirectoryId, Extent, Sharing, Volume};
