//! Sets up the pods, their two sources, and the device plugin.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use holdover_ebpf::DeviceFence;
use resource_manager::pods::Mode;
use tokio::sync::{oneshot, watch};

use super::args::node_name;
use crate::config::{self, Config, Settings};
use crate::devices::{Inventory, Scanner};
use crate::engine::Handle;
use crate::kubernetes::apiserver::ApiServer;
use crate::kubernetes::kubelet::{CpuManagerState, NodeFiles};
use crate::kubernetes::{Health, NodeHost, Pods, StaticPods, device_plugin, nri};
use crate::linux::cgroups::Cgroup;
use crate::linux::host;
use crate::linux::task_watch::TaskWatch;
use crate::util::Current;
use crate::util::failure::{Failure, Result, refuse};
use crate::util::text::reason;
use crate::util::threads::aside;

/// The gate waits this long for the first list of pods, so as to tell a holdover from a pod that shares.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_millis(500);

/// The connections to the runtime, the API server and the kubelet.
pub struct Kubernetes {
    mode: Mode,
    config: Arc<config::Kubernetes>,
    health: Arc<Health>,
    api_server: ApiServer,
    /// The link to the supervisor.
    link: OwnedFd,
    /// The metrics port, which the supervisor has bound.
    pub port: Option<OwnedFd>,
}

impl Kubernetes {
    /// Changes nothing on the node, so that a mistake leaves nothing behind.
    pub async fn prepare(
        mode: Mode,
        restarts: u64,
        node: Option<String>,
        config: &mut Config,
    ) -> Result<Self> {
        let (link, port) = join_supervisor().await.map_err(no_supervisor)?;
        check(mode, &config.kubernetes)?;
        let node = node_name(node)?;
        let config = Arc::new(std::mem::take(&mut config.kubernetes));
        let (health, api_server) = (Health::new(restarts).into(), ApiServer::new(node).await?);
        Ok(Self { mode, config, health, api_server, link, port })
    }

    pub fn pods(
        &self,
        root: &Cgroup,
        watch: TaskWatch,
        fence: Option<DeviceFence>,
        settings: Current<Settings>,
    ) -> Pods {
        let (hierarchy, config) = (root.hierarchy().clone(), self.config.clone());
        let host = NodeHost { hierarchy, watch, config, settings };
        Pods::new(self.mode, host, fence, self.health.clone(), self.api_server.outbox.clone())
    }

    /// Returns on an error, or when the supervisor has closed the link.
    pub async fn serve(
        self,
        engine: Handle,
        inventory: watch::Receiver<Inventory>,
        scanner: Arc<Scanner>,
    ) -> Result {
        let Self { mode, config, health, api_server, link, .. } = self;
        let (tried, first_list) = oneshot::channel();
        let calls = nri::Calls {
            mode,
            config: config.clone(),
            classes: scanner.classes.clone(),
            inventory: inventory.clone(),
            engine: engine.clone(),
            health: health.clone(),
            runtime: 1,
        };
        // The runtime has to be answered in time even if the engine's thread hangs in the kernel.
        let gate = aside("gate", async {
            let link = nri::Link::from_fd(link).map_err(no_supervisor)?;
            let first_list = tokio::time::timeout(FIRST_LIST_TIMEOUT, first_list).map(drop);
            let _ = nri::serve(link, calls, first_list).await;
            Ok(())
        })?;
        let withholds = mode == Mode::Manage && config.soft_taint;
        let (objects, held) =
            (api_server.objects.clone(), withholds.then(|| api_server.outbox.devices.subscribe()));
        let notices = &api_server.outbox.notices.clone();
        let static_pods = StaticPods {
            config: &config,
            objects: &objects,
            engine: &engine,
            notices,
            health: &health,
        };
        tokio::select! {
            ended = gate => ended,
            never = static_pods.serve(), if mode != Mode::Observe => match never {},
            () = device_plugin::serve(&scanner, &engine, &inventory, &objects, held.as_ref(), &health) => Ok(()),
            () = api_server.serve(mode, &config, &engine, &health, tried) => Ok(()),
        }
    }
}

/// The link, and the metrics port.
async fn join_supervisor() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    // The kernel has named the process after /proc/self/exe.
    nix::sys::prctl::set_name(c"holdover")?;
    let stdin = || io::stdin().as_fd().try_clone_to_owned();
    Ok((stdin()?, nri::Link::from_fd(stdin()?)?.receive_fd().await?))
}

fn no_supervisor(error: io::Error) -> Failure {
    Failure::cannot("reach the supervisor", reason(&error))
}

/// Fails if the agent cannot work on this node in this mode. From then on, the node's files are those of its first process.
pub fn check(mode: Mode, config: &config::Kubernetes) -> Result {
    host::use_init_mounts()?;
    if mode == Mode::Manage
        && let Some(CpuManagerState { policy_name, .. }) = NodeFiles::new(1).cpu_manager(config)
        && policy_name != "none"
    {
        refuse!(
            "the kubelet's cpuManagerPolicy is {policy_name}, and two allocators would fight over the CPUs; set it to none, or use --kubernetes guard"
        );
    }
    Ok(())
}
