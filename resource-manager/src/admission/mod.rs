//! Whether a request is rejected, granted or left to wait. Nothing here changes a hold.

mod fair_share;
mod queue;
mod reject;
mod sharing;

pub(crate) use fair_share::{FairShare, Waiters};
pub(crate) use queue::{Decision, MAX_OBSTACLES, Pass};
pub(crate) use reject::{admit, admit_members};
pub(crate) use sharing::Pair;
