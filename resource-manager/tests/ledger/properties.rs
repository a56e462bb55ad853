//! Random schedules, judged by the modelled node and not by the ledger's own word.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use resource_manager::*;

use crate::world::*;

const DEVICES: u32 = GPUS + 2;

#[derive(Clone, Debug)]
enum Step {
    Submit(Box<Request>),
    Start(Index),
    Delete(Index, bool),
    /// The tasks end, and may leave their devices open elsewhere.
    Exit(Index, bool),
    /// A release is reported again, or for a hold that is still wanted.
    StrayEvidence(u64),
    ToggleOpen(u32),
    TogglePlugged(u32),
    ToggleDisk,
    ToggleCordon(u32),
    Prioritize(Index, i32),
    AnswerScan,
    Pass(u64),
    Restart,
}

fn any_request() -> impl Strategy<Value = Request> {
    let cpus = prop_oneof![
        Just(CpuRequest::Shared),
        (1..=8usize).prop_map(count),
        prop::collection::vec(0..8u16, 1..3)
            .prop_map(|c| CpuRequest::Exact(c.into_iter().collect())),
    ];
    let device = prop_oneof![
        (0..DEVICES).prop_map(|minor| DeviceRequest::Exact(device(minor))),
        (1..=2usize).prop_map(gpus),
    ];
    let volume = select(&["/a", "/a/b", "/a/c", "/d"]).prop_map(volume);
    let span = || prop::option::weighted(0.2, (0..20u64).prop_map(Duration::from_secs));
    let (devices, volumes) =
        (prop::collection::vec(device, 0..2), prop::collection::vec(volume, 0..2));
    let memory = select(&[0, 0, 0, 30, 50, MEMORY]).prop_map(Memory::normal);
    ((0..40u8, 0..3u32, cpus), devices, volumes, memory, span(), span()).prop_map(
        |((name, user, cpus), devices, volumes, memory, wait_timeout, max_runtime)| Request {
            user: UserId(user),
            memory,
            devices,
            volumes,
            wait_timeout,
            max_runtime,
            ..request(&name.to_string(), cpus)
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => any_request().prop_map(|request| Step::Submit(request.into())),
        5 => any::<Index>().prop_map(Step::Start),
        5 => Just(Step::AnswerScan),
        3 => any::<(Index, bool)>().prop_map(|(hold, force)| Step::Delete(hold, force)),
        4 => any::<(Index, bool)>().prop_map(|(hold, leak)| Step::Exit(hold, leak)),
        2 => (0..30u64).prop_map(Step::StrayEvidence),
        2 => (0..DEVICES).prop_map(Step::ToggleOpen),
        1 => (0..GPUS).prop_map(Step::TogglePlugged),
        1 => Just(Step::ToggleDisk),
        1 => (0..GPUS).prop_map(Step::ToggleCordon),
        1 => (any::<Index>(), -1..=1).prop_map(|(hold, priority)| Step::Prioritize(hold, priority)),
        2 => (0..70u64).prop_map(Step::Pass),
        1 => Just(Step::Restart),
    ]
}

fn any_schedule() -> impl Strategy<Value = (Node, Vec<Step>)> {
    let node = (select(&["0-7", "2-7"]), any::<bool>())
        .prop_map(|(pool, has_conditions)| Node { has_conditions, ..node(pool) });
    (node, prop::collection::vec(any_step(), 1..120))
}

fn choose(index: Index, ids: impl Iterator<Item = HoldId>) -> Option<HoldId> {
    let ids: Vec<_> = ids.collect();
    (!ids.is_empty()).then(|| *index.get(&ids))
}

impl World {
    fn step(&mut self, step: Step) {
        match step {
            Step::Submit(request) => drop(self.submit(*request)),
            Step::Start(index) => {
                choose(index, self.starting.iter().copied())
                    .into_iter()
                    .for_each(|id| self.start(id));
            }
            Step::Delete(index, force) => {
                let Some(id) = choose(index, self.ids().into_iter()) else { return };
                self.apply(Input::Drain { id, cause: Cause::Deleted, grace: None, force });
            }
            Step::Exit(index, leak) => {
                let Some(id) = choose(index, self.ids().into_iter()) else { return };
                if let Some(tasks) = self.alive.get(&id).filter(|_| leak) {
                    self.open.extend(
                        tasks.grant.devices.first().map(|device| (device.clone(), Some(id))),
                    );
                }
                self.exit(id);
            }
            Step::StrayEvidence(id) if self.alive.contains_key(&HoldId(id)) => {}
            Step::StrayEvidence(id) => self.apply(Input::Vacated(HoldId(id))),
            Step::ToggleOpen(minor) => self.change(|world| {
                if world.open.remove(&device(minor)).is_none() {
                    world.open.insert(device(minor), None);
                }
            }),
            Step::TogglePlugged(minor) => self.change(|world| {
                if !world.unplugged.remove(&device(minor)) {
                    world.unplugged.insert(device(minor));
                }
            }),
            Step::ToggleDisk => self.change(|world| world.disk_full ^= true),
            Step::ToggleCordon(minor) => {
                let (mut cordons, path) = (self.ledger.node().cordons.clone(), device(minor).path);
                if cordons.devices.remove(&path).is_none() {
                    cordons.devices.insert(path, "broken".into());
                }
                self.apply(Input::Cordon(cordons));
            }
            Step::Prioritize(index, priority) => {
                let ids = Vec::from_iter(choose(index, self.ids().into_iter()));
                self.apply(Input::Prioritize(ids, priority));
            }
            Step::AnswerScan => self.answer_scan(),
            Step::Pass(seconds) => self.pass(Duration::from_secs(seconds)),
            Step::Restart => self.restart(),
        }
    }

    /// Like the agent, the world tells of a change only while the ledger says that it cares.
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        if self.ledger.needs_rescan() || self.scan.is_some() {
            self.apply(Input::Rescan);
        }
    }

    fn ids(&self) -> Vec<HoldId> {
        self.ledger.holds().iter().map(|hold| hold.id).collect()
    }

    fn grants(&self) -> Vec<&Grant> {
        self.ledger.holds().into_iter().filter_map(Hold::grant).collect()
    }

    /// Whether `request` fits beside every grant and the most that `ahead` could ever use.
    fn has_room(&self, request: &Request, ahead: &[&Request]) -> bool {
        let node = self.ledger.node();
        let mut taken = Grant::default();
        for grant in self.grants() {
            taken.cpus = &taken.cpus | &grant.cpus;
            taken.devices.extend(grant.devices.clone());
            taken.volumes.extend(grant.volumes.clone());
            taken.memory = taken.memory.plus(&grant.memory);
        }
        for earlier in ahead {
            match &earlier.cpus {
                CpuRequest::Exact(cpus) => taken.cpus = &taken.cpus | cpus,
                CpuRequest::Count(_) | CpuRequest::Shared => taken.cpus = &taken.cpus | &node.pool,
            }
            taken.devices.extend(earlier.exact_devices().cloned());
            taken
                .devices
                .extend((0..GPUS).map(device).filter(|_| !earlier.class_counts().is_empty()));
            taken.volumes.extend(earlier.volumes.clone());
            taken.memory = taken.memory.plus(&earlier.memory);
        }
        let spare = node.topology.online() - &taken.cpus;
        let keep = usize::from(self.ledger.holds().iter().any(|hold| hold.is_sharing()));
        let cpus = match &request.cpus {
            CpuRequest::Shared => !spare.is_empty(),
            CpuRequest::Count(n) => {
                n.get() <= (&spare & &node.pool).len().min(spare.len().saturating_sub(keep))
            }
            CpuRequest::Exact(cpus) => cpus.is_subset(&spare) && cpus.len() + keep <= spare.len(),
        };
        let free = |device: &Device| {
            !taken.devices.contains(device)
                && !self.open.contains_key(device)
                && !self.unplugged.contains(device)
                && !node.cordons.devices.contains_key(&device.path)
        };
        let free_gpus = (0..GPUS).map(device).filter(free).count();
        cpus && !(self.disk_full && node.has_conditions)
            && request.memory.minus(&node.memory.minus(&taken.memory)).is_empty()
            && request.exact_devices().all(free)
            && request.class_counts().iter().all(|(_, wanted)| *wanted <= free_gpus)
            && request
                .volumes
                .iter()
                .all(|ours| !taken.volumes.iter().any(|v| v.conflicts_with(ours)))
    }
}

