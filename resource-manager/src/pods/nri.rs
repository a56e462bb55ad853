//! The runtime's calls, under NRI's names, and the replies.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{ContainerSpec, Engine, Refusal, Sandbox, create, synchronize, update};
use crate::{CpuSet, HoldId, NumaSet};

/// A call of the runtime's. Sandboxes and containers are known by the runtime's ids.
#[derive(Clone, Debug)]
pub enum Call {
    /// Every sandbox, stopped or not, and every container that has not stopped.
    Synchronize {
        sandboxes: BTreeSet<String>,
        containers: Vec<ContainerSpec>,
        /// Whether a reply may have [`Reply::updates`].
        takes_updates: bool,
    },
    /// Running containers that no hold has, the oldest first, while [`Call::Synchronize`] is awaited.
    Discover(Vec<ContainerSpec>),
    RunPodSandbox(Sandbox),
    StopPodSandbox(String),
    /// With `can_wait`, the reply has time to wait for a scan of the container's devices, or for its Lease.
    CreateContainer {
        spec: ContainerSpec,
        can_wait: bool,
    },
    StartContainer {
        id: String,
        cgroup: Option<PathBuf>,
    },
    /// `spec` is as it would be afterwards. `memory_limit` is as it is now and as it would be, or zeros.
    UpdateContainer {
        spec: ContainerSpec,
        memory_limit: (u64, u64),
    },
    PostUpdateContainer(String),
    StopContainer(String),
    RemoveContainer(String),
    /// The answer to [`Response::Unknown`].
    Adopt(ContainerSpec),
    /// A spec that had [`Gap::Unread`](super::Gap::Unread), read again.
    Reread(ContainerSpec),
    /// The runtime did not get the reply that had new resources for these containers.
    ReplyLost(Vec<String>),
    /// The runtime was told that an update had failed, though it was admitted. This is the spec as it stays.
    RevertUpdate(ContainerSpec),
}

#[derive(Clone, Debug)]
pub enum Response {
    Admit(Reply),
    /// Fail the call. The kubelet tries again.
    Refuse(HoldId, Refusal),
    /// A scan or a request for a Lease is under way, or the spec is still unread. Call again.
    Pending,
    /// The container that starts was never admitted. Read its spec, and send [`Call::Adopt`].
    Unknown,
}

/// The changes that come with an admission.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// For the container that the call is about, in place of what it asks for.
    pub adjustment: Option<Resources>,
    /// For other containers, by id.
    pub updates: Vec<(String, Resources)>,
}

/// What the runtime is to record for a container.
#[derive(Clone, Debug)]
pub struct Resources {
    pub cpus: CpuSet,
    /// Its NUMA nodes. With none, they stay as they are.
    pub mems: NumaSet,
    /// It has the CPUs to itself, and so no CFS quota.
    pub exclusive: bool,
}

impl Resources {
    pub(super) fn cpus(cpus: CpuSet) -> Self {
        Self { cpus, mems: NumaSet::new(), exclusive: false }
    }
}

impl Call {
    /// Decides on the call. All that it changes is stored before this returns.
    pub fn handle(self, engine: &mut impl Engine) -> Response {
        let mut reply = Reply::default();
        match self {
            Self::CreateContainer { spec, can_wait } => {
                return create::create(engine, spec, can_wait);
            }
            Self::UpdateContainer { spec, memory_limit } => {
                return update::update(engine, spec, memory_limit);
            }
            Self::Synchronize { sandboxes, containers, takes_updates } => {
                synchronize::synchronize(engine, &sandboxes, containers, takes_updates)
            }
            Self::Discover(containers) => synchronize::discover(engine, containers),
            Self::Adopt(spec) => synchronize::adopt(engine, spec),
            Self::RevertUpdate(spec) => {
                if engine.step(|pods, _| pods.pods.owner(&spec.id)).is_some() {
                    synchronize::adopt(engine, ContainerSpec { started: false, ..spec });
                }
            }
            Self::Reread(spec) => return synchronize::reread(engine, spec),
            Self::RunPodSandbox(sandbox) => {
                engine.step(|pods, ledger| pods.run_sandbox(ledger, &sandbox))
            }
            Self::StopPodSandbox(id) => engine.step(|pods, ledger| pods.stop_sandbox(ledger, &id)),
            Self::StartContainer { id, cgroup } => {
                let Some(owner) = engine.step(|pods, _| pods.pods.owner(&id)) else {
                    return Response::Unknown;
                };
                engine.step(|pods, ledger| pods.start_container(ledger, owner, &id, cgroup));
            }
            Self::PostUpdateContainer(id) => engine.step(|pods, ledger| {
                if let Some(owner) = pods.pods.owner(&id) {
                    pods.apply_cpuset(ledger, owner, &id);
                }
            }),
            Self::StopContainer(id) => {
                engine.step(|pods, ledger| pods.stop_container(ledger, &id));
                reply.updates = engine.step(|pods, ledger| pods.take_updates(ledger, &id));
            }
            Self::RemoveContainer(id) => {
                engine.step(|pods, ledger| pods.stop_container(ledger, &id))
            }
            Self::ReplyLost(containers) => engine.step(|pods, _| {
                for container in containers {
                    pods.pods.mark_stale(container);
                }
            }),
        }
        Response::Admit(reply)
    }
}
