//! The real ledger, against a simulated kernel, runtime, kubelet and API server.
//!
//! News is lost, late, doubled and reordered; pids, names and pod UIDs are reused; and the agent crashes between
//! any two writes or effects. The adapters are a model that keeps to the ledger's contract.
//!
//! `SCHEDULES` is how many seeds to try. `SEED` replays one, and prints each input and effect.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod agent;
mod schedule;
mod truth;

use std::panic::catch_unwind;
use std::sync::Mutex;

const USUAL_SCHEDULES: u64 = 5000;
/// Later seeds that have found a fault. They are of use for as long as the schedules are made as they are.
const ONCE_FAILED: [u64; 5] = [25_490, 84_507, 881_699, 984_923, 991_724];
const MOST_FAILURES: usize = 8;

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

#[test]
fn nothing_is_granted_twice_freed_early_or_lost() {
    if let Some(seed) = number("SEED") {
        schedule::run(seed, true);
        return;
    }
    let schedules = number("SCHEDULES").unwrap_or(USUAL_SCHEDULES);
    let threads = std::thread::available_parallelism().unwrap().get();
    let failed = Mutex::new(Vec::new());
    let lane = |first: usize| {
        let run = |seed| {
            let counts = catch_unwind(|| schedule::run(seed, false));
            let note = |_: &_| {
                println!("replay it with SEED={seed}");
                failed.lock().unwrap().push(seed);
            };
            counts.inspect_err(note).unwrap_or_default()
        };
        let seeds = (first as u64..schedules)
            .step_by(threads)
            .chain(ONCE_FAILED.into_iter().filter(|_| first == 0));
        seeds
            .take_while(|_| failed.lock().unwrap().len() < MOST_FAILURES)
            .map(run)
            .fold([0; 3], add)
    };
    let [starts, waits, crashes] = std::thread::scope(|scope| {
        let lanes: Vec<_> = (0..threads).map(|first| scope.spawn(move || lane(first))).collect();
        lanes.into_iter().map(|lane| lane.join().unwrap()).fold([0; 3], add)
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!(
        "{schedules} schedules: {starts} starts, {waits} waits for a holdover, {crashes} crashes"
    );
    assert!(
        [starts, waits, crashes].iter().all(|count| *count > schedules),
        "the schedules are too tame"
    );
}

fn add(a: [u64; 3], b: [u64; 3]) -> [u64; 3] {
    std::array::from_fn(|at| a[at] + b[at])
}
