//! The kubelet device plugin: offers a class as a resource, and steers each pod to members that are really free.
//!
//! It only advises. Whatever the kubelet then assigns is guarded at the gate, as any plugin's device is.
//!
//! | File | Job |
//! | --- | --- |
//! | `service.rs` | The kubelet's calls |
//! | `offer.rs` | What a container is given for a device |

mod offer;
mod service;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use resource_manager::ClassName;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::{Endpoint, Server};
use tracing::{info, warn};

use self::api::device_plugin_server::DevicePluginServer;
use self::api::registration_client::RegistrationClient;
use self::service::{OPTIONS, Plugin};
use crate::devices::Scanner;
use crate::engine::Handle;
use crate::linux::host;
use crate::util::text::reason;

#[allow(clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("v1beta1");
}

/// The kubelet uses this whatever its own directory is.
pub const DIR: &str = "/var/lib/kubelet/device-plugins";
/// A kubelet that has just started fails the pods whose devices are not back yet, so this is short.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(20);

/// Keeps each class that has a resource registered. Never returns.
pub async fn serve(scanner: &Arc<Scanner>, engine: &Handle) {
    let classes = scanner.classes.get();
    let each = classes.resources().map(|(class, resource)| keep(class, resource, scanner, engine));
    futures_util::future::join_all(each).await;
    std::future::pending().await
}

async fn keep(class: &ClassName, resource: &str, scanner: &Arc<Scanner>, engine: &Handle) {
    let Some(inventory) = engine.call(|engine| engine.follow_inventory()).await else { return };
    let plugin =
        Plugin::new(class.clone(), resource.to_owned(), scanner.clone(), engine.clone(), inventory);
    let tell = async |fault: Option<String>| {
        let resource = resource.to_owned();
        engine.with_pods(|pods, _| pods.note_plugin(resource, fault)).await;
    };
    let mut last = String::new();
    loop {
        let mut registered = false;
        let on = async || {
            info!("class {class} is offered to the kubelet as {resource}");
            registered = true;
            tell(None).await;
        };
        let Err((cause, pause)) = session(plugin.clone(), resource, on).await;
        if registered || cause != last {
            warn!("{resource} is not offered: {cause}");
            tell(Some(cause.clone())).await;
        }
        last = cause;
        tokio::time::sleep(pause).await;
    }
}

/// One registration, until the kubelet stops listening to it. Returns why, and when to try again.
async fn session(
    mut plugin: Plugin,
    resource: &str,
    on: impl AsyncFnOnce(),
) -> Result<Infallible, (String, Duration)> {
    let failed = |doing: &'static str| {
        move |error: std::io::Error| (format!("cannot {doing} in {DIR}: {}", reason(&error)), PAUSE)
    };
    let dir = open_dir().map_err(failed("reach the kubelet"))?;
    let within = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string());
    // First, because a kubelet empties the directory before it listens.
    let mut kubelet = Some(
        UnixStream::connect(within.join("kubelet.sock"))
            .await
            .map_err(failed("reach the kubelet"))?,
    );
    let endpoint = format!("holdover-{}.sock", plugin.class);
    let socket = Socket(&within.join(&endpoint));
    let _ = std::fs::remove_file(socket.0);
    let listener = UnixListener::bind(socket.0).map_err(failed("listen"))?;

    let (listeners, mut count) = watch::channel(0);
    plugin.listeners = listeners;
    let incoming = futures_util::stream::poll_fn(|context| {
        listener.poll_accept(context).map(|it| Some(it.map(|it| it.0)))
    });
    let served = Server::builder().serve_with_incoming(DevicePluginServer::new(plugin), incoming);
    let register = async {
        let connect = tower::service_fn(move |_| {
            std::future::ready(
                kubelet
                    .take()
                    .map(TokioIo::new)
                    .ok_or(std::io::Error::from(std::io::ErrorKind::NotConnected)),
            )
        });
        let channel =
            Endpoint::from_static("http://localhost").connect_with_connector(connect).await;
        let request = api::RegisterRequest {
            version: "v1beta1".into(),
            endpoint: endpoint.clone(),
            resource_name: resource.into(),
            options: Some(OPTIONS),
        };
        let mut client = RegistrationClient::new(channel.map_err(|error| error.to_string())?);
        client.register(request).await.map_err(|status| status.message().to_owned())?;
        count.wait_for(|count| *count > 0).await.map(drop).map_err(|error| error.to_string())
    };
    let follow = async {
        let outcome = timeout(TIMEOUT, register).await.unwrap_or(Err("it does not answer".into()));
        outcome
            .map_err(|cause| (format!("the kubelet turned it down: {cause}"), PAUSE_AFTER_REFUSAL))
    };
    tokio::pin!(served);
    tokio::select! {
        registered = follow => registered?,
        _ = &mut served => return Err(("its socket has failed".into(), PAUSE_AFTER_REFUSAL)),
    }
    on().await;
    tokio::select! {
        _ = count.wait_for(|count| *count == 0) => {}
        _ = served => {}
    }
    Err(("the kubelet has closed the connection".into(), PAUSE))
}

/// Symbolic links lead where they do for the kubelet.
fn open_dir() -> std::io::Result<File> {
    let (root, flags) =
        (File::open(host::path("/"))?, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
    Ok(openat2(root, DIR, flags, Mode::empty(), ResolveFlags::IN_ROOT)?.into())
}

struct Socket<'a>(&'a Path);

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}
