//! How long one allocation takes on 1,024 CPUs, as the NUMA nodes double.
//!
//! Each figure is that of the slowest request: its median of 15 runs, over counts from 2 to 900 on
//! an idle machine and on one with a third of its cores busy, with and without a device to be near.

use std::hint::black_box;
use std::time::{Duration, Instant};

use resource_manager::{BadPolicy, CpuInfo, CpuQuery, CpuSet, NumaSet, Policy, Topology};

const CORES: u16 = 512;
const NODES: [u16; 6] = [2, 4, 8, 16, 32, 64];
const POLICIES: [&str; 7] = [
    "",
    "numa=single-numa-node",
    "numa=restricted",
    "cores=whole",
    "nodes=even,cores=spread",
    "align=socket+cache",
    "numa=restricted,nodes=even,cores=whole,align=socket+cache",
];

/// Two threads a core, eight cores a cache, and two nodes a socket.
fn machine(nodes: u16) -> Topology {
    let node = |cpu: u16| u32::from(cpu % CORES / (CORES / nodes));
    let all = 0..u32::from(nodes);
    let distances = all.clone().flat_map(|a| all.clone().map(move |b| ((a, b), 10 + (a ^ b))));
    Topology::from_iter((0..2 * CORES).map(|cpu| CpuInfo {
        cpu,
        core: cpu % CORES,
        node: node(cpu),
    }))
    .with_sockets(|cpu| node(cpu) / 2)
    .with_caches(|cpu| u32::from(cpu % CORES / 8))
    .with_distances(distances)
}

fn slowest(topology: &Topology, policy: Policy) -> Duration {
    let pool = topology.online();
    let scattered = |cpu: &u16| (u32::from(cpu % CORES).wrapping_mul(2_654_435_761) >> 16) % 3 > 0;
    let busy: CpuSet = pool.iter().filter(scattered).collect();
    let mut worst = Duration::ZERO;
    for free in [pool, &busy] {
        for near in [NumaSet::new(), [1].into()] {
            for count in [2, 7, 32, 100, 256, 500, 900] {
                let query = CpuQuery { count, policy, near: near.clone() };
                let mut runs = [(); 15].map(|()| {
                    let start = Instant::now();
                    black_box(topology.place(black_box(free), pool, &query));
                    start.elapsed()
                });
                runs.sort();
                worst = worst.max(runs[runs.len() / 2]);
            }
        }
    }
    worst
}

fn main() -> Result<(), BadPolicy> {
    println!("Microseconds for an allocation on 1,024 CPUs, by the number of NUMA nodes");
    println!("{}  policy", NODES.map(|nodes| format!("{nodes:6}")).concat());
    for words in POLICIES {
        let policy = words.parse()?;
        let times =
            NODES.map(|nodes| format!("{:6}", slowest(&machine(nodes), policy).as_micros()));
        println!("{}  {}", times.concat(), if words.is_empty() { "the default" } else { words });
    }
    Ok(())
}
