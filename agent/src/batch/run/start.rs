//! Confines a job, and confirms that all others are out of its way, before it may run.

use holdover_api::v1;
use resource_manager::{Cause, DeviceKind, Hold, HoldId, Input, Ledger, Phase};

use super::{Jobs, Progress, cpus};
use crate::devices::Inventory;
use crate::enforce::devices::Owners;
use crate::linux::{devices, now};

impl Jobs {
    /// Does nothing unless the job is reserved, cleared and in its cgroup.
    pub(super) fn start(&mut self, ledger: &Ledger, inventory: &Inventory, id: HoldId) {
        let Some(hold @ Hold { phase: Phase::Reserved(grant), .. }) = ledger.hold(id) else {
            return;
        };
        let Some(job) = self.jobs.get(&id).filter(|job| job.cleared) else { return };
        if job.occupancy.is_none() {
            // What it waited for in the queue is no longer true.
            return self.publish(ledger, id);
        }
        if let Some(obstacle) = self.lodger(ledger, &grant.cpus) {
            return self.postpone(hold, obstacle);
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let local = cpus::localise(ledger, hold, &job.cgroup, &grant.cpus);
        match local.and_then(|()| cpus::seat(ledger, hold, &job.cgroup, self.partitioning)) {
            Ok(cpus) if grant.cpus.is_subset(&cpus) => job.pinned = Some(cpus),
            outcome => {
                let reason =
                    outcome.err().map_or("its CPUs are offline".to_owned(), |it| it.to_string());
                return self.postpone(hold, v1::Obstacle::plain(reason));
            }
        }
        self.guarded = Err(None);
        self.guard_devices(ledger, inventory);
        if let Some(reason) = self.caveat() {
            self.jobs.entry(id).and_modify(|job| job.pinned = None);
            return self.postpone(hold, v1::Obstacle::plain(reason));
        }
        self.jobs.entry(id).and_modify(|job| job.record.started = true);
        self.chores.started = true;
        self.inputs.push_back(Input::Started(id));
    }

    /// To the job this is more waiting, and the same limit applies.
    pub fn postpone(&mut self, hold: &Hold, obstacle: v1::Obstacle) {
        let Some(job) = self.jobs.get_mut(&hold.id) else { return };
        if hold
            .request
            .wait_timeout
            .is_some_and(|wait_timeout| hold.submitted + wait_timeout <= now())
        {
            job.failure = Some(obstacle.reason);
            return self.inputs.push_back(Input::drain(hold.id, Cause::GaveUp));
        }
        let waiting = Progress::Waiting(vec![obstacle]);
        if *job.progress.borrow() != waiting {
            job.progress.send_replace(waiting);
        }
        self.doubt(hold.id);
    }

    /// Call after devices have come or gone: a held disk may have new partitions.
    pub fn follow_devices(&mut self, ledger: &Ledger) {
        let held = ledger.holds().into_iter().filter_map(Hold::grant).flat_map(|it| &it.devices);
        let disks = held.flat_map(|device| &device.nodes).filter(|it| it.kind == DeviceKind::Block);
        self.partitions = disks.map(|disk| (*disk, devices::partitions(*disk))).collect();
    }

    /// Closes each granted device to all jobs but its owner, and the rest of every class to all.
    pub fn guard_devices(&mut self, ledger: &Ledger, inventory: &Inventory) {
        let members = inventory.values().flatten().flat_map(|device| &device.nodes);
        let mut owners: Owners = members.map(|node| (*node, None)).collect();
        let mut holds: Vec<_> = ledger.resource_holders().filter(|hold| !hold.is_pod()).collect();
        // After a stale store, one that has ended can seem to have a running job's device.
        holds.sort_by_key(|hold| !hold.is_vacated());
        for hold in holds {
            for device in hold.grant().into_iter().flat_map(|grant| &grant.devices) {
                let grown =
                    device.nodes.iter().filter_map(|node| self.partitions.get(node)).flatten();
                owners.extend(device.nodes.iter().chain(grown).map(|node| (*node, Some(hold.id))));
                // A partition can be written through its disk.
                owners.extend(device.within.map(|disk| (disk, None)));
            }
        }
        if self.guarded.as_ref() == Ok(&owners) {
            return;
        }
        let running = self.seated(ledger);
        let running =
            running.filter_map(|(id, job)| Some((id, job.occupancy.as_ref()?.id))).collect();
        self.guarded = match self.guard.sync(&self.root, &owners, &running) {
            Ok(()) => Ok(owners),
            Err(error) => Err(Some(error.to_string())),
        };
    }
}
