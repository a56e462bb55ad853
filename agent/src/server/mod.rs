//! What the agent serves: its API, and its metrics.

pub mod grpc;
pub mod metrics;
