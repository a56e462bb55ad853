//! Holds that another allocator assigns.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use resource_manager::*;

use crate::world::*;

pub fn wants(cpus: &str, devices: &[u32], volumes: &[&str]) -> Request {
    let mut request =
        Request { allocator: Allocator::KubeletConfirmed, ..request("pod", CpuRequest::Shared) };
    request.set_exact(Grant {
        cpus: cpus.parse().unwrap(),
        devices: devices.iter().copied().map(device).collect(),
        volumes: volumes.iter().copied().map(volume).collect(),
        ..Grant::default()
    });
    request
}

impl World {
    pub fn assign(&mut self, request: Request) -> HoldId {
        let id = self.new_id();
        self.apply(Input::Assign(id, request));
        self.settle();
        id
    }

    pub fn has_all(&self, id: HoldId) -> bool {
        self.ledger
            .hold(id)
            .is_some_and(|hold| hold.grant().is_some() && hold.outstanding().is_empty())
    }

    pub fn blockers(&self, id: HoldId) -> Vec<(HoldId, HolderState)> {
        let holder = |obstacle: &Obstacle| match obstacle {
            Obstacle::Hold { by, state, .. } => Some((*by, *state)),
            _ => None,
        };
        self.ledger.obstacles(id).iter().filter_map(holder).collect()
    }
}

#[test]
fn cpus_are_never_shared_and_need_not_be_in_the_pool() {
    let mut world = World::new(node("7"));
    let (a, b) = (world.assign(wants("2-3", &[], &[])), world.assign(wants("3-4", &[], &[])));
    assert_eq!(world.blockers(b), [(a, HolderState::Live)]);
    let is_init = world.assign(wants("4", &[], &[]));
    assert!(world.has_all(is_init), "a waiter earmarks nothing");
    world.exit(is_init);
    world.apply(Input::ReleaseCpus(a, "3".parse().unwrap()));
    assert!(world.has_all(a) && world.has_all(b));
    assert_eq!(world.ledger.hold(a).unwrap().grant().unwrap().cpus.to_string(), "2");
}

#[test]
fn live_holds_share_and_a_holdover_blocks_only_newcomers() {
    let mut world = World::new(node("7"));
    let [a, b] = [(); 2].map(|()| world.assign(wants("", &[0], &["/v"])));
    world.force_delete(a);
    world.apply(Input::Assign(b, wants("", &[0], &["/v/sub"])));
    let c = world.assign(wants("", &[0], &["/v"]));
    assert!(world.has_all(b));
    assert_eq!(world.blockers(c), [(a, HolderState::Draining); 2]);

    // The device is open, as it should be: b has it.
    world.open.insert(device(0), None);
    world.apply(Input::Vacated(a));
    world.answer_scan();
    assert!(world.has_all(c) && world.ledger.hold(a).is_none());
}

#[test]
fn sharing_waits_until_both_are_confirmed() {
    let mut world = World::new(node("7"));
    let unconfirmed = || Request { allocator: Allocator::Kubelet, ..wants("", &[], &["/v"]) };
    let (a, b) = (world.assign(unconfirmed()), world.assign(unconfirmed()));
    assert!(world.has_all(a), "it overlaps nothing");
    world.apply(Input::Confirm(b));
    assert_eq!(world.blockers(b), [(a, HolderState::Unconfirmed)]);
    world.apply(Input::Confirm(a));
    assert!(world.has_all(b));
}

#[test]
fn a_later_container_waits_while_its_hold_keeps_the_rest() {
    let mut world = World::new(node("7"));
    let b = world.assign(wants("2", &[], &[]));
    world.open.insert(device(0), None);
    world.apply(Input::Assign(b, wants("", &[0], &[])));
    world.settle();
    assert!(matches!(world.ledger.obstacles(b), [Obstacle::Device(_, DeviceState::Used(_))]));
    world.restart();
    world.settle();
    assert!(!world.has_all(b));
    world.open.clear();
    world.apply(Input::Rescan);
    world.settle();
    assert_eq!(world.ledger.hold(b).unwrap().grant(), Some(&wants("2", &[0], &[]).exact()));
}

