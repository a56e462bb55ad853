//! `holdover`: the node agent, and the commands that talk to it.
//! Its modules are the layers that `docs/architecture.md` lists. Every decision is `resource_manager`'s.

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
mod volumes;

pub use crate::cli::main;
