//! `holdover`: the node agent, and the commands that talk to it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `engine` | The one task that owns the ledger and carries out its effects |
//! | `jobs` | The bare-metal adapter: launchers and their cgroups |
//! | `acquired` | The adapter for workloads that Slurm or systemd runs |
//! | `pods` | The Kubernetes adapter |
//! | `nri`, `cluster` | Its two sources: the container runtime and the API server |
//! | `kernel` | Evidence and enforcement: cgroups, processes, devices, mounts |
//! | `survey` | Looks at the node for the ledger, and resets devices, off the decision path |
//! | `store`, `archive` | Holds, and the history, kept across restarts |
//! | `api`, `words`, `viewer` | The gRPC service, the sentences it explains with, and the paths it hides |
//! | `monitor` | Metrics and health, over HTTP |
//! | `daemon`, `config`, `runtime` | Start-up, threads and shutdown |
//! | `launcher`, `client`, `doctor`, `timeline` | `run`, and the other commands |

mod batch;
mod cli;
mod config;
mod daemon;
mod devices;
mod enforce;
mod engine;
mod explain;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod kubernetes;
mod linux;
mod pods;
mod server;
mod state;
mod util;

pub use crate::cli::main;
