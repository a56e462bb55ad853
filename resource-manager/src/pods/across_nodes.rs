//! One writer across nodes: which pods have a Lease, for how long, and what the gate makes of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::lease::{Lease, Need};
use super::{
    ApiRequest, CgroupError, Claim, ClaimMount, ContainerSpec, Host, LeaseEvent, LeaseRequest,
    OtherWriter, PodManager, PodRecord, PodSpec, Reach, Refusal, Sandbox, Warning, Writer,
    WriterMount, WriterState, volumes,
};
use crate::{Hold, HoldId, Ledger, Moment, Sharing, Volume};

/// How often to ask the kernel about a pod that may have tasks of which no event will tell.
const POLL_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Leases {
    /// By the pod's UID.
    all: BTreeMap<String, Lease>,
    is_listed: bool,
    /// The ids of those that the runtime has listed. Until it has, any pod may have containers.
    pub sandboxes: Option<BTreeSet<String>>,
    pub next_request: Option<Moment>,
}

impl<H: Host> PodManager<H> {
    pub fn on_lease_event(&mut self, event: LeaseEvent) {
        let now = self.host.now();
        match event {
            LeaseEvent::Answered(uid, answer) => {
                if let Some(lease) = self.leases.all.get_mut(&uid) {
                    lease.on_answer(now, answer, self.host.new_id().0);
                }
            }
            LeaseEvent::Listed(writers) => {
                let is_first = !std::mem::replace(&mut self.leases.is_listed, true);
                for writer in &writers {
                    let lease = self.leases.all.entry(writer.uid.clone()).or_default();
                    lease.is_inherited |= is_first;
                    if lease.writer().uid.is_empty() {
                        lease.set_writer(writer.clone());
                    }
                }
                for (uid, lease) in &mut self.leases.all {
                    lease.compare(writers.iter().find(|writer| writer.uid == *uid));
                }
                self.reread_unleased_claims();
            }
            LeaseEvent::Changed(volume) => {
                let waiting = self.leases.all.values_mut().filter(|lease| lease.is_blocked());
                for lease in waiting.filter(|lease| lease.writer().has(&volume)) {
                    lease.wake(now, self.host.new_id().0);
                }
            }
        }
    }

    /// No watch tells of a claim's annotation, or of a right that the agent has since been given.
    fn reread_unleased_claims(&mut self) {
        let may_need_lease = |claim: &Claim| match claim.reach {
            None | Some(Reach::AnyNode) => true,
            Some(Reach::OneNode) => false,
            Some(Reach::OnRequest) => volumes::by_access_modes(claim) == Sharing::Shared,
        };
        let is_leased = |claim: &Claim| {
            claim.volume.as_ref().is_some_and(|volume| {
                self.leases.all.values().any(|lease| lease.writer().has(volume))
            })
        };
        let claims =
            self.api.claims.iter().filter(|(_, claim)| may_need_lease(claim) && !is_leased(claim));
        self.requests.push(ApiRequest::ReadClaims(claims.map(|(name, _)| name.clone()).collect()));
    }

    /// The persistent volumes whose Leases are worth a watch now.
    pub fn awaited_volumes(&self) -> BTreeSet<String> {
        let waiting = self.leases.all.values().filter(|lease| lease.is_blocked());
        waiting.flat_map(|lease| &lease.writer().mounts).map(|mount| mount.volume.clone()).collect()
    }

    /// Gives each pod that needs one a Lease. That is long before its first container, which so need not wait.
    pub(super) fn update_writers(&mut self) {
        for (uid, spec) in self.api.specs.iter().filter(|(_, spec)| !spec.mounts.is_empty()) {
            if let Some(writer) = self.writer_of(uid, spec)
                && (self.leases.all.contains_key(uid)
                    || !(writer.mounts.is_empty() || spec.is_finished))
            {
                self.leases.all.entry(uid.clone()).or_default().set_writer(writer);
            }
        }
    }

