//! What outlasts the agent: the journal of holds, and the history.

pub mod history;
pub mod journal;
