//! The agent's cgroups: one root, and under it one for each job, in each hierarchy it needs.
//! Copies of its caller's limits can lie between the two; see `enforce/limits.rs`.
//!
//! `cgroups-rs` makes, sets and deletes them. Evidence is read here, where an error stays an error.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use cgroups_rs::CgroupPid;
use cgroups_rs::fs::Controller;
use cgroups_rs::fs::cpuset::CpuSetController;
use holdover_ebpf::CgroupId;
use resource_manager::{CpuSet, HoldId};
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags, XattrFlags};

use super::hierarchy::Hierarchy;
use super::process::Membership;
use super::topology::read_list;
use super::{During, Result, create_dir, is_gone, unless_gone, write};

const PREFIX: &str = "hold-";
pub const LIMITS: &str = "limits-";
/// With systemd, crun keeps a container's tasks and their limits in this child.
const CRUN_LEAF: &str = "container";
const EVENTS: &str = "cgroup.events";
const LAUNCHER: &str = "launcher-";
const ACQUIRED: &str = "acquired-";
/// Only root can read or write a `trusted` attribute.
const XATTR: &str = "trusted.holdover";
const USUAL_XATTR_BYTES: usize = 2 << 10;
const MAX_XATTR_BYTES: usize = 64 << 10;

/// The root's path within each hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootName(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} cannot name a cgroup; write one such as holdover or batch/jobs")]
pub struct BadRootName(String);

impl FromStr for RootName {
    type Err = BadRootName;

    fn from_str(text: &str) -> Result<Self, BadRootName> {
        let parts: Vec<_> = text.trim_matches('/').split('/').collect();
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
        let valid = |part: &&str| !matches!(*part, "" | "." | "..") && part.chars().all(plain);
        if parts.len() > 8 || !parts.iter().all(valid) {
            return Err(BadRootName(text.to_owned()));
        }
        Ok(Self(parts.iter().collect()))
    }
}

impl Default for RootName {
    fn default() -> Self {
        Self("holdover".into())
    }
}

impl std::fmt::Display for RootName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(f)
    }
}

impl RootName {
    pub fn depth(&self) -> u32 {
        self.0.iter().count() as u32
    }

    /// Whether any job has a cgroup under it. An error means yes.
    pub fn has_jobs(&self) -> bool {
        let Ok(hierarchy) = Hierarchy::discover() else { return true };
        let root = Cgroup::root(hierarchy, self);
        !root.is_gone() && root.jobs().map_or(true, |jobs| !jobs.is_empty())
    }
}

/// The hold that a cgroup of this name belongs to.
pub fn hold_named(name: &str) -> Option<HoldId> {
    name.strip_prefix(PREFIX)?.parse().ok()
}

/// The job whose detached launcher has a cgroup of this name.
pub fn launcher_named(name: &str) -> Option<HoldId> {
    name.strip_prefix(LAUNCHER)?.parse().ok()
}

/// Whether a cgroup of this name is a copy of a caller's limits.
pub fn is_copy(name: &OsStr) -> bool {
    let digits = name.to_str().and_then(|name| name.strip_prefix(LIMITS));
    digits.is_some_and(|digits| digits.len() == 16 && u64::from_str_radix(digits, 16).is_ok())
}

/// Whether a job's process is to join the job's cgroup in the v1 device hierarchy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DevicesV1 {
    Join,
    Stay,
}

/// One cgroup, at the same path in each hierarchy. It need not exist.
#[derive(Clone, Debug)]
pub struct Cgroup {
    hierarchy: Hierarchy,
    path: PathBuf,
}

impl Cgroup {
    pub fn root(hierarchy: Hierarchy, name: &RootName) -> Self {
        Self { hierarchy, path: name.0.clone() }
    }

    /// Any cgroup, by its path from the top of the hierarchy.
    pub fn at(hierarchy: Hierarchy, path: PathBuf) -> Self {
        Self { hierarchy, path }
    }

    /// Any other error means that the cgroup exists.
    pub fn is_gone(&self) -> bool {
        fs::metadata(self.unified()).is_err_and(|error| is_gone(&error))
    }

