//! Policies in the queue: for jobs, and for assigned holds that leave their CPUs to it.

use resource_manager::*;

use crate::guard::wants;
use crate::world::*;

fn with(policy: &str, request: Request) -> Request {
    Request { policy: policy.parse().unwrap(), ..request }
}

fn assignment(name: &str, count: usize) -> CpuAssignment {
    CpuAssignment {
        name: name.into(),
        count,
        is_init: name.starts_with("init"),
        ..CpuAssignment::default()
    }
}

impl World {
    fn pod(&mut self, policy: &str, assignments: &[CpuAssignment]) -> HoldId {
        let id = self.assign(wants("", &[], &[]));
        self.apply(Input::RequestCpus(id, policy.parse().unwrap(), assignments.to_vec()));
        id
    }

    fn cpus(&self, id: HoldId) -> String {
        self.ledger
            .hold(id)
            .and_then(Hold::grant)
            .map(|grant| grant.cpus.to_string())
            .unwrap_or_default()
    }

    fn devices(&self, id: HoldId) -> Vec<&str> {
        let grant = self.ledger.hold(id).and_then(Hold::grant);
        grant.into_iter().flat_map(|grant| &grant.devices).map(|device| &*device.path).collect()
    }

    fn fits(&self, id: HoldId) -> Option<Fits> {
        self.ledger.obstacles(id).iter().find_map(|obstacle| match obstacle {
            Obstacle::NoFit { fits, .. } => Some(*fits),
            _ => None,
        })
    }
}

#[test]
fn a_misfit_is_told_never_after_the_drain_or_after_a_live_owner() {
    let mut world = World::new(node("0-7"));
    let single = |name, n| with("numa=single-numa-node", request(name, count(n)));
    let never = world.run(single("never", 5));
    assert!(matches!(world.outcomes[&never], Outcome::Rejected(Rejection::NoFit { .. })));

    let [a, b] =
        [("a", "0-1"), ("b", "4-5")].map(|(name, cpus)| world.run(request(name, exact(cpus))));
    let c = world.run(single("c", 3));
    assert_eq!(world.fits(c), Some(Fits::AfterLive));
    assert_eq!(world.blockers(c), [(a, HolderState::Live), (b, HolderState::Live)]);
    world.force_delete(b);
    assert_eq!(world.fits(c), Some(Fits::AfterDrain));
    assert_eq!(world.blockers(c), [(b, HolderState::Draining)]);
    world.exit(b);
    assert_eq!(world.cpus(c), "4-6");
}

#[test]
fn a_waiter_earmarks_only_the_nodes_that_could_hold_it() {
    let mut world = World::new(node("2-7"));
    world.run(request("a", exact("4")));
    let big = world.run(with("numa=single-numa-node", request("big", count(4))));
    let [small, next] = ["small", "next"].map(|name| world.run(request(name, count(2))));
    assert_eq!([big, small, next].map(|id| world.cpus(id)), ["", "2-3", ""]);
}

#[test]
fn a_class_member_and_the_cpus_are_chosen_together() {
    let mut world = World::new(node("0-7"));
    world.attached = vec![0, 0, 1];
    let job =
        |name, policy| with(policy, Request { devices: vec![gpus(1)], ..request(name, count(2)) });
    let a = world.run(request("a", exact("0-3")));
    let b = world.run(job("b", ""));
    assert_eq!((world.cpus(b), world.devices(b)), ("4-5".into(), vec!["/dev/d2"]));
    let lenient = world.run(job("lenient", ""));
    assert_eq!((world.cpus(lenient), world.devices(lenient)), ("6-7".into(), vec!["/dev/d0"]));
    world.exit(lenient);

    let strict = world.run(job("strict", "numa=restricted"));
    assert!(!world.is_running(strict));
    world.exit(a);
    assert!(world.is_running(strict));
    assert_eq!((world.cpus(strict), world.devices(strict)), ("0-1".into(), vec!["/dev/d0"]));
}

#[test]
fn isolated_cpus_go_only_to_those_who_ask() {
    let isolated: CpuSet = "6-7".parse().unwrap();
    let mut world = World::new(Node { isolated_pool: isolated.clone(), isolated, ..node("2-5") });
    let [a, b] = [("a", ""), ("b", "pool=isolated")]
        .map(|(name, policy)| world.run(with(policy, request(name, count(2)))));
    assert_eq!([a, b].map(|id| world.cpus(id)), ["2-3", "6-7"]);
    let c = world.run(with("pool=isolated", request("c", count(3))));
    assert!(matches!(world.outcomes[&c], Outcome::Rejected(Rejection::TooManyIsolated { .. })));
}

