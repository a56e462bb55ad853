//! What the adapter tells others: the cluster, `status`, the metrics and the surveys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdover_api::v1;
use resource_manager::{HoldId, Ledger, Moment, Stage};

use super::{Gap, Gate, Pods};
use crate::config::Mode;
use crate::devices::ScanContext;
use crate::explain;
use crate::linux::now;
use crate::util::text::list;
use crate::util::units::millis;

/// The most stuck pods that the node's condition names.
const MAX_NAMED: usize = 8;

#[derive(Default)]
pub(super) struct Tally {
    pub stopped: u64,
    seen: u64,
    /// The overlaps that go on: the newcomer, those that it overlaps, and since when.
    ongoing: BTreeMap<HoldId, (BTreeSet<HoldId>, Moment)>,
    /// Of those that have ended.
    overlapped: Duration,
    unguarded: BTreeMap<Gap, u64>,
}

impl Tally {
    pub fn overlap(&mut self, id: HoldId, holders: impl IntoIterator<Item = HoldId>) {
        self.seen += u64::from(!self.ongoing.contains_key(&id));
        self.ongoing.entry(id).or_insert_with(|| (BTreeSet::new(), now())).0.extend(holders);
    }

    pub fn unguarded(&mut self, gap: Gap) {
        *self.unguarded.entry(gap).or_default() += 1;
    }

    fn follow(&mut self, ledger: &Ledger) {
        let there = |id: &HoldId| ledger.hold(*id).is_some_and(|hold| !hold.is_vacated());
        let ended = self
            .ongoing
            .extract_if(.., |id, (holders, _)| !there(id) || !holders.iter().any(there));
        self.overlapped += ended.map(|(_, (_, since))| now().since(since)).sum::<Duration>();
    }
}

impl Pods {
    pub(super) fn report(&mut self, ledger: &Ledger) {
        self.tally.follow(ledger);
        let holds = self.pods.restless().filter_map(|(id, _)| ledger.hold(id));
        let stuck = holds.filter(|hold| {
            hold.drain().is_some_and(|it| matches!(it.stage, Stage::Stuck | Stage::Leaked))
        });
        // Nearly every pod has some memory. That, or a port, matters only when somebody waits for it.
        let stuck = stuck.filter_map(|hold| {
            let awaited = || {
                ledger
                    .holds()
                    .iter()
                    .flat_map(|it| ledger.obstacles(it.id))
                    .any(|it| it.holder() == Some(hold.id))
            };
            let grant = hold.grant().filter(|it| {
                !(it.cpus.is_empty() && it.devices.is_empty() && it.volumes.is_empty()) || awaited()
            })?;
            Some(format!("{} still holds {}", hold.request.name, explain::grant(grant)))
        });
        self.outbox.set_stuck(stuck.take(MAX_NAMED).collect::<Vec<_>>().join("; "));
    }

    /// Why the gate last refused a pod that still waits.
    pub fn refusal(&self, id: HoldId) -> Option<&str> {
        Some(self.pods.get(&id)?.wait.as_ref()?.reason.as_str()).filter(|it| !it.is_empty())
    }

    pub fn status(&self) -> v1::Kubernetes {
        let (runtime, fails_closed) = match &self.gate {
            Gate::Up { runtime, fails_closed, .. } => (runtime.clone(), *fails_closed),
            Gate::Down(_) => Default::default(),
        };
        let Tally { stopped, seen, ongoing, overlapped, unguarded } = &self.tally;
        let count =
            |(gap, name): (Gap, &str)| (name.to_owned(), unguarded.get(&gap).copied().unwrap_or(0));
        v1::Kubernetes {
            mode: self.mode.to_string(),
            node: self.node_name.clone(),
            gate_connected: matches!(self.gate, Gate::Up { .. }),
            runtime,
            fails_closed,
            api_connected: self.api.watching.is_ok(),
            overlaps_stopped: *stopped,
            overlaps_seen: *seen,
            overlap_ms: millis(
                ongoing.values().map(|(_, since)| now().since(*since)).sum::<Duration>()
                    + *overlapped,
            ),
            unguarded: Gap::ALL.map(count).into(),
        }
    }

    pub fn caveats(&self) -> Vec<String> {
        let gate = match &self.gate {
            Gate::Down(cause) => Some(format!("the gate is down: {cause}")),
            Gate::Up { open_because, .. } => {
                open_because.as_ref().map(|it| format!("the gate fails open: {it}"))
            }
        };
        let api = self.api.watching.as_ref().err().map(|cause| {
            format!("the API server is away ({cause}): a new pod that shares a device or volume waits for it")
        });
        let misnamed = self.is_unrecognised().then(|| {
            format!("the API server has none of this node's pods on {}, so no deletion is noticed: check --node-name", self.node_name)
        });
        let failed = self.outbox.failures();
        let failed = (!failed.is_empty()).then(|| list(failed));
        let outranked = self.outranked.then(|| {
            "containers come with their CPUs chosen, so they are only guarded: set the kubelet's cpuManagerPolicy to none, and let no other NRI plugin set cpusets".to_owned()
        });
        let (theirs, ours) = (self.outbox.allocatable_cpus(), self.site.exclusive_cpus);
        let oversold = (self.mode == Mode::Manage && theirs > ours).then(|| {
            format!("the node offers {theirs} CPUs to the scheduler and the pool has {ours}, so a pod may wait for good: have the kubelet reserve the rest")
        });
        let unoffered =
            self.unoffered.iter().map(|(name, cause)| format!("{name} is not offered: {cause}"));
        [gate, api, misnamed, failed, outranked, oversold]
            .into_iter()
            .flatten()
            .chain(unoffered)
            .collect()
    }

    /// The device plugin says why a resource is not offered to the kubelet, or that it is.
    pub fn note_plugin(&mut self, resource: String, fault: Option<String>) {
        self.unoffered.remove(&resource);
        self.unoffered.extend(fault.map(|fault| (resource, fault)));
    }

    /// Adds what a survey needs to know of the pods.
    pub fn add_context(&self, ledger: &Ledger, context: &mut ScanContext) {
        context.passive = !self.guards() || matches!(self.gate, Gate::Down(_));
        for (hold, pod) in self.pods.iter().filter_map(|(id, pod)| Some((ledger.hold(*id)?, pod))) {
            let cgroups = pod.record.containers.iter().filter_map(|it| it.cgroup.clone());
            context.containers.extend(cgroups.map(|cgroup| (cgroup, hold.id)));
            context.tenants.extend(hold.is_live_pod().then_some(hold.id));
            let exempt = hold.is_live_pod() && self.config.exempts(&pod.record.sandbox.label());
            context.exempt.extend(exempt.then_some(hold.id));
            context.add_devices(hold);
        }
    }
}