    /// `None` until its claims and their volumes have been read.
    fn writer_of(&self, uid: &str, spec: &PodSpec) -> Option<Writer> {
        let mut mounts = Vec::new();
        for ClaimMount { container, claim: name, sub_path } in &spec.mounts {
            let claim = self.api.claims.get(name)?;
            let (volume, reach) = claim.volume.clone().zip(claim.reach)?;
            // A wrong annotation is reported at the gate.
            let asked = volumes::asked_sharing(name, claim, &spec.annotations).unwrap_or_default();
            let sharing = asked.unwrap_or_else(|| volumes::by_access_modes(claim));
            let is_leased = match reach {
                Reach::OneNode => false,
                Reach::OnRequest => asked == Some(Sharing::Exclusive),
                Reach::AnyNode => sharing != Sharing::Shared,
            };
            let (container, sub_path) = (container.clone(), sub_path.clone());
            let mount = WriterMount {
                container,
                volume,
                sub_path,
                exclusive: sharing == Sharing::Exclusive,
            };
            if is_leased && !self.host.is_ignored(&mount.path()) {
                mounts.push(mount);
            }
        }
        let (namespace, name, uid) = (spec.namespace.clone(), spec.name.clone(), uid.to_owned());
        Some(Writer { namespace, name, uid, mounts })
    }

    /// Whether the other nodes let a container have the volumes that are new to its pod.
    pub(super) fn check_other_nodes(
        &mut self,
        id: HoldId,
        spec: &ContainerSpec,
        can_wait: bool,
    ) -> Result<(), Refusal> {
        let Some(record) = self.pods.get(&id).map(|pod| &pod.record) else { return Ok(()) };
        let uid = &spec.sandbox.uid;
        if record.admitted.contains(&spec.name) || !self.may_need_lease(spec) {
            return Ok(());
        }
        if !self.api.has_bound_claims(&spec.sandbox) {
            return Err(Refusal::NoLease(None));
        }
        let Some(lease) = self.leases.all.get_mut(uid) else { return Ok(()) };
        let mounts = &lease.writer().mounts;
        let written: Vec<_> =
            mounts.iter().filter(|mount| record.admitted.contains(&mount.container)).collect();
        let is_new = |mount: &WriterMount| written.iter().all(|old| old.path() != mount.path());
        if !mounts.iter().any(|mount| mount.container == spec.name && is_new(mount)) {
            return Ok(());
        }
        if written.is_empty() && !self.api.is_starting(uid) {
            return Err(Refusal::Terminating);
        }
        lease.admit(self.host.now(), can_wait)
    }

    /// It errs towards yes while the pod's claims are unread. A static pod can have no claim.
    pub(super) fn may_need_lease(&self, spec: &ContainerSpec) -> bool {
        let ContainerSpec { sandbox, name, .. } = spec;
        let leased =
            self.leases.all.get(&sandbox.uid).into_iter().flat_map(|lease| &lease.writer().mounts);
        if sandbox.is_static || self.api.has_bound_claims(sandbox) {
            return leased.map(|mount| &mount.container).any(|container| container == name);
        }
        let claimed = self
            .api
            .spec(sandbox)
            .is_some_and(|pod| pod.mounts.iter().any(|mount| mount.container == *name));
        // The runtime shows a hostPath volume as any other directory.
        let is_unrecognised = claimed && spec.volumes.is_empty();
        is_unrecognised || leased.count() > 0 || spec.volumes.iter().any(may_be_remote)
    }

    /// Notes that a container goes ahead. One that was not gated may overlap a writer on another node.
    pub(super) fn note_admitted(&mut self, id: HoldId, spec: &ContainerSpec, was_gated: bool) {
        let Some(pod) = self.pods.get_mut(id) else { return };
        if pod.record.admitted.insert(spec.name.clone()) {
            self.changed.insert(id);
            if !was_gated && let Some(lease) = self.leases.all.get_mut(&spec.sandbox.uid) {
                lease.read_soon(self.host.now());
            }
        }
    }

    /// Whether a pod that was refused for its Lease would be refused again.
    pub(super) fn awaits_lease(&self, id: HoldId) -> bool {
        let Some(PodRecord { sandbox, .. }) = self.record(id) else { return false };
        let lease =
            self.leases.all.get(&sandbox.uid).filter(|lease| !lease.writer().mounts.is_empty());
        !self.api.has_bound_claims(sandbox) || lease.is_some_and(|lease| lease.refusal().is_some())
    }

    /// Whether a pod writes beside one on another node that it should have waited for.
    pub(super) fn overlaps_other_node(&self, id: HoldId) -> bool {
        let lease = self.record(id).and_then(|record| self.leases.all.get(&record.sandbox.uid));
        lease.is_some_and(Lease::is_blocked)
    }

