//! Finds the processes that have device nodes open or mapped, through procfs.
//!
//! It cannot see a descriptor that waits in a socket's queue or is registered with io_uring.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind::{OutOfMemory, PermissionDenied};
use std::io::{self, BufRead, BufReader};

use resource_manager::DeviceNode;

use super::devices::node_at;
use super::stalls::Position;
use super::{During, Result, field, is_gone};

/// A holder can fork and exit behind the scan, so new processes are scanned until none appears.
pub const MAX_ROUNDS: usize = 16;
const KCMP_FILES: libc::c_int = 2;

#[derive(Debug, Default)]
pub struct Openers {
    pub by_node: BTreeMap<DeviceNode, BTreeSet<u32>>,
    /// Processes that the kernel does not let the agent inspect.
    pub hidden: BTreeSet<u32>,
    /// Processes that were skipped.
    pub unread: BTreeSet<u32>,
    /// New processes were still appearing when the scan ended.
    pub outrun: bool,
    /// Each launcher whose stderr is a wanted node.
    pub stderr: BTreeSet<(u32, DeviceNode)>,
}

pub struct ProcScan<'a> {
    pub wanted: &'a BTreeSet<DeviceNode>,
    /// Launchers keep their caller's stderr for messages, and close all else.
    pub launchers: &'a BTreeSet<u32>,
    /// Processes on which an earlier scan still hangs.
    pub skip: &'a BTreeSet<u32>,
    pub position: &'a Position,
}

type Nodes = BTreeSet<DeviceNode>;
/// What each mapped file is, by the device and inode columns of `maps`.
type MappedFiles = HashMap<(Vec<u8>, Vec<u8>), Option<DeviceNode>>;

impl ProcScan<'_> {
    /// Can block.
    pub fn run(&self) -> Result<Openers> {
        let (mut openers, mut files) = (Openers::default(), MappedFiles::new());
        let mut seen = HashSet::from([std::process::id()]);
        for _ in 0..MAX_ROUNDS {
            let mut fresh = numbered("/proc").during("list", "/proc")?;
            fresh.retain(|pid| seen.insert(*pid));
            if fresh.is_empty() {
                return Ok(openers);
            }
            for pid in fresh {
                if self.skip.contains(&pid) {
                    openers.unread.insert(pid);
                    continue;
                }
                self.position.enter(pid);
                let mut nodes = BTreeSet::new();
                match none_if_gone(self.inspect(pid, &mut files, &mut nodes)) {
                    Err(error) if error.kind() == PermissionDenied => {
                        _ = openers.hidden.insert(pid)
                    }
                    inspected => _ = inspected.during("inspect", format!("/proc/{pid}"))?,
                }
                if self.launchers.contains(&pid)
                    && let Ok(Some(node)) = file_node(&format!("/proc/{pid}/fd/2"))
                {
                    openers.stderr.insert((pid, node));
                }
                for node in nodes {
                    openers.by_node.entry(node).or_default().insert(pid);
                }
            }
        }
        Ok(Openers { outrun: true, ..openers })
    }

    fn inspect(&self, pid: u32, files: &mut MappedFiles, nodes: &mut Nodes) -> io::Result<()> {
        let (mut tables, mut mapped) = (Vec::new(), false);
        // A thread can have a descriptor table of its own, and can outlive the first thread.
        for tid in numbered(&format!("/proc/{pid}/task"))? {
            if !tables.iter().any(|known| share_descriptors(*known, tid))
                && none_if_gone(self.descriptors(pid, tid, nodes))?.is_some()
            {
                tables.push(tid);
            }
            mapped = mapped || none_if_gone(self.mappings(tid, files, nodes))? == Some(true);
        }
        Ok(())
    }

    fn descriptors(&self, pid: u32, tid: u32, nodes: &mut Nodes) -> io::Result<()> {
        for fd in numbered(&format!("/proc/{tid}/fd"))? {
            self.position.step();
            let node = file_node(&format!("/proc/{tid}/fd/{fd}"))?;
            let Some(node) = node.filter(|node| self.wanted.contains(node)) else { continue };
            let info = none_if_gone(fs::read_to_string(format!("/proc/{tid}/fdinfo/{fd}")))?;
            let flags = |info: String| i32::from_str_radix(field(&info, "flags:")?, 8).ok();
            let flags = info.and_then(flags).unwrap_or(0);
            // O_PATH never reaches the driver.
            if flags & libc::O_PATH == 0 && !(fd == 2 && self.launchers.contains(&pid)) {
                nodes.insert(node);
            }
        }
        Ok(())
    }

    /// Returns whether the thread still has its address space.
    fn mappings(&self, tid: u32, files: &mut MappedFiles, nodes: &mut Nodes) -> io::Result<bool> {
        let mut any = false;
        // As bytes: a mapped file's name need not be UTF-8.
        for line in BufReader::new(fs::File::open(format!("/proc/{tid}/maps"))?).split(b'\n') {
            let line = line?;
            any = true;
            self.position.step();
            let fields: Vec<_> = line.splitn(6, |byte| *byte == b' ').collect();
            let [range, _, _, device, inode, ..] = fields[..] else { continue };
            if inode == b"0" {
                continue;
            }
            let key = (device.to_vec(), inode.to_vec());
            if !files.contains_key(&key) {
                // `maps` pads addresses with zeros, and `map_files` does not.
                let range = String::from_utf8_lossy(range);
                let address = |text| u64::from_str_radix(text, 16).unwrap_or(0);
                let (start, end) = range.split_once('-').unwrap_or_default();
                let link = format!("/proc/{tid}/map_files/{:x}-{:x}", address(start), address(end));
                let Some(node) = none_if_gone(link_node(&link))? else { continue };
                files.insert(key.clone(), node);
            }
            nodes.extend(files[&key].filter(|node| self.wanted.contains(node)));
        }
        Ok(any)
    }
}

fn file_node(link: &str) -> io::Result<Option<DeviceNode>> {
    Ok(none_if_gone(link_node(link))?.flatten())
}

/// If the link can be read, an error came from the file's own filesystem: a user's FUSE mount, or a
/// stale NFS handle. Device nodes do not live there, and such a file must not hold up the node.
fn link_node(link: &str) -> io::Result<Option<DeviceNode>> {
    match node_at(link) {
        Err(error) if !is_gone(&error) && error.kind() != OutOfMemory => {
            match fs::read_link(link) {
                Err(error) if error.raw_os_error() != Some(libc::ENAMETOOLONG) => Err(error),
                _ => Ok(None),
            }
        }
        stat => stat,
    }
}

fn none_if_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_gone(&error) => Ok(None),
        result => result.map(Some),
    }
}

/// The entries of a directory that are numbers.
pub fn numbered(dir: &str) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(dir)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
    }
    Ok(numbers)
}

/// Whether two threads use one descriptor table. An error means no.
fn share_descriptors(a: u32, b: u32) -> bool {
    // SAFETY: kcmp takes only integers and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_kcmp, a, b, KCMP_FILES, 0, 0) == 0 }
}
