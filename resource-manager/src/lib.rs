//! Who holds which CPUs, devices, volumes, memory and ports on one node, and who is next.
//!
//! The [`Ledger`] is a state machine with no I/O and no clock. An adapter feeds it [`Input`]s with
//! the time and carries out the [`Effect`]s that come back, in order.
//!
//! A [`Hold`] is one incarnation of one workload:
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
//! - **Evidence** ([`Input::Vacated`], [`Input::Scanned`]) says what the kernel shows. All but
//!   devices leaves a draining hold when its tasks are gone. Each device leaves when a [`Scan`]
//!   begun after that finds nobody using it.
//!
//! A hold's resources are chosen here, in a queue, unless its [`Allocator`] says that another allocator,
//! such as the kubelet, assigns them. Then [`Input::Assign`] takes the place of `Submit`, and the
//! ledger only keeps the hold off what an earlier one still has. With [`Input::RequestCpus`], such a hold
//! joins the queue for its CPUs alone.
//!
//! Time ([`Input::Tick`]) only escalates: terminate, kill, stuck. The one way past the evidence is an
//! operator's [`Input::Abandon`].
//!
//! | File | Job |
//! | --- | --- |
//! | `ledger.rs`, `holds.rs` | The transitions, and the holds with their indexes |
//! | `message.rs` | Inputs and effects |
//! | `hold.rs`, `grant.rs`, `request.rs` | What is stored, and what is asked for |
//! | `admission.rs` | Rejects what can never fit |
//! | `serve.rs`, `queue/`, `obstacle.rs` | Grants what fits now, and says why the rest waits |
//! | `guard.rs`, `sharing.rs` | The same for what another allocator has assigned, and what such holds may share |
//! | `placement/`, `policy.rs` | Which CPUs, of those that are free |
//! | `steering.rs` | Which devices another allocator had better choose |
//! | `scan.rs` | What is known of the node outside the ledger, and how fresh that is |
//! | `cpuset.rs`, `topology.rs`, `device.rs`, `volume.rs`, `memory.rs`, `port.rs` | The resources |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod admission;
mod ledger;
mod model;
mod placement;
mod resources;

pub use ledger::*;
pub use model::*;
pub use placement::*;
pub use resources::*;
