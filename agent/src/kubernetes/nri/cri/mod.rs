//! Finds the containers that got in while nothing was connected, before NRI lists them.
//!
//! Most runtimes list nothing until every container that they are stopping has exited, which is
//! just as long as an overlap with a holdover lasts. CRI answers at once.

mod oci;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tracing::{info, warn};

use self::runtime::v1::{self, runtime_service_client::RuntimeServiceClient};
use super::api as nri;
use super::backlog::Backlog;
use super::calls::{Calls, Subject};
use super::reading::cgroup_of;
use crate::kubernetes::pods::ContainerIds;
use crate::util::deadline::{Kind, run_with_deadline};

#[allow(clippy::all, reason = "generated")]
mod runtime {
    pub mod v1 {
        tonic::include_proto!("runtime.v1");
    }
}

/// A container that was being created at one listing runs by a later one.
const PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The kubelet's limit.
const MAX_REPLY: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("it has no socket named containerd.sock or crio.sock")]
    NoSocket,
    #[error("{0}")]
    Connect(#[from] tonic::transport::Error),
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    #[error("a status cannot be read: {0}")]
    Info(#[from] serde_json::Error),
    #[error("it does not answer")]
    Late(#[from] tokio::time::error::Elapsed),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerInfo {
    runtime_spec: oci::Spec,
}

#[derive(Deserialize)]
struct SandboxInfo {
    /// CRI-O gives none for a sandbox that has no pause process.
    #[serde(default)]
    pid: u32,
}

/// Runs until it is dropped.
pub async fn adopt_unknown(calls: Calls, backlog: Backlog) {
    let mut search = Search { calls, backlog, runtime: None, seen: BTreeSet::new() };
    let mut last = None;
    loop {
        let error = search.once().await.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != last) {
            warn!("cannot ask the runtime for its containers through CRI: {error}");
        }
        last = error;
        sleep(PERIOD).await;
    }
}

struct Search {
    calls: Calls,
    backlog: Backlog,
    /// Kept for as long as its listings succeed.
    runtime: Option<Runtime>,
    /// The runtime lists a container as running for a while after the kernel has seen it exit.
    seen: BTreeSet<String>,
}

impl Search {
    async fn once(&mut self) -> Result<(), Error> {
        let mut runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => timeout(TIMEOUT, Runtime::connect(self.calls.runtime)).await??,
        };
        self.seen.extend(self.calls.engine.send(ContainerIds).await.unwrap_or_default());
        let mut new = timeout(TIMEOUT, runtime.running()).await??;
        new.retain(|container| !self.seen.contains(&container.id));
        new.sort_by_key(|container| container.created_at);
        let (mut found, mut outcome) = (Vec::new(), Ok(()));
        for container in new {
            match timeout(TIMEOUT, runtime.subject(container)).await.map_err(Error::from).flatten()
            {
                Ok(subject) => found.push(subject),
                Err(error) => outcome = Err(error),
            }
        }
        self.runtime = Some(runtime);
        if !found.is_empty() {
            self.seen.extend(found.iter().map(|(_, container)| container.id.clone()));
            let calls = self.calls.clone();
            self.backlog.push(async move { calls.discover(found).await }).await;
        }
        outcome
    }
}

struct Runtime {
    client: RuntimeServiceClient<Channel>,
    /// The client reconnects by this descriptor's number, which must not come to mean another file.
    _socket: File,
}

impl Runtime {
    async fn connect(pid: u32) -> Result<Self, Error> {
        let find = move || socket::find(pid);
        let socket = run_with_deadline(Kind::Gate, "cri", find).await.ok().flatten();
        let socket = socket.ok_or(Error::NoSocket)?;
        let address = format!("unix:///proc/self/fd/{}", socket.as_raw_fd());
        let client = RuntimeServiceClient::new(Endpoint::from_shared(address)?.connect().await?);
        Ok(Self { client: client.max_decoding_message_size(MAX_REPLY), _socket: socket })
    }

    async fn running(&mut self) -> Result<Vec<v1::Container>, Error> {
        let mut all =
            self.client.list_containers(v1::ListRequest {}).await?.into_inner().containers;
        all.retain(|container| container.state == v1::State::Running as i32);
        Ok(all)
    }

    /// What NRI would have said of the container at its start.
    async fn subject(&mut self, listed: v1::Container) -> Result<Subject, Error> {
        let request = |id: &String| v1::StatusRequest { id: id.clone(), verbose: true };
        let own = self.client.container_status(request(&listed.id)).await?.into_inner();
        let sandbox =
            self.client.pod_sandbox_status(request(&listed.pod_sandbox_id)).await?.into_inner();
        let container = nri::Container {
            id: listed.id,
            pod_sandbox_id: listed.pod_sandbox_id.clone(),
            name: listed.metadata.unwrap_or_default().name,
            state: nri::State::Running.into(),
            annotations: listed.annotations,
            ..info::<ContainerInfo>(&own.info)?.runtime_spec.into()
        };
        let v1::Sandbox { metadata, annotations } = sandbox.status.unwrap_or_default();
        let v1::SandboxMetadata { name, uid, namespace } = metadata.unwrap_or_default();
        info!("a container of {namespace}/{name} has not passed the gate, and is taken on");
        let parent =
            cgroup_of(&container).and_then(|own| Some(own.parent()?.display().to_string()));
        let linux = parent.map(|parent| nri::LinuxPod { cgroup_parent: format!("/{parent}") });
        let (id, pid) = (listed.pod_sandbox_id, info::<SandboxInfo>(&sandbox.info)?.pid);
        let pod = nri::Pod { id, name, uid, namespace, annotations, linux, pid };
        Ok((Arc::new(pod), container))
    }
}

fn info<T: DeserializeOwned>(all: &BTreeMap<String, String>) -> serde_json::Result<T> {
    serde_json::from_str(all.get("info").map_or("", String::as_str))
}
