//! Carries out the pod policy's requests for Leases, and wakes it when one that it waits for changes.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, future};
use kube::ResourceExt;
use kube::api::WatchParams;
use resource_manager::pods::{LeaseAnswer, LeaseEvent, LeaseRequest, OtherWriter, Writer};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::client::{Error, follow, request, retry};
use super::objects::{self, Kind, Objects, content, holder, label_value};
use super::writers::{self, Content, POD, UID, lease_name, volume_label};
use crate::engine::Handle;
use crate::kubernetes::Health;
use crate::linux;

const PROBLEM: &str = "cannot use Leases, so a new pod with a single-writer network volume waits";
const PARALLEL: usize = 32;
/// A write that seemed to fail has taken effect by now, if it ever does.
const AFTER_FAILURE: Duration = Duration::from_secs(90);
const RELIST_PERIOD: Duration = Duration::from_secs(600);

pub struct Leases<'a> {
    pub objects: &'a Objects,
    pub engine: &'a Handle,
    pub health: &'a Health,
}

impl Leases<'_> {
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
                self.objects.write(lease, &content).await?;
                Ok(LeaseAnswer::Written)
            }
            LeaseRequest::Read(writer) => self.others(writer).await.map(LeaseAnswer::Read),
            LeaseRequest::Delete(_) => {
                if let Some(lease) = request(leases.get_opt(&name)).await? {
                    objects::delete(leases, &lease).await?;
                }
                Ok(LeaseAnswer::Deleted)
            }
        }
    }

    /// The pods of this node are the ledger's matter.
    async fn others(&self, writer: &Writer) -> Result<Vec<OtherWriter>, Error> {
        let Objects { client, leases, node, .. } = self.objects;
        let labels =
            BTreeSet::from_iter(writer.mounts.iter().map(|mount| volume_label(&mount.volume)));
        let lists =
            future::try_join_all(labels.iter().map(|label| objects::list(leases, label))).await?;
        let others = lists.into_iter().flatten().filter(|lease| holder(lease) != node);
        let by_name: BTreeMap<_, _> = others.map(|lease| (lease.name_any(), lease)).collect();
        let others = Vec::from_iter(by_name.into_values());
        writers::describe(client, &others, |other| other.conflict(writer).is_some()).await
    }

    /// Lets the pod policy mend what a late write, or somebody else, has done to this node's Leases.
    async fn relist(&self, failed: &Notify) {
        let selector = format!("{},{}", Kind::Writer.selector(), self.objects.selector());
        let mut node_uid = self.objects.node_uid.subscribe();
        loop {
            let list = async || objects::list(&self.objects.leases, &selector).await;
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
