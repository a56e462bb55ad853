//! What may go ahead while the agent is down, going by the holds that it has stored.

use std::collections::BTreeMap;

use super::{ContainerSpec, Gap, Mode, PodRecord, Resources};
use crate::{CpuSet, Hold};

pub struct LastKnown {
    mode: Mode,
    /// The CPUs that shared containers may have, unless they are held.
    shareable: CpuSet,
    held: CpuSet,
    /// The part of those that pods hold. The kubelet knows nothing of the rest.
    held_by_pods: CpuSet,
    /// The exclusive CPUs of each container that has some, by its id.
    own: BTreeMap<String, CpuSet>,
    /// Some hold drains, or may.
    drains: bool,
}

impl LastKnown {
    /// Unless `is_whole`, there may be other holds.
    pub fn new<'a>(
        mode: Mode,
        shareable: CpuSet,
        stored: impl Iterator<Item = (&'a Hold, Option<&'a PodRecord>)>,
        is_whole: bool,
    ) -> Self {
        let (held, held_by_pods, own) = Default::default();
        let mut known = Self { mode, shareable, held, held_by_pods, own, drains: !is_whole };
        for (hold, pod) in stored {
            known.held = &known.held | &hold.cpus();
            if pod.is_some() {
                known.held_by_pods = &known.held_by_pods | &hold.cpus();
            }
            known.drains |= hold.drain().is_some() && !hold.is_abandoned();
            let containers = pod.iter().flat_map(|pod| &pod.containers);
            known.own.extend(
                containers.filter_map(|one| Some((one.id.clone(), one.cpus.own()?.clone()))),
            );
        }
        known
    }

    /// Whether a new container wants nothing that is meant for one owner, on a node where nothing drains.
    pub fn is_harmless(&self, spec: &ContainerSpec) -> bool {
        let wants_cpus = self.mode == Mode::Manage && spec.exclusive_cpus.is_some();
        // The kubelet shares a pod's CPUs only when it has forgotten the pod.
        let is_on_held = spec.cpus.recorded().intersects(&self.held_by_pods);
        let is_unread = spec.gaps.contains(&Gap::Unread);
        spec.needs().is_empty() && !(self.drains || wants_cpus || is_on_held || is_unread)
    }

    /// What keeps a container that is created or updated off others' exclusive CPUs, if anything has to.
    pub fn adjustment(&self, spec: &ContainerSpec) -> Option<Resources> {
        match (self.mode, self.own.get(&spec.id)) {
            (Mode::Observe, _) => return None,
            (Mode::Manage, Some(own)) => {
                return Some(Resources { exclusive: true, ..Resources::cpus(own.clone()) });
            }
            (Mode::Guard, _) if spec.cpus.own().is_some() => return None,
            _ => {}
        }
        let given = spec.cpus.recorded();
        let asked = if given.is_empty() { &self.shareable } else { given };
        let choices = [asked - &self.held, &self.shareable - &self.held];
        let cpus = choices.into_iter().find(|cpus| !cpus.is_empty());
        cpus.filter(|_| asked.intersects(&self.held)).map(Resources::cpus)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::pods::Cpus;
    use crate::{Grant, HoldId, Moment, Name, Phase, Request, UserId};

    #[test]
    fn a_shared_container_goes_ahead_beside_a_jobs_cpu_and_not_beside_a_forgotten_pods() {
        let cpus = |list: &str| list.parse::<CpuSet>().unwrap();
        let request = Request::new(Name::lossy("holder"), UserId(0), Duration::ZERO);
        let phase = Phase::Running(Grant { cpus: cpus("0"), ..Grant::default() });
        let hold = Hold { phase, ..Hold::new(HoldId(1), 0, request, Moment(0)) };
        let spec = ContainerSpec { cpus: Cpus::shared(cpus("0-3")), ..ContainerSpec::default() };
        for pod in [None, Some(&PodRecord::default())] {
            let known = LastKnown::new(Mode::Guard, cpus("0-3"), [(&hold, pod)].into_iter(), true);
            assert_eq!(known.is_harmless(&spec), pod.is_none());
            assert_eq!(known.adjustment(&spec).unwrap().cpus, cpus("1-3"));
        }
    }
}
