//! What is really so of a pod and its containers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use resource_manager::pods::{ClaimName, PodContainer, PodSpec, Sandbox};
use resource_manager::{CpuSet, Device, Grant, Memory};

use crate::kernel::{EXEMPT_NAMESPACE, Kernel};

/// A container in a pod's spec, with what the kubelet has allocated to it.
#[derive(Clone, Default)]
pub struct Declared {
    pub name: &'static str,
    /// How many exclusive CPUs it asks for.
    pub count: Option<usize>,
    pub memory: u64,
    /// Its devices, volumes and ports, and under the static policy its CPUs.
    pub claims: Grant,
}

impl Declared {
    pub fn is_init(&self) -> bool {
        self.name == "init"
    }
}

/// A container's state in the runtime. Its tasks can end before it is stopped, or outlive that.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Created,
    Running,
    Stopped,
}

pub struct Container {
    pub id: String,
    pub cgroup: String,
    pub state: State,
    /// As the kubelet last created or updated it.
    pub declared: Declared,
    /// The cpuset that the kubelet last asked for.
    pub requested: CpuSet,
    /// As a shared container, it is to have those of these that nobody holds.
    pub due: CpuSet,
    /// The one that the runtime has on record, and writes at a start or an update.
    pub recorded: CpuSet,
    /// Those are its own.
    pub is_exclusive: bool,
    /// It has been changed without the agent, which has yet to catch up.
    pub is_unchecked: bool,
    /// That change took resources.
    pub is_ungated: bool,
    /// The agent believes that the runtime has recorded other CPUs.
    pub has_lost_reply: bool,
    /// The kubelet tries its last update again.
    pub has_failed_update: bool,
    /// systemd has reset its cgroup.
    pub has_drifted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Deleted,
    ForceDeleted,
    /// It has run to its end, or is a static pod whose manifest is removed.
    Completed,
    /// It gets a new sandbox, as a static pod does when its manifest is put back.
    Replaced,
}

/// One sandbox of a pod. Times are the world's steps.
#[derive(Default)]
pub struct Pod {
    pub sandbox: Sandbox,
    pub annotations: BTreeMap<String, String>,
    pub declared: Vec<Declared>,
    pub containers: Vec<Container>,
    pub ending: Option<Ending>,
    pub has_sandbox: bool,
    pub is_stopped: bool,
    /// The most that it has been allocated. The agent may have yet to hear of a resize.
    pub most_memory: u64,
    pub most_cpus: u64,

    pub created_at: u32,
    pub deleted_at: Option<u32>,
    /// Its first deletion had a grace period.
    pub had_grace: bool,
    /// When the agent was told that it is deleted or stopped.
    pub shown_at: Option<u32>,
    /// When the gate was first asked about it.
    pub asked_at: Option<u32>,
    /// The last time that it took resources without the gate.
    pub ungated_at: Option<u32>,
    /// The devices that were fenced when a container of it got in without the gate, each with a holdover's cgroup.
    pub shut_out: Vec<(Device, PathBuf)>,
    pub is_abandoned: bool,
    /// The agent has refused it for what another holds, and has yet to have the kubelet retry it.
    pub awaits_retry: bool,
    /// The kernel dropped the event of an exit, when the runtime had nothing more to say of it.
    pub has_lost_an_exit: bool,
}

impl Pod {
    pub fn cgroup(&self) -> String {
        format!("kubepods/{}", self.sandbox.uid)
    }

    pub fn is_exempt(&self) -> bool {
        self.sandbox.namespace == EXEMPT_NAMESPACE
    }

    pub fn is_terminating(&self) -> bool {
        self.is_stopped || self.deleted_at.is_some()
    }

    /// Whether the kubelet takes its resources for free.
    pub fn is_forgotten(&self) -> bool {
        self.is_stopped || self.ending == Some(Ending::ForceDeleted)
    }

    /// Whether it has tasks or files, or a container that may yet start.
    pub fn is_on_node(&self, kernel: &Kernel) -> bool {
        let is_there = |container: &Container| {
            container.state == State::Created || kernel.populated(&container.cgroup).is_some()
        };
        self.containers.iter().any(is_there) || self.files(kernel) > 0
    }

    pub fn files(&self, kernel: &Kernel) -> u64 {
        if self.containers.is_empty() || self.ending == Some(Ending::Replaced) && self.is_stopped {
            return 0;
        }
        kernel.cgroups.get(&self.cgroup()).map_or(0, |cgroup| cgroup.files)
    }

    /// The index of the latest container of this name.
    pub fn latest(&self, name: &str) -> Option<usize> {
        self.containers.iter().rposition(|container| container.declared.name == name)
    }

    /// Whether a container may run again.
    pub fn needs(&self, declared: &Declared) -> bool {
        let latest = self.latest(declared.name).map(|index| self.containers[index].state);
        !declared.is_init() || latest != Some(State::Stopped)
    }

    /// The container that the kubelet has to create or start next.
    pub fn next(&self) -> Option<&Declared> {
        for declared in self.declared.iter().filter(|declared| self.needs(declared)) {
            match self.latest(declared.name).map(|index| self.containers[index].state) {
                Some(State::Running) if declared.is_init() => return None,
                Some(State::Running) => {}
                _ => return Some(declared),
            }
        }
        None
    }

    /// All that its containers claim.
    pub fn claims(&self) -> Grant {
        let mut all = Grant::default();
        for declared in &self.declared {
            all.add(&declared.claims);
        }
        all
    }

    /// The most of something that its containers need at one time. An init container comes first, and runs alone.
    pub fn peak(&self, amount: impl Fn(&Declared) -> u64) -> u64 {
        let (init, rest): (Vec<_>, Vec<_>) =
            self.declared.iter().partition(|declared| declared.is_init());
        let sum = |containers: Vec<&Declared>| containers.into_iter().map(&amount).sum::<u64>();
        sum(init).max(sum(rest))
    }

    pub fn memory(&self) -> u64 {
        self.peak(|declared| declared.memory)
    }

    pub fn cpu_count(&self) -> u64 {
        self.peak(|declared| declared.count.unwrap_or(0) as u64)
    }

    pub fn spec(&self) -> PodSpec {
        let container = |declared: &Declared| PodContainer {
            name: declared.name.into(),
            is_init: declared.is_init(),
            cpus: declared.count,
        };
        let volumes = self.claims().volumes;
        let claims = volumes.iter().filter_map(|volume| volume.path.strip_prefix("pv/"));
        let claim = |name: &str| ClaimName { namespace: "default".into(), name: name.into() };
        PodSpec {
            containers: self.declared.iter().map(container).collect(),
            memory: Memory::normal(self.memory()),
            has_exact_limits: true,
            annotations: self.annotations.clone(),
            claims: claims.map(claim).collect(),
            ..PodSpec::default()
        }
    }
}
