//! Device nodes: which make up one device, and whether the kernel itself is using it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use holdover_ebpf::DeviceNumber;
use resource_manager::{Device, DeviceKind, DeviceNode, DeviceState, KernelUse};
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, statx};

use super::{field, host, mounts, read};
use crate::util::text::reason;

/// Nodes under `/dev` that every user of a driver opens.
const CONTROL_NODES: [&str; 16] = [
    "tty",
    "console",
    "ptmx",
    "fuse",
    "kvm",
    "kfd",
    "net/tun",
    "vfio/vfio",
    "iommu",
    "nvidiactl",
    "nvidia-uvm",
    "nvidia-uvm-tools",
    "nvidia-modeset",
    "infiniband/rdma_cm",
    "loop-control",
    "mapper/control",
];
/// The major number of `null`, `zero`, `urandom` and their like.
const MEMORY_MAJOR: u32 = 1;

pub fn node(stat: &Statx) -> Option<DeviceNode> {
    let kind = match FileType::from_raw_mode(stat.stx_mode.into()) {
        FileType::BlockDevice => DeviceKind::Block,
        FileType::CharacterDevice => DeviceKind::Char,
        _ => return None,
    };
    Some(DeviceNode { kind, major: stat.stx_rdev_major, minor: stat.stx_rdev_minor })
}

