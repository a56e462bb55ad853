//! The CPUs, from sysfs.

use std::io;
use std::path::Path;

use resource_manager::{Cpu, CpuInfo, CpuSet, NumaSet, Topology};

use super::{During, Result};

const SYSTEM: &str = "/sys/devices/system";

pub fn read_list(path: impl AsRef<Path>) -> Result<CpuSet> {
    super::read(&path)?.parse().map_err(io::Error::other).during("parse", &path)
}

pub fn online() -> Result<CpuSet> {
    read_list(Path::new(SYSTEM).join("cpu/online"))
}

/// The CPUs that exist, online or not.
pub fn present() -> Result<CpuSet> {
    read_list(Path::new(SYSTEM).join("cpu/present"))
}

/// The CPUs named in `isolcpus=`.
pub fn isolated() -> CpuSet {
    read_list(Path::new(SYSTEM).join("cpu/isolated")).unwrap_or_default()
}

/// NUMA nodes in the kernel's list syntax.
pub fn list(nodes: &NumaSet) -> String {
    nodes.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

pub fn read() -> Result<Topology> {
    read_from(Path::new(SYSTEM))
}

fn read_from(system: &Path) -> Result<Topology> {
    let list = |file: String| read_list(system.join(file)).ok();
    // A kernel without NUMA has no node directory. Node lists have the syntax of CPU lists.
    let nodes = read_list(system.join("node/online")).unwrap_or_default();
    let members = |node| Some((node, list(format!("node/node{node}/cpulist"))?));
    // Each node's file has its distance to every online one, in order.
    let mut distances = Vec::new();
    for from in nodes.iter() {
        let row = super::read(system.join(format!("node/node{from}/distance"))).unwrap_or_default();
        let entry = |(far, to): (&str, Cpu)| Some(((from.into(), to.into()), far.parse().ok()?));
        distances.extend(row.split_whitespace().zip(nodes.iter()).filter_map(entry));
    }
    let nodes: Vec<_> = nodes.iter().filter_map(members).collect();
    // A group is named by its lowest CPU. Where the kernel does not tell, all are one.
    let group = |cpu, file: &str| list(format!("cpu/cpu{cpu}/{file}"))?.iter().next();
    let socket = |cpu| group(cpu, "topology/core_siblings_list").map_or(0, u32::from);
    let cache = |cpu| {
        let levels = (0..).map_while(|at| group(cpu, &format!("cache/index{at}/shared_cpu_list")));
        levels.last().map_or(0, u32::from)
    };
    let place = |cpu| {
        let core = group(cpu, "topology/thread_siblings_list").unwrap_or(cpu);
        let node = nodes.iter().find(|(_, cpus)| cpus.contains(cpu));
        CpuInfo { cpu, core, node: node.map_or(0, |(node, _)| u32::from(*node)) }
    };
    let topology: Topology = read_list(system.join("cpu/online"))?.iter().map(place).collect();
    Ok(topology.with_sockets(socket).with_caches(cache).with_distances(distances))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_cores_and_nodes_and_leaves_out_offline_cpus() {
        let system = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| {
            let path = system.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        put("cpu/online", "0-2");
        put("node/online", "0,2");
        put("node/node0/cpulist", "0,2");
        put("node/node2/cpulist", "1");
        for (cpu, siblings) in [(0, "0,2"), (1, "1"), (2, "0,2")] {
            put(&format!("cpu/cpu{cpu}/topology/thread_siblings_list"), siblings);
            put(&format!("cpu/cpu{cpu}/topology/core_siblings_list"), siblings);
            put(&format!("cpu/cpu{cpu}/cache/index0/shared_cpu_list"), siblings);
            put(&format!("cpu/cpu{cpu}/cache/index1/shared_cpu_list"), "0-2");
        }
        put("node/node0/distance", "10 21");
        let places =
            [(0, 0, 0), (1, 1, 2), (2, 0, 0)].map(|(cpu, core, node)| CpuInfo { cpu, core, node });
        let expected = Topology::from_iter(places).with_sockets(u32::from).with_caches(|_| 0);
        assert_eq!(
            read_from(system.path()).unwrap(),
            expected.with_distances([((0, 0), 10), ((0, 2), 21)])
        );
    }
}
