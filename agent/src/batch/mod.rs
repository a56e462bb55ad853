//! Workloads outside Kubernetes.

pub mod external;
pub mod run;
