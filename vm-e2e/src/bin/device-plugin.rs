//! A kubelet device plugin for tests: `device-plugin NAME=DEVICE...`.
//!
//! Each argument is the resource `holdover.test/NAME`, with one device: a node's path or a CDI name.
//! The resource `shared` offers its device three times, as a time-sliced GPU is.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::codegen::BoxStream;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};

use self::api::device_plugin_server::{DevicePlugin, DevicePluginServer};
use self::api::registration_client::RegistrationClient;
use self::api::*;

#[allow(clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("v1beta1");
}

const DIR: &str = "/var/lib/kubelet/device-plugins";

#[derive(Clone)]
struct Resource {
    name: String,
    device: String,
}

#[tonic::async_trait]
impl DevicePlugin for Resource {
    async fn get_device_plugin_options(&self, _: Request<Empty>) -> tonic::Result<Response<Empty>> {
        Ok(Response::new(Empty {}))
    }

    type ListAndWatchStream = BoxStream<Devices>;

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> tonic::Result<Response<BoxStream<Devices>>> {
        let device = |n: u8| Device { id: n.to_string(), health: "Healthy".into() };
        let devices = (0..if self.name == "shared" { 3 } else { 1 }).map(device).collect();
        let once = tokio_stream::once(Ok::<_, Status>(Devices { devices }));
        Ok(Response::new(Box::pin(once.chain(tokio_stream::pending()))))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> tonic::Result<Response<AllocateResponse>> {
        let node = |path: &str| DeviceSpec {
            container_path: path.into(),
            host_path: path.into(),
            permissions: "rw".into(),
        };
        let mut allocation = Allocation::default();
        if self.device.starts_with('/') {
            allocation.devices = vec![node(&self.device), node("/dev/vfio/vfio")];
        } else {
            allocation.cdi_devices = vec![CdiDevice { name: self.device.clone() }];
        }
        let containers = vec![allocation; request.get_ref().containers.len()];
        Ok(Response::new(AllocateResponse { containers }))
    }
}

/// Returns when the kubelet has removed the socket, as it does when it starts.
async fn offer(resource: &Resource) -> Result<()> {
    let socket = Path::new(DIR).join(&resource.name);
    let _ = std::fs::remove_file(&socket);
    let incoming =
        tokio_stream::wrappers::UnixListenerStream::new(tokio::net::UnixListener::bind(&socket)?);
    let serve =
        Server::builder().serve_with_incoming(DevicePluginServer::new(resource.clone()), incoming);
    let register = async {
        let kubelet = Endpoint::try_from(format!("unix://{DIR}/kubelet.sock"))?.connect().await?;
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: resource.name.clone(),
            resource_name: format!("holdover.test/{}", resource.name),
        };
        RegistrationClient::new(kubelet).register(request).await?;
        while socket.exists() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    };
    tokio::select! {
        served = serve => Ok(served?),
        registered = register => registered,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut offers = JoinSet::new();
    for arg in std::env::args().skip(1) {
        let (name, device) = arg.split_once('=').context("write NAME=DEVICE")?;
        let resource = Resource { name: name.into(), device: device.into() };
        offers.spawn(async move {
            loop {
                if let Err(error) = offer(&resource).await {
                    eprintln!("{}: {error}", resource.name);
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }
    offers.join_all().await;
    Ok(())
}
