//! The runtime's news of pods and containers, and what is caught up on after a restart.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use resource_manager::{Cause, Hold, HoldId, Input, Ledger, Phase};

use super::{Gap, Listed, Pod, PodRecord, Pods, Sandbox};
use crate::linux::cgroups::Tasks;
use crate::linux::is_gone;

impl Pods {
    /// Takes up a stored pod.
    pub fn recover(&mut self, hold: &Hold, record: PodRecord) {
        let started: Vec<_> =
            record.containers.iter().filter(|it| !it.promised).map(|it| it.id.clone()).collect();
        let mut pod = Pod::new(record);
        // The kubelet may be between two of its slow retries.
        let waited = !hold.outstanding().is_empty()
            || hold.needs_cpus()
            || matches!(hold.phase, Phase::Reserved(_));
        pod.wait =
            (waited && pod.record.containers.iter().all(|it| !it.promised)).then(Default::default);
        self.pods.insert(hold.id, pod);
        for container in started {
            self.follow_cgroup(hold.id, &container);
        }
    }

    /// The kubelet makes a pod a new sandbox only when it is done with the old.
    pub fn sandbox_runs(&mut self, ledger: &Ledger, new: &Sandbox) {
        let replaced = |old: &Sandbox| old.is_static && new.is_static && old.label() == new.label();
        self.end_each(ledger, |old| old.id != new.id && (old.uid == new.uid || replaced(old)));
    }

    pub fn sandbox_stopped(&mut self, ledger: &Ledger, id: &str) {
        self.end_each(ledger, |sandbox| sandbox.id == id);
    }

    fn end_each(&mut self, ledger: &Ledger, ended: impl Fn(&Sandbox) -> bool) {
        let ids = self.pods.iter().filter(|(_, pod)| ended(&pod.record.sandbox)).map(|it| *it.0);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.end(ledger, id));
    }

    /// No container can start in this pod any more.
    pub(super) fn end(&mut self, ledger: &Ledger, id: HoldId) {
        let promised =
            self.record(id).into_iter().flat_map(|it| &it.containers).filter(|it| it.promised);
        let promised: Vec<_> = promised.map(|it| it.id.clone()).collect();
        promised.iter().for_each(|container| self.withdraw(id, container));
        self.inputs.push_back(Input::drain(id, Cause::Stopped));
        self.look(ledger, id);
    }

    /// A container is about to run its first instruction. Returns whether it is known.
    pub fn started(&mut self, ledger: &Ledger, container: &str, cgroup: Option<PathBuf>) -> bool {
        self.owner(container).map(|id| self.started_in(ledger, id, container, cgroup)).is_some()
    }

    /// The same, without a search of all the pods.
    pub fn started_in(
        &mut self,
        ledger: &Ledger,
        id: HoldId,
        container: &str,
        cgroup: Option<PathBuf>,
    ) {
        if self.container(id, container).is_none() {
            return;
        }
        // Another plugin can change it.
        if let Some(known) = self.container_mut(id, container).filter(|it| it.promised) {
            known.cgroup = cgroup;
        }
        match self.follow_cgroup(id, container) {
            Some(Tasks::None) => {}
            Some(_) => {
                self.container_mut(id, container).into_iter().for_each(|it| it.promised = false)
            }
            // As in a virtual machine. The runtime's word has to do.
            None => self.tally.unguarded(Gap::NoCgroup),
        }
        self.updated(ledger, container);
        self.inputs.push_back(Input::Started(id));
    }

    pub fn stopped(&mut self, ledger: &Ledger, container: &str) {
        if let Some(id) = self.owner(container) {
            self.withdraw(id, container);
            self.look(ledger, id);
        }
    }

    /// From now on, only its cgroup says whether a container is there.
    fn withdraw(&mut self, id: HoldId, container: &str) {
        self.follow_cgroup(id, container);
        self.container_mut(id, container).into_iter().for_each(|it| it.promised = false);
    }

    /// Watches a container's cgroup, if it has one, and says what is in it. Doubt means tasks.
    pub(super) fn follow_cgroup(&mut self, id: HoldId, container: &str) -> Option<Tasks> {
        let cgroup = self.cgroup(self.container(id, container)?)?;
        let pod = self.pods.get_mut(&id)?;
        if !pod.occupancy.contains_key(container) {
            let occupancy = match cgroup.occupancy() {
                Ok(occupancy) => occupancy,
                Err(error) => return (!is_gone(&error.source)).then_some(Tasks::Strayed),
            };
            self.watch.watch(id, &occupancy);
            pod.occupancy.insert(container.to_owned(), occupancy);
        }
        Some(pod.occupancy.get(container)?.tasks().unwrap_or(Tasks::Strayed))
    }

    /// Lets go of what the runtime's list no longer has. The list's own containers are adopted after this.
    pub fn forget_unlisted(
        &mut self,
        ledger: &Ledger,
        Listed { sandboxes, containers: listed }: &Listed,
    ) {
        let containers: BTreeSet<_> = listed.iter().map(|it| &it.sighting.id).collect();
        let active: HashMap<_, _> =
            listed.iter().map(|it| (&it.sandbox.uid, &it.sandbox.id)).collect();
        for (id, record) in
            self.pods.iter().map(|(id, pod)| (*id, pod.record.clone())).collect::<Vec<_>>()
        {
            let PodRecord { sandbox, containers: ours } = record;
            ours.iter()
                .filter(|it| !containers.contains(&it.id))
                .for_each(|it| self.withdraw(id, &it.id));
            // A sandbox that has stopped is listed too.
            let replaced = active.get(&sandbox.uid).is_some_and(|it| **it != sandbox.id)
                && !ours.iter().any(|it| containers.contains(&it.id));
            match sandboxes.contains(&sandbox.id) && !replaced {
                true => self.look(ledger, id),
                false => self.end(ledger, id),
            }
        }
    }
}
