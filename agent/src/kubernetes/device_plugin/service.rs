//! The kubelet's calls about one class. It makes them while it admits a pod, so none waits for a device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use resource_manager::{ClassName, Device, DeviceQuery, DeviceState};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::api::device_plugin_server::DevicePlugin;
use super::api::{self, Choices};
use super::offer;
use crate::devices::{Inventory, ScanContext, Scanner};
use crate::engine::{Command, Engine, Handle};
use crate::kubernetes::Pods;
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::lock;

pub const OPTIONS: api::Options = api::Options { get_preferred_allocation_available: true };
/// After this, advice rests on the ledger alone.
const SCAN_TIMEOUT: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Plugin {
    pub class: ClassName,
    pub resource: String,
    pub scanner: Arc<Scanner>,
    pub engine: Handle,
    pub inventory: watch::Receiver<Inventory>,
    /// The members that the scheduler no longer counts.
    pub unhealthy: watch::Receiver<BTreeSet<Device>>,
    /// Every member that was ever offered, by its id. The kubelet may yet ask for one that has gone.
    pub known: Arc<Mutex<BTreeMap<String, Device>>>,
    /// How many lists the kubelet is watching.
    pub listeners: watch::Sender<usize>,
}

struct Listener(watch::Sender<usize>);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Plugin {
    fn list(&self) -> api::Devices {
        let (inventory, unhealthy) = (self.inventory.borrow(), self.unhealthy.borrow());
        let members = inventory.get(&self.class).map_or(&[][..], Vec::as_slice);
        let mut known = lock(&self.known);
        known.extend(members.iter().map(|member| (offer::id(member).to_owned(), member.clone())));
        let device = |(id, device): (&String, &Device)| api::Device {
            id: id.clone(),
            health: if members.contains(device) && !unhealthy.contains(device) {
                "Healthy"
            } else {
                "Unhealthy"
            }
            .into(),
            topology: device
                .numa
                .map(|node| api::Topology { nodes: vec![api::NumaNode { id: node.into() }] }),
        };
        api::Devices { devices: known.iter().map(device).collect() }
    }

    fn devices(&self, ids: &[String]) -> Vec<Device> {
        let known = lock(&self.known);
        ids.iter().filter_map(|id| known.get(id).cloned()).collect()
    }

    async fn prefer(&self, choice: api::Choice) -> Option<api::Ids> {
        let (mut offered, fixed) =
            (self.devices(&choice.available), self.devices(&choice.must_include));
        offered.sort();
        let context = self.engine.send(GetScanContext).await?;
        let unheld =
            offered.iter().filter(|one| !context.held.iter().any(|held| held.conflicts_with(one)));
        let (unheld, inventory) = (unheld.cloned().collect(), self.inventory.borrow().clone());
        // On a task of its own, so that a scan that overruns still ends in good order.
        let scanner = self.scanner.clone();
        let scan = tokio::spawn(async move { scanner.inspect(unheld, &inventory, context).await });
        let states =
            timeout(SCAN_TIMEOUT, scan).await.ok().and_then(Result::ok).unwrap_or_default();
        let (count, resource) = (usize::try_from(choice.size).unwrap_or(0), self.resource.clone());
        self.engine.send(Prefer { resource, count, offered, fixed, states }).await
    }
}

/// The kubelet waits for these two, so they are no queries.
struct GetScanContext;

impl Command for GetScanContext {
    type Reply = Arc<ScanContext>;
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) -> Arc<ScanContext> {
        engine.scan_context()
    }
}

/// Chooses `count` of the `offered` devices, `fixed` among them.
struct Prefer {
    resource: String,
    count: usize,
    offered: Vec<Device>,
    fixed: Vec<Device>,
    states: BTreeMap<Device, DeviceState>,
}

impl Command for Prefer {
    type Reply = api::Ids;
    const IS_URGENT: bool = true;

    fn execute(self, engine: &mut Engine) -> api::Ids {
        let ledger = engine.ledger();
        let cpus_beside =
            engine.get::<Pods>().and_then(|pods| pods.manager.cpus_beside(ledger, &self.resource));
        let query = DeviceQuery { count: self.count, cpus_beside };
        let (offered, fixed) = (Vec::from_iter(&self.offered), Vec::from_iter(&self.fixed));
        let chosen = ledger.prefer(&offered, fixed, query, &self.states);
        api::Ids { ids: chosen.into_iter().map(|device| offer::id(device).to_owned()).collect() }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    async fn get_device_plugin_options(&self, _: Request<api::Empty>) -> Reply<api::Options> {
        Ok(Response::new(OPTIONS))
    }

    type ListAndWatchStream = BoxStream<api::Devices>;

    async fn list_and_watch(&self, _: Request<api::Empty>) -> Reply<Self::ListAndWatchStream> {
        self.listeners.send_modify(|count| *count += 1);
        let (this, listener) = (self.clone(), Listener(self.listeners.clone()));
        let members = WatchStream::new(self.inventory.clone()).map(drop);
        let health = WatchStream::from_changes(self.unhealthy.clone()).map(drop);
        let lists = members.merge(health).map(move |()| {
            let _until_the_stream_ends = &listener;
            Ok(this.list())
        });
        Ok(Response::new(Box::pin(lists)))
    }

    /// An error would fail the pod. No advice leaves the choice to the kubelet.
    async fn get_preferred_allocation(&self, all: Request<Choices>) -> Reply<api::PerContainer> {
        let mut containers = Vec::new();
        for choice in all.into_inner().containers {
            containers.push(self.prefer(choice).await.unwrap_or_default());
        }
        Ok(Response::new(api::PerContainer { containers }))
    }

    async fn allocate(&self, request: Request<api::PerContainer>) -> Reply<api::Allocations> {
        let mut containers = Vec::new();
        for api::Ids { ids } in request.into_inner().containers {
            let (devices, class) = (self.devices(&ids), self.class.clone());
            if devices.len() < ids.len() {
                return Err(Status::not_found(format!(
                    "holdover: class {class} has never had one of {ids:?}"
                )));
            }
            let least = offer::allocation(&class, &devices, |_| Vec::new());
            let whole = run_with_deadline(Kind::Gate, &self.class, move || {
                offer::allocation(&class, &devices, offer::more_nodes)
            });
            containers.push(whole.await.unwrap_or(least));
        }
        Ok(Response::new(api::Allocations { containers }))
    }
}
