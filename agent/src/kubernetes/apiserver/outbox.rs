//! The engine's end of the API server. Nothing here blocks.

use std::collections::BTreeSet;
use std::sync::Mutex;

use resource_manager::pods::{ApiRequest, DraDevice, LeaseRequest, PodManager, Steering};
use resource_manager::{Device, Hold, Ledger};
use tokio::sync::{Notify, mpsc, watch};

use super::claims::Queue;
use super::events::Notice;
use super::node::Marks;
use super::report::{Incident, Incidents};
use crate::explain;
use crate::kubernetes::NodeHost;
use crate::util::text::printable;
use crate::util::{lock, publish};

/// The most Events, and incidents, that wait to be sent. Without the annotation, the kubelet still retries by itself.
const BACKLOG: usize = 1024;
/// The most stuck pods that the node's condition names.
const MAX_STUCK_NAMED: usize = 8;

pub struct Outbox {
    pub node_name: String,
    pub notices: mpsc::Sender<Notice>,
    /// A pod has at most one in here.
    leases: mpsc::UnboundedSender<LeaseRequest>,
    incidents: Mutex<Incidents>,
    pub(super) relist: Notify,
    pub(super) step: Notify,
    pub(super) claims: Queue,
    pub(super) resource_claims: Queue,
    pub(super) marks: watch::Sender<Marks>,
    pub(super) awaited_volumes: watch::Sender<BTreeSet<String>>,
    pub(super) dra_devices: watch::Sender<BTreeSet<DraDevice>>,
    /// Those that the kubelet takes for free.
    pub devices: watch::Sender<BTreeSet<Device>>,
}

/// The other ends of its queues.
pub struct Queues {
    pub notices: mpsc::Receiver<Notice>,
    pub leases: mpsc::UnboundedReceiver<LeaseRequest>,
    pub incidents: mpsc::Receiver<Incident>,
}

impl Outbox {
    pub(super) fn new(node_name: String) -> (Self, Queues) {
        let (notices, incidents) = (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
        let leases = mpsc::unbounded_channel();
        let outbox = Self {
            node_name,
            notices: notices.0,
            leases: leases.0,
            incidents: Mutex::new(Incidents::new(incidents.0)),
            relist: Notify::new(),
            step: Notify::new(),
            claims: Queue::default(),
            resource_claims: Queue::default(),
            marks: watch::Sender::default(),
            awaited_volumes: watch::Sender::default(),
            dra_devices: watch::Sender::default(),
            devices: watch::Sender::default(),
        };
        (outbox, Queues { notices: notices.1, leases: leases.1, incidents: incidents.1 })
    }

    pub fn send(&self, ledger: &Ledger, request: ApiRequest) {
        let notice = match request {
            ApiRequest::Relist => return self.relist.notify_one(),
            ApiRequest::ReadClaims(names) => return self.claims.add(names),
            ApiRequest::ReadAllocations(names) => return self.resource_claims.add(names),
            ApiRequest::Lease(request) => return drop(self.leases.send(request)),
            ApiRequest::Refused(id, pod, refusal) => Notice::refused(ledger, id, pod, &refusal),
            ApiRequest::Warn(id, pod, warning) => Notice::warned(ledger, id, pod, &warning),
            ApiRequest::Retry(pod) => Notice::Cleared(pod),
        };
        let _ = self.notices.try_send(notice);
    }

    /// Passes on what the cluster is to be shown of the pods, at the end of a step.
    pub fn follow(&self, pods: &PodManager<NodeHost>, ledger: &Ledger) {
        let describe = |hold: &Hold| {
            Some(format!("{} still holds {}", hold.request.name, explain::grant(hold.grant()?)))
        };
        let stuck: Vec<_> = pods.stuck(ledger).filter_map(describe).take(MAX_STUCK_NAMED).collect();
        let Steering { avoid_node, dra_devices, devices } = pods.steering(ledger);
        publish(&self.marks, Marks { stuck: printable(stuck.join("; ")), avoid: avoid_node });
        publish(&self.dra_devices, dra_devices);
        publish(&self.devices, devices);
        publish(&self.awaited_volumes, pods.awaited_volumes());
        lock(&self.incidents).follow(pods, ledger);
        self.step.notify_one();
    }
}
