//! What the runtime is told when the agent has not decided. It goes by the agent's journal.

use std::path::PathBuf;

use resource_manager::Inventory;
use resource_manager::pods::{LastKnown, Mode, Reply};
use tracing::error;

use super::call::Call;
use crate::config::Kubernetes;
use crate::kubernetes::nri::api::Event;
use crate::kubernetes::nri::calls::updated;
use crate::kubernetes::nri::reading::Reading;
use crate::kubernetes::nri::reply::{Answer, encode, refusal};
use crate::linux::topology;
use crate::state::{Owner, journal};

pub struct Fallback {
    pub mode: Mode,
    pub config: Kubernetes,
    pub state_dir: PathBuf,
}

/// Why the agent has not decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    /// It has the call, and counts on a gated container's being refused.
    Late,
    Down,
    /// For so long that nothing is refused any more.
    Overdue,
}

impl Fallback {
    pub(super) fn answer(&self, Call { event, subject, .. }: &Call, absence: Absence) -> Answer {
        let is_create = *event == Event::CreateContainer;
        if self.mode == Mode::Observe || !(is_create || *event == Event::UpdateContainer) {
            return Ok(Vec::new());
        }
        let pod = subject.pod.clone().unwrap_or_default();
        let mut container = subject.container.clone().unwrap_or_default();
        // An update that names no CPUs has the runtime apply those on its record.
        if let Some(update) = &subject.resources
            && update.cpu.as_ref().is_some_and(|cpu| !cpu.cpus.is_empty())
        {
            container = updated(&container, update.clone());
        }
        let mut reading = Reading::of(&pod, &container, &self.config, self.mode, &Inventory::new());
        reading.give_up();
        let (spec, known) = (reading.spec, self.last_known());
        let name = spec.sandbox.label();
        let is_harmless = is_create && known.is_harmless(&spec);
        match absence {
            _ if self.config.exempts(&name) => {}
            Absence::Late => {
                return Err(refusal(
                    "the agent is too busy to decide now; the kubelet tries again",
                ));
            }
            _ if is_harmless => {}
            Absence::Down => {
                return Err(refusal("the agent is being started; the kubelet tries again"));
            }
            Absence::Overdue => error!("{name} goes ahead unguarded, because the agent is down"),
        }
        let reply = Reply { adjustment: known.adjustment(&spec), updates: Vec::new() };
        Ok(encode(*event, &spec.id, &reply))
    }

    fn last_known(&self) -> LastKnown {
        let shareable = &topology::online().unwrap_or_default() - &topology::isolated();
        let (records, is_whole) = journal::peek(&self.state_dir);
        let stored = records.iter().map(|record| match &record.owner {
            Owner::Pod(pod) => (&record.hold, Some(pod)),
            _ => (&record.hold, None),
        });
        LastKnown::new(self.mode, shareable, stored, is_whole)
    }
}
