//! Carries out the pod policy's requests for Leases, and wakes it when one that it waits for changes.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, future};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::WatchParams;
use kube::{Resource, ResourceExt};
use resource_manager::pods::{
    LeaseAnswer, LeaseEvent, LeaseRequest, OtherWriter, Writer, WriterState,
};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::client::{AFTER_FAILURE, Error, follow, request, retry};
use super::objects::{self, KIND, Kind, Objects, content, holder, label_value};
use super::writers::{self, Content, POD, UID, lease_name, volume_label};
use crate::engine::Handle;
use crate::kubernetes::Health;
use crate::linux;
use crate::util::lock;

const PROBLEM: &str = "cannot use Leases, so a new pod with a single-writer network volume waits";
const PARALLEL: usize = 32;
/// A pod that waits for this many need not know what has become of the others' nodes.
const MAX_NAMED: usize = 4;
const RELIST_PERIOD: Duration = Duration::from_secs(600);

pub struct Leases<'a> {
    objects: &'a Objects,
    engine: &'a Handle,
    health: &'a Health,
    /// The resource version of each pod's Lease, by its UID. A read that is no older has every earlier Lease.
    written: Mutex<BTreeMap<String, String>>,
}

impl<'a> Leases<'a> {
    pub fn new(objects: &'a Objects, engine: &'a Handle, health: &'a Health) -> Self {
        Self { objects, engine, health, written: Mutex::default() }
    }

    /// Never returns. `awaited` has the volumes that pods wait for.
    pub async fn serve(
        &self,
        requests: mpsc::UnboundedReceiver<LeaseRequest>,
        awaited: watch::Receiver<BTreeSet<String>>,
    ) {
        // The last agent's writes count as failed.
        let failed = Notify::new();
        failed.notify_one();
        let answer = async |request: LeaseRequest| {
            let answer = self.carry_out(&request).await;
            self.health.record(PROBLEM, &answer);
            let answer = answer.inspect_err(|_| failed.notify_one());
            let answer = answer.unwrap_or_else(|error| LeaseAnswer::Failed(error.to_string()));
            self.engine.send(LeaseEvent::Answered(request.uid().to_owned(), answer)).await;
        };
        let answers = UnboundedReceiverStream::new(requests).for_each_concurrent(PARALLEL, answer);
        tokio::join!(answers, self.relist(&failed), self.watch(awaited));
    }

    async fn carry_out(&self, asked: &LeaseRequest) -> Result<LeaseAnswer, Error> {
        let Objects { leases, node, .. } = self.objects;
        let name = lease_name(asked.uid(), node);
        match asked {
            LeaseRequest::Write(writer) => {
                let mut lease = self.objects.lease(Kind::Writer, name)?;
                let volumes =
                    writer.mounts.iter().map(|mount| (volume_label(&mount.volume), String::new()));
                let pod =
                    [(POD.into(), label_value(&writer.label())), (UID.into(), writer.uid.clone())];
                lease.labels_mut().extend(volumes.chain(pod));
                let content = Content { writer: writer.clone(), boot_id: linux::boot_id()? };
                let version = self.objects.write(lease, &content).await?.resource_version();
                lock(&self.written).extend(version.map(|version| (writer.uid.clone(), version)));
                Ok(LeaseAnswer::Written)
            }
            LeaseRequest::Read(writer) => self.others(writer).await.map(LeaseAnswer::Read),
            LeaseRequest::Delete(uid) => {
                if let Some(lease) = request(leases.get_opt(&name)).await? {
                    objects::delete(leases, &lease).await?;
                }
                lock(&self.written).remove(uid);
                Ok(LeaseAnswer::Deleted)
            }
        }
    }

    /// The pods of this node are the ledger's matter.
    async fn others(&self, writer: &Writer) -> Result<Vec<OtherWriter>, Error> {
        let Objects { client, leases, node, .. } = self.objects;
        let labels =
            BTreeSet::from_iter(writer.mounts.iter().map(|mount| volume_label(&mount.volume)));
        let version = lock(&self.written).get(&writer.uid).cloned();
        let lists =
            labels.iter().map(|label| objects::list_cached(leases, label, version.as_deref()));
        let lists = future::try_join_all(lists).await?;
        let is_own = |lease: &Lease| Kind::Writer.is(lease) && holder(lease) == node;
        let found = lists.into_iter().flatten().filter(|lease| !is_own(lease));
        let found = Vec::from_iter(
            BTreeMap::from_iter(found.map(|lease| (lease.name_any(), lease))).into_values(),
        );
        let conflicts = |other: &OtherWriter| other.conflict(writer).is_some();
        let others = writers::describe(client, &found, conflicts, MAX_NAMED).await?;
        for (other, lease) in others.iter().zip(found.iter().filter(|lease| Kind::Writer.is(lease)))
        {
            if other.is_forgotten
                && other.state == WriterState::OutOfService
                && !writers::has_ended(lease, &found)
            {
                self.record_end(lease, &other.writer.uid).await?;
            }
        }
        Ok(others)
    }

    /// A remediator takes the taint off again though the node may never return, and only that node can delete its Lease.
    /// The copy is found by the same labels, and is collected with the original.
    async fn record_end(&self, original: &Lease, uid: &str) -> Result<(), Error> {
        let mut copy =
            self.objects.lease(Kind::Ended, format!("ended-{uid}.{}", self.objects.node))?;
        *copy.labels_mut() = original.labels().clone();
        copy.labels_mut().insert(KIND.into(), Kind::Ended.name().into());
        copy.metadata.owner_references = Some(Vec::from_iter(original.owner_ref(&())));
        self.objects.write(copy, &content::<Content>(original)?).await.map(drop)
    }

    /// Lets the pod policy mend what a late write, or somebody else, has done to this node's Leases.
    async fn relist(&self, failed: &Notify) {
        let selector = format!("{},{}", Kind::Writer.selector(), self.objects.selector());
        let (leases, mut node_uid) = (&self.objects.leases, self.objects.node_uid.subscribe());
        // The first must have every Lease that an earlier agent wrote.
        for is_first in iter::once(true).chain(iter::repeat(false)) {
            let list = async || match is_first {
                true => objects::list(leases, &selector).await,
                false => objects::list_cached(leases, &selector, None).await,
            };
            let listed = retry(self.health, PROBLEM, list).await;
            // One that is damaged is written again, or deleted.
            let read = |lease| match content::<Content>(lease) {
                Ok(Content { writer, .. }) => Some(writer),
                Err(_) => {
                    Some(Writer { uid: lease.labels().get(UID)?.clone(), ..Writer::default() })
                }
            };
            self.engine.send(LeaseEvent::Listed(listed.iter().filter_map(read).collect())).await;
            let doubt = async {
                failed.notified().await;
                sleep(AFTER_FAILURE).await;
            };
            tokio::select! {
                () = doubt => {}
                () = sleep(RELIST_PERIOD) => {}
                Ok(()) = node_uid.changed() => failed.notify_one(),
            }
        }
    }

    async fn watch(&self, mut awaited: watch::Receiver<BTreeSet<String>>) {
        let watch = async |volume: String| {
            let params = WatchParams::default().labels(&volume_label(&volume));
            let mut changes = pin!(follow(&self.objects.leases, params));
            while changes.next().await.is_some() {
                self.engine.send(LeaseEvent::Changed(volume.clone())).await;
            }
        };
        loop {
            let volumes = awaited.borrow_and_update().clone();
            tokio::select! {
                _ = future::join_all(volumes.iter().cloned().map(watch)), if !volumes.is_empty() => {}
                _ = awaited.changed() => {}
            }
        }
    }
}
