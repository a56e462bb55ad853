//! What the cluster is to be told, so that new pods go where they need not wait.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{DraDevice, Host, PodManager, Refusal, Sandbox};
use crate::{Device, Grant, Hold, Ledger, Obstacle, Resource, Stage};

/// A pod that is killed at the end of its grace period normally takes less than this to go.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// What Kubernetes takes for free, or soon may, and is not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// A new pod might wait here, and not on another node.
    pub avoid_node: bool,
    /// Those that only a holdover has.
    pub dra_devices: BTreeSet<DraDevice>,
    /// Those that the kubelet may allocate, and a holdover has.
    pub devices: BTreeSet<Device>,
}

impl<H: Host> PodManager<H> {
    fn active_holds<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = &'a Hold> {
        self.pods.active().filter_map(|(id, _)| ledger.hold(id))
    }

    /// The pods that are still here though Kubernetes has forgotten them, or their time is up.
    /// The latter count because a force delete, and a replacement, can follow at any moment.
    pub fn holdovers<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = &'a Hold> {
        let soon = self.host.now() + ledger.node().stuck_after;
        self.active_holds(ledger).filter(move |hold| match hold.drain().map(|drain| drain.stage) {
            None | Some(Stage::Abandoned) => false,
            Some(Stage::Terminating { .. }) => hold.forgotten,
            Some(Stage::Killed { stuck_at }) => hold.forgotten || stuck_at + TIME_TO_EXIT <= soon,
            Some(Stage::Vacated { leaked_at }) => leaked_at + TIME_TO_EXIT <= soon,
            Some(Stage::Stuck | Stage::Leaked) => true,
        })
    }

    /// The stuck pods that matter to the cluster. Nearly every pod has memory, so that, or a port, counts only
    /// when somebody waits for it.
    pub fn stuck<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = &'a Hold> {
        self.active_holds(ledger).filter(|hold| {
            let mut obstacles = ledger.unsorted().flat_map(|waiter| ledger.obstacles(waiter.id));
            hold.drain().is_some_and(|drain| matches!(drain.stage, Stage::Stuck | Stage::Leaked))
                && (hold.grant().is_some_and(|grant| {
                    !(grant.cpus.is_empty() && grant.devices.is_empty() && grant.volumes.is_empty())
                }) || obstacles.any(|obstacle| obstacle.holder() == Some(hold.id)))
        })
    }

    pub fn steering(&self, ledger: &Ledger) -> Steering {
        let mut steering = Steering::default();
        for hold in self.holdovers(ledger) {
            let Grant { cpus, devices, ports, .. } = hold.grant().cloned().unwrap_or_default();
            steering.avoid_node |= !(cpus.is_empty() && devices.is_empty() && ports.is_empty());
            steering.dra_devices.extend(self.dra_devices(hold.id).cloned());
            if hold.forgotten || hold.is_vacated() {
                steering.devices.extend(devices);
            }
        }
        // Kubernetes knows that what it has given to a live pod is not free.
        if !(steering.devices.is_empty() && steering.dra_devices.is_empty()) {
            for hold in ledger.unsorted().filter(|hold| hold.is_live_pod()) {
                let given = hold.request.exact().devices;
                steering
                    .devices
                    .retain(|device| !given.iter().any(|own| own.conflicts_with(device)));
                for device in self.dra_devices(hold.id).filter(|_| hold.outstanding().is_empty()) {
                    steering.dra_devices.remove(device);
                }
            }
        }
        steering.avoid_node |= !steering.dra_devices.is_empty()
            || self.waiters(ledger).any(|waiter| is_of_this_node(waiter.refusal));
        steering
    }

    /// Whether the kubelet has yet to admit a pod that asks for this extended resource.
    pub fn is_awaited(&self, resource: &str) -> bool {
        self.api.awaiting(resource).next().is_some()
    }

    /// The pods that have waited for `limit`, and that their controllers would replace at no cost.
    pub fn overdue<'a>(
        &'a self,
        ledger: &'a Ledger,
        limit: Duration,
    ) -> impl Iterator<Item = &'a Sandbox> {
        let overdue = self.waiters(ledger).filter(move |waiter| {
            waiter.since + limit <= self.host.now()
                && is_of_this_node(waiter.refusal)
                && self.containers(waiter.id).is_empty()
                && self.spec_of(waiter.id).is_some_and(|spec| spec.is_replaceable)
        });
        overdue.map(|waiter| waiter.pod)
    }
}

/// Whether a pod would not have to wait on another node. A volume is the same on any.
fn is_of_this_node(refusal: &Refusal) -> bool {
    let is_volume = |one: &_| matches!(one, Obstacle::Hold { resource: Resource::Volume(_), .. });
    matches!(refusal, Refusal::Obstacles(all) if refusal.stops_overlap() && !all.iter().any(is_volume))
}