    /// The job of this root that a process belongs to.
    pub fn hold_of(&self, membership: &Membership) -> Option<HoldId> {
        let within = Path::new(membership.unified()?).strip_prefix(Path::new("/").join(&self.path));
        hold_named(within.ok()?.iter().find(|name| !is_copy(name))?.to_str()?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        Self { hierarchy: self.hierarchy.clone(), path: self.path.join(name) }
    }

    /// The child that has a container's tasks, if its runtime has made one.
    pub fn crun_leaf(&self) -> Option<Self> {
        Some(self.child(CRUN_LEAF)).filter(|leaf| leaf.cpus().is_ok())
    }

    /// A job's cgroup directly under this one.
    pub fn job(&self, id: HoldId) -> Self {
        self.child(format!("{PREFIX}{id}"))
    }

    /// The cgroup beside a job's for its detached launcher.
    pub fn launcher(&self, id: HoldId) -> Self {
        Self::at(self.hierarchy.clone(), self.path.with_file_name(format!("{LAUNCHER}{id}")))
    }

    /// The jobs that have a cgroup under this root, in any hierarchy.
    pub fn jobs(&self) -> Result<BTreeMap<HoldId, Self>> {
        self.named(PREFIX)
    }

    /// The same for detached launchers.
    pub fn launchers(&self) -> Result<BTreeMap<HoldId, Self>> {
        self.named(LAUNCHER)
    }

    fn named(&self, prefix: &str) -> Result<BTreeMap<HoldId, Self>> {
        let child = |parent: &Self, id| (id, parent.child(format!("{prefix}{id}")));
        let mut all = BTreeMap::new();
        for dir in self.dirs() {
            all.extend(ids_in(&dir, prefix)?.into_iter().map(|id| child(self, id)));
        }
        for copy in self.copies()? {
            all.extend(ids_in(&copy.unified(), prefix)?.into_iter().map(|id| child(&copy, id)));
        }
        Ok(all)
    }

    /// The cgroup one level below this one's on the way to `path`, which need not lie within it.
    pub fn child_towards(&self, path: &Path) -> Option<CgroupId> {
        let depth = self.path.iter().count() + 1;
        let ancestor: PathBuf = path.iter().take(depth).collect();
        let dir = fs::metadata(self.hierarchy.unified.join(ancestor)).ok()?;
        (path.iter().count() >= depth).then(|| CgroupId(dir.ino()))
    }

    /// The copies of limits under it, each before those within it.
    pub fn copies(&self) -> Result<Vec<Self>> {
        let mut copies = Vec::new();
        let children = children(&self.unified())?;
        for name in children.iter().filter_map(|dir| dir.file_name()).filter(|name| is_copy(name)) {
            copies.push(self.child(name));
            copies.extend(self.child(name).copies()?);
        }
        Ok(copies)
    }

    /// The empty cgroup under this root that has the xattr of an acquired hold.
    pub fn acquired(&self, id: HoldId) -> Self {
        Self::at(self.hierarchy.unified_only(), self.path.join(format!("{ACQUIRED}{id}")))
    }

    /// The holds that have an [`Self::acquired`] cgroup.
    pub fn all_acquired(&self) -> Result<Vec<HoldId>> {
        ids_in(&self.unified(), ACQUIRED)
    }

    pub fn hierarchy(&self) -> &Hierarchy {
        &self.hierarchy
    }

    pub fn unified(&self) -> PathBuf {
        self.hierarchy.unified.join(&self.path)
    }

    pub fn devices_v1(&self) -> Option<PathBuf> {
        Some(self.hierarchy.devices_v1.as_ref()?.join(self.direct_path()))
    }

    /// Only a job with a memory limit has one.
    pub fn memory_v1(&self) -> Option<PathBuf> {
        Some(self.hierarchy.memory_v1.as_ref()?.join(&self.path))
    }

    pub fn cpu_v1(&self) -> Option<PathBuf> {
        Some(self.hierarchy.cpu_v1.as_ref()?.join(&self.path))
    }

    pub fn cpuset_v1(&self) -> Option<PathBuf> {
        Some(self.hierarchy.cpuset_v1.as_ref()?.join(self.direct_path()))
    }

    /// Its path in the hierarchies that have no limits to copy.
    fn direct_path(&self) -> PathBuf {
        self.path.iter().filter(|name| !is_copy(name)).collect()
    }

    fn dirs(&self) -> impl Iterator<Item = PathBuf> + use<> {
        [Some(self.unified()), self.cpuset_v1(), self.devices_v1()].into_iter().flatten()
    }

    pub fn cpuset(&self) -> CpuSetController {
        let base = self.hierarchy.cpuset_v1.as_ref().unwrap_or(&self.hierarchy.unified);
        let dir = self.cpuset_v1().unwrap_or_else(|| self.unified());
        CpuSetController::new(dir, base.clone(), self.cpuset_v1().is_none())
    }

    /// Succeeds if the cgroup exists.
    pub fn create(&self) -> Result<()> {
        let cpuset = self.cpuset();
        cpuset.create().map_err(cause).during("create", cpuset.path())?;
        self.dirs().try_for_each(|dir| create_dir(&dir))
    }

    /// Makes it in cgroup v2, and sets nothing on it.
    pub fn create_bare(&self) -> Result<()> {
        create_dir(&self.unified())
    }

    /// Locks this root for one agent, for as long as the file is open. `None` if another has it.
    pub fn lock(&self) -> Result<Option<File>> {
        // Only root can open this file, so nobody else can take the lock. It came with Linux 5.14.
        let path = self.unified().join("cgroup.kill");
        let file = File::options().write(true).open(&path).during("open", &path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => locked.map(|()| Some(file)).during("lock", &path),
        }
    }

    /// Gives this root's children the v2 controllers that they use.
    pub fn enable_controllers(&self) -> Result<()> {
        self.enable(&["cpuset", "memory", "pids"])
    }

    /// Gives its children those of these controllers that cgroup v2 has.
    pub fn enable(&self, controllers: &[&str]) -> Result<()> {
        let ancestors: Vec<_> = self.path.ancestors().collect();
        for controller in controllers.iter().filter(|name| self.hierarchy.offers(name)) {
            for ancestor in ancestors.iter().rev() {
                let file = self.hierarchy.unified.join(ancestor).join("cgroup.subtree_control");
                write(file, &format!("+{controller}"))?;
            }
        }
        Ok(())
    }

    /// cgroup v1 moves the tasks out of a cpuset whose CPUs all go offline. This brings them back.
    pub fn regather(&self) -> Result<()> {
        let Some(dir) = self.cpuset_v1() else { return Ok(()) };
        let evicted = &processes([self.unified()])? - &processes([dir.clone()])?;
        let restore = |pid: &u32| unless_gone(write(dir.join("cgroup.procs"), &pid.to_string()));
        evicted.iter().try_for_each(restore)
    }

    /// The CPUs that its tasks may use.
    pub fn cpus(&self) -> Result<CpuSet> {
        read_list(match self.cpuset_v1() {
            Some(dir) => dir.join("cpuset.effective_cpus"),
            None => self.unified().join("cpuset.cpus.effective"),
        })
    }

    /// Moves a process in. Takes milliseconds.
    pub fn add(&self, pid: u32, devices: DevicesV1) -> Result<()> {
        let cpuset = self.cpuset();
        let moved = cpuset.add_task_by_tgid(&CgroupPid::from(u64::from(pid)));
        moved.map_err(cause).during("move a process to", cpuset.path())?;
        let spared = self.devices_v1().filter(|_| devices == DevicesV1::Stay);
        let mut others =
            self.dirs().filter(|dir| dir != cpuset.path() && Some(dir) != spared.as_ref());
        others.try_for_each(|dir| write(dir.join("cgroup.procs"), &pid.to_string()))
    }

    /// Every process in its subtree, in any hierarchy.
    pub fn processes(&self) -> Result<BTreeSet<u32>> {
        processes(self.dirs())
    }

    /// [`Self::processes`], and any that a crash left in its v1 memory cgroup alone. Each blocks its removal.
    pub fn tenants(&self) -> Result<BTreeSet<u32>> {
        processes(self.dirs().chain(self.memory_v1()))
    }

    /// Sends SIGKILL to its whole subtree, with no gap for a fork.
    pub fn kill(&self) -> Result<()> {
        write(self.unified().join("cgroup.kill"), "1")
    }

    /// Removes it and its subtree. Fails, after some 150 ms, if it has tasks.
    pub fn remove(&self) -> Result<()> {
        let delete = |dir: PathBuf| {
            // Deleting is the same for every controller.
            let any = CpuSetController::new(dir.clone(), dir.clone(), false);
            any.delete().map_err(cause).during("remove", dir)
        };
        let memory = self.memory_v1().filter(|dir| dir.exists());
        memory.into_iter().chain(self.dirs()).try_for_each(delete)
    }

    /// Removes it if it has no children.
    pub fn remove_if_unused(&self) {
        self.memory_v1().into_iter().chain(self.dirs()).for_each(|dir| drop(fs::remove_dir(dir)));
    }

    /// Stores a value that lasts as long as the cgroup. `nix` has no calls for xattrs.
    pub fn set_xattr(&self, value: &[u8]) -> Result<()> {
        let dir = self.unified();
        rustix::fs::setxattr(&dir, XATTR, value, XattrFlags::empty())
            .during("set an xattr on", &dir)
    }

    pub fn xattr(&self) -> Option<Vec<u8>> {
        // The kernel allocates and clears as much as it is offered.
        [USUAL_XATTR_BYTES, MAX_XATTR_BYTES].into_iter().find_map(|size| {
            let mut value = Vec::with_capacity(size);
            rustix::fs::getxattr(self.unified(), XATTR, spare_capacity(&mut value)).ok()?;
            Some(value)
        })
    }

    pub fn id(&self) -> Result<CgroupId> {
        let dir = self.unified();
        Ok(CgroupId(fs::metadata(&dir).during("stat", &dir)?.ino()))
    }

    pub fn occupancy(&self) -> Result<Occupancy> {
        // Through the directory, so that the id and the file are of one incarnation.
        let path = self.unified();
        let dir = File::options().read(true).custom_flags(libc::O_PATH).open(&path);
        let dir = dir.during("open", &path)?;
        let (id, path) = (dir.metadata().during("stat", &path)?.ino(), path.join(EVENTS));
        let events = rustix::fs::openat(dir, EVENTS, OFlags::CLOEXEC, Mode::empty());
        let events = events.during("open", &path)?.into();
        Ok(Occupancy { id: CgroupId(id), path, events, cpuset_v1: self.cpuset_v1() })
    }
}

/// Whether one incarnation of a cgroup has tasks.
#[derive(Debug)]
pub struct Occupancy {
    pub id: CgroupId,
    /// Its `cgroup.events`.
    pub path: PathBuf,
    events: File,
    cpuset_v1: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tasks {
    None,
    /// An event will tell when they are gone.
    Some,
    /// They left cgroup v2 but are still on the v1 cpuset, which has no events.
    Strayed,
}

impl Occupancy {
    pub fn tasks(&self) -> Result<Tasks> {
        let mut text = [0; 128];
        let empty = match self.events.read_at(&mut text, 0) {
            Ok(len) => text[..len].split(|byte| *byte == b'\n').any(|line| line == b"populated 0"),
            // Only an empty cgroup can be removed.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => true,
            Err(error) => return Err(error).during("read", &self.path),
        };
        if !empty {
            return Ok(Tasks::Some);
        }
        let strays = processes(self.cpuset_v1.clone())?;
        Ok(if strays.is_empty() { Tasks::None } else { Tasks::Strayed })
    }
}

fn processes(tops: impl IntoIterator<Item = PathBuf>) -> Result<BTreeSet<u32>> {
    let mut pids = BTreeSet::new();
    for top in tops {
        for dir in subtree(top)? {
            let listed = match fs::read_to_string(dir.join("cgroup.procs")) {
                // A threaded cgroup's processes are listed by its parent.
                Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => continue,
                listed => unless_gone(listed.during("list the processes of", &dir))?,
            };
            pids.extend(listed.lines().filter_map(|pid| pid.parse::<u32>().ok()));
        }
    }
    Ok(pids)
}

/// A cgroup's directory and all beneath it, each before its children.
pub fn subtree(top: PathBuf) -> Result<Vec<PathBuf>> {
    let (mut dirs, mut next) = (vec![top], 0);
    while let Some(dir) = dirs.get(next) {
        dirs.extend(children(dir)?);
        next += 1;
    }
    Ok(dirs)
}

/// The hold ids in the names of the children of `dir`.
fn ids_in(dir: &Path, prefix: &str) -> Result<Vec<HoldId>> {
    let id = |child: &PathBuf| child.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok();
    Ok(children(dir)?.iter().filter_map(id).collect())
}

/// A cgroup that has gone has no children.
pub fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let child = |entry: fs::DirEntry| Ok(entry.file_type()?.is_dir().then(|| entry.path()));
    let list = || -> io::Result<_> {
        // Each child adds a link, and listing a cgroup's files takes far longer.
        if fs::metadata(dir)?.nlink() == 2 {
            return Ok(Vec::new());
        }
        fs::read_dir(dir)?.filter_map(|entry| entry.and_then(child).transpose()).collect()
    };
    unless_gone(list().during("list", dir))
}

/// The system's own error, from inside one of `cgroups-rs`.
pub fn cause(error: cgroups_rs::fs::error::Error) -> io::Error {
    let inner = std::error::Error::source(&error).and_then(|source| source.downcast_ref());
    let code = inner.and_then(io::Error::raw_os_error);
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}
