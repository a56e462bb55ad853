//! What the API server says of this node's pods, and so which are unwanted.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use resource_manager::{Allocator, Cause, HoldId, Input, Ledger, Memory, Moment};

use super::{Claim, ClaimName, Pods, Sandbox};

/// How many deleted pods are remembered, for a container that the kubelet creates too late.
const TOMBSTONES: usize = 1024;

#[derive(Clone)]
pub struct Listing {
    pub uid: String,
    /// It is being deleted, with this grace period.
    pub deleting: Option<Duration>,
    /// The runtime's UID for the static pod of which this is the mirror.
    pub mirrors: Option<String>,
    pub spec: Spec,
}

/// What only a pod's spec tells.
#[derive(Clone)]
pub struct Spec {
    /// Its containers, in the order in which they start.
    pub members: Vec<Member>,
    /// Its requests.
    pub memory: Memory,
    /// It has resources of its own, which its containers share.
    pub pools_resources: bool,
    /// The extended resources that it asks for, until the kubelet has admitted it.
    pub awaited: Vec<String>,
    pub annotations: BTreeMap<String, String>,
    pub claims: Vec<ClaimName>,
}

#[derive(Clone)]
pub struct Member {
    pub name: String,
    /// It is an init container, and no sidecar.
    pub is_init: bool,
    /// The exclusive CPUs that it will ask for.
    pub cpus: Option<usize>,
}

pub enum News {
    /// Every pod of the node, as of no earlier than this moment.
    Listed(Moment, Vec<Listing>),
    Seen(Listing),
    Deleted(Listing),
    Claim(ClaimName, Claim),
    /// The watch is on, or why it is not.
    Watching(Result<(), String>),
}

pub(super) struct Api {
    pods: HashMap<String, Option<Duration>>,
    /// By the UID that the runtime knows.
    specs: HashMap<String, Spec>,
    /// Those that the specs name, once they have been read.
    pub claims: BTreeMap<ClaimName, Claim>,
    /// It has shown one of the runtime's pods, so it was asked about the right node.
    knows_node: bool,
    deleted: VecDeque<String>,
    /// When the latest list was asked for.
    listed: Option<Moment>,
    pub watching: Result<(), String>,
}

impl Default for Api {
    fn default() -> Self {
        let watching = Err("it has yet to answer".to_owned());
        Self {
            pods: HashMap::new(),
            specs: HashMap::new(),
            claims: BTreeMap::new(),
            knows_node: false,
            deleted: VecDeque::new(),
            listed: None,
            watching,
        }
    }
}

impl Api {
    pub fn spec(&self, sandbox: &Sandbox) -> Option<&Spec> {
        self.specs.get(&sandbox.uid)
    }

    pub fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.specs.values()
    }

    fn forget_unused_claims(&mut self) {
        let used: BTreeSet<_> = self.specs.values().flat_map(|spec| &spec.claims).collect();
        self.claims.retain(|name, _| used.contains(name));
    }

    /// Returns the UID that the runtime knows.
    fn note(&mut self, Listing { uid, deleting, mirrors, spec }: Listing) -> String {
        let known_as = mirrors.unwrap_or_else(|| uid.clone());
        self.pods.insert(uid, deleting);
        self.specs.insert(known_as.clone(), spec);
        known_as
    }
}

