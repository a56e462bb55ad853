//! Scenarios that need the whole machine. They run inside it, one at a time.

mod cpus;
mod discovery;
mod hidden;
mod machine;
mod policies;
mod stuck;
mod vfio;
