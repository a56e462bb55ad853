//! Who may pass a waiter, and what a waiter is given when its turn comes.

use resource_manager::*;

use crate::world::*;

#[test]
fn a_waiter_reserves_nothing_behind_a_hold_with_no_end_in_sight() {
    for open_ended in [false, true] {
        let mut world = World::new(node("2-7"));
        let service = world.run(Request { open_ended, ..with_gpus("service", 1) });
        let (big, small) = (world.run(with_gpus("big", 3)), world.run(with_gpus("small", 1)));
        assert_eq!(world.is_running(small), open_ended);
        world.exit(service);
        world.exit(small);
        assert!(world.is_running(big));
    }
}

#[test]
fn a_suspended_waiter_is_passed_and_keeps_its_place() {
    let mut world = World::new(node("2"));
    let stopped = world.submit(request("stopped", count(1)));
    let [is_init, last] = ["passing", "last"].map(|name| world.submit(request(name, count(1))));
    world.apply(Input::Suspend(stopped, Suspension::Stopped));
    assert!(world.is_running(is_init) && !world.is_running(stopped));
    assert_eq!(world.ledger.obstacles(stopped), [Obstacle::Suspended(Suspension::Stopped)]);

    world.apply(Input::Requeue(stopped, Vec::new()));
    world.exit(is_init);
    assert!(world.is_running(stopped) && !world.is_running(last));
}

#[test]
fn a_grant_is_taken_back_when_its_volume_has_become_anothers() {
    let with_volume =
        |name, path| Request { volumes: vec![volume(path)], ..request(name, CpuRequest::Shared) };
    let mut world = World::new(node("2"));
    let holder = world.run(with_volume("holder", "/b"));
    let waiter = world.submit(with_volume("waiter", "/a"));
    world.apply(Input::Requeue(waiter, vec![volume("/b")]));
    assert!(!world.is_running(waiter));
    world.exit(holder);
    assert!(world.is_running(waiter));
}

#[test]
fn an_excluded_member_is_passed_over() {
    let mut world = World::new(node("2"));
    let job = world.run(Request { excluded: device(0).nodes, ..with_gpus("job", 2) });
    assert_eq!(world.alive[&job].grant.devices, [device(1), device(2)]);
}

#[test]
fn a_named_member_counts_against_the_size_of_its_class() {
    let mut world = World::new(node("2"));
    let devices = vec![DeviceRequest::Exact(device(0)), gpus(GPUS as usize)];
    let job = world.run(Request { devices, ..request("job", CpuRequest::Shared) });
    assert!(matches!(
        world.outcomes[&job],
        Outcome::Rejected(Rejection::TooManyOfClass { wanted: 4, .. })
    ));
}

#[test]
fn memory_that_is_left_in_files_is_not_granted() {
    let with_memory = |name, bytes| Request {
        memory: Memory::normal(bytes),
        ..request(name, CpuRequest::Shared)
    };
    let mut world = World::new(node("2"));
    world.apply(Input::Leftover(Memory::normal(80)));
    let (big, small) = (world.run(with_memory("big", 30)), world.run(with_memory("small", 20)));
    assert!(world.ledger.obstacles(big).contains(&Obstacle::Leftover(Pages::Normal, 80)));
    assert!(world.is_running(small));
    world.apply(Input::Leftover(Memory::default()));
    assert!(world.is_running(big));
}
