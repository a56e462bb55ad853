//! In `manage` mode, what a pod asks the ledger for: its policy, and a part for each exclusive container.

use std::collections::BTreeMap;

use resource_manager::{
    BadPolicy, CpuAssignment, CpuSet, Device, Hold, HoldId, Input, Ledger, Numa, Policy,
};

use super::{ANNOTATION_PREFIX, Cpus, Member, Occasion, Pods, Sandbox, Sighting};
use crate::config::Mode;
use crate::linux::container::ContainerCgroup;

/// The annotations with this prefix that are no part of a policy.
const OTHER_KEYS: [&str; 4] = ["retry", "ungated", "config", "sharing"];

impl Pods {
    /// The node's policy under the pod's annotations, or what is wrong with one of those.
    pub(super) fn policy(&self, sandbox: &Sandbox, sighting: &Sighting) -> Result<Policy, String> {
        self.annotated(self.annotations(sandbox).unwrap_or(&sighting.annotations))
    }

    /// The runtime has a pod's only as they were at first, and a mistake must be mendable.
    pub(super) fn annotations(&self, sandbox: &Sandbox) -> Option<&BTreeMap<String, String>> {
        self.api.spec(sandbox).filter(|_| !sandbox.is_static).map(|spec| &spec.annotations)
    }

    fn annotated(&self, annotations: &BTreeMap<String, String>) -> Result<Policy, String> {
        let allowed = self.site.rules.allow(policy(self.site.rules.policy, annotations)?);
        allowed.map_err(|cause| format!("an annotation is not allowed: {cause}"))
    }

    /// The most CPUs that a pod which has yet to start, and asks for `resource`, insists on having beside it.
    /// The kubelet does not say which pod it is admitting.
    pub fn cpus_beside(&self, resource: &str) -> Option<usize> {
        let pending = self.api.specs().filter(|spec| spec.awaited.iter().any(|it| it == resource));
        let strict = pending
            .filter(|spec| self.annotated(&spec.annotations).is_ok_and(Policy::insists_on_numa));
        let unknown = self.site.rules.policy.insists_on_numa().then_some(1);
        let most = strict.flat_map(|spec| &spec.members).filter_map(|member| member.cpus).max();
        most.or(unknown).filter(|_| self.mode == Mode::Manage)
    }

    /// Whether a container is to have CPUs to itself, and how many.
    pub(super) fn wanted(&self, sandbox: &Sandbox, sighting: &Sighting) -> Option<usize> {
        let spec = self.api.spec(sandbox);
        let member = spec.and_then(|it| it.members.iter().find(|it| it.name == sighting.name));
        match (sighting.wants?, member) {
            // The runtime's figure stops there.
            (Sighting::MOST_CPUS, Some(member)) => member.cpus,
            (_, Some(_)) if spec.is_some_and(|spec| spec.pools_resources) => None,
            (count, _) => Some(count),
        }
    }

    /// The CPUs that a container is on now, as far as the agent is concerned.
    pub(super) fn current_cpus(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        occasion: Occasion,
        sighting: &Sighting,
    ) -> Cpus {
        let listed = sighting.cpus.recorded();
        let known = self.container(id, &sighting.id).and_then(|it| it.cpus.own()).cloned();
        let own = match (known, sighting.wants) {
            (Some(own), None) => (!self.unseat(ledger, id, &sighting.id)).then_some(own),
            (Some(own), Some(_)) => Some(own),
            (None, Some(_)) if occasion == Occasion::Adopt => self.inherited(ledger, id, sighting),
            (None, _) => None,
        };
        if let Some(pod) = self.pods.get_mut(&id)
            && occasion == Occasion::Adopt
            && own.as_ref().is_some_and(|own| own != listed)
        {
            pod.unrecorded.insert(sighting.id.clone());
        }
        let trimmed = occasion != Occasion::Create;
        own.map_or(
            Cpus::Shared { requested: CpuSet::default(), recorded: listed.clone(), trimmed },
            Cpus::Own,
        )
    }

    /// The CPUs that the kubelet or an earlier agent gave a container, if it can stay on them.
    pub fn pinned(&self, ledger: &Ledger, sighting: &Sighting) -> Option<CpuSet> {
        let count = sighting.wants?;
        let cgroup =
            sighting.cgroup.clone().map(|path| ContainerCgroup::at(self.hierarchy.clone(), path));
        let cpus = cgroup
            .and_then(|it| it.cpus().ok())
            .unwrap_or_else(|| sighting.cpus.recorded().clone());
        let pools = &ledger.node().pool | &ledger.node().isolated_pool;
        Some(cpus).filter(|cpus| cpus.len() == count && cpus.is_subset(&pools))
    }

    fn inherited(&self, ledger: &Ledger, id: HoldId, sighting: &Sighting) -> Option<CpuSet> {
        let seated = ledger.hold(id).and_then(|hold| seat_of(hold, &sighting.name));
        let free = |cpus: &CpuSet| {
            seated == Some(cpus) || (seated.is_none() && !cpus.intersects(&ledger.held_cpus()))
        };
        self.pinned(ledger, sighting).filter(free)
    }

