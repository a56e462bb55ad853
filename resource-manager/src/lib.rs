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
//! - **Intent** ([`Input::Submit`], [`Input::Started`], [`Input::Unwant`]) says what workloads want.
//!   It can start a drain. It never ends one.
//! - **Evidence** ([`Input::Vacated`], [`Input::Surveyed`]) says what the kernel shows. All but
//!   devices leaves a draining hold when its tasks are gone. Each device leaves when a [`Survey`]
//!   begun after that finds nobody using it.
//!
//! A hold's resources are chosen here, in a queue, unless its [`Tenure`] says that another allocator,
//! such as the kubelet, assigns them. Then [`Input::Assign`] takes the place of `Submit`, and the
//! ledger only keeps the hold off what an earlier one still has. With [`Input::Plan`], such a hold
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
//! | `survey.rs` | What is known of the node outside the ledger, and how fresh that is |
//! | `cpuset.rs`, `topology.rs`, `device.rs`, `volume.rs`, `memory.rs`, `port.rs` | The resources |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod admission;
mod cpuset;
mod device;
mod grant;
mod guard;
mod hold;
mod holds;
mod ledger;
mod memory;
mod message;
mod node;
mod obstacle;
mod placement;
mod policy;
mod port;
mod queue;
mod request;
mod serve;
mod sharing;
mod steering;
mod survey;
mod time;
mod topology;
mod volume;

pub use admission::{MAX_DEVICES, MAX_HOLDS, MAX_VOLUMES, Rejection};
pub use cpuset::{Cpu, CpuListError, CpuSet};
pub use device::{ClassName, Device, DeviceKind, DeviceNode, Inventory};
pub use grant::Grant;
pub use hold::{BadHoldId, Cause, Drain, Hold, HoldId, Outcome, Phase, Stage};
pub use ledger::Ledger;
pub use memory::{Memory, Pages};
pub use message::{Change, Effect, Input};
pub use node::{Class, Node};
pub use obstacle::{Obstacle, Outlook, Resource, Standing};
pub use placement::{Ask, Part};
pub use policy::{Align, BadPolicy, Cores, Mems, Nodes, Numa, Partitioning, Policy, Pool, Scope};
pub use port::{Port, Protocol};
pub use request::{BadName, CpuRequest, DeviceRequest, Name, Request, Tenure, UserId};
pub use steering::Wish;
pub use survey::{DeviceUser, Finding, Survey, SurveyOrder, Ticket};
pub use time::Moment;
pub use topology::{NumaSet, Place, Topology};
pub use volume::{DirectoryId, Extent, Sharing, Volume};
