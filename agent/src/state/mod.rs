//! What outlasts the agent: the journal of holds, the history, the accounting and the cordons.

pub mod accounting;
pub mod cordons;
mod files;
pub mod history;
pub mod journal;
mod record;

pub use record::{Bound, Custody, JobRecord, Owner, Record};
