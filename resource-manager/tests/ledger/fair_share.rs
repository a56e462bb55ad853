//! Users take turns, weighted by what they have lately used.

use std::time::Duration;

use proptest::prelude::*;
use resource_manager::*;

use crate::properties::seeded;
use crate::world::*;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const ALICE: UserId = UserId(1);
const BOB: UserId = UserId(2);

impl World {
    fn add(&mut self, user: UserId, gpus: usize) -> HoldId {
        let name = self.new_id().to_string();
        self.run(Request { user, ..with_gpus(&name, gpus) })
    }

    fn add_many(&mut self, user: UserId, jobs: usize) -> Vec<HoldId> {
        (0..jobs).map(|_| self.add(user, 1)).collect()
    }

    /// The user has had every GPU for so long, until an hour ago.
    fn has_used(&mut self, user: UserId, lasted: Duration) {
        self.apply(Input::PastUse(vec![PastUse {
            user,
            shares: Shares(vec![(ResourceKind::Class(gpu()), 1.0)]),
            lasted,
            ago: HOUR,
            passed: None,
        }]));
    }

    fn order(&self) -> Vec<HoldId> {
        self.ledger.queue().map(|hold| hold.id).collect()
    }
}

fn new_world() -> World {
    let mut world = World::new(node("2-7"));
    world.pass(30 * DAY);
    world
}

#[test]
fn a_first_job_takes_the_next_free_gpu_however_much_its_user_has_had() {
    for earlier in [None, Some(7 * DAY)] {
        let mut world = new_world();
        earlier.into_iter().for_each(|lasted| world.has_used(BOB, lasted));
        let alices = world.add_many(ALICE, 200);
        let bobs = world.add_many(BOB, 2);
        world.exit(alices[0]);
        assert!(world.is_running(bobs[0]));
        world.exit(alices[1]);
        assert_eq!(world.is_running(bobs[1]), earlier.is_none(), "his second goes by his use");
    }
}

#[test]
fn neither_a_waiter_that_cannot_start_nor_a_job_on_cpus_costs_a_user_that_turn() {
    let mut world = new_world();
    let notebook = world.run(Request { user: BOB, ..request("notebook", count(5)) });
    world.run(Request { user: UserId(3), after: [notebook].into(), ..with_gpus("report", 1) });
    world.pass(DAY);
    world.has_used(BOB, DAY);
    let alices = world.add_many(ALICE, 10);
    world.run(Request { user: BOB, after: [notebook].into(), ..with_gpus("later", 1) });
    let bobs = world.run(Request { user: BOB, cpus: count(1), ..with_gpus("first", 1) });
    world.exit(alices[0]);
    assert!(world.is_running(bobs));
}

#[test]
fn users_with_equal_use_alternate_and_each_keeps_their_order() {
    let mut world = new_world();
    world.add(UserId(3), GPUS as usize);
    let [a, b] = [ALICE, BOB].map(|user| world.add_many(user, 3));
    assert_eq!(world.order(), [a[0], b[0], a[1], b[1], a[2], b[2]]);
}

#[test]
fn gpus_that_are_kept_for_a_large_job_do_not_go_back_to_whoever_left_them() {
    let mut world = new_world();
    world.has_used(BOB, 7 * DAY);
    let alices = world.add_many(ALICE, 10);
    let large = world.add(BOB, GPUS as usize);
    for job in &alices[..GPUS as usize] {
        world.pass(HOUR);
        world.exit(*job);
        assert!(!world.is_running(alices[GPUS as usize]));
    }
    assert!(world.is_running(large));
}

#[test]
fn a_backfilled_job_does_not_cost_its_users_large_job_its_turn() {
    let limited =
        |user, name: &str, lasts| Request { user, max_runtime: Some(lasts), ..with_gpus(name, 1) };
    let mut world = new_world();
    world.has_used(BOB, 7 * DAY);
    let alices = Vec::from_iter((0..9).map(|n| world.run(limited(ALICE, &n.to_string(), DAY))));
    let (running, next) = (&alices[..GPUS as usize], alices[GPUS as usize]);
    world.run(Request { user: BOB, after: [running[0]].into(), ..with_gpus("report", 1) });
    let large = world.add(BOB, GPUS as usize);
    world.pass(HOUR);
    running[1..].iter().for_each(|job| world.exit(*job));
    for name in ["short", "again"] {
        let short = world.run(limited(BOB, name, HOUR));
        world.pass(MINUTE);
        assert!(world.is_running(short) && !world.is_running(next));
        world.exit(short);
        assert!(!world.is_running(next));
    }
    world.exit(running[0]);
    assert!(world.is_running(large));
}

