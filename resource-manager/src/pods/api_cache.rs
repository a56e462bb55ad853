//! What the API server says of this node's pods, and so which are deleted.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use super::{Allocation, ApiRequest, Host, PodManager, Sandbox};
use crate::{Allocator, Cause, Hold, HoldId, Input, Ledger, Memory, Moment};

/// How many deleted pods are remembered, for a container that the kubelet creates too late.
const TOMBSTONES: usize = 1024;

/// What the pod watch, or a read of a claim, has brought.
#[derive(Clone, Debug)]
pub enum ApiEvent {
    /// Every pod of the node, as of no earlier than this moment.
    Listed(Moment, Vec<ApiPod>),
    Applied(ApiPod),
    Deleted(ApiPod),
    Claim(ClaimName, Claim),
    /// Of a ResourceClaim.
    Allocation(ClaimName, Allocation),
}

#[derive(Clone, Debug)]
pub struct ApiPod {
    pub uid: String,
    /// It is terminating, with this grace period.
    pub deleting: Option<Duration>,
    /// The runtime's UID for the static pod of which this is the mirror.
    pub mirrors: Option<String>,
    pub spec: PodSpec,
}

/// What only a pod's spec tells.
#[derive(Clone, Debug, Default)]
pub struct PodSpec {
    pub namespace: String,
    pub name: String,
    /// Its phase is `Succeeded` or `Failed`.
    pub is_finished: bool,
    /// No container of it has started, and its controller would replace it without counting a failure.
    pub is_replaceable: bool,
    /// In the order in which they start.
    pub containers: Vec<PodContainer>,
    /// Its requests, added up as the scheduler does.
    pub memory: Memory,
    /// It has pod-level resources, which its containers share.
    pub has_pod_resources: bool,
    /// Each container's memory limit is its request.
    pub has_exact_limits: bool,
    /// The extended resources that it asks for, until the kubelet has admitted it.
    pub awaited: Vec<String>,
    pub has_extended_resources: bool,
    /// Those that start with [`ANNOTATION_PREFIX`](super::ANNOTATION_PREFIX).
    pub annotations: BTreeMap<String, String>,
    pub claims: Vec<ClaimName>,
    pub mounts: Vec<ClaimMount>,
    pub resource_claims: Vec<ClaimName>,
}

/// A claim that a container can write to.
#[derive(Clone, Debug)]
pub struct ClaimMount {
    pub container: String,
    pub claim: ClaimName,
    /// Empty for the whole volume.
    pub sub_path: String,
}

#[derive(Clone, Debug)]
pub struct PodContainer {
    pub name: String,
    /// It is an init container, and no sidecar.
    pub is_init: bool,
    /// The exclusive CPUs that it will ask for.
    pub cpus: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

/// What matters of a PersistentVolumeClaim. The default stands for one that cannot be read.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    /// The persistent volume that it is bound to.
    pub volume: Option<String>,
    /// The value of its [`SHARING`](super::SHARING) annotation.
    pub annotation: Option<String>,
    /// Such as `ReadWriteOnce`.
    pub access_modes: Vec<String>,
    /// Of its volume, unless that cannot be read.
    pub reach: Option<Reach>,
    /// It does not exist yet, or is not bound.
    pub is_pending: bool,
}

/// Whether pods on two nodes can write to a persistent volume at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// Only this node can mount it.
    OneNode,
    /// Attaching it enforces its access mode, or it may be another directory on each node. An annotation decides.
    OnRequest,
    /// Any node can mount it, and nothing enforces its access mode.
    AnyNode,
}

#[derive(Default)]
pub(super) struct ApiCache {
    /// Each pod's grace period if it is terminating, by its UID.
    pods: HashMap<String, Option<Duration>>,
    /// By the UID that the runtime knows.
    pub specs: HashMap<String, PodSpec>,
    /// Those that the specs name, once they have been read.
    pub claims: BTreeMap<ClaimName, Claim>,
    pub allocations: BTreeMap<ClaimName, Allocation>,
    /// The API server has shown one of the runtime's pods, so it was asked about the right node.
    knows_node: bool,
    deleted: VecDeque<String>,
    /// When the latest list was asked for.
    listed_at: Option<Moment>,
}

