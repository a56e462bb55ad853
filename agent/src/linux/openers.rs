//! Finds the processes that have device nodes open or mapped, through procfs and the kernel's iterators.
//!
//! It cannot see a descriptor that waits in a socket's queue or is registered with io_uring.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind::{OutOfMemory, PermissionDenied};
use std::io::{self, BufRead, BufReader};

use fnv::{FnvHashMap, FnvHashSet};
use holdover_ebpf::NodeUse;
use resource_manager::{DeviceNode, HoldId};

use super::devices::{from_number, node_at};
use super::last_seen::LastSeen;
use super::listing::{Coverage, Listed, Listing, has_wrapped};
use super::stalls::Position;
use super::{During, Result, field, is_gone, numbered};

const KCMP_FILES: libc::c_int = 2;
const STDERR: u32 = 2;
/// The kernel walks about so many processes in the time that procfs takes to show one.
const WALK_SPEEDUP: usize = 8;
/// Fewer take procfs some milliseconds, and unlike the walk it can name a process on which it hangs.
const MIN_WALKED: usize = 64;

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
    pub listing: &'a Listing,
    pub last_seen: &'a LastSeen,
    pub wanted: &'a BTreeSet<DeviceNode>,
    /// Launchers keep their caller's stderr for messages, and close all else.
    pub launchers: &'a FnvHashMap<u32, HoldId>,
    /// The processes of jobs that wait. They wake to report on that, and open nothing.
    pub waiters: &'a FnvHashSet<u32>,
    /// Processes on which an earlier scan still hangs.
    pub skip: &'a BTreeSet<u32>,
    pub position: &'a Position,
}

/// One process's.
#[derive(Default)]
struct Nodes {
    /// Wanted or not, and in any way.
    all: BTreeSet<DeviceNode>,
    /// The wanted ones that it uses, with the descriptors. A mapping has none.
    used: Vec<(DeviceNode, Option<u32>)>,
}

/// What each mapped file is, by the device and inode columns of `maps`.
type MappedFiles = HashMap<(Vec<u8>, Vec<u8>), Option<DeviceNode>>;

impl ProcScan<'_> {
    /// Can block.
    pub fn run(&self) -> Result<Openers> {
        let (mut openers, mut files) = (Openers::default(), MappedFiles::new());
        let (mut read, mut pids) = (HashSet::new(), Vec::new());
        let coverage = self.listing.repeat(|listed| {
            pids = listed.iter().map(|process| process.pid).collect();
            let mut unread = self.last_seen.not_ruled_out(listed, self.waiters, self.wanted);
            unread.retain(|process| read.insert(process.identity()));
            let are_many = unread.len() >= MIN_WALKED.max(listed.len() / WALK_SPEEDUP);
            if are_many && self.walk(&unread, &mut openers)? {
                return Ok(());
            }
            unread.into_iter().try_for_each(|process| self.read(process, &mut files, &mut openers))
        })?;
        self.last_seen.keep_only(pids);
        if let Coverage::Outrun { last_pid } = coverage {
            openers.outrun = !self.walk(&[], &mut openers)? || has_wrapped(last_pid)?;
        }
        Ok(openers)
    }

    fn read(&self, process: Listed, files: &mut MappedFiles, openers: &mut Openers) -> Result<()> {
        let pid = process.pid;
        if self.skip.contains(&pid) {
            openers.unread.insert(pid);
            return Ok(());
        }
        self.position.enter(pid);
        let mut nodes = Nodes::default();
        match none_if_gone(self.inspect(pid, files, &mut nodes)) {
            Err(error) if error.kind() == PermissionDenied => drop(openers.hidden.insert(pid)),
            inspected => {
                inspected.during("inspect", format!("/proc/{pid}"))?;
                self.last_seen.record(process, nodes.all);
            }
        }
        nodes.used.into_iter().for_each(|(node, fd)| self.add(openers, pid, node, fd));
        Ok(())
    }

    /// Has the kernel read every process, and remembers what the `listed` ones have. Returns whether it could.
    fn walk(&self, listed: &[Listed], openers: &mut Openers) -> Result<bool> {
        let Some(uses) = self.listing.node_uses(self.skip, self.position)? else {
            return Ok(false);
        };
        let (own, mut by_pid) = (std::process::id(), HashMap::<_, BTreeSet<_>>::new());
        for NodeUse { node, pid, fd } in uses {
            let node = from_number(node);
            by_pid.entry(pid).or_default().insert(node);
            if pid != own && self.wanted.contains(&node) {
                self.add(openers, pid, node, fd);
            }
        }
        for process in listed {
            self.last_seen.record(*process, by_pid.remove(&process.pid).unwrap_or_default());
        }
        Ok(true)
    }

    fn add(&self, openers: &mut Openers, pid: u32, node: DeviceNode, fd: Option<u32>) {
        if fd == Some(STDERR) && self.launchers.contains_key(&pid) {
            openers.stderr.insert((pid, node));
        } else {
            openers.by_node.entry(node).or_default().insert(pid);
        }
    }

    fn inspect(&self, pid: u32, files: &mut MappedFiles, nodes: &mut Nodes) -> io::Result<()> {
        let (mut tables, mut mapped) = (Vec::new(), false);
        // A thread can have a descriptor table of its own, and can outlive the first thread.
        for tid in numbered(&format!("/proc/{pid}/task"))? {
            if !tables.iter().any(|known| share_descriptors(*known, tid))
                && none_if_gone(self.descriptors(tid, nodes))?.is_some()
            {
                tables.push(tid);
            }
            mapped = mapped || none_if_gone(self.mappings(tid, files, nodes))? == Some(true);
        }
        Ok(())
    }

    fn descriptors(&self, tid: u32, nodes: &mut Nodes) -> io::Result<()> {
        for fd in numbered(&format!("/proc/{tid}/fd"))? {
            self.position.step();
            let node = file_node(&format!("/proc/{tid}/fd/{fd}"))?;
            nodes.all.extend(node);
            let Some(node) = node.filter(|node| self.wanted.contains(node)) else { continue };
            let info = none_if_gone(fs::read_to_string(format!("/proc/{tid}/fdinfo/{fd}")))?;
            let flags = |info: String| i32::from_str_radix(field(&info, "flags:")?, 8).ok();
            let flags = info.and_then(flags).unwrap_or(0);
            // O_PATH never reaches the driver.
            if flags & libc::O_PATH == 0 {
                nodes.used.push((node, Some(fd)));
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
            nodes.all.extend(files[&key]);
            let wanted = files[&key].filter(|node| self.wanted.contains(node));
            nodes.used.extend(wanted.map(|node| (node, None)));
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

/// Whether two threads use one descriptor table. An error means no.
fn share_descriptors(a: u32, b: u32) -> bool {
    // SAFETY: kcmp takes only integers and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_kcmp, a, b, KCMP_FILES, 0, 0) == 0 }
}
