//! A short job runs on what is kept for a large one, and start times follow from the limits on run times.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use resource_manager::*;

use crate::properties::seeded;
use crate::world::*;

const HOUR: Duration = Duration::from_secs(3600);

fn limited(name: &str, gpus: usize, hours: u32) -> Request {
    Request { max_runtime: Some(hours * HOUR), ..with_gpus(name, gpus) }
}

#[test]
fn a_job_passes_a_large_one_only_if_it_ends_before_that_can_start() {
    let mut world = World::new(node("2-7"));
    let running = [("a", 2), ("b", 10)].map(|(name, hours)| world.run(limited(name, 1, hours)));
    let large = world.run(with_gpus("large", 2));
    assert_eq!(world.ledger.expected_start(large, world.now), Some(world.now + 2 * HOUR + GRACE));
    assert_eq!(world.ledger.earmarked_devices(world.now), [(device(2), large)]);

    let (unlimited, long) =
        (world.run(with_gpus("unlimited", 1)), world.run(limited("long", 1, 3)));
    let short = world.run(limited("short", 1, 2));
    assert_eq!([unlimited, long, short].map(|id| world.is_running(id)), [false, false, true]);
    world.exit(running[0]);
    world.exit(short);
    assert!(world.is_running(large));
}

#[test]
fn nothing_is_lent_and_no_start_is_known_behind_a_job_without_a_limit() {
    let mut world = World::new(node("2-7"));
    world.run(with_gpus("unlimited", 2));
    let (large, short) = (world.run(with_gpus("large", 3)), world.run(limited("short", 1, 1)));
    assert!(!world.is_running(short));
    assert_eq!([large, short].map(|id| world.ledger.expected_start(id, world.now)), [None, None]);
}

#[test]
fn cpus_that_many_waiters_have_earmarked_are_lent_too() {
    let mut world = World::new(node("2-7"));
    world.run(limited("running", GPUS as usize, 5));
    (0..10)
        .for_each(|n| _ = world.run(Request { cpus: count(2), ..with_gpus(&format!("w{n}"), 1) }));
    let short = world.run(Request { max_runtime: Some(HOUR), ..request("short", count(6)) });
    assert!(world.is_running(short));
}

#[test]
fn a_start_time_counts_the_jobs_that_are_ahead() {
    let mut world = World::new(node("2-7"));
    let jobs = Vec::from_iter((0..3 * GPUS).map(|n| world.run(limited(&format!("j{n}"), 1, 1))));
    let rounds = |id| {
        world
            .ledger
            .expected_start(id, world.now)
            .unwrap()
            .since(world.now)
            .div_duration_f64(HOUR + GRACE)
    };
    assert_eq!(
        Vec::from_iter(jobs[GPUS as usize..].iter().copied().map(rounds)),
        [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]
    );
}

#[test]
fn a_long_grace_period_at_its_deletion_does_not_take_a_job_past_its_limit() {
    let mut world = World::new(node("2-7"));
    let (job, next) =
        (world.run(limited("job", GPUS as usize, 2)), world.run(with_gpus("next", 1)));
    let promised = world.ledger.expected_start(next, world.now);
    world.pass(HOUR);
    world.apply(Input::Delete { ids: vec![job], grace: Some(1000 * HOUR), force: true });
    assert_eq!(world.ledger.expected_start(next, world.now), promised);
}

/// When each job started, with each running for its hours.
fn starts(jobs: &[(usize, usize, u32)]) -> (BTreeMap<HoldId, Moment>, Option<(HoldId, Moment)>) {
    let (mut world, mut hours) = (World::new(node("2-7")), BTreeMap::new());
    for (at, &(gpus, cpus, lasts)) in jobs.iter().enumerate() {
        let max_runtime = Some(lasts * HOUR);
        let request = Request {
            cpus: count(cpus),
            max_runtime,
            grace: Duration::ZERO,
            ..with_gpus(&at.to_string(), gpus)
        };
        hours.insert(world.run(request), lasts * HOUR);
    }
    let first = world.ledger.queue().next().map(|hold| hold.id);
    let expected = first.and_then(|id| Some((id, world.ledger.expected_start(id, world.now)?)));
    let mut starts = BTreeMap::new();
    world.run_until(
        Moment(u64::MAX),
        |hold| hours[&hold.id],
        |_, hold| _ = starts.insert(hold.id, hold.since),
    );
    (starts, expected)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn later_jobs_never_delay_the_first_waiter(
        jobs in prop::collection::vec((1..=GPUS as usize, 1..=6usize, 1..10u32), 4..12),
    ) {
        let (all, expected) = starts(&jobs);
        prop_assert_eq!(all.len(), jobs.len());
        let (first, expected) = expected.unwrap();
        let (without_later, _) = starts(&jobs[..first.0 as usize]);
        prop_assert_eq!((all[&first], without_later[&first]), (expected, expected));
    }
}