/// The node that a path leads to. Asks no file server, but the walk can block. `nix` has no `statx`.
pub fn node_at(path: impl AsRef<Path>) -> std::io::Result<Option<DeviceNode>> {
    Ok(node(&statx(CWD, path.as_ref(), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?))
}

/// A node as the probes know it.
pub fn number(node: DeviceNode) -> DeviceNumber {
    match node.kind {
        DeviceKind::Block => DeviceNumber::Block(node.major, node.minor),
        DeviceKind::Char => DeviceNumber::Char(node.major, node.minor),
    }
}

pub fn from_number(number: DeviceNumber) -> DeviceNode {
    match number {
        DeviceNumber::Block(major, minor) => DeviceNode { kind: DeviceKind::Block, major, minor },
        DeviceNumber::Char(major, minor) => DeviceNode { kind: DeviceKind::Char, major, minor },
    }
}

/// Whether sysfs has the node. Some drivers, NVIDIA's among them, tell it nothing.
pub fn exists(node: DeviceNode) -> bool {
    sysfs(node).exists()
}

/// The kernel's own path for a node.
pub fn kernel_path(node: DeviceNode) -> Option<PathBuf> {
    let uevent = read(sysfs(node).join("uevent")).ok()?;
    Some(Path::new("/dev").join(field(&uevent, "DEVNAME=")?))
}

/// What tells a device from any other that comes to have its numbers, or `None` if it has gone. Can block.
pub fn medium(device: &Device) -> Option<String> {
    let node = *device.nodes.first()?;
    // Each plugging makes a new directory, and each change of a disk's medium a new sequence number.
    let plugged = fs::metadata(sysfs(node)).map(|dir| dir.ino()).ok();
    let sequence = read(sysfs(device.within.unwrap_or(node)).join("diskseq")).unwrap_or_default();
    let exists = plugged.is_some() || is_at_its_path(device);
    exists.then(|| format!("{} {} {sequence}", device.names.join(" "), plugged.unwrap_or(0)))
}

fn is_at_its_path(device: &Device) -> bool {
    node_at(&device.path).ok().flatten().is_some_and(|node| device.nodes.contains(&node))
}

/// The device with a path that leads to it now: its own, else the kernel's. Can block.
pub fn reachable(device: &Device) -> Option<Device> {
    if is_at_its_path(device) {
        return Some(device.clone());
    }
    let is_whole = |node: &&DeviceNode| device.within.is_some() || !is_partition(&sysfs(**node));
    let node = *device.nodes.iter().find(is_whole)?;
    let path = kernel_path(node).filter(|path| leads_to(path, node))?;
    Some(Device { path: path.to_str()?.to_owned(), ..device.clone() })
}

/// What to call a node that comes with no path.
pub fn name(node: DeviceNode) -> String {
    let numbers = format!("device {}:{}", node.major, node.minor);
    kernel_path(node).map_or(numbers, |path| path.display().to_string())
}

/// Where a node under `/dev` may be. NVIDIA's driver container keeps its nodes in a root of its own.
pub fn places(path: PathBuf) -> impl Iterator<Item = PathBuf> {
    let contained = host::path(format!("/run/nvidia/driver{}", path.display()));
    [path, contained].into_iter()
}

pub fn leads_to(path: impl AsRef<Path>, node: DeviceNode) -> bool {
    node_at(path).is_ok_and(|found| found == Some(node))
}

/// Whether everyone opens this node, so that nobody can have it exclusively.
pub fn is_control(node: DeviceNode) -> bool {
    let mut paths = CONTROL_NODES.iter().flat_map(|name| places(Path::new("/dev").join(name)));
    node.kind == DeviceKind::Char
        && (node.major == MEMORY_MAJOR || paths.any(|path| leads_to(path, node)))
}

/// The device that a node gives access to: a disk comes with its partitions.
pub fn device(path: String, node: DeviceNode) -> Device {
    let dir = sysfs(node);
    let within = if is_partition(&dir) { node_in(&dir.join(".."), node.kind) } else { None };
    let nodes = &partitions(node) | &[node].into();
    Device { path, nodes, within, names: Vec::new(), numa: numa(node, &[]) }
}

fn is_partition(sysfs_dir: &Path) -> bool {
    sysfs_dir.join("partition").exists()
}

/// The NUMA node of the hardware behind a node, or of one of its `names` that is a PCI address.
pub fn numa(node: DeviceNode, names: &[String]) -> Option<u32> {
    let on_bus = names.iter().map(|name| Path::new("/sys/bus/pci/devices").join(name));
    let real = fs::canonicalize(sysfs(node)).unwrap_or_default();
    let above = real.ancestors().take_while(|dir| dir.starts_with("/sys/devices"));
    let mut dirs = on_bus.chain(above.map(Path::to_owned));
    // The kernel writes -1 for none.
    dirs.find_map(|dir| read(dir.join("numa_node")).ok()?.parse().ok())
}

pub fn partitions(node: DeviceNode) -> BTreeSet<DeviceNode> {
    let entries = fs::read_dir(sysfs(node)).into_iter().filter(|_| node.kind == DeviceKind::Block);
    let is_dir = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    let dirs = entries.flatten().flatten().filter(is_dir).map(|entry| entry.path());
    dirs.filter(|dir| is_partition(dir)).filter_map(|dir| node_in(&dir, node.kind)).collect()
}

/// The node of a device's directory in sysfs.
fn node_in(dir: &Path, kind: DeviceKind) -> Option<DeviceNode> {
    let number = read(dir.join("dev")).ok()?;
    let (major, minor) = number.split_once(':')?;
    Some(DeviceNode { kind, major: major.parse().ok()?, minor: minor.parse().ok()? })
}

/// Every node through which a device can be reached now.
pub fn present_nodes(device: &Device) -> BTreeSet<DeviceNode> {
    let grown = device.nodes.iter().flat_map(|node| partitions(*node));
    device.nodes.iter().copied().chain(grown).chain(device.within).collect()
}

/// The devices that match any of the globs, in natural order. Can block.
pub fn matching<'a>(globs: impl Iterator<Item = &'a str>) -> Vec<Device> {
    let paths = globs.filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
    let mut paths: Vec<_> = paths.filter_map(|path| Some(path.to_str()?.to_owned())).collect();
    paths.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let mut devices = Vec::<Device>::new();
    for path in paths {
        let Some(node) = node_at(&path).ok().flatten().filter(|node| !is_control(*node)) else {
            continue;
        };
        let found = device(path, node);
        if !devices.iter().any(|known| known.conflicts_with(&found)) {
            devices.push(found);
        }
    }
    devices
}

