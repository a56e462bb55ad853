//! The shipped ledger and pod policy, against models of the kernel, the runtime, the kubelet and the API server.
//!
//! Each seed chooses a mode, some [`world::Feature`]s and up to 160 random steps. [`safety`] is checked after
//! each step. Then the faults end, and [`liveness`] is checked.
//!
//! [`across_nodes`] does the same for several nodes and their Leases.
//!
//! `SCHEDULES` is how many seeds to try, and `SEED` replays one. A schedule that fails is cut down to the steps
//! that it needs, and those are printed.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

#[macro_use]
mod trace;

mod across_nodes;
mod agent;
mod apiserver;
mod fence;
mod jobs;
mod kernel;
mod kubelet;
mod liveness;
mod nri;
mod pod;
mod runtime;
mod safety;
mod schedule;
mod stories;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::schedule::{Model, Schedule};

const DEFAULT_SCHEDULES: u64 = 5000;
/// Each reaches a case that is too rare for the default schedules.
const RARE_SEEDS: [u64; 5] = [52_160, 190_125, 277_516, 291_364, 639_432];

/// How often each input, refusal and fault came about.
type Counts = BTreeMap<&'static str, u64>;

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

#[test]
fn nothing_is_granted_twice_freed_early_or_lost() {
    simulate(schedule::run, &[agent::INPUTS, &nri::OUTCOMES].concat());
}

#[test]
fn the_rare_schedules_pass_too() {
    for seed in RARE_SEEDS {
        println!("SEED={seed}");
        schedule::run(&Schedule::new(seed));
    }
}

#[test]
fn a_claim_has_one_writer_across_nodes_and_every_wait_ends() {
    simulate(across_nodes::run, &across_nodes::OUTCOMES);
}

/// Among the default schedules, each of `expected` must come about.
fn simulate(model: Model, expected: &[&str]) {
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SCHEDULES").unwrap_or(DEFAULT_SCHEDULES),
    };
    let (next, failed) = (AtomicU64::new(seeds.start), AtomicU64::new(u64::MAX));
    let run = || {
        let mut all = Vec::new();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end.min(failed.load(Ordering::Relaxed)) {
                return all;
            }
            match catch_unwind(|| model(&Schedule::new(seed))) {
                Ok(counts) => all = Vec::from_iter(sum(all.into_iter().chain(counts))),
                Err(_) => drop(failed.fetch_min(seed, Ordering::Relaxed)),
            }
        }
    };
    let counts = std::thread::scope(|scope| {
        let count = std::thread::available_parallelism().unwrap().get();
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(run)).collect();
        sum(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    let seed = failed.into_inner();
    assert!(seed == u64::MAX, "{}\nReplay it with SEED={seed}", Schedule::new(seed).explain(model));

    println!("{} schedules: {counts:#?}", seeds.end - seeds.start);
    if seeds.end - seeds.start >= DEFAULT_SCHEDULES {
        assert_eq!(
            expected.iter().find(|name| !counts.contains_key(*name)),
            None,
            "no schedule had this"
        );
    }
}

fn sum(counts: impl Iterator<Item = (&'static str, u64)>) -> Counts {
    let mut all = Counts::new();
    for (name, count) in counts {
        *all.entry(name).or_default() += count;
    }
    all
}