impl ApiCache {
    pub fn spec(&self, sandbox: &Sandbox) -> Option<&PodSpec> {
        self.specs.get(&sandbox.uid)
    }

    /// Whether each of a pod's claims has been read, or has been found unreadable.
    pub fn knows_claims(&self, sandbox: &Sandbox) -> bool {
        self.spec(sandbox)
            .is_some_and(|spec| spec.claims.iter().all(|name| self.claims.contains_key(name)))
    }

    /// The same, and none is still to be bound.
    pub fn has_bound_claims(&self, sandbox: &Sandbox) -> bool {
        let is_bound = |name| self.claims.get(name).is_some_and(|claim| !claim.is_pending);
        self.spec(sandbox).is_some_and(|spec| spec.claims.iter().all(is_bound))
    }

    /// The pods that ask for an extended resource, and that the kubelet has yet to admit.
    pub fn awaiting(&self, resource: &str) -> impl Iterator<Item = &PodSpec> {
        self.specs.values().filter(move |spec| spec.awaited.iter().any(|name| name == resource))
    }

    pub fn is_listed(&self) -> bool {
        self.listed_at.is_some()
    }

    /// Whether the kubelet may yet start a container of the pod with this UID.
    pub fn is_starting(&self, uid: &str) -> bool {
        self.pods.get(uid) == Some(&None)
            && self.specs.get(uid).is_some_and(|spec| !spec.is_finished)
    }

    fn forget_unused_claims(&mut self) {
        let used: BTreeSet<_> = self.specs.values().flat_map(|spec| &spec.claims).collect();
        self.claims.retain(|name, _| used.contains(name));
        let used: BTreeSet<_> =
            self.specs.values().flat_map(|spec| &spec.resource_claims).collect();
        self.allocations.retain(|name, _| used.contains(name));
    }

    /// Returns the UID that the runtime knows.
    fn insert(&mut self, ApiPod { uid, deleting, mirrors, spec }: ApiPod) -> String {
        let known_as = mirrors.unwrap_or_else(|| uid.clone());
        self.pods.insert(uid, deleting);
        self.specs.insert(known_as.clone(), spec);
        known_as
    }
}

impl<H: Host> PodManager<H> {
    /// Drains the pods that are deleted, and follows changes to the others.
    pub fn on_api_event(&mut self, ledger: &Ledger, event: ApiEvent) {
        let mut concerned = match event {
            ApiEvent::Listed(at, pods) => {
                self.api.pods.clear();
                self.api.specs.clear();
                for pod in pods {
                    self.read_claims(&pod.spec);
                    self.api.insert(pod);
                }
                self.api.forget_unused_claims();
                self.api.listed_at = Some(at);
                self.pods.matching(|_| true)
            }
            ApiEvent::Applied(pod) => {
                if !self.api.pods.contains_key(&pod.uid) {
                    self.read_claims(&pod.spec);
                }
                let uid = self.api.insert(pod);
                self.pods.of_uid(&uid).collect()
            }
            ApiEvent::Deleted(ApiPod { uid, mirrors, .. }) => {
                self.api.specs.remove(mirrors.as_ref().unwrap_or(&uid));
                self.api.forget_unused_claims();
                self.api.pods.remove(&uid);
                self.api.deleted.truncate(TOMBSTONES - 1);
                self.api.deleted.push_front(uid.clone());
                self.pods.of_uid(&uid).collect()
            }
            ApiEvent::Claim(name, claim) => {
                self.api.claims.insert(name.clone(), claim);
                self.pods.matching(|sandbox| {
                    self.api.spec(sandbox).is_some_and(|spec| spec.claims.contains(&name))
                })
            }
            ApiEvent::Allocation(name, allocation) => {
                self.api.allocations.insert(name.clone(), allocation);
                self.pods.matching(|sandbox| {
                    self.api.spec(sandbox).is_some_and(|spec| spec.resource_claims.contains(&name))
                })
            }
        };
        self.update_writers();
        if self.recognise_node() {
            concerned = self.pods.matching(|_| true);
        }
        for hold in concerned.into_iter().filter_map(|id| ledger.hold(id)) {
            self.update_sharing(ledger, hold);
            self.apply_api_state(ledger, hold.id);
            if hold.is_live_pod() {
                self.update_allocation(hold);
                self.update_memory(hold);
                self.drop_finished_init_containers(hold);
                self.lift_pod_quota(hold);
            }
        }
        self.confirm_last();
    }

