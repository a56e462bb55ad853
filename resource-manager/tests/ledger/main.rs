//! The ledger, driven from outside against a modelled node.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod allocation;
mod backfill;
mod cordons;
mod dependencies;
mod fair_share;
mod guard;
mod load;
mod placement;
mod properties;
mod sharing;
mod stories;
mod turns;
mod world;