    /// Asks for this container's CPUs, and at a pod's first for those of all the others too.
    pub(super) fn plan(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        occasion: Occasion,
        policy: Policy,
        sighting: &Sighting,
    ) {
        let Some(record) = self.record(id) else { return };
        let old = ledger.hold(id).map_or(&[][..], |hold| &hold.request.assignments);
        let spec = self
            .api
            .spec(&record.sandbox)
            .filter(|it| it.members.iter().any(|it| it.name == sighting.name));
        let mut members = match spec {
            Some(spec) => spec.members.clone(),
            None => old
                .iter()
                .map(|it| Member { name: it.name.clone(), is_init: it.is_init, cpus: None })
                .collect(),
        };
        let present = |name: &str| record.containers.iter().any(|it| it.name == name);
        if members.iter().all(|it| it.name != sighting.name) {
            // As for an ephemeral container, which says nothing about the others.
            if sighting.wants.is_none() {
                return;
            }
            // Only the spec tells an init container that has ended from another that has crashed.
            members.retain(|it| occasion != Occasion::Create || present(&it.name));
            members.push(Member { name: sighting.name.clone(), is_init: false, cpus: None });
        }
        let first = occasion == Occasion::Create && old.is_empty() && record.containers.is_empty();
        let stage = members.iter().position(|it| it.name == sighting.name).unwrap_or(0);
        let part = |(at, member): (usize, Member)| {
            let known = old.iter().find(|it| it.name == member.name).cloned();
            let Member { name, is_init, cpus } = member;
            let new = |count| {
                let near = sighting.neighbours.get(&name).cloned().unwrap_or_default();
                CpuAssignment { name: name.clone(), count, near, ..CpuAssignment::default() }
            };
            let part = match known {
                _ if at == stage => {
                    own_part(ledger, known.unwrap_or(new(0)), occasion, policy, sighting)?
                }
                _ if is_init && at < stage => return None,
                // One that is not running has been resized meanwhile.
                Some(known) if spec.is_some() && !present(&name) && cpus != Some(known.count) => {
                    new(cpus?)
                }
                Some(known) => known,
                None => new(cpus.filter(|_| first)?),
            };
            Some(CpuAssignment { is_init, ..part })
        };
        let parts: Vec<_> = members.into_iter().enumerate().filter_map(part).collect();
        if !(parts.is_empty() && old.is_empty()) {
            self.inputs.push_back(Input::RequestCpus(id, policy, parts));
        }
    }

    /// Changes one of a pod's parts. It goes if `change` leaves it wanting nothing. Returns whether any changes.
    pub(super) fn amend(&mut self, hold: &Hold, change: impl Fn(&mut CpuAssignment)) -> bool {
        let mut parts = hold.request.assignments.clone();
        parts.iter_mut().for_each(change);
        parts.retain(|part| part.count > 0);
        let changes = parts != hold.request.assignments && hold.is_live_pod();
        self.inputs.extend(changes.then_some(Input::RequestCpus(
            hold.id,
            hold.request.policy,
            parts,
        )));
        changes
    }

    /// Drops the parts of init containers that a spec, come late, shows to have ended.
    pub(super) fn drop_ended(&mut self, hold: &Hold) {
        let Some(record) = self.record(hold.id) else { return };
        let members = self.api.spec(&record.sandbox).map_or(&[][..], |spec| &spec.members);
        let stage = members
            .iter()
            .rposition(|member| record.containers.iter().any(|it| it.name == member.name));
        let ended = members.iter().take(stage.unwrap_or(0)).filter(|it| it.is_init);
        let ended: Vec<_> = ended.map(|it| it.name.clone()).collect();
        self.amend(hold, |part| part.count *= usize::from(!ended.contains(&part.name)));
    }
}

/// The CPUs of a container's part, if it has all that it wants.
pub(super) fn seat_of<'a>(hold: &'a Hold, name: &str) -> Option<&'a CpuSet> {
    hold.request
        .assignments
        .iter()
        .find(|part| part.name == name && part.is_allocated())
        .map(|it| &it.cpus)
}

fn own_part(
    ledger: &Ledger,
    mut part: CpuAssignment,
    occasion: Occasion,
    policy: Policy,
    sighting: &Sighting,
) -> Option<CpuAssignment> {
    part.count = sighting.wants?;
    let near = &Device::nodes_of(&sighting.devices) | &sighting.mems;
    // Devices that do not come from a device plugin show only when their own container is created.
    if occasion == Occasion::Create && !near.is_subset(&part.near) {
        part.near.extend(near);
        if policy.numa != Numa::None
            && !ledger.node().topology.nodes_of(&part.cpus).is_subset(&part.near)
        {
            part.cpus = CpuSet::default();
        }
    }
    // Nothing runs on them, so it need not grow from where it was.
    if occasion == Occasion::Create && !part.is_allocated() {
        part.cpus = CpuSet::default();
    }
    if let Some(own) = sighting.cpus.own().filter(|_| part.cpus.is_empty()) {
        part.cpus.clone_from(own);
    }
    Some(part)
}

fn policy(mut policy: Policy, annotations: &BTreeMap<String, String>) -> Result<Policy, String> {
    for (name, value) in annotations {
        let Some(key) =
            name.strip_prefix(ANNOTATION_PREFIX).filter(|key| !OTHER_KEYS.contains(key))
        else {
            continue;
        };
        policy.set(key, value).map_err(|error| match error {
            BadPolicy::Key(_) => {
                let names = Policy::KEYS.iter().map(|key| format!("{ANNOTATION_PREFIX}{key}"));
                format!(
                    "the annotation {name} is unknown; the accepted ones are {}",
                    crate::util::text::list(names)
                )
            }
            error => format!("the annotation {name} is wrong: {error}"),
        })?;
    }
    Ok(policy)
}
