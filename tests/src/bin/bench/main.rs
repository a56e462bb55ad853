//! Measures holdover beside its peers: `bench [PART]...`, or every part.
//!
//! The contenders take turns, so that all meet the same machine. `$ROUNDS` sets how many turns, and
//! `$CHART` names a file for a picture of the handovers.

mod chart;
mod cost;
mod devices;
mod footprint;
mod gate;
mod handover;
mod queues;
mod rate;
mod runtime;
mod scene;
mod stats;

const PARTS: [(&str, fn()); 12] = [
    ("handover", handover::quiet),
    ("load", handover::beset),
    ("waiters", handover::long_queue),
    ("queues", queues::run),
    ("devices", devices::run),
    ("device-waiters", devices::long_queue),
    ("rate", rate::run),
    ("cost", cost::run),
    ("footprint", footprint::run),
    ("gate", gate::run),
    ("exclusive", gate::exclusive),
    ("overlap", gate::overlap),
];

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).collect();
    let names = PARTS.map(|part| part.0);
    assert!(asked.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    for (name, part) in PARTS {
        if asked.is_empty() || asked.iter().any(|part| part == name) {
            part();
        }
    }
}
