//! What the agents have published, put together.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use resource_manager::pods::{OtherWriter, WriterState};
use serde::Serialize;

use super::cluster::{Cluster, PARALLEL, cannot, if_allowed, is_name};
use crate::kubernetes::apiserver::abandon::PREFIX;
use crate::kubernetes::apiserver::client::request;
use crate::kubernetes::apiserver::objects::{Kind, NODE, content, holder, label_value};
use crate::kubernetes::apiserver::status::{Holdover, NodeStatus, Waiter};
use crate::kubernetes::apiserver::writers;
use crate::util::failure::{Result, refuse};
use crate::util::text::list;

const AGENTS: &str = "app.kubernetes.io/name=holdover";
/// In one label selector.
const VALUES_AT_ONCE: usize = 100;

#[derive(Default, Serialize)]
pub struct Fleet {
    pub nodes: Vec<NodeRow>,
    pub holdovers: Vec<OnNode<Holdover>>,
    pub waiters: Vec<OnNode<Waiter>>,
    /// Each way in which this is not the whole picture.
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct NodeRow {
    pub name: String,
    pub gate: Gate,
    pub mode: String,
    pub version: String,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Up,
    /// The agent's pod is not ready, so what it has published may be out of date.
    Down,
    #[default]
    NoAgent,
}

#[derive(Clone, Serialize)]
pub struct OnNode<T> {
    pub node: String,
    #[serde(flatten)]
    pub it: T,
}

/// For which writers the nodes are read, to find whether their Leases still count.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Forgotten,
    All,
}