#[test]
fn strict_reservation_gives_way_only_when_the_pool_is_full() {
    let mut world = World::new(Node { strict_reservation: true, ..node("2-7") });
    let shared = world.run(request("shared", CpuRequest::Shared));
    assert_eq!(world.alive[&shared].cpus.to_string(), "2-7");
    let all = world.run(request("all", count(6)));
    assert_eq!(world.alive[&shared].cpus.to_string(), "0-1");
    world.exit(all);
    assert_eq!(world.alive[&shared].cpus.to_string(), "2-7");
}

#[test]
fn a_user_at_the_cap_waits_and_lets_others_pass() {
    let classes = [(gpu(), Class { max: None, per_user: Some(2) })].into();
    let mut world = World::new(Node { classes, ..node("2-7") });
    let job = |name, user, devices| Request {
        user: UserId(user),
        devices: vec![devices],
        ..request(name, CpuRequest::Shared)
    };
    let over = world.run(job("over", 1, gpus(3)));
    assert!(matches!(world.outcomes[&over], Outcome::Rejected(Rejection::OverCap { .. })));
    let first = world.run(job("first", 1, DeviceRequest::Exact(device(0))));
    let [pair, later] =
        [("pair", 2), ("later", 1)].map(|(name, n)| world.run(job(name, 1, gpus(n))));
    assert_eq!(
        world.ledger.obstacles(pair),
        [Obstacle::Capped { class: gpu(), held: 1, queued: 0, cap: 2 }]
    );
    let other = world.run(job("other", 2, gpus(1)));
    world.force_delete(first);
    assert_eq!([pair, later, other].map(|id| world.is_running(id)), [false, false, true]);
    world.exit(first);
    assert_eq!([pair, later].map(|id| world.is_running(id)), [true, false]);
}

#[test]
fn a_successor_takes_spare_cpus_and_waits_only_when_there_are_none() {
    let mut world = World::new(node("2-7"));
    let a = world.pod("", &[assignment("main", 4)]);
    world.force_delete(a);
    let big = world.pod("", &[assignment("main", 4)]);
    assert_eq!(world.blockers(big), [(a, HolderState::Draining)]);
    let small = world.pod("", &[assignment("main", 2)]);
    assert_eq!([a, big, small].map(|id| world.cpus(id)), ["4-7", "", "2-3"]);
    world.restart();
    world.exit(a);
    assert_eq!(world.cpus(big), "4-7");
}

#[test]
fn a_pod_keeps_its_place_behind_a_drain_but_not_behind_live_pods() {
    let mut world = World::new(node("2-7"));
    let a = world.pod("", &[assignment("main", 4)]);
    let big = world.pod("", &[assignment("main", 5)]);
    let passes = world.pod("", &[assignment("main", 2)]);
    assert_eq!(world.cpus(passes), "2-3");
    world.exit(passes);
    world.force_delete(a);
    let [fits, queues] = [(); 2].map(|()| world.pod("", &[assignment("main", 1)]));
    assert_eq!([fits, queues].map(|id| world.cpus(id)), ["3", ""]);
    world.exit(a);
    assert_eq!(world.cpus(big), "2,4-7");
}

#[test]
fn a_pod_gets_all_its_parts_or_none_and_gives_back_only_what_it_yields() {
    let mut world = World::new(node("2-7"));
    let a = world.pod("", &[assignment("main", 2)]);
    let b =
        world.pod("", &[assignment("sidecar", 2), assignment("init", 4), assignment("main", 1)]);
    assert_eq!(world.cpus(b), "");
    world.exit(a);
    let mut assignments = world.ledger.hold(b).unwrap().request.assignments.clone();
    let init = assignments.remove(1);
    assert!(assignments[1].cpus.is_subset(&init.cpus));
    world.apply(Input::RequestCpus(b, Policy::default(), assignments.clone()));
    assert_eq!(world.cpus(b), "2-7");
    world.apply(Input::ReleaseCpus(b, &init.cpus - &assignments[1].cpus));
    assert_eq!(world.cpus(b), CpuAssignment::cpus_of(&assignments).to_string());
    let never = world.pod("", &[assignment("main", 7)]);
    assert_eq!(world.fits(never), Some(Fits::Never));
}

