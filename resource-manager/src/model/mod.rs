//! What a workload asks for and has, what goes into the ledger, and what comes out.

mod cordon;
mod grant;
mod hold;
mod holds;
mod message;
mod node;
mod obstacle;
mod rejection;
mod request;
mod scan;
mod shares;
mod time;

pub use cordon::Cordons;
pub use grant::Grant;
pub use hold::{
    BadHoldId, Cause, Drain, ExitStatus, Hold, HoldId, HolderState, Outcome, Phase, Stage,
};
pub(crate) use holds::{Holds, Lane};
pub use message::{Change, Effect, Input};
pub use node::{Class, Node};
pub use obstacle::{Fits, Obstacle, Resource, Suspension};
pub use rejection::{MAX_DEVICES, MAX_HOLDS, MAX_VOLUMES, Rejection};
pub use request::{Allocator, BadName, CpuRequest, DeviceRequest, Name, Request, UserId};
pub(crate) use scan::Scans;
pub use scan::{
    Condition, DeviceState, DeviceUser, FileWriter, KeptVolume, KernelUse, NotReset, Scan, ScanId,
    ScanRequest, VolumeUse,
};
pub use shares::{PastUse, ResourceKind, Shares};
pub use time::Moment;
