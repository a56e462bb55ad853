//! `kubectl holdover report`: the nodes' reports, added up.

use std::cmp::Reverse;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::cluster::Cluster;
use super::fleet::OnNode;
use crate::kubernetes::apiserver::objects::{Kind, content, holder};
use crate::kubernetes::apiserver::report::{Incident, Report, Totals};
use crate::util::failure::{Result, refuse};

#[derive(Default, Serialize)]
pub struct Summary {
    pub nodes: usize,
    /// When the oldest of their reports began.
    pub since: Option<Timestamp>,
    #[serde(flatten)]
    pub totals: Totals,
    /// Longest first. The totals have older ones too.
    pub incidents: Vec<OnNode<Incident>>,
    pub notes: Vec<String>,
}

pub async fn read(cluster: &Cluster) -> Result<Summary> {
    let Some(leases) = cluster.leases(&Kind::Report.selector()).await? else {
        refuse!("you may not read the agents' reports: {}", cluster.needs_role("viewer"));
    };
    if leases.is_empty() {
        refuse!(
            "there is no report in the namespace {}; see --agent-namespace",
            cluster.agent_namespace
        );
    }
    let mut summary = Summary::default();
    for lease in &leases {
        match content(lease) {
            Ok(Report { since, incidents, earlier }) => {
                summary.nodes += 1;
                summary.since = summary.since.into_iter().chain([since]).min();
                summary.totals = incidents
                    .iter()
                    .map(Totals::of)
                    .fold(summary.totals.plus(earlier), Totals::plus);
                summary.incidents.extend(
                    incidents.into_iter().map(|it| OnNode { node: holder(lease).into(), it }),
                );
            }
            Err(error) => summary.notes.push(error.to_string()),
        }
    }
    summary.incidents.sort_by_cached_key(|incident| Reverse(incident.it.millis()));
    let pods =
        summary.incidents.iter().flat_map(|OnNode { it, .. }| it.holders.iter().chain([&it.pod]));
    let hidden = cluster.hidden(pods).await?;
    for OnNode { it, .. } in &mut summary.incidents {
        if hidden.contains(&it.pod) {
            it.resources.clear();
        }
        it.holders
            .iter_mut()
            .chain([&mut it.pod])
            .filter(|pod| hidden.contains(*pod))
            .for_each(String::clear);
    }
    Ok(summary)
}