impl Pods {
    pub fn hear(&mut self, ledger: &Ledger, news: News) {
        let mut concerned = match news {
            News::Watching(state) => return self.api.watching = state,
            News::Listed(at, pods) => {
                (self.api.pods, self.api.specs) = Default::default();
                for pod in pods {
                    self.outbox.read_claims(&pod.spec.claims);
                    self.api.note(pod);
                }
                self.api.forget_unused_claims();
                self.api.listed = Some(at);
                self.whose(|_| true)
            }
            News::Seen(pod) => {
                if !self.api.pods.contains_key(&pod.uid) {
                    self.outbox.read_claims(&pod.spec.claims);
                }
                let uid = self.api.note(pod);
                self.whose(|sandbox| sandbox.uid == uid)
            }
            News::Deleted(Listing { uid, mirrors, .. }) => {
                self.api.specs.remove(mirrors.as_ref().unwrap_or(&uid));
                self.api.forget_unused_claims();
                self.api.pods.remove(&uid);
                self.api.deleted.truncate(TOMBSTONES - 1);
                self.api.deleted.push_front(uid.clone());
                self.whose(|sandbox| sandbox.uid == uid)
            }
            News::Claim(name, claim) => {
                self.api.claims.insert(name.clone(), claim);
                self.whose(|sandbox| {
                    self.api.spec(sandbox).is_some_and(|spec| spec.claims.contains(&name))
                })
            }
        };
        if self.recognise_node() {
            concerned = self.whose(|_| true);
        }
        for id in concerned {
            ledger.hold(id).into_iter().for_each(|hold| self.reshare(ledger, hold));
            self.tell_fate(ledger, id);
            if let Some(hold) = ledger.hold(id).filter(|hold| hold.is_live_pod()) {
                self.reweigh(hold);
                self.drop_ended(hold);
                self.unthrottle(hold);
            }
        }
        // Every deletion in a list comes before any pod that it lets share.
        self.inputs.make_contiguous().sort_by_key(|input| matches!(input, Input::Confirm(_)));
    }

    fn whose(&self, is_meant: impl Fn(&Sandbox) -> bool) -> Vec<HoldId> {
        self.pods
            .iter()
            .filter(|(_, pod)| is_meant(&pod.record.sandbox))
            .map(|(id, _)| *id)
            .collect()
    }

    /// Returns whether the API server and the runtime have just come to have a pod in common.
    fn recognise_node(&mut self) -> bool {
        let is_new = !self.api.knows_node
            && self.pods.values().any(|pod| self.api.spec(&pod.record.sandbox).is_some());
        self.api.knows_node |= is_new;
        is_new
    }

    /// [`Self::tell_fate`] for a pod that the runtime has just shown.
    pub(super) fn tell_first_fate(&mut self, ledger: &Ledger, id: HoldId) {
        let others = if self.recognise_node() { self.whose(|_| true) } else { Vec::new() };
        others
            .into_iter()
            .filter(|other| *other != id)
            .chain([id])
            .for_each(|id| self.tell_fate(ledger, id));
        self.inputs.make_contiguous().sort_by_key(|input| matches!(input, Input::Confirm(_)));
    }

    /// Whether the node's name seems to be wrong.
    pub(super) fn is_unrecognised(&self) -> bool {
        self.api.listed.is_some()
            && !self.api.knows_node
            && self.pods.values().any(|pod| !pod.record.sandbox.is_static)
    }

    /// Tells the ledger what is known of a pod and it does not know yet. The hold may be on its way there.
    fn tell_fate(&mut self, ledger: &Ledger, id: HoldId) {
        let (Some(record), hold) = (self.record(id), ledger.hold(id)) else { return };
        let confirmed =
            hold.is_some_and(|hold| hold.request.allocator == Allocator::KubeletConfirmed);
        let confirm = (!confirmed).then_some(Input::Confirm(id));
        let deleted = |grace, force| Some(Input::Drain { id, cause: Cause::Deleted, grace, force });
        // The pod was in the API server before it had a hold, so a later list would have it.
        let missed = self.api.knows_node
            && self.api.listed.zip(hold).is_some_and(|(at, hold)| confirmed || hold.submitted < at);
        let input = match self.api.pods.get(&record.sandbox.uid) {
            _ if record.sandbox.is_static => confirm,
            Some(None) => confirm.filter(|_| self.knows_claims(&record.sandbox)),
            // The kubelet keeps to the first grace period when a forced deletion follows.
            Some(Some(grace)) => deleted(Some(*grace).filter(|grace| !grace.is_zero()), false),
            None if missed || self.api.deleted.contains(&record.sandbox.uid) => deleted(None, true),
            None => None,
        };
        self.inputs.extend(input);
    }

    /// An adopted pod that the last list lacks was deleted, or the watch is behind. A new list tells which.
    pub fn resolve_unknown(&self, ledger: &Ledger) {
        let unknown = |id| {
            ledger
                .hold(id)
                .is_some_and(|it| it.request.allocator == Allocator::Kubelet && !it.forgotten)
        };
        if self.api.listed.is_some() && self.pods.keys().copied().any(unknown) {
            self.outbox.list_again();
        }
    }
}
