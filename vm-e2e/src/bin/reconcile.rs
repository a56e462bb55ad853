//! `reconcile CONTAINER CPUS` makes the call by which the kubelet's CPU manager moves a container.
//!
//! The kubelet makes it for a pod that it has forgotten only in a race, which no test can order.

use anyhow::{Result, bail};
use tonic::transport::Endpoint;

use self::api::runtime_service_client::RuntimeServiceClient;
use self::api::{Resources, Update};

#[allow(clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("runtime.v1");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Ok([_, container_id, cpuset_cpus]) = <[_; 3]>::try_from(Vec::from_iter(std::env::args()))
    else {
        bail!("write: reconcile CONTAINER CPUS");
    };
    let runtime = Endpoint::from_static("unix:///run/cri.sock").connect().await?;
    let update = Update { container_id, linux: Some(Resources { cpuset_cpus }) };
    RuntimeServiceClient::new(runtime).update_container_resources(update).await?;
    Ok(())
}