fn overlap(a: &Grant, b: &Grant) -> bool {
    a.cpus.intersects(&b.cpus)
        || a.devices.iter().any(|ours| b.devices.contains(ours))
        || a.volumes.iter().any(|ours| {
            let nested =
                |v: &Volume| v.path.starts_with(&ours.path) || ours.path.starts_with(&v.path);
            b.volumes.iter().any(nested)
        })
}

/// The same schedules on every run. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` try others.
pub fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(0x686f_6c64), ..config },
        RngSeed::Fixed(_) => config,
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_resource_ever_has_two_owners((node, steps) in any_schedule()) {
        let mut world = World::new(node);
        for step in steps {
            world.step(step);
            let grants = world.grants();
            for (index, a) in grants.iter().enumerate() {
                prop_assert!(!grants[..index].iter().any(|b| overlap(a, b)), "{grants:?}");
            }
            prop_assert!(world.alive.values().map(|tasks| tasks.grant.memory.of(Pages::Normal)).sum::<u64>() <= MEMORY);
            for (id, ours) in &world.alive {
                prop_assert!(!ours.cpus.is_empty());
                for (_, theirs) in world.alive.iter().filter(|(other, _)| *other != id) {
                    prop_assert!(!overlap(&ours.grant, &theirs.grant));
                    prop_assert!(!ours.grant.cpus.intersects(&theirs.cpus), "a sharer was not moved");
                }
            }
        }
    }

    #[test]
    fn nothing_is_freed_without_evidence((node, steps) in any_schedule()) {
        let mut world = World::new(node);
        for step in steps {
            world.step(step);
            let held = |id| world.ledger.hold(id).and_then(Hold::grant);
            for (id, tasks) in &world.alive {
                prop_assert_eq!(held(*id), Some(&tasks.grant), "{:?} still has tasks", id);
            }
            for (device, leaker) in &world.open {
                let kept = |id| held(id).is_some_and(|grant| grant.devices.contains(device));
                prop_assert!(leaker.is_none_or(kept), "{device:?} is still open");
            }
        }
    }

    #[test]
    fn every_waiter_that_can_be_served_is_served((node, steps) in any_schedule()) {
        let mut world = World::new(node);
        for step in steps {
            world.step(step);
            if world.scan.is_some() {
                continue;
            }
            let mut ahead = Vec::new();
            for hold in world.ledger.queue() {
                prop_assert!(!world.has_room(&hold.request, &ahead), "{hold:?} could run");
                prop_assert!(!world.ledger.obstacles(hold.id).is_empty());
                ahead.push(&hold.request);
            }
        }

        // Once the node is healthy and every workload ends, the queue empties by being served.
        world.change(|world| {
            world.open.clear();
            world.unplugged.clear();
            world.disk_full = false;
        });
        world.apply(Input::Cordon(Cordons::default()));
        world.settle();
        while !world.ids().is_empty() {
            let granted = world.ledger.holds().into_iter().find(|hold| hold.grant().is_some());
            prop_assert!(granted.is_some(), "the node is idle and {:?} wait", world.ids());
            let id = granted.unwrap().id;
            world.exit(id);
            world.settle();
            prop_assert!(matches!(world.outcomes.get(&id), Some(Outcome::Released(_))));
        }
    }

    #[test]
    fn a_pick_is_exact_and_keeps_to_one_numa_node_when_it_can(
        free in prop::collection::btree_set(0..8u16, 0..=8),
        count in 1..=8usize,
    ) {
        let free: CpuSet = free.into_iter().collect();
        let pick = node("").topology.pick(&free, count);
        prop_assert_eq!(pick.is_some(), count <= free.len());
        if let Some(pick) = pick {
            prop_assert!(pick.len() == count && pick.is_subset(&free));
            let nodes = ["0-3", "4-7"].map(|cpus| cpus.parse::<CpuSet>().unwrap());
            let fits = nodes.iter().any(|node| (node & &free).len() >= count);
            prop_assert_eq!(nodes.iter().any(|node| pick.is_subset(node)), fits);
        }
    }
}
