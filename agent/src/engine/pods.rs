//! The steps of the engine that the Kubernetes adapter's callers ask for.

use resource_manager::{Hold, Ledger};
use tokio::sync::watch;

use super::{Engine, Handle};
use crate::devices::Inventory;
use crate::pods::{Listed, ListedContainer, Occasion, Pods, Sandbox, Sighting, Verdict};

impl Handle {
    /// [`Engine::with_pods`], from another task.
    pub async fn with_pods<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Pods, &Ledger) -> T + Send + 'static,
    ) -> Option<T> {
        self.call(|engine| engine.with_pods(act)).await.flatten()
    }

    /// The members of each class, as last surveyed.
    pub async fn inventory(&self) -> Inventory {
        self.call(|engine| engine.outside.inventory().clone()).await.unwrap_or_default()
    }
}

impl Engine {
    pub fn pods(&self) -> Option<&Pods> {
        self.pods.as_ref()
    }

    /// The members of each class, now and as they change.
    pub fn follow_inventory(&self) -> watch::Receiver<Inventory> {
        self.outside.changes.subscribe()
    }

    /// Lets the adapter act, and then acts on what it has to tell the ledger.
    pub(super) fn with_pods<T>(&mut self, act: impl FnOnce(&mut Pods, &Ledger) -> T) -> Option<T> {
        let result = act(self.pods.as_mut()?, &self.ledger);
        self.settle(self.jobs.evidence());
        Some(result)
    }

    /// Decides on a container. One that is admitted is stored before this returns.
    pub fn gate(
        &mut self,
        occasion: Occasion,
        sandbox: &Sandbox,
        mut sighting: Sighting,
        patient: bool,
    ) -> Option<Verdict> {
        // A pod that has finished must not pass for one that shares a device, or that has memory.
        if occasion == Occasion::Create {
            self.with_pods(Pods::sweep);
        }
        let mut asked =
            self.with_pods(|pods, ledger| pods.ask(ledger, occasion, sandbox, &mut sighting))?;
        let cpus = self.ledger.hold(asked.id).map(Hold::cpus).unwrap_or_default();
        asked.lodging_job =
            self.jobs.lodger(&self.ledger, &cpus).and_then(|obstacle| obstacle.holder);
        let mut verdict = self.with_pods(|pods, ledger| {
            pods.answer(ledger, asked, sandbox, &mut sighting, patient)
        })?;
        if let Verdict::Checking(steps) = &mut verdict {
            steps.mark_unchanged();
        }
        Some(verdict)
    }

    /// Takes on a container that the gate may never have been asked about.
    pub fn adopt_container(&mut self, sandbox: &Sandbox, mut sighting: Sighting, started: bool) {
        let asked = self
            .with_pods(|pods, ledger| pods.ask(ledger, Occasion::Adopt, sandbox, &mut sighting));
        if let Some(asked) = asked.filter(|_| started) {
            self.with_pods(|pods, ledger| {
                pods.started_in(ledger, asked.id, &sighting.id, sighting.cgroup)
            });
        }
    }

    /// Catches up with the runtime's list.
    pub fn synchronise_pods(&mut self, mut listed: Listed) {
        // A pod can have come and gone while the gate was down.
        self.outside.resets().mark_all_dirty();
        self.with_pods(|pods, ledger| {
            pods.measure_memory(ledger);
            pods.forget_unlisted(ledger, &listed);
            // Those that can stay where they are come before any that is to be given CPUs.
            listed.containers.sort_by_cached_key(|it| pods.pinned(ledger, &it.sighting).is_none());
        });
        for ListedContainer { sandbox, sighting, started } in listed.containers {
            self.adopt_container(&sandbox, sighting, started);
        }
        self.with_pods(|pods, ledger| pods.resolve_unknown(ledger));
    }
}
