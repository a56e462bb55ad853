//! Why a pod waits, from its refusal until the kubelet is told to retry it.

use super::{ApiRequest, BadAnnotation, Host, OtherWriter, PodManager, Response, Sandbox, Writer};
use crate::{DeviceState, HoldId, HolderState, Ledger, Moment, Obstacle, PartitionFallback};

/// The most warnings that are remembered for one pod, so as not to repeat them.
const MAX_WARNED: usize = 16;

/// Why a container is not created or updated now.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// Something is still on what it needs.
    Obstacles(Vec<Obstacle>),
    /// These pods on other nodes may be writing to this one's volumes.
    OtherNode(Writer, Vec<OtherWriter>),
    /// Its Lease is not written yet, or the others are not read. With the cause, unless that is just under way.
    NoLease(Option<String>),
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

impl Refusal {
    /// Whether what is under way will soon decide.
    pub(super) fn is_undecided(&self) -> bool {
        matches!(self, Self::NoLease(None)) || self.obstacles() == [Obstacle::Checking]
    }

    pub fn obstacles(&self) -> &[Obstacle] {
        match self {
            Self::Obstacles(obstacles) | Self::Resize { obstacles, .. } => obstacles,
            _ => &[],
        }
    }

    pub fn other_writers(&self) -> &[OtherWriter] {
        if let Self::OtherNode(_, others) = self { others } else { &[] }
    }

    /// The holds of this node that are in the way.
    pub fn holders(&self) -> impl Iterator<Item = HoldId> {
        self.obstacles().iter().filter_map(Obstacle::holder)
    }

    /// Whether a container that went ahead in spite of this would be on something that is in use.
    pub fn stops_overlap(&self) -> bool {
        matches!(self, Self::OtherNode(..)) || self.obstacles().iter().any(is_overlap)
    }

    fn is_for_lease(&self) -> bool {
        matches!(self, Self::OtherNode(..) | Self::NoLease(_))
    }
}

/// A live pod that the gate has refused.
pub struct Waiter<'a> {
    pub id: HoldId,
    pub pod: &'a Sandbox,
    pub since: Moment,
    pub refusal: &'a Refusal,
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
    /// It was not gated, and is on something that another still has.
    Overlap(Obstacle),
    /// It does not wait for this pod, because an operator has overridden that one's Lease.
    Abandoned(OtherWriter),
}

pub(super) struct Wait {
    since: Moment,
    /// After a restart of the agent, this is not known until the kubelet's next try.
    refusal: Option<Refusal>,
    /// The ledger does not know the cause and cannot tell when it ends, so the kubelet's own retries have to do.
    is_polled: bool,
    /// It has been counted as an overlap that was stopped.
    is_counted: bool,
}

impl Wait {
    pub fn new(since: Moment) -> Self {
        Self { since, refusal: None, is_polled: false, is_counted: false }
    }
}

impl<H: Host> PodManager<H> {
    pub fn waiters<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = Waiter<'a>> {
        self.pods.active().filter_map(|(id, pod)| {
            let Wait { since, refusal, .. } = pod.wait.as_ref()?;
            let waiter =
                Waiter { id, pod: &pod.record.sandbox, since: *since, refusal: refusal.as_ref()? };
            ledger.hold(id)?.is_live_pod().then_some(waiter)
        })
    }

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
        let wait = pod.wait.get_or_insert_with(|| Wait::new(self.host.now()));
        wait.is_polled = !refusal.is_for_lease()
            && !matches!(&refusal, Refusal::Obstacles(all)
            if all == ledger.obstacles(id) || matches!(all[..], [Obstacle::Hold { .. }]));
        if !wait.is_counted && refusal.stops_overlap() {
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
        if self.pods.get(&id).is_some_and(|pod| !pod.warned.contains(&warning))
            && let Some(pod) = self.pods.get_mut(id)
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
                && self.granted_conflict(ledger, hold.id).is_none()
                && !(self.refusal(hold.id).is_some_and(Refusal::is_for_lease)
                    && self.awaits_lease(hold.id))
                && let Some(pod) = self.pods.get_mut(hold.id)
                && pod.wait.take_if(|wait| !wait.is_polled).is_some()
            {
                self.requests.push(ApiRequest::Retry(pod.record.sandbox.clone()));
            }
        }
    }
}

fn is_overlap(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::Hold { state, .. } => {
            !matches!(state, HolderState::Unconfirmed | HolderState::Ahead)
        }
        Obstacle::Device(_, DeviceState::Used(_)) | Obstacle::NotMoved(..) => true,
        _ => false,
    }
}
