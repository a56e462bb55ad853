//! Memory, hugepages and host ports of assigned holds.

use resource_manager::*;

use crate::guard::wants;
use crate::world::*;

const HUGE: Pages = Pages::Huge(2 << 20);

fn weighing(bytes: u64) -> Request {
    Request { memory: Memory::normal(bytes), ..wants("", &[], &[]) }
}

#[test]
fn a_newcomer_waits_only_when_a_holdover_is_what_makes_it_not_fit() {
    let mut world = World::new(node("7"));
    let [a, _live] = [60, 20].map(|bytes| world.assign(weighing(bytes)));
    world.force_delete(a);
    let [waits, fits] = [21, 20].map(|bytes| world.assign(weighing(bytes)));
    assert_eq!(world.blockers(waits), [(a, HolderState::Draining)]);
    assert!(world.has_all(fits));
    let overcommitted = world.assign(weighing(61));
    assert!(world.has_all(overcommitted), "that is the other allocator's own choice");
    world.exit(overcommitted);
    world.exit(a);
    assert!(world.has_all(waits));
}

#[test]
fn until_the_news_has_caught_up_a_live_hold_may_be_a_holdover() {
    let mut world = World::new(node("7"));
    let a = world.assign(weighing(60));
    let [fits, b] = [10, 60]
        .map(|bytes| world.assign(Request { allocator: Allocator::Kubelet, ..weighing(bytes) }));
    assert!(world.has_all(fits));
    assert_eq!(world.blockers(b)[0], (a, HolderState::Unconfirmed));
    world.apply(Input::SetMemory(a, Memory::normal(30)));
    assert!(world.has_all(b));
}

#[test]
fn hugepages_in_files_outlast_the_tasks_and_the_cpus_do_not() {
    let huge = |bytes| Memory::from_iter([(HUGE, bytes)]);
    let mut world = World::new(Node { memory: huge(8), ..node("7") });
    let a = world.assign(Request { memory: huge(8), ..wants("2-3", &[], &[]) });
    world.force_delete(a);
    let [cpus, some, all] = [
        wants("2", &[], &[]),
        Request { memory: huge(2), ..weighing(0) },
        Request { memory: huge(6), ..weighing(0) },
    ]
    .map(|request| world.assign(request));
    world.apply(Input::VacatedExcept(a, huge(4)));
    world.restart();
    assert_eq!([cpus, some, all].map(|id| world.has_all(id)), [true, true, false]);
    world.apply(Input::Vacated(a));
    assert!(world.has_all(all) && world.ledger.hold(a).is_none());
}

#[test]
fn a_holdovers_port_blocks_only_what_could_not_bind_beside_it() {
    let on = |protocol, address: &str| Request {
        ports: vec![Port { protocol, address: address.parse().ok(), number: 80 }],
        ..weighing(0)
    };
    let mut world = World::new(node("7"));
    let a = world.assign(on(Protocol::Tcp, "10.0.0.1"));
    world.force_delete(a);
    let others = [on(Protocol::Udp, ""), on(Protocol::Tcp, "10.0.0.2"), on(Protocol::Tcp, "")];
    let others = others.map(|request| world.assign(request));
    assert_eq!(others.map(|id| world.has_all(id)), [true, true, false]);
    world.exit(a);
    assert!(world.has_all(others[2]));
}

#[test]
fn later_jobs_do_not_take_the_memory_that_an_assigned_hold_waits_for() {
    let mut world = World::new(node("7"));
    let job = |name| Request { memory: Memory::normal(40), ..request(name, CpuRequest::Shared) };
    let (first, pod) = (world.run(job("first")), world.assign(weighing(70)));
    let second = world.run(job("second"));
    assert!(!world.is_running(second));
    world.exit(first);
    assert!(world.has_all(pod));
}