#[test]
fn another_allocator_is_steered_to_what_is_really_free() {
    let mut world = World::new(node("0-7"));
    let devices = [0, 0, 1, 1, 1]
        .into_iter()
        .zip(0..)
        .map(|(numa, n)| Device { numa: Some(numa), ..device(n) });
    let devices: Vec<_> = devices.collect();
    let gone = world.assign(wants("", &[0], &[]));
    world.force_delete(gone);
    let mut states: std::collections::BTreeMap<_, _> =
        devices.iter().map(|device| (device.clone(), DeviceState::Clear)).collect();
    states.insert(devices[2].clone(), DeviceState::Claimed(KernelUse::Busy));
    let prefer = |count| {
        let chosen = world.ledger.prefer(
            &Vec::from_iter(&devices),
            Vec::new(),
            DeviceQuery { count, cpus_beside: None },
            &states,
        );
        chosen.iter().map(|device| &device.path[6..]).collect::<String>()
    };
    assert_eq!([1, 2, 3, 4, 9].map(prefer), ["1", "34", "341", "3410", "34102"]);
}

#[test]
fn a_strict_workload_is_steered_to_the_node_where_it_can_start() {
    let mut world = World::new(node("0-7"));
    let devices = [0, 1].map(|n| Device { numa: Some(n), ..device(n) });
    let [gone, _live] =
        [wants("0-3", &[0], &[]), wants("4-6", &[], &[])].map(|request| world.assign(request));
    world.force_delete(gone);
    let states = [(devices[1].clone(), DeviceState::Clear)].into();
    let prefer = |cpus_beside| {
        world.ledger.prefer(
            &devices.each_ref(),
            Vec::new(),
            DeviceQuery { count: 1, cpus_beside },
            &states,
        )[0]
        .numa
    };
    assert_eq!([None, Some(1), Some(2)].map(prefer), [Some(1), Some(1), Some(0)]);
}

#[test]
fn a_cap_holds_through_another_class_and_keeps_a_users_own_jobs_in_order() {
    let few = ClassName("few".into());
    let capped = |per_user| Class { max: None, per_user };
    let mut world = World::new(Node {
        classes: [(gpu(), capped(None)), (few, capped(Some(1)))].into(),
        ..node("2-7")
    });
    let job = |name, cpus, count| Request { devices: vec![gpus(count)], ..request(name, cpus) };
    let two = world.run(job("two", CpuRequest::Shared, 2));
    assert_eq!(world.devices(two), ["/dev/d0", "/dev/d2"]);

    let mut world = World::new(Node { classes: [(gpu(), capped(Some(2)))].into(), ..node("2-7") });
    let other = world.run(Request { user: UserId(1), ..request("other", count(6)) });
    let (first, later) =
        (world.run(job("first", count(6), 2)), world.run(job("later", CpuRequest::Shared, 1)));
    assert!(!world.is_running(later));
    world.exit(other);
    assert!(world.is_running(first));
}

#[test]
fn a_strict_job_takes_its_devices_from_one_node_or_is_rejected() {
    let mut world = World::new(node("0-7"));
    world.attached = vec![0, 1, 1];
    let job = |name, policy, devices| {
        with(policy, Request { devices: vec![devices], ..request(name, CpuRequest::Shared) })
    };
    let a = world.run(job("a", "", DeviceRequest::Exact(device(1))));
    let never = world.run(job("never", "numa=single-numa-node", gpus(3)));
    assert_eq!(world.outcomes[&never], Outcome::Rejected(Rejection::NoNumaNode));
    let pair = world.run(job("pair", "numa=restricted", gpus(2)));
    assert_eq!(world.blockers(pair), [(a, HolderState::Live)]);
    world.exit(a);
    assert!(world.is_running(pair));
    assert_eq!(world.devices(pair), ["/dev/d1", "/dev/d2"]);
}

#[test]
fn a_part_with_a_device_chooses_its_node_before_a_larger_one() {
    let mut world = World::new(node("1-7"));
    let assignments =
        [assignment("large", 3), CpuAssignment { near: [0].into(), ..assignment("small", 2) }];
    let pod = world.pod("numa=single-numa-node", &assignments);
    assert_eq!(world.cpus(pod), "2-6");
}