#[test]
fn an_occupation_is_reported_once_and_held() {
    let mut world = World::new(node("7"));
    let a = world.assign(wants("2", &[], &[]));
    let b = world.new_id();
    (0..2).for_each(|_| world.apply(Input::Occupy(b, wants("2", &[], &[]))));
    assert_eq!(
        world.effects.iter().filter(|effect| matches!(effect, Effect::Overlap(..))).count(),
        1
    );
    world.exit(a);
    let c = world.assign(wants("2", &[], &[]));
    assert_eq!(world.blockers(c), [(b, HolderState::Live)]);
}

#[test]
fn jobs_and_assigned_holds_share_nothing() {
    let mut world = World::new(node("0-7"));
    let job = world.submit(Request { volumes: vec![volume("/job")], ..request("job", exact("2")) });
    let (blocked, _) =
        (world.assign(wants("", &[], &["/job"])), world.assign(wants("", &[], &["/pod"])));
    let later =
        world.submit(Request { volumes: vec![volume("/pod")], ..request("later", exact("3")) });
    assert_eq!(world.blockers(blocked), [(job, HolderState::Live)]);
    assert_eq!(world.ledger.hold(later).unwrap().phase, Phase::Waiting);
}

fn any_input() -> impl Strategy<Value = Option<Input>> {
    let id = || (1..8u64).prop_map(HoldId);
    let cpus = || select(&["", "", "2", "2-3", "4"]);
    let devices = prop::collection::vec(0..2u32, 0..2);
    let volumes = prop::collection::vec(select(&["/a", "/a/b", "/c"]), 0..2);
    let assign = |(id, cpus, devices, volumes): (_, _, Vec<_>, Vec<_>)| {
        Input::Assign(
            id,
            Request { allocator: Allocator::Kubelet, ..wants(cpus, &devices, &volumes) },
        )
    };
    let input = prop_oneof![
        4 => (id(), cpus(), devices, volumes).prop_map(assign),
        2 => id().prop_map(Input::Confirm),
        1 => id().prop_map(|id| Input::drain(id, Cause::Deleted)),
        1 => id().prop_map(Input::Vacated),
        1 => (id(), cpus()).prop_map(|(id, cpus)| Input::ReleaseCpus(id, cpus.parse().unwrap())),
    ];
    prop::option::weighted(0.8, input)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    /// `None` answers the scan.
    #[test]
    fn nothing_is_granted_over_a_holdover_and_everybody_is_served(steps in prop::collection::vec(any_input(), 0..80)) {
        let mut world = World::new(node("7"));
        for step in steps {
            let before = world.ledger.clone();
            world.outcomes.clear();
            match step {
                Some(input) => world.apply(input),
                None => world.answer_scan(),
            }
            for hold in world.ledger.holds() {
                let had = before.hold(hold.id).and_then(Hold::grant).cloned().unwrap_or_default();
                let new = hold.grant().map(|grant| grant.without(&had)).unwrap_or_default();
                for other in world.ledger.holds().into_iter().filter(|other| other.id != hold.id) {
                    let theirs = other.grant().cloned().unwrap_or_default();
                    let shares = theirs.devices.iter().any(|device| new.devices.contains(device))
                        || theirs.volumes.iter().any(|volume| new.volumes.iter().any(|ours| ours.conflicts_with(volume)));
                    let may = other.drain().is_none() && [hold, other].iter().all(|pod| pod.request.allocator == Allocator::KubeletConfirmed);
                    prop_assert!(!theirs.cpus.intersects(&new.cpus) && (may || !shares), "{hold:?} {other:?}");
                }
            }
        }
        // Whoever is in another's way ends, in turn, and none is left waiting.
        loop {
            world.outcomes.clear();
            world.settle();
            let holds = world.ledger.holds();
            let Some(id) = holds.iter().find(|hold| hold.grant().is_some()).map(|hold| hold.id) else {
                prop_assert!(holds.is_empty(), "{holds:?}");
                break;
            };
            world.exit(id);
            world.settle();
            prop_assert!(world.ledger.hold(id).is_none());
        }
    }
}
