//! Makes the kernel enforce what the ledger has granted. `resource_manager::enforcement` says what that is.

pub mod cpuset;
pub mod devices;
pub mod inherit;
pub mod limits;
