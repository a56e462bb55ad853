//! Why a pod waits, from its refusal until the kubelet is told to retry it.

use super::{ApiRequest, BadAnnotation, Host, PodManager, Response};
use crate::{DeviceState, HoldId, HolderState, Ledger, Obstacle, PartitionFallback};

/// The most warnings that are remembered for one pod, so as not to repeat them.
const MAX_WARNED: usize = 16;

/// Why a container is not created or updated now.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// Something is still on what it needs.
    Obstacles(Vec<Obstacle>),
    /// Its pod is deleted or stopped, and so is given nothing more.
    Terminating,
    /// The node's files did not answer in time, so what it needs is not known.
    Unread,
    BadAnnotation(BadAnnotation),
    /// A container cannot have these exclusive CPUs yet, or with none, more memory.
    Resize {
        container: String,
        cpus: Option<usize>,
        obstacles: Vec<Obstacle>,
    },
}

/// Something that a pod's owner should know, and that does not keep the pod from running.
#[derive(Clone, Debug, PartialEq)]
pub enum Warning {
    /// An annotation is wrong, and is ignored.
    BadAnnotation(BadAnnotation),
    Resize(Refusal),
    /// This container got its CPUs after its start, so its memory is not bound to them.
    MemoryNotBound(String),
    /// It has a weaker partition than it asks for.
    Partition(PartitionFallback),
    /// A cgroup could not be written, with the kernel's error.
    Cgroup(String),
    /// It was not gated, and shares its exclusive CPUs.
    Overlap(Obstacle),
}

#[derive(Default)]
pub(super) struct Wait {
    /// After a restart of the agent, this is not known until the kubelet's next try.
    refusal: Option<Refusal>,
    /// The ledger does not know the cause and cannot tell when it ends, so the kubelet's own retries have to do.
    is_polled: bool,
    /// It has been counted as an overlap that was stopped.
    is_counted: bool,
}

impl<H: Host> PodManager<H> {
    /// Why a pod that still waits was last refused.
    pub fn refusal(&self, id: HoldId) -> Option<&Refusal> {
        self.pods.get(&id)?.wait.as_ref()?.refusal.as_ref()
    }

    pub(super) fn refuse(&mut self, ledger: &Ledger, id: HoldId, refusal: Refusal) -> Response {
        let Some(pod) = self.pods.get_mut(id).filter(|_| refusal != Refusal::Terminating) else {
            return Response::Refuse(id, refusal);
        };
        let sandbox = &pod.record.sandbox;
        // No watch tells of a claim's annotation, and its owner may have just changed that.
        if let Some(spec) = self.api.spec(sandbox) {
            self.requests.push(ApiRequest::ReadClaims(spec.claims.clone()));
        }
        let wait = pod.wait.get_or_insert_default();
        wait.is_polled = !matches!(&refusal, Refusal::Obstacles(all)
            if all == ledger.obstacles(id) || matches!(all[..], [Obstacle::Hold { .. }]));
        if !wait.is_counted
            && matches!(&refusal, Refusal::Obstacles(obstacles) if obstacles.iter().any(is_overlap))
        {
            wait.is_counted = true;
            self.stats.overlaps_stopped += 1;
        }
        if wait.refusal.replace(refusal.clone()).as_ref() != Some(&refusal) {
            self.requests.push(ApiRequest::Refused(id, sandbox.clone(), refusal.clone()));
        }
        Response::Refuse(id, refusal)
    }

    /// Each warning is given once.
    pub(super) fn warn(&mut self, id: HoldId, warning: Warning) {
        if let Some(pod) = self.pods.get_mut(id)
            && !pod.warned.contains(&warning)
        {
            self.requests.push(ApiRequest::Warn(id, pod.record.sandbox.clone(), warning.clone()));
            pod.warned.truncate(MAX_WARNED - 1);
            pod.warned.push_front(warning);
        }
    }

    /// Frees the CPUs that waiters were assigned and nobody is on, and has the kubelet retry those that can start.
    pub(super) fn reconcile_waits(&mut self, ledger: &Ledger) {
        let waiting = self.pods.active().filter(|(_, pod)| pod.wait.is_some());
        for hold in waiting.filter_map(|(id, _)| ledger.hold(id)).collect::<Vec<_>>() {
            self.release_idle_cpus(ledger, hold.id, &hold.outstanding().cpus);
            if hold.is_live_pod()
                && ledger.obstacles(hold.id).is_empty()
                && self.volume_conflict(ledger, hold.id).is_none()
                && let Some(pod) = self.pods.get_mut(hold.id)
                && pod.wait.take_if(|wait| !wait.is_polled).is_some()
            {
                self.requests.push(ApiRequest::Retry(pod.record.sandbox.clone()));
            }
        }
    }
}

/// Whether a container that went ahead in spite of this would be on something that is in use.
fn is_overlap(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::Hold { state, .. } => {
            !matches!(state, HolderState::Unconfirmed | HolderState::Ahead)
        }
        Obstacle::Device(_, DeviceState::Used(_)) | Obstacle::NotMoved(..) => true,
        _ => false,
    }
}
