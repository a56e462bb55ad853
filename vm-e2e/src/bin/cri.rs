//! Calls the runtime as the kubelet does, whichever runtime it is.

use anyhow::{Context, Result};
use clap::Parser;
use tonic::transport::Endpoint;

use self::api::runtime_service_client::RuntimeServiceClient;
use self::api::{Linux, StatusRequest, Update};

#[allow(clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("runtime.v1");
}

#[derive(Parser)]
enum Call {
    /// Move a container, which the CPU manager does to a forgotten pod's only in a race that no test can order
    Move { container_id: String, cpuset_cpus: String },
    /// Print a container's CPUs by the runtime's record. Fails if there is no such container
    Cpus { container_id: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let channel = Endpoint::from_static("unix:///run/cri.sock").connect().await?;
    let mut runtime = RuntimeServiceClient::new(channel);
    match Call::parse() {
        Call::Move { container_id, cpuset_cpus } => {
            let update = Update { container_id, linux: Some(Linux { cpuset_cpus }) };
            runtime.update_container_resources(update).await?;
        }
        Call::Cpus { container_id } => {
            let reply = runtime.container_status(StatusRequest { container_id }).await?;
            let linux = reply.into_inner().status.and_then(|status| status.resources?.linux);
            println!("{}", linux.context("the runtime gives no resources")?.cpuset_cpus);
        }
    }
    Ok(())
}
