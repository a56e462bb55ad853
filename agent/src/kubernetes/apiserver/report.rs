//! The overlaps that a node has seen and stopped. A Lease keeps them across restarts and reboots.

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::jiff::Timestamp;
use resource_manager::pods::{PodManager, Refusal};
use resource_manager::{HoldId, Ledger};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::client::{request, retry};
use super::objects::{Kind, Objects, content};
use crate::explain;
use crate::kubernetes::{Health, NodeHost};
use crate::util::text::{clip, list};

/// Older incidents are kept only as totals.
const MAX_INCIDENTS: usize = 64;
const MAX_HOLDERS: usize = 4;
const MAX_RESOURCE_CHARS: usize = 256;
const PROBLEM: &str = "cannot store the report";

/// This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub since: Timestamp,
    /// Oldest first.
    pub incidents: VecDeque<Incident>,
    /// Of those before them.
    pub earlier: Totals,
}

/// A pod that wanted what another still had.
#[derive(Clone, Serialize, Deserialize)]
pub struct Incident {
    pub id: HoldId,
    /// `NAMESPACE/NAME`, as are the holders that are pods.
    pub pod: String,
    pub holders: Vec<String>,
    pub resources: String,
    /// The holders are on other nodes.
    pub across_nodes: bool,
    /// The pod waited. Otherwise the two overlapped.
    pub stopped: bool,
    pub began: Timestamp,
    pub ended: Option<Timestamp>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub overlaps: u64,
    pub overlap_ms: u64,
    pub waits: u64,
    pub wait_ms: u64,
}

impl Totals {
    pub fn of(incident: &Incident) -> Self {
        let ms = incident.millis();
        match incident.stopped {
            true => Self { waits: 1, wait_ms: ms, ..Self::default() },
            false => Self { overlaps: 1, overlap_ms: ms, ..Self::default() },
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            overlaps: self.overlaps.saturating_add(other.overlaps),
            overlap_ms: self.overlap_ms.saturating_add(other.overlap_ms),
            waits: self.waits.saturating_add(other.waits),
            wait_ms: self.wait_ms.saturating_add(other.wait_ms),
        }
    }
}

impl Incident {
    /// How long it has lasted.
    pub fn millis(&self) -> u64 {
        let span = self.ended.unwrap_or_else(Timestamp::now).duration_since(self.began);
        u64::try_from(span.as_millis()).unwrap_or(0)
    }

    fn new(ledger: &Ledger, id: HoldId, stopped: bool, cause: &Refusal) -> Self {
        let name = |id| Some(ledger.hold(id)?.request.name.to_string());
        let others = cause.other_writers().iter().map(|other| other.writer.label());
        let mut holders: Vec<_> = cause.holders().filter_map(name).chain(others).collect();
        holders.dedup();
        holders.truncate(MAX_HOLDERS);
        Self {
            id,
            pod: name(id).unwrap_or_default(),
            holders,
            resources: clip(&list(explain::contested(cause)), MAX_RESOURCE_CHARS),
            across_nodes: !cause.other_writers().is_empty(),
            stopped,
            began: Timestamp::now(),
            ended: None,
        }
    }
}

impl Report {
    /// Adds an incident that begins, or ends one that is known. One that a restart has cut short goes on.
    fn record(&mut self, incident: Incident) {
        let is_same = |known: &&mut Incident| {
            (known.id, known.stopped) == (incident.id, incident.stopped)
                && known.ended.is_none_or(|at| at == known.began)
        };
        match self.incidents.iter_mut().find(is_same) {
            Some(known) => known.ended = incident.ended,
            None => self.incidents.push_back(incident),
        }
        while self.incidents.len() > MAX_INCIDENTS
            && let Some(at) = self.incidents.iter().position(|known| known.ended.is_some())
            && let Some(oldest) = self.incidents.remove(at)
        {
            self.earlier = self.earlier.plus(Totals::of(&oldest));
        }
        // One that goes on is counted when it ends.
        self.incidents.truncate(MAX_INCIDENTS);
    }
}

/// The engine's end. It sends each incident when that begins, and again when it ends.
pub struct Incidents {
    ongoing: BTreeMap<(HoldId, bool), Incident>,
    changes: mpsc::Sender<Incident>,
}

impl Incidents {
    pub fn new(changes: mpsc::Sender<Incident>) -> Self {
        Self { ongoing: BTreeMap::new(), changes }
    }

    pub fn follow(&mut self, pods: &PodManager<NodeHost>, ledger: &Ledger) {
        let waits = pods.waiters(ledger).filter(|waiter| waiter.refusal.stops_overlap());
        let waits = waits.map(|waiter| ((waiter.id, true), waiter.refusal));
        let overlaps = pods.stats().overlaps().map(|(id, cause)| ((id, false), cause));
        let current: BTreeMap<_, _> = waits.chain(overlaps).collect();
        for (_, incident) in self.ongoing.extract_if(.., |key, _| !current.contains_key(key)) {
            let _ = self.changes.try_send(Incident { ended: Some(Timestamp::now()), ..incident });
        }
        for ((id, stopped), cause) in current {
            self.ongoing.entry((id, stopped)).or_insert_with(|| {
                let incident = Incident::new(ledger, id, stopped, cause);
                let _ = self.changes.try_send(incident.clone());
                incident
            });
        }
    }
}

/// Never returns.
pub async fn serve(objects: &Objects, mut changes: mpsc::Receiver<Incident>, health: &Health) {
    let name = Kind::Report.of(&objects.node);
    let stored =
        retry(health, PROBLEM, async || request(objects.leases.get_opt(&name)).await).await;
    let stored = stored
        .and_then(|lease| content(&lease).inspect_err(|error| tracing::warn!("{error}")).ok());
    let mut report: Report = stored.unwrap_or_else(|| Report {
        since: Timestamp::now(),
        incidents: VecDeque::new(),
        earlier: Totals::default(),
    });
    // When these ended is not known. Any that has not is recorded again.
    for incident in &mut report.incidents {
        incident.ended.get_or_insert(incident.began);
    }
    objects.node_is_read().await;
    let mut batch = Vec::new();
    loop {
        let write =
            async || objects.write(objects.lease(Kind::Report, name.clone())?, &report).await;
        retry(health, PROBLEM, write).await;
        changes.recv_many(&mut batch, usize::MAX).await;
        batch.drain(..).for_each(|incident| report.record(incident));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_stays_small_and_counts_each_incident_once() {
        let second = |n| Timestamp::from_second(n).unwrap();
        let mut report =
            Report { since: second(0), incidents: VecDeque::new(), earlier: Totals::default() };
        for ended in [None, Some(second(2))] {
            for id in 0..200 {
                let (pod, holders, resources, across_nodes) = Default::default();
                let (id, stopped, began) = (HoldId(id), id % 2 == 0, second(0));
                report.record(Incident {
                    id,
                    pod,
                    holders,
                    resources,
                    across_nodes,
                    stopped,
                    began,
                    ended,
                });
                assert!(report.incidents.len() <= MAX_INCIDENTS);
            }
        }
        let all = report.incidents.iter().map(Totals::of).fold(report.earlier, Totals::plus);
        assert_eq!(
            (all.waits, all.wait_ms, all.overlaps, all.overlap_ms),
            (100, 200_000, 100, 200_000)
        );
    }
}