/// How a device may be tested for use by the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Test {
    /// It could be granted at any moment, and an exclusive open would make its new owner's fail.
    NoOpen,
    /// A waiter has it open, which a VFIO group would take for busy.
    OpenIfBlock,
    Open,
}

/// The state of a device that no process uses. Can block.
pub fn probe(device: &Device, test: Test) -> DeviceState {
    let is_known = |node: &DeviceNode| exists(*node) || leads_to(&device.path, *node);
    if !device.nodes.iter().any(is_known) {
        return DeviceState::Missing;
    }
    let opened = device.nodes.iter().find_map(|node| match (node.kind, test) {
        (DeviceKind::Block, Test::OpenIfBlock | Test::Open) => claim(device, *node),
        (DeviceKind::Char, Test::Open) => busy_vfio_group(*node),
        _ => None,
    });
    let mount = if opened.is_some() || test == Test::NoOpen { mounted(device) } else { None };
    mount.or(opened).or_else(|| looped(device)).unwrap_or(DeviceState::Clear)
}

fn mounted(device: &Device) -> Option<DeviceState> {
    let nodes = present_nodes(device);
    let block = |(major, minor)| DeviceNode { kind: DeviceKind::Block, major, minor };
    let mounts = mounts::of(host::process()).ok()?;
    let mount = mounts.iter().find(|mount| nodes.contains(&block(mount.filesystem)))?;
    Some(DeviceState::Claimed(KernelUse::Mounted(mount.point.display().to_string())))
}

/// A VFIO group opens only once, so this finds a user that procfs and the probes missed.
fn busy_vfio_group(node: DeviceNode) -> Option<DeviceState> {
    let path = kernel_path(node).filter(|path| path.parent() == Some(Path::new("/dev/vfio")))?;
    let refused = open_exclusively(&path, node).err()?;
    (refused.raw_os_error() == Some(libc::EBUSY)).then_some(DeviceState::Claimed(KernelUse::Vfio))
}

/// A loop device keeps its backing device open without claiming it.
fn looped(device: &Device) -> Option<DeviceState> {
    let nodes = present_nodes(device);
    let upper = glob::glob("/sys/block/loop*/loop/backing_file").ok()?.flatten().find(|file| {
        // Any other path could be on a dead mount, and is no device.
        let backing = read(file).ok().filter(|path| path.starts_with("/dev/"));
        backing.and_then(|path| node_at(path).ok()?).is_some_and(|node| nodes.contains(&node))
    })?;
    Some(DeviceState::Claimed(KernelUse::Loop(upper.iter().nth(3)?.display().to_string())))
}

/// An exclusive open fails for a mount in any namespace, and for swap, RAID and device mapper.
fn claim(device: &Device, node: DeviceNode) -> Option<DeviceState> {
    if !exists(node) {
        return None;
    }
    // The kernel's own name first: the other path is a user's, and could be swapped under us.
    let path = kernel_path(node).filter(|path| leads_to(path, node));
    let opened = open_exclusively(&path.unwrap_or_else(|| device.path.clone().into()), node);
    let error = opened.err()?;
    match error.raw_os_error() {
        Some(libc::EBUSY) => Some(DeviceState::Claimed(KernelUse::Busy)),
        // No medium, or no such partition any more.
        Some(libc::ENXIO | libc::ENOMEDIUM) => None,
        _ => Some(DeviceState::Unknown(format!("cannot open it: {}", reason(&error)))),
    }
}

fn open_exclusively(path: &Path, node: DeviceNode) -> std::io::Result<()> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let pinned = format!("/proc/self/fd/{}", place.as_raw_fd());
    if !leads_to(&pinned, node) {
        return Err(std::io::Error::other("no node for it is in /dev"));
    }
    File::options().read(true).custom_flags(libc::O_EXCL | libc::O_NONBLOCK).open(pinned).map(drop)
}

fn sysfs(node: DeviceNode) -> PathBuf {
    let kind = if node.kind == DeviceKind::Block { "block" } else { "char" };
    format!("/sys/dev/{kind}/{}:{}", node.major, node.minor).into()
}
