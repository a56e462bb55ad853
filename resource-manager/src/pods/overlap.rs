//! What is done about a pod that has gone ahead without the gate, on what a holdover still has.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{Container, Cpus, Host, Mode, PodManager};
use crate::{CpuSet, DeviceNode, Hold, Input, Ledger};

/// The devices that the kernel is to keep from containers that start while nothing answers the runtime.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fence {
    /// Each node, and the cgroups of the holdovers' containers that have it. It opens when those are empty.
    pub devices: BTreeMap<DeviceNode, BTreeSet<PathBuf>>,
    /// The cgroup of each started container, and whether it may open those even if it is later than the fence.
    pub containers: BTreeMap<PathBuf, bool>,
}

impl<H: Host> PodManager<H> {
    /// Moves a draining pod's containers to the shared CPUs if a live pod is on theirs. Only the former can spare them.
    pub(super) fn end_cpu_overlaps(&mut self, ledger: &Ledger) {
        let pods = || ledger.resource_holders().filter(|hold| hold.is_pod());
        let draining = pods().filter(|hold| hold.drain().is_some() && !hold.cpus().is_empty());
        for hold in draining.filter(|_| self.mode != Mode::Observe).collect::<Vec<_>>() {
            for live in
                pods().filter(|live| live.is_live_pod() && live.cpus().intersects(&hold.cpus()))
            {
                let taken = &live.cpus() - &self.idle_cpus(live);
                let is_on =
                    |known: &Container| known.cpus.own().is_some_and(|own| own.intersects(&taken));
                for container in self.container_ids(hold.id, is_on) {
                    self.give_up_cpus(ledger, hold, &container);
                }
            }
        }
    }

    fn give_up_cpus(&mut self, ledger: &Ledger, hold: &Hold, container: &str) {
        let (id, own) = (hold.id, self.own_cpus(hold.id, container));
        if !ledger.shared_cpus().is_empty()
            && self.move_to_shared(ledger, id, container)
            && let Some(known) = self.container_mut(id, container)
        {
            known.cpus = Cpus::Shared {
                requested: CpuSet::default(),
                recorded: own.clone(),
                narrowed: true,
            };
            // The container's replacement has the same CPUs, and cannot be moved before it starts.
            let idle = &self.idle_cpus(hold) & &own;
            self.inputs.extend((!idle.is_empty()).then_some(Input::ReleaseCpus(id, idle)));
        }
    }

    pub fn fence(&self, ledger: &Ledger) -> Fence {
        let nodes = |hold: &Hold| {
            Vec::from_iter(hold.devices().iter().flat_map(|device| device.nodes.clone()))
        };
        let started = |id| self.containers(id).iter().filter(|known| !known.pending);
        let is_gated =
            |hold: &Hold| self.record(hold.id).is_some_and(|pod| self.is_gated(&pod.sandbox));
        let holders = || {
            ledger.resource_holders().filter(|hold| !hold.devices().is_empty() && is_gated(hold))
        };
        let mut fence = Fence::default();
        for hold in holders().filter(|hold| hold.drain().is_some()) {
            for cgroup in started(hold.id).filter_map(|known| known.cgroup.as_ref()) {
                for node in nodes(hold) {
                    fence.devices.entry(node).or_default().insert(cgroup.clone());
                }
            }
        }
        // What the gate has given to a live pod too is shared on purpose.
        let was_admitted =
            |hold: &Hold| self.containers(hold.id).iter().any(|known| !known.ungated);
        for hold in holders().filter(|hold| hold.is_live_pod() && was_admitted(hold)) {
            fence.devices.retain(|node, _| !nodes(hold).contains(node));
        }
        if fence.devices.is_empty() {
            return fence;
        }
        for hold in self.pods.keys().filter_map(|id| ledger.hold(*id)) {
            let has_fenced = nodes(hold).iter().any(|node| fence.devices.contains_key(node));
            let may_open = !(has_fenced && hold.is_live_pod() && is_gated(hold));
            let cgroups = started(hold.id).filter_map(|known| known.cgroup.clone());
            fence.containers.extend(cgroups.map(|cgroup| (cgroup, may_open)));
        }
        fence
    }
}
