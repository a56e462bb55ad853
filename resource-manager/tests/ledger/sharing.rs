//! What two assigned holds may have at once.

use resource_manager::*;

use crate::guard::wants;
use crate::world::*;

fn pod(name: &str, sharing: Sharing) -> Request {
    let sharing = [("/v".to_owned(), sharing)].into();
    Request { name: name.parse().unwrap(), sharing, ..wants("", &[], &["/v"]) }
}

#[test]
fn a_shared_volume_makes_only_a_successor_wait() {
    let mut world = World::new(node("7"));
    let old = world.assign(pod("web-0", Sharing::Shared));
    world.force_delete(old);
    let other = world.assign(pod("web-1", Sharing::Shared));
    let successor = world.assign(pod("web-0", Sharing::Shared));
    assert!(world.has_all(other));
    assert_eq!(world.blockers(successor), [(old, HolderState::Draining)]);
}

#[test]
fn either_hold_can_ask_for_one_writer_and_take_that_back() {
    for [first, second] in
        [[Sharing::Exclusive, Sharing::Shared], [Sharing::WhileLive, Sharing::Exclusive]]
    {
        let mut world = World::new(node("7"));
        let (a, b) = (world.assign(pod("a", first)), world.assign(pod("b", second)));
        world.restart();
        assert_eq!(world.blockers(b), [(a, HolderState::Live)]);
        [a, b].into_iter().for_each(|id| world.apply(Input::SetSharing(id, [].into())));
        // Unless it was annotated as shared, the API server has to show both again after the restart.
        assert_eq!(world.has_all(b), second == Sharing::Shared);
        [a, b].into_iter().for_each(|id| world.apply(Input::Confirm(id)));
        assert!(world.has_all(b));
    }
}

#[test]
fn what_a_live_hold_shares_waits_for_no_orderly_shutdown() {
    let pod = |name: &str| Request { name: name.parse().unwrap(), ..wants("", &[0], &["/v"]) };
    let mut world = World::new(node("7"));
    let (leaving, staying) = (world.assign(pod("leaving")), world.assign(pod("staying")));
    world.apply(Input::drain(leaving, Cause::Deleted));
    let newcomer = world.assign(pod("newcomer"));
    assert!(world.has_all(newcomer));

    world.pass(GRACE);
    let late = world.assign(pod("late"));
    assert_eq!(world.blockers(late), [(leaving, HolderState::Draining); 2], "its grace has ended");

    [leaving, newcomer, late].into_iter().for_each(|id| world.exit(id));
    world.apply(Input::drain(staying, Cause::Deleted));
    let replacement = world.assign(pod("replacement"));
    assert_eq!(world.blockers(replacement), [(staying, HolderState::Draining); 2], "it was alone");
}

#[test]
fn naming_a_device_does_not_spare_it_the_search_for_other_users() {
    let mut world = World::new(node("7"));
    let monitor = world.assign(Request { unallocated: device(0).nodes, ..wants("", &[0], &[]) });
    world.open.insert(device(0), None);
    let owner = world.assign(wants("", &[0], &[]));
    assert!(world.has_all(monitor));
    assert!(matches!(world.ledger.obstacles(owner), [Obstacle::Device(_, DeviceState::Used(_))]));
}