impl Fleet {
    /// It names every namespace's pods, until [`Self::redact`].
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let (pods, nodes) = (
            Api::<Pod>::namespaced(cluster.client.clone(), &cluster.agent_namespace),
            Api::<Node>::all(cluster.client.clone()),
        );
        let (statuses, agents, all) =
            (Kind::Status.selector(), ListParams::default().labels(AGENTS), ListParams::default());
        let (statuses, agents, nodes) = tokio::join!(
            cluster.leases(&statuses),
            request(pods.list(&agents)),
            request(nodes.list_metadata(&all))
        );
        let Some((statuses, agents)) = statuses?.zip(if_allowed("list the agents", agents)?) else {
            return Self::of_namespace(cluster).await;
        };
        if statuses.is_empty() && agents.items.is_empty() {
            refuse!(
                "there is no agent in the namespace {}; see --agent-namespace",
                cluster.agent_namespace
            );
        }
        let (mut fleet, mut rows) = (Self::default(), BTreeMap::<String, NodeRow>::new());
        let nodes = if_allowed("list the nodes", nodes)?.into_iter().flatten();
        rows.extend(nodes.map(|node| (node.name_any(), NodeRow::default())));
        for agent in &agents {
            let mut conditions =
                agent.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let is_ready = conditions.any(|one| one.type_ == "Ready" && one.status == "True");
            let row = node_of(agent).map(|node| rows.entry(node).or_default());
            if let Some(row) = row.filter(|row| row.gate != Gate::Up) {
                row.gate = if is_ready { Gate::Up } else { Gate::Down };
            }
        }
        for lease in &statuses {
            fleet.add_status(lease, rows.entry(holder(lease).to_owned()).or_default());
        }
        fleet.nodes = rows.into_iter().map(|(name, row)| NodeRow { name, ..row }).collect();
        fleet.drop_outdated(cluster).await?;
        let silent = fleet.nodes.iter().filter(|node| node.gate != Gate::Up);
        let silent = silent.map(|node| label_value(&node.name)).collect();
        fleet.add_writers_with(cluster, NODE, silent).await?;
        // A node that is cut off publishes nothing, and its agent's pod stays ready for a while.
        let is_listed = |holder: &&String| {
            fleet.holdovers.iter().any(|one| [&one.it.id, &one.it.uid].contains(holder))
        };
        let awaited = fleet.waiters.iter().flat_map(|waiter| &waiter.it.holders);
        let unlisted = awaited.filter(|holder| !is_listed(holder)).cloned().collect();
        fleet.add_writers_with(cluster, writers::UID, unlisted).await?;
        Ok(fleet)
    }

    pub fn is_silent(&self, node: &str) -> bool {
        self.nodes.iter().any(|row| row.name == node && row.gate != Gate::Up)
    }

    /// Nobody waits at a gate that is down, and a node that is out of service runs nothing.
    async fn drop_outdated(&mut self, cluster: &Cluster) -> Result {
        let silent: BTreeSet<_> =
            self.nodes.iter().filter(|row| row.gate != Gate::Up).map(|row| &row.name).collect();
        self.waiters.retain(|waiter| !silent.contains(&waiter.node));
        let api = Api::<Node>::all(cluster.client.clone());
        let read =
            async |name: &String| if_allowed("read a node", request(api.get_opt(name)).await);
        let with_holdovers =
            silent.into_iter().filter(|name| self.holdovers.iter().any(|one| one.node == **name));
        let nodes: Vec<_> =
            stream::iter(with_holdovers).map(read).buffer_unordered(PARALLEL).try_collect().await?;
        for node in nodes.into_iter().flatten().flatten().filter(writers::is_out_of_service) {
            self.holdovers.retain(|holdover| holdover.node != node.name_any());
        }
        Ok(())
    }

    /// [`Self::add_writers`] for those with one of these values in a label.
    pub async fn add_writers_with(
        &mut self,
        cluster: &Cluster,
        label: &str,
        values: BTreeSet<String>,
    ) -> Result {
        let values =
            Vec::from_iter(values.into_iter().filter(|value| is_name(value) && value.len() < 64));
        for values in values.chunks(VALUES_AT_ONCE) {
            self.add_writers(
                cluster,
                &format!("{label} in ({})", values.join(",")),
                Detail::Forgotten,
            )
            .await?;
        }
        Ok(())
    }

    fn add_status(&mut self, lease: &Lease, row: &mut NodeRow) {
        let node = holder(lease);
        match content(lease) {
            Ok(NodeStatus { version, mode, mut holdovers, waiters, omitted }) => {
                let is_abandoned =
                    |id: &String| lease.annotations().contains_key(&format!("{PREFIX}{id}"));
                holdovers
                    .retain(|holdover| !is_abandoned(&holdover.id) && !is_abandoned(&holdover.uid));
                (row.version, row.mode) = (version, mode);
                self.holdovers
                    .extend(holdovers.into_iter().map(|it| OnNode { node: node.into(), it }));
                self.waiters.extend(waiters.into_iter().map(|it| OnNode { node: node.into(), it }));
                if omitted > 0 {
                    self.notes
                        .push(format!("{node} has {omitted} more; run holdover status there"));
                }
            }
            Err(error) => self.notes.push(error.to_string()),
        }
    }

    /// Reads the Leases of the writers with these labels. A deleted one is a holdover, whatever its agent has published.
    pub async fn add_writers(
        &mut self,
        cluster: &Cluster,
        labels: &str,
        detail: Detail,
    ) -> Result<Vec<OtherWriter>> {
        let leases = cluster.leases(&format!("{},{labels}", writers::selector())).await?;
        let mut leases = leases.unwrap_or_default();
        let named: Vec<_> = leases
            .iter()
            .map(|lease| content::<writers::Content>(lease).map(|it| it.writer.label()))
            .collect();
        self.notes.extend(named.iter().filter_map(|name| Some(name.as_ref().err()?.to_string())));
        // Whether a pod is deleted takes the right to list it.
        let hidden = cluster.hidden(named.iter().flatten()).await?;
        let mut is_shown =
            named.iter().map(|name| name.as_ref().is_ok_and(|name| !hidden.contains(name)));
        leases.retain(|_| is_shown.next() == Some(true));
        if !hidden.is_empty() {
            self.note("Leases of pods in namespaces whose pods you may not list are left out");
        }
        let matters = |writer: &OtherWriter| writer.is_forgotten || detail == Detail::All;
        let mut all = writers::describe(&cluster.client, &leases, matters, usize::MAX).await;
        if all.as_ref().is_err_and(|error| error.is_forbidden()) {
            self.note("you may not read nodes, so a Lease that has ended with its node may still be shown");
            all = writers::describe(&cluster.client, &leases, |_| false, usize::MAX).await;
        }
        let all = all.map_err(cannot("read the pods that have Leases"))?;
        for other in all.iter().filter(|other| other.is_forgotten && other.counts()) {
            let OtherWriter { writer, node, state, .. } = other;
            if self.holdovers.iter().all(|known| known.it.uid != writer.uid) {
                let it = Holdover {
                    id: writer.uid.clone(),
                    pod: writer.label(),
                    uid: writer.uid.clone(),
                    stage: if *state == WriterState::Unreachable {
                        "unreachable"
                    } else {
                        "unconfirmed"
                    }
                    .into(),
                    holds: list(BTreeSet::from_iter(
                        writer.mounts.iter().map(|mount| mount.path()),
                    )),
                    ..Holdover::default()
                };
                self.holdovers.push(OnNode { node: node.clone(), it });
            }
        }
        Ok(all)
    }

    fn note(&mut self, text: &str) {
        if !self.notes.iter().any(|note| note == text) {
            self.notes.push(text.to_owned());
        }
    }

    /// For a caller with no rights in the agents' namespace: what the kubelets say of the caller's own pods.
    async fn of_namespace(cluster: &Cluster) -> Result<Self> {
        let api = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace);
        let pods = request(api.list(&ListParams::default())).await.map_err(cannot("list pods"))?;
        let waiter = |pod: &Pod| {
            let status = pod.status.as_ref()?;
            let containers =
                status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
            let mut messages =
                containers.filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.message.as_ref());
            let reason = messages.find_map(|text| text.split_once("holdover: "))?.1.to_owned();
            let it = Waiter {
                pod: format!("{}/{}", cluster.namespace, pod.name_any()),
                reason,
                ..Waiter::default()
            };
            Some(OnNode { node: node_of(pod)?, it })
        };
        let note = format!(
            "only the waiting pods of {} are shown, and not nodes or holdovers: {}",
            cluster.namespace,
            cluster.needs_role("viewer")
        );
        Ok(Self {
            waiters: pods.iter().filter_map(waiter).collect(),
            notes: vec![note],
            ..Self::default()
        })
    }

    /// Leaves only the node, the stage and the age of a pod that the caller may not list.
    pub async fn redact(mut self, cluster: &Cluster) -> Result<Self> {
        let holdovers = self.holdovers.iter().map(|holdover| &holdover.it.pod);
        let hidden: BTreeSet<_> = cluster
            .hidden(holdovers.chain(self.waiters.iter().map(|waiter| &waiter.it.pod)))
            .await?;
        for OnNode { it, .. } in
            self.holdovers.iter_mut().filter(|one| hidden.contains(&one.it.pod))
        {
            let Holdover { id, stage, since, .. } = std::mem::take(it);
            *it = Holdover { id, stage, since, ..Holdover::default() };
        }
        for OnNode { it, .. } in self.waiters.iter_mut().filter(|one| hidden.contains(&one.it.pod))
        {
            *it = Waiter { since: it.since, ..Waiter::default() };
        }
        Ok(self)
    }
}

fn node_of(pod: &Pod) -> Option<String> {
    pod.spec.as_ref()?.node_name.clone()
}
