//! `holdover`: the node agent, and the commands that talk to it.
//!
//! Its modules are layers, and each imports only from those before it: `util`, `linux`, `config`, `explain`,
//! `enforce`, `devices`, `state`, `engine`, `batch`, `kubernetes`, `server`, `daemon`, `cli`.
//! `docs/architecture.md` says what each does. Every decision is `resource_manager`'s.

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
mod server;
mod state;
mod util;

pub use crate::cli::main;
