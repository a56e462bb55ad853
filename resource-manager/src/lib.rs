//! Who holds which CPUs, devices, volumes, memory and ports on one node, and who is next.
//!
//! This crate is all of holdover's policy. It does no I/O and has no clock, so a simulation can drive it.
//! The [`Ledger`] is a state machine: the agent gives it [`Input`]s with the time, and carries out the
//! [`Effect`]s that come back, in order.
//!
//! A [`Hold`] is one incarnation of one job or pod:
//!
//! ```text
//! Submit ─▶ waiting ─▶ reserved ─▶ running ─▶ draining ─▶ released
//!    │         │           └──────────────────────▲
//!    ▼         ▼
//! rejected  cancelled
//! ```
//!
//! Inputs are of two kinds, and it takes one of each to free a resource.
//!
//! - **Intent** ([`Input::Submit`], [`Input::Started`], [`Input::Drain`]) says what workloads want.
//!   It can start a drain. It never ends one.
//! - **Evidence** ([`Input::Vacated`], [`Input::Scanned`]) says what the kernel shows. A draining hold
//!   loses all but its devices and volumes when its tasks are gone. It loses each of those when a [`Scan`]
//!   that began after that finds nobody left on it.
//!
//! A job's resources are chosen here, in a queue where users take turns. A pod's are chosen by the kubelet: [`Input::Assign`]
//! takes the place of `Submit`, and the ledger only keeps the pod off what an earlier hold still has.
//! With [`Input::RequestCpus`], a pod joins the queue for its exclusive CPUs alone. [`pods`] sends these.
//!
//! Time ([`Input::Tick`]) only escalates: terminate, kill, stuck. The one way past the evidence is an
//! operator's [`Input::Abandon`].

#![forbid(unsafe_code)]

mod admission;
pub mod enforcement;
mod ledger;
mod model;
mod placement;
pub mod pods;
mod resources;

pub use ledger::*;
pub use model::*;
pub use placement::*;
pub use resources::*;
