//! Makes the kernel enforce what the ledger has granted.

pub mod devices;
pub mod inherit;
pub mod limits;
