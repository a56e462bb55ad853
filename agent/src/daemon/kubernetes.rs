//! Sets up the Kubernetes adapter, its two sources, and the device plugin.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use super::args::parse_node_name;
use crate::config::{self, Config, Mode};
use crate::devices::{Inventory, Scanner};
use crate::engine::Handle;
use crate::kubernetes::apiserver::{Cluster, Outbox};
use crate::kubernetes::{device_plugin, nri};
use crate::linux::hierarchy::Hierarchy;
use crate::linux::task_watch::TaskWatch;
use crate::linux::{self, host};
use crate::pods::{Pods, Site};
use crate::util::threads::aside;

/// The gate waits this long for the first list of pods, so as to tell a holdover from a sharer.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Kubernetes {
    node_name: String,
    outbox: Outbox,
    sources: Sources,
}

pub struct Sources {
    mode: Mode,
    config: Arc<config::Kubernetes>,
    cluster: Cluster,
}

impl Kubernetes {
    /// Changes nothing on the node, so that a mistake leaves nothing behind.
    pub async fn prepare(
        mode: Mode,
        node_name: Option<String>,
        config: &mut Config,
    ) -> Result<Self, String> {
        host::look_outward()?;
        let node_name = match node_name {
            Some(name) => name,
            None => parse_node_name(&linux::host_name().map_err(|it| it.to_string())?)?,
        };
        let theirs = crate::kubernetes::kubelet::NodeFiles::new(1).cpu_policy(&config.kubernetes);
        if let Some(policy) = theirs.filter(|policy| mode == Mode::Manage && policy != "none") {
            return Err(format!(
                "the kubelet's cpuManagerPolicy is {policy}, and two allocators would fight over the CPUs; set it to none, or use --kubernetes guard"
            ));
        }
        let (cluster, outbox) = Cluster::new(node_name.clone()).await?;
        let config = Arc::new(std::mem::take(&mut config.kubernetes));
        Ok(Self { node_name, outbox, sources: Sources { mode, config, cluster } })
    }

    pub fn split(self, site: Site, hierarchy: Hierarchy, watch: TaskWatch) -> (Pods, Sources) {
        let Sources { mode, config, .. } = &self.sources;
        (
            Pods::new(*mode, self.node_name, config.clone(), site, hierarchy, watch, self.outbox),
            self.sources,
        )
    }
}

impl Sources {
    /// Returns only on an error.
    pub async fn serve(
        self,
        engine: Handle,
        inventory: watch::Receiver<Inventory>,
        scanner: Arc<Scanner>,
    ) -> Result<(), String> {
        let (tried, first_list) = oneshot::channel();
        let (config, classes) = (self.config.clone(), scanner.classes.clone());
        let calls = nri::Calls::new(self.mode, config, classes, inventory, engine.clone());
        // The runtime has to be answered in time even if the engine's thread hangs in the kernel.
        let gate = aside("gate", async {
            let _ = tokio::time::timeout(HEAD_START, first_list).await;
            nri::serve(calls).await
        })?;
        let rest = async {
            let cluster = self.cluster.serve(self.mode, &self.config, engine.clone(), tried);
            tokio::join!(device_plugin::serve(&scanner, &engine), cluster)
        };
        tokio::select! {
            failed = gate => failed,
            _ = rest => Ok(()),
        }
    }
}
