//! What is done about a pod that has gone ahead without the gate, on a holdover's CPUs.

use super::exclusive::pods_with_cpus;
use super::{Container, Cpus, Host, Mode, PodManager};
use crate::{CpuSet, Hold, Input, Ledger};

impl<H: Host> PodManager<H> {
    /// Moves a draining pod's containers to the shared CPUs if a live pod is on theirs. Only the former can spare them.
    pub(super) fn end_cpu_overlaps(&mut self, ledger: &Ledger) {
        if self.mode == Mode::Observe {
            return;
        }
        for hold in pods_with_cpus(ledger).filter(|hold| hold.drain().is_some()) {
            let overlaps =
                |live: &&Hold| live.is_live_pod() && live.cpus().intersects(&hold.cpus());
            for live in pods_with_cpus(ledger).filter(overlaps) {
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
}