    /// Sends each Lease's next request, if that is due.
    pub(super) fn reconcile_leases(&mut self, ledger: &Ledger) {
        let now = self.host.now();
        let mut all = std::mem::take(&mut self.leases.all);
        self.leases.next_request = None;
        all.retain(|uid, lease| {
            let holds = || self.pods.of_uid(uid).filter_map(|id| ledger.hold(id));
            lease.is_inherited &= !holds().any(Hold::is_abandoned);
            let may_write = |hold: &&Hold| {
                let was_admitted = |mount: &WriterMount| {
                    self.record(hold.id).is_some_and(|pod| pod.admitted.contains(&mount.container))
                };
                (!hold.is_vacated() || !hold.kept_volumes().is_empty())
                    && !hold.is_abandoned()
                    && lease.writer().mounts.iter().any(was_admitted)
            };
            let writing = holds().find(may_write).map(|hold| hold.id);
            let need = self.need(lease.writer(), writing.is_some());
            if let Some((id, cause)) = writing.zip(lease.blockers()) {
                self.stats.overlap(now, id, cause);
            }
            let is_overridden =
                |other: &&OtherWriter| matches!(other.state, WriterState::Abandoned(_));
            if let Some(other) = lease.conflicts().find(is_overridden)
                && let Some(id) = self.pods.of_uid(uid).last()
            {
                self.warn(id, Warning::Abandoned(other.clone()));
            }
            self.send_next(lease, need);
            let is_over = self.api.specs.get(uid).is_none_or(|spec| spec.is_finished);
            !(need == Need::Release && is_over && lease.is_absent())
        });
        self.leases.all = all;
    }

    fn need(&self, writer: &Writer, is_writing: bool) -> Need {
        let Writer { namespace, name, .. } = writer.clone();
        if writer.mounts.is_empty() || !(is_writing || self.api.is_starting(&writer.uid)) {
            Need::Release
        } else if is_writing || !self.is_gated(&Sandbox { namespace, name, ..Sandbox::default() }) {
            Need::Keep
        } else {
            Need::Acquire
        }
    }

    fn send_next(&mut self, lease: &mut Lease, need: Need) {
        let now = self.host.now();
        // The runtime's list can be as late as another pod's grace period is long.
        let has_list = self.leases.sandboxes.is_some();
        let is_informed =
            self.leases.is_listed && self.api.is_listed() && (has_list || need == Need::Release);
        let mut next = lease.next(need, is_informed);
        if let Some((_, LeaseRequest::Delete(uid))) = &next {
            let knows_tasks = has_list && !lease.is_inherited;
            // A pod that is deleted no longer races.
            if need == Need::Release && knows_tasks {
                lease.kept_until = now;
            }
            if !knows_tasks && lease.kept_until <= now && self.has_unknown_tasks(uid) {
                lease.kept_until = now + POLL_PERIOD;
            }
            if lease.kept_until > now {
                self.leases.wake_at(lease.kept_until);
                next = lease.next(need, false);
            }
        }
        match next {
            Some((at, _)) if at > now => self.leases.wake_at(at),
            Some((_, request)) => {
                lease.on_sent(&request);
                self.requests.push(ApiRequest::Lease(request));
            }
            None => {}
        }
    }

    /// Whether a pod may have tasks outside its sandboxes and known containers. The runtime does not list a stopped one.
    fn has_unknown_tasks(&self, uid: &str) -> bool {
        let (populated, listed) = match (self.host.populated_cgroups(uid), &self.leases.sandboxes) {
            (Ok(populated), Some(listed)) => (populated, listed),
            (Err(CgroupError::Gone), _) => return false,
            // Without the list, any sandbox can have a container that is about to start.
            _ => return true,
        };
        let records = || self.pods.of_uid(uid).filter_map(|id| self.record(id));
        let is_known = |cgroup: &String| {
            let containers = records().flat_map(|record| &record.containers).map(|known| &known.id);
            let sandboxes = records().map(|record| &record.sandbox.id).chain(listed);
            containers.chain(sandboxes).any(|id| cgroup.contains(id))
        };
        !populated.iter().all(is_known)
    }
}

impl Leases {
    fn wake_at(&mut self, at: Moment) {
        self.next_request = Some(self.next_request.map_or(at, |earlier| earlier.min(at)));
    }
}

/// A filesystem with no block device of its own has major number 0, as every network filesystem does.
fn may_be_remote(volume: &Volume) -> bool {
    volume.path.starts_with("pv/")
        && volume.extents.first().is_some_and(|extent| extent.filesystem.0 == 0)
}
