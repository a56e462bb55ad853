//! The kubelet device plugin: offers a class as a resource, and steers each pod to members that are really free.
//!
//! It only advises. Whatever the kubelet then assigns is guarded at the gate, as any plugin's device is.

mod offer;
mod service;
mod withhold;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use futures_util::stream::poll_fn;
use hyper_util::rt::TokioIo;
use resource_manager::{ClassName, Device};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::{Endpoint, Server};
use tracing::info;

use self::api::device_plugin_server::DevicePluginServer;
use self::api::registration_client::RegistrationClient;
use self::service::{OPTIONS, Plugin};
use self::withhold::Withholder;
use super::Health;
use super::apiserver::Objects;
use super::kubelet::DEVICE_PLUGINS;
use crate::devices::{Inventory, Scanner};
use crate::engine::Handle;
use crate::linux::host;
use crate::util::text::reason;

#[allow(clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("v1beta1");
}

/// A kubelet that has just started fails the pods whose devices are not back yet, so this is short.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot reach the kubelet in {DEVICE_PLUGINS}: {}", reason(.0))]
    Connect(io::Error),
    #[error("cannot listen in {DEVICE_PLUGINS}: {}", reason(.0))]
    Listen(io::Error),
    #[error("the kubelet turned it down: {0}")]
    Refused(String),
    #[error("the kubelet does not answer")]
    Timeout,
    #[error("its socket has failed")]
    Socket,
    #[error("the kubelet has closed the connection")]
    Closed,
}

/// Keeps each class that has a resource registered, with those of its members that are `held` as unhealthy. Never returns.
pub async fn serve(
    scanner: &Arc<Scanner>,
    engine: &Handle,
    inventory: &watch::Receiver<Inventory>,
    objects: &Objects,
    held: Option<&watch::Receiver<BTreeSet<Device>>>,
    health: &Health,
) {
    let classes = scanner.classes.get();
    let offer = async |(class, resource): (&ClassName, &str)| {
        let unhealthy = &watch::Sender::default();
        let plugin = Plugin {
            class: class.clone(),
            resource: resource.to_owned(),
            scanner: scanner.clone(),
            engine: engine.clone(),
            inventory: inventory.clone(),
            unhealthy: unhealthy.subscribe(),
            known: Arc::default(),
            listeners: watch::Sender::new(0),
        };
        let withholder = Withholder { class, resource, objects, engine, inventory, unhealthy };
        let withhold = held.map(|held| withholder.serve(held.clone(), health));
        tokio::join!(keep_registered(plugin, health), OptionFuture::from(withhold));
    };
    futures_util::future::join_all(classes.resources().map(offer)).await;
    std::future::pending().await
}

async fn keep_registered(plugin: Plugin, health: &Health) {
    let Plugin { class, resource, .. } = &plugin;
    let problem = format!("{resource} is not offered");
    loop {
        let on_registered = || {
            info!("class {class} is offered to the kubelet as {resource}");
            health.clear(&problem);
        };
        let Err(error) = session(plugin.clone(), resource, on_registered).await;
        health.fail(&problem, &error);
        let is_refusal = matches!(error, Error::Refused(_) | Error::Timeout | Error::Socket);
        tokio::time::sleep(if is_refusal { PAUSE_AFTER_REFUSAL } else { PAUSE }).await;
    }
}

/// One registration, until the kubelet stops listening to it.
async fn session(
    mut plugin: Plugin,
    resource: &str,
    on_registered: impl FnOnce(),
) -> Result<Infallible, Error> {
    let dir = open_dir().map_err(Error::Connect)?;
    let within = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string());
    // First, because a kubelet empties the directory before it listens.
    let mut kubelet =
        Some(UnixStream::connect(within.join("kubelet.sock")).await.map_err(Error::Connect)?);
    let endpoint = format!("holdover-{}.sock", plugin.class);
    let socket = Socket(&within.join(&endpoint));
    let _ = std::fs::remove_file(socket.0);
    let listener = UnixListener::bind(socket.0).map_err(Error::Listen)?;

    let (listeners, mut count) = watch::channel(0);
    plugin.listeners = listeners;
    let incoming = poll_fn(|cx| listener.poll_accept(cx).map_ok(|(stream, _)| stream).map(Some));
    let served = Server::builder().serve_with_incoming(DevicePluginServer::new(plugin), incoming);
    let register = async {
        let connect = tower::service_fn(move |_| {
            let stream = kubelet.take().ok_or(io::Error::from(io::ErrorKind::NotConnected));
            std::future::ready(stream.map(TokioIo::new))
        });
        let channel =
            Endpoint::from_static("http://localhost").connect_with_connector(connect).await;
        let request = api::RegisterRequest {
            version: "v1beta1".into(),
            endpoint: endpoint.clone(),
            resource_name: resource.into(),
            options: Some(OPTIONS),
        };
        let channel = channel.map_err(|error| Error::Refused(error.to_string()))?;
        let registered = RegistrationClient::new(channel).register(request).await;
        registered.map_err(|status| Error::Refused(status.message().to_owned()))?;
        count.wait_for(|count| *count > 0).await.map(drop).map_err(|_| Error::Socket)
    };
    tokio::pin!(served);
    tokio::select! {
        registered = timeout(TIMEOUT, register) => registered.map_err(|_| Error::Timeout)??,
        _ = &mut served => return Err(Error::Socket),
    }
    on_registered();
    tokio::select! {
        _ = count.wait_for(|count| *count == 0) => {}
        _ = served => {}
    }
    Err(Error::Closed)
}

/// Symbolic links lead where they do for the kubelet.
fn open_dir() -> io::Result<File> {
    let (root, flags) =
        (File::open(host::path("/"))?, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    Ok(openat2(root, DEVICE_PLUGINS, flags, Mode::empty(), ResolveFlags::IN_ROOT)?.into())
}

struct Socket<'a>(&'a Path);

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}