#[test]
fn jobs_that_ran_while_an_earlier_one_could_not_still_count_against_that() {
    let mut world = new_world();
    let first = world.run(Request { user: BOB, ..request("first", count(1)) });
    let then = world.run(Request { user: BOB, after: [first].into(), ..with_gpus("then", 1) });
    world.add_many(BOB, GPUS as usize);
    world.pass(DAY);
    let alices = world.add(ALICE, 1);
    world.apply(Input::Exited(first, ExitStatus::Code(0)));
    world.exit(first);
    assert_eq!(world.order(), [alices, then]);
}

#[test]
fn a_priority_goes_before_turns_and_outlasts_a_restart() {
    let mut world = new_world();
    world.add(UserId(3), GPUS as usize);
    let [a, b] = [ALICE, BOB].map(|user| world.add_many(user, 2));
    world.apply(Input::Prioritize(vec![a[1]], 1));
    world.apply(Input::Prioritize(vec![b[0]], -1));
    world.restart();
    assert_eq!(world.order(), [a[1], b[1], a[0], b[0]]);
}

#[test]
fn an_acquired_hold_keeps_its_place_by_arrival() {
    let mut world = new_world();
    world.has_used(UserId(0), 7 * DAY);
    world.add(UserId(0), GPUS as usize);
    let earlier = world.add(ALICE, 1);
    let acquired = world.run(Request { open_ended: true, ..with_gpus("service", 1) });
    let later = world.add(BOB, 1);
    assert_eq!(world.order(), [earlier, acquired, later]);
}

#[test]
fn jobs_that_are_deleted_together_pass_nothing_to_each_other() {
    let mut world = World::new(node("2-3"));
    world.run(request("running", count(1)));
    let ids =
        [("large", 2), ("small", 1)].map(|(name, cpus)| world.run(request(name, count(cpus))));
    world.apply(Input::Delete { ids: ids.to_vec(), grace: None, force: false });
    assert!(ids.iter().all(|id| world.outcomes[id] == Outcome::Cancelled(Cause::Deleted)));
}

/// Some users, each with the GPUs and the minutes of their jobs, and how many they keep submitted.
fn any_users(backlog: std::ops::Range<usize>) -> impl Strategy<Value = Vec<(usize, u32, usize)>> {
    prop::collection::vec((1..=GPUS as usize, 20..240u32, backlog), 2..5)
}

/// Each user replaces each job that ends. Returns each one's GPU-time.
fn compete(world: &mut World, users: &[(usize, u32, usize)], time: Duration) -> Vec<Duration> {
    let mut had = vec![Duration::ZERO; users.len()];
    let lasts =
        |hold: &Hold| users.get(hold.request.user.0 as usize).map_or(HOUR, |user| user.1 * MINUTE);
    world.run_until(world.now + time, lasts, |world, hold| {
        let user = hold.request.user;
        if let Some((gpus, ..)) = users.get(user.0 as usize) {
            had[user.0 as usize] += *gpus as u32 * lasts(&hold);
            world.add(user, *gpus);
        }
    });
    had
}

fn submit_backlogs(world: &mut World, users: &[(usize, u32, usize)]) {
    for (&(gpus, _, backlog), user) in users.iter().zip(0..) {
        (0..backlog).for_each(|_| _ = world.add(UserId(user), gpus));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases / 4, ..seeded() })]

    #[test]
    fn users_who_always_have_a_job_waiting_get_equal_time(users in any_users(4..7)) {
        let mut world = new_world();
        submit_backlogs(&mut world, &users);
        let had = compete(&mut world, &users, 14 * DAY);
        let (least, most) = (had.iter().min().unwrap(), had.iter().max().unwrap());
        prop_assert!(most.div_duration_f64(*least) < 1.5, "{had:?}");
    }

    #[test]
    fn nobody_starves_whatever_their_use_and_the_size_of_their_jobs(
        others in any_users(1..6),
        gpus in 1..=GPUS as usize,
        days in 0..30u32,
    ) {
        let (mut world, user) = (new_world(), UserId(9));
        submit_backlogs(&mut world, &others);
        compete(&mut world, &others, DAY);
        world.has_used(user, days * DAY);
        let jobs = [(); 3].map(|()| world.add(user, gpus));
        // Two half-lives bring any use down to that of one of four who share the node, and a third makes up for idle GPUs.
        compete(&mut world, &others, 4 * DAY);
        prop_assert!(jobs.iter().all(|id| world.outcomes.contains_key(id)), "{:?}", world.order());
    }
}
