//! Memory: how much the node has, and how much a cgroup may have or has left behind.

use std::fs;
use std::path::Path;

use resource_manager::{CpuSet, Hold, Ledger, Memory, Mems, NumaSet, Pages};

use super::cgroups::Cgroup;
use super::hierarchy::Hierarchy;
use super::process::Membership;
use super::{During, Result, read, write};

const HUGEPAGES: &str = "/sys/kernel/mm/hugepages";
/// Where the kubelet keeps every pod, with each cgroup driver.
const KUBEPODS: [&str; 2] = ["kubepods", "kubepods.slice"];

fn number(path: impl AsRef<Path>) -> Option<u64> {
    read(path).ok()?.parse().ok()
}

/// The number that follows `key` on one of a file's lines.
fn field(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    field_of(&read(path).ok()?, key)
}

fn field_of(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok()
    })
}

/// The hugepages of each size, and as ordinary memory all the rest.
pub fn total() -> Memory {
    read_total(Path::new(HUGEPAGES), installed())
}

/// All the node's memory, in bytes.
pub fn installed() -> u64 {
    field("/proc/meminfo", "MemTotal:").unwrap_or(0) << 10
}

/// The NUMA nodes to keep a hold's memory to, when it is on `cpus`. None leaves it free to use all.
pub fn home(ledger: &Ledger, hold: &Hold, cpus: &CpuSet) -> NumaSet {
    let (topology, policy) = (&ledger.node().topology, hold.request.policy);
    if !policy.has_local_memory() {
        return NumaSet::new();
    }
    let of_node = |node: u32| {
        let dir = Path::new("/sys/devices/system/node").join(format!("node{node}"));
        let all = field(dir.join("meminfo"), &format!("Node {node} MemTotal:")).unwrap_or(0);
        (node, read_total(&dir.join("hugepages"), all << 10))
    };
    let nodes = topology.nodes_of(cpus).into_iter().map(of_node).filter(|it| !it.1.is_empty());
    let (nodes, totals): (NumaSet, Vec<_>) = nodes.unzip();
    // Bound to nodes that are too small, it would be killed within the memory that it was granted.
    let there = ledger
        .holds()
        .into_iter()
        .filter_map(Hold::grant)
        .filter(|it| !topology.nodes_of(&it.cpus).is_disjoint(&nodes));
    let wanted: Memory = there.flat_map(|grant| grant.memory.iter()).collect();
    let fits = wanted.minus(&totals.iter().flat_map(Memory::iter).collect()).is_empty();
    if fits || policy.mems == Mems::Local { nodes } else { NumaSet::new() }
}

fn read_total(hugepages: &Path, all: u64) -> Memory {
    let pool = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let size = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse::<u64>().ok()? << 10;
        Some((Pages::Huge(size), size.saturating_mul(number(entry.path().join("nr_hugepages"))?)))
    };
    let huge: Memory =
        fs::read_dir(hugepages).into_iter().flatten().flatten().filter_map(pool).collect();
    Memory::normal(huge.iter().fold(all, |left, (_, bytes)| left.saturating_sub(bytes))).plus(&huge)
}

/// [`total`], less what the kubelet keeps for itself and the system. Its limit does not leave hugepages out.
pub fn for_pods(hierarchy: &Hierarchy) -> Memory {
    let limit = |name| match &hierarchy.memory_v1 {
        Some(top) => number(top.join(name).join("memory.limit_in_bytes")),
        None => number(hierarchy.unified.join(name).join("memory.max")),
    };
    let total = total();
    let all = total.iter().fold(0_u64, |all, (_, bytes)| all.saturating_add(bytes));
    let kept = KUBEPODS.into_iter().find_map(limit).map_or(0, |limit| all.saturating_sub(limit));
    total.minus(&Memory::normal(kept))
}

/// Whether [`limit`] can work on this host.
pub fn can_limit(hierarchy: &Hierarchy) -> bool {
    hierarchy.memory_v1.is_some() || hierarchy.offers("memory")
}

/// Limits a job, to no more than its caller could have, and no swap. On a hybrid host that moves `pid` too.
pub fn limit(job: &Cgroup, bytes: u64, pid: u32, caller: &Membership) -> Result<()> {
    let (Some(top), Some(dir)) = (&job.hierarchy().memory_v1, job.memory_v1()) else {
        let file = job.unified().join("memory.max");
        write(&file, &number(&file).map_or(bytes, |it| it.min(bytes)).to_string())?;
        let swap = file.with_file_name("memory.swap.max");
        return if swap.exists() { write(swap, "0") } else { Ok(()) };
    };
    let theirs = top.join(super::inherit::relative(caller.v1("memory")));
    fs::create_dir_all(&dir).during("create", &dir)?;
    // A limit that cannot be read must not pass for none.
    let stat = read(theirs.join("memory.stat"))?;
    let inherited = |key| field_of(&stat, key);
    let bytes = inherited("hierarchical_memory_limit").map_or(bytes, |it| it.min(bytes));
    write(dir.join("memory.limit_in_bytes"), &bytes.to_string())?;
    if inherited("hierarchical_memsw_limit").is_some() {
        write(dir.join("memory.memsw.limit_in_bytes"), &bytes.to_string())?;
    }
    write(dir.join("cgroup.procs"), &pid.to_string())
}

/// Of these kinds, what is charged to a cgroup and cannot be reclaimed though its tasks are gone: its
/// files in memory.
pub fn in_files(cgroup: &Cgroup, kinds: &Memory) -> Memory {
    let charged = |pages| match (pages, cgroup.memory_v1()) {
        (Pages::Normal, Some(dir)) => field(dir.join("memory.stat"), "total_shmem"),
        (Pages::Normal, None) => field(cgroup.unified().join("memory.stat"), "shmem"),
        (Pages::Huge(size), _) => {
            let size = match size >> 10 {
                kb @ ..1024 => format!("{kb}KB"),
                kb @ ..0x10_0000 => format!("{}MB", kb >> 10),
                kb => format!("{}GB", kb >> 20),
            };
            // Pages that are reserved for a file are as much out of reach as those in use.
            let count = |what| number(cgroup.unified().join(format!("hugetlb.{size}.{what}")));
            count("current").max(count("rsvd.current"))
        }
    };
    kinds.iter().filter_map(|(pages, _)| Some((pages, charged(pages)?))).collect()
}
