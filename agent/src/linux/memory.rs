//! Memory: how much the node has, and how much a cgroup may have or has left behind.

use std::path::{Path, PathBuf};
use std::{fs, io};

use resource_manager::{Memory, Pages};

use super::cgroups::Cgroup;
use super::hierarchy::Hierarchy;
use super::{During, Result, create_dir, field, read, unless_gone, write};

/// Less than this in files is not worth counting.
pub const NEGLIGIBLE: u64 = 1 << 20;

const HUGEPAGES: &str = "/sys/kernel/mm/hugepages";
/// Where the kubelet keeps every pod, with each cgroup driver.
const KUBEPODS: [&str; 2] = ["kubepods", "kubepods.slice"];

fn number(path: impl AsRef<Path>) -> Option<u64> {
    read(path).ok()?.parse().ok()
}

/// The number that follows the word `key` on one of the lines of `text`.
fn number_in(text: &str, key: &str) -> Option<u64> {
    field(text, &format!("{key} "))?.split_whitespace().next()?.parse().ok()
}

/// [`number_in`] a file, or 0.
fn count(path: impl AsRef<Path>, key: &str) -> u64 {
    number_in(&read(path).unwrap_or_default(), key).unwrap_or(0)
}

/// The hugepages of each size, and as ordinary memory all the rest.
pub fn total() -> Memory {
    read_total(Path::new(HUGEPAGES), installed())
}

/// All the node's memory, in bytes.
pub fn installed() -> u64 {
    count("/proc/meminfo", "MemTotal:") << 10
}

/// [`total`] for one NUMA node.
pub fn of_numa_node(node: u32) -> Memory {
    let dir = Path::new("/sys/devices/system/node").join(format!("node{node}"));
    let kibibytes = count(dir.join("meminfo"), &format!("Node {node} MemTotal:"));
    read_total(&dir.join("hugepages"), kibibytes << 10)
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

/// Limits a job, and gives it no swap. On a hybrid host that moves `pid` too.
pub fn limit(job: &Cgroup, bytes: u64, pid: u32) -> Result<()> {
    let bytes = bytes.to_string();
    let Some(dir) = job.memory_v1() else {
        write(job.unified().join("memory.max"), &bytes)?;
        return unless_gone(write(job.unified().join("memory.swap.max"), "0"));
    };
    create_dir(&dir)?;
    write(dir.join("memory.limit_in_bytes"), &bytes)?;
    unless_gone(write(dir.join("memory.memsw.limit_in_bytes"), &bytes))?;
    write(dir.join("cgroup.procs"), &pid.to_string())
}

/// How many of a cgroup's processes the kernel has killed for want of memory.
pub fn oom_kills(cgroup: &Cgroup) -> u64 {
    let v1 = cgroup.memory_v1().map(|dir| dir.join("memory.oom_control"));
    count(v1.unwrap_or_else(|| cgroup.unified().join("memory.events")), "oom_kill")
}

/// The most that was ever charged to a cgroup, if it has a memory controller.
pub fn peak(cgroup: &Cgroup) -> Option<u64> {
    let v1 = cgroup.memory_v1().map(|dir| dir.join("memory.max_usage_in_bytes"));
    number(v1.unwrap_or_else(|| cgroup.unified().join("memory.peak")))
}

/// What is charged to a cgroup and cannot be reclaimed though its tasks are gone: its files in memory.
/// Those of its removed children count too.
pub fn in_files(cgroup: &Cgroup, pages: Pages) -> Result<u64> {
    // It is 0 if the cgroup has gone, or has no such controller.
    let charged = |file: PathBuf, key: Option<&str>| {
        let parse = |text: String| key.map_or(text.parse().ok(), |key| number_in(&text, key));
        let bytes = |text| parse(text).ok_or(io::ErrorKind::InvalidData).during("parse", &file);
        unless_gone(read(&file).and_then(bytes))
    };
    match (pages, cgroup.memory_v1()) {
        (Pages::Normal, Some(dir)) => charged(dir.join("memory.stat"), Some("total_shmem")),
        (Pages::Normal, None) => charged(cgroup.unified().join("memory.stat"), Some("shmem")),
        (Pages::Huge(size), _) => {
            let size = match size >> 10 {
                kb @ ..1024 => format!("{kb}KB"),
                kb @ ..0x10_0000 => format!("{}MB", kb >> 10),
                kb => format!("{}GB", kb >> 20),
            };
            // Pages that are reserved for a file are as much out of reach as those in use.
            let huge =
                |name| charged(cgroup.unified().join(format!("hugetlb.{size}.{name}")), None);
            Ok(huge("current")?.max(huge("rsvd.current")?))
        }
    }
}

/// Whether a cgroup has files in memory that are worth counting. An error means yes.
pub fn has_files(cgroup: &Cgroup) -> bool {
    in_files(cgroup, Pages::Normal).map_or(true, |bytes| bytes >= NEGLIGIBLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_cannot_be_read_is_not_zero() {
        let top = tempfile::tempdir().unwrap();
        let hierarchy = Hierarchy { unified: top.path().into(), ..Hierarchy::default() };
        let (cgroup, stat) = (Cgroup::at(hierarchy, "".into()), top.path().join("memory.stat"));
        assert_eq!(in_files(&cgroup, Pages::Normal).unwrap(), 0);
        fs::write(&stat, "anon 1\nshmem 7\n").unwrap();
        assert_eq!(in_files(&cgroup, Pages::Normal).unwrap(), 7);
        fs::remove_file(&stat).and_then(|()| fs::create_dir(&stat)).unwrap();
        assert!(in_files(&cgroup, Pages::Normal).is_err());
    }
}
