//! Jobs that are to run after others.

use resource_manager::*;

use crate::world::*;

fn after(name: &str, jobs: &[HoldId]) -> Request {
    Request { after: jobs.iter().copied().collect(), ..request(name, count(1)) }
}

impl World {
    fn exit_with(&mut self, id: HoldId, code: i32) {
        self.apply(Input::Exited(id, ExitStatus::Code(code)));
        self.exit(id);
    }
}

#[test]
fn a_job_keeps_nothing_from_others_until_all_before_it_have_succeeded() {
    let mut world = World::new(node("2"));
    let [a, b] = ["a", "b"].map(|name| world.run(request(name, CpuRequest::Shared)));
    let last = world.run(after("last", &[a, b]));
    let other = world.run(request("other", count(1)));
    assert!(world.is_running(other));
    world.exit(other);
    world.exit_with(a, 0);
    world.restart();
    assert_eq!(world.ledger.obstacles(last), [Obstacle::After(b)]);

    world.effects.clear();
    world.exit_with(b, 0);
    let place = |is_it: fn(&Effect) -> bool| world.effects.iter().position(is_it).unwrap();
    let amended = place(|effect| matches!(effect, Effect::Changed(_, Change::Amended)));
    assert!(
        amended < place(|effect| matches!(effect, Effect::Finished(..))),
        "a crash between would cancel it"
    );
    assert!(world.is_running(last));
}

#[test]
fn any_other_end_cancels_the_whole_chain() {
    for (is_deleted, code) in [(false, 1), (true, 0)] {
        let mut world = World::new(node("2"));
        let mut chain = vec![world.run(request("first", count(1)))];
        (0..3).for_each(|n| chain.push(world.run(after(&n.to_string(), &chain[n..]))));
        if is_deleted {
            world.force_delete(chain[0]);
        }
        world.exit_with(chain[0], code);
        assert!(
            chain[1..].iter().all(|id| world.outcomes[id] == Outcome::Cancelled(Cause::Dependency))
        );
    }
}
