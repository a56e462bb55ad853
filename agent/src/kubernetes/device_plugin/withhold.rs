//! Reports a holdover's devices as unhealthy, so that the scheduler stops counting them.
//!
//! The kubelet fails a pod for which it has too few healthy devices, and tells the scheduler only every 10 s.
//! So the node's allocatable amount is lowered first, and the devices follow when no pod is on its way.
//! All that waits for `stuck_after`, because a replacement that was placed at the deletion can be slow to be bound.

use std::collections::BTreeSet;
use std::time::Duration;

use resource_manager::{ClassName, Device};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::devices::Inventory;
use crate::engine::{Engine, Handle};
use crate::kubernetes::apiserver::{Error, Objects, allocatable};
use crate::kubernetes::{Health, Pods};
use crate::util::publish;

/// The scheduler has seen a change to the node by then, and has bound most of what it had placed before.
const SETTLE: Duration = Duration::from_secs(1);

pub struct Withholder<'a> {
    pub class: &'a ClassName,
    pub resource: &'a str,
    pub objects: &'a Objects,
    pub engine: &'a Handle,
    pub inventory: &'a watch::Receiver<Inventory>,
    pub unhealthy: &'a watch::Sender<BTreeSet<Device>>,
}

impl Withholder<'_> {
    /// Follows the devices that holdovers have. Never returns.
    pub async fn serve(&self, mut held: watch::Receiver<BTreeSet<Device>>, health: &Health) {
        let problem = format!("cannot keep the scheduler from a holdover's {}", self.resource);
        loop {
            let delay = self
                .engine
                .query(|engine| engine.ledger().node().stuck_after)
                .await
                .unwrap_or_default();
            let members = self.inventory.borrow().get(self.class).cloned().unwrap_or_default();
            let all_held = held.borrow_and_update().clone();
            let is_held =
                |member: &&Device| all_held.iter().any(|held| held.conflicts_with(member));
            let wanted: BTreeSet<_> = members.iter().filter(is_held).cloned().collect();
            let kept = &*self.unhealthy.borrow() & &wanted;
            publish(self.unhealthy, kept);
            if *self.unhealthy.borrow() == wanted {
                health.clear(&problem);
                let _ = held.changed().await;
            } else if timeout(delay.max(SETTLE), held.changed()).await.is_err() {
                tokio::select! {
                    outcome = self.withhold(members.len() - wanted.len(), wanted) => health.record(&problem, &outcome),
                    _ = held.changed() => {}
                }
            }
        }
    }

    async fn withhold(&self, left: usize, devices: BTreeSet<Device>) -> Result<(), Error> {
        let lower = async || allocatable::lower(self.objects, self.resource, left).await;
        lower().await?;
        sleep(SETTLE).await;
        let resource = self.resource.to_owned();
        let is_awaited = move |engine: &Engine| {
            engine.get::<Pods>().is_some_and(|pods| pods.manager.is_awaited(&resource))
        };
        // The kubelet may have put its own figure back meanwhile.
        if lower().await? && self.engine.query(is_awaited).await == Some(false) {
            self.unhealthy.send_replace(devices);
            sleep(SETTLE / 4).await;
            lower().await?;
        }
        Ok(())
    }
}
