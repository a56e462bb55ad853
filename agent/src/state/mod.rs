//! What outlasts the agent: the journal of holds, and the history.

mod files;
pub mod history;
pub mod journal;
mod record;

pub use record::{Bound, Custody, JobRecord, Owner, Record};
