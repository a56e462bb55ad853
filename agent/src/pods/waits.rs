//! A pod's time between a refusal and the retry that is let through, and what it is told.

use resource_manager::{DeviceState, Fits, HoldId, HolderState, Ledger, Obstacle};

use super::{Pods, Verdict, volumes};
use crate::explain;
use crate::explain::Viewer;
use crate::kubernetes::apiserver::{Notice, Reason};

/// The most warnings that are remembered for one pod, so as not to repeat them.
const MAX_WARNED: usize = 16;

#[derive(Default)]
pub(super) struct Wait {
    /// What it was last told.
    pub reason: String,
    /// The ledger will not tell when this ends, so it is left to the kubelet's own retries.
    untold: bool,
    /// It has been counted as an overlap that was stopped.
    counted: bool,
}

pub(super) enum Refusal<'a> {
    /// The ledger's reasons.
    Obstacles(&'a [Obstacle]),
    /// A shared container could not be moved.
    Lodger(String),
    Unread,
    BadPolicy(String),
}

impl Pods {
    /// Whoever reads what a pod is told.
    pub(super) fn viewer(&self, id: HoldId) -> Viewer {
        Viewer::tenant(self.record(id).map_or("", |record| &record.sandbox.namespace))
    }

    pub(super) fn refuse(&mut self, ledger: &Ledger, id: HoldId, refusal: Refusal<'_>) -> Verdict {
        let (mut kind, untold) = (Reason::Waiting, !matches!(refusal, Refusal::Obstacles(_)));
        let (reason, is_overlap) = match refusal {
            Refusal::Obstacles([Obstacle::Checking]) => {
                ("its devices are being checked".to_owned(), false)
            }
            Refusal::Obstacles(all) => {
                if all.iter().any(|it| matches!(it, Obstacle::NoFit { fits: Fits::Never, .. })) {
                    kind = Reason::CannotFit;
                }
                let sentence = |hold| {
                    let cause = explain::sentence(ledger, &self.viewer(id), hold, all);
                    volumes::advice(ledger, hold, all)
                        .map_or(cause.clone(), |advice| format!("{cause}. {advice}"))
                };
                (ledger.hold(id).map(sentence).unwrap_or_default(), all.iter().any(is_overlap))
            }
            Refusal::Lodger(reason) => (reason, true),
            Refusal::Unread => ("the node's files did not answer in time".to_owned(), false),
            Refusal::BadPolicy(reason) => {
                kind = Reason::BadAnnotation;
                (reason, false)
            }
        };
        // No watch tells of a claim's annotation, and its owner may have just changed that.
        let spec = self.record(id).and_then(|record| self.api.spec(&record.sandbox));
        spec.into_iter().for_each(|spec| self.outbox.read_claims(&spec.claims));
        if let Some(pod) = self.pods.get_mut(&id) {
            let wait = pod.wait.get_or_insert_default();
            self.tally.stopped += u64::from(is_overlap && !wait.counted);
            if wait.reason != reason {
                self.outbox.send(Notice::Warn(pod.record.sandbox.clone(), kind, reason.clone()));
            }
            *wait = Wait { reason: reason.clone(), untold, counted: wait.counted || is_overlap };
        }
        Verdict::Refuse(reason)
    }

    /// Tells a pod, and the log, of something that does not keep it from running. Each thing is told once.
    pub(super) fn warn(&mut self, id: HoldId, kind: Reason, text: String) {
        let Some(pod) = self.pods.get_mut(&id).filter(|pod| !pod.warned.contains(&text)) else {
            return;
        };
        tracing::warn!(
            "{}",
            crate::util::text::printable(format!("{}: {text}", pod.record.sandbox.label()))
        );
        self.outbox.send(Notice::Warn(pod.record.sandbox.clone(), kind, text.clone()));
        pod.warned.truncate(MAX_WARNED - 1);
        pod.warned.push_front(text);
    }

    /// Frees what waiters were assigned and nobody is on, and has the kubelet retry those that can start.
    pub(super) fn follow_waits(&mut self, ledger: &Ledger) {
        let waiting: Vec<_> =
            self.pods.restless().filter(|(_, pod)| pod.wait.is_some()).map(|it| it.0).collect();
        for hold in waiting.into_iter().filter_map(|id| ledger.hold(id)) {
            self.give_up_idle(ledger, hold.id, &hold.outstanding().cpus);
            let Some(pod) = self.pods.get_mut(&hold.id) else { continue };
            let clear = hold.is_live_pod() && ledger.obstacles(hold.id).is_empty();
            if pod.wait.take_if(|wait| clear && !wait.untold).is_some() {
                self.outbox.send(Notice::MayStart(pod.record.sandbox.clone()));
            }
        }
    }
}

/// Whether a container that went ahead in spite of this would be on something that is in use.
fn is_overlap(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::Hold { state, .. } => {
            !matches!(state, HolderState::Unconfirmed | HolderState::Ahead)
        }
        Obstacle::Device(_, device_state) => matches!(device_state, DeviceState::Used(_)),
        _ => false,
    }
}