    fn read_claims(&mut self, spec: &PodSpec) {
        self.requests.push(ApiRequest::ReadClaims(spec.claims.clone()));
        self.requests.push(ApiRequest::ReadAllocations(spec.resource_claims.clone()));
    }

    /// [`Self::apply_api_state`] for a pod that the runtime has just shown.
    pub(super) fn apply_api_state_to_new(&mut self, ledger: &Ledger, id: HoldId) {
        let concerned = if self.recognise_node() { self.pods.matching(|_| true) } else { vec![id] };
        for id in concerned {
            self.apply_api_state(ledger, id);
        }
        self.confirm_last();
    }

    /// A confirmed pod may share with the live ones, so every deletion must reach the ledger first.
    fn confirm_last(&mut self) {
        self.inputs.make_contiguous().sort_by_key(|input| matches!(input, Input::Confirm(_)));
    }

    /// Returns whether the API server and the runtime have just come to have a pod in common.
    fn recognise_node(&mut self) -> bool {
        let is_new = !self.api.knows_node
            && self.records().any(|(_, record)| self.api.spec(&record.sandbox).is_some());
        self.api.knows_node |= is_new;
        is_new
    }

    /// Whether the node's name seems to be wrong: the API server has none of the runtime's pods.
    pub fn is_node_unknown(&self) -> bool {
        self.api.is_listed()
            && !self.api.knows_node
            && self.records().any(|(_, record)| !record.sandbox.is_static)
    }

    /// Confirms or drains a pod, if the cache shows which is right. Its hold may be among the inputs still.
    fn apply_api_state(&mut self, ledger: &Ledger, id: HoldId) {
        let Some(sandbox) = self.record(id).map(|record| &record.sandbox) else { return };
        let hold = ledger.hold(id);
        let is_confirmed =
            hold.is_some_and(|hold| hold.request.allocator == Allocator::KubeletConfirmed);
        // The pod was in the API server before it had a hold, so a later list would have it.
        let is_older = |at| hold.is_some_and(|hold| is_confirmed || hold.submitted < at);
        let should_be_listed = self.api.knows_node && self.api.listed_at.is_some_and(is_older);
        let is_deleted = || should_be_listed || self.api.deleted.contains(&sandbox.uid);
        let drain = |grace, force| Input::Drain { id, cause: Cause::Deleted, grace, force };
        let input = match self.api.pods.get(&sandbox.uid) {
            _ if sandbox.is_static => Input::Confirm(id),
            Some(None) if self.api.knows_claims(sandbox) => Input::Confirm(id),
            // The kubelet keeps to the first grace period when a forced deletion follows.
            Some(Some(grace)) => drain(Some(*grace).filter(|grace| !grace.is_zero()), false),
            None if is_deleted() => drain(None, true),
            _ => return,
        };
        if !(is_confirmed && matches!(input, Input::Confirm(_))) {
            self.inputs.push_back(input);
        }
    }

    /// An adopted pod that a list lacks was deleted, or that list is older than it. A new list tells which.
    pub(super) fn relist_if_unconfirmed(&mut self, ledger: &Ledger) {
        let is_unconfirmed =
            |hold: &Hold| hold.request.allocator == Allocator::Kubelet && !hold.forgotten;
        if ledger.unsorted().any(is_unconfirmed) {
            self.requests.push(ApiRequest::Relist);
        }
    }
}
