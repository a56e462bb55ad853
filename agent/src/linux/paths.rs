//! Turns a user's paths into identities, as that user and in that user's mount namespace.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path};
use std::sync::Arc;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::unistd::{AccessFlags, faccessat};
use resource_manager::{Device, DirectoryId, UserId, Volume};
use rustix::fs::{AtFlags, FileType, Statx, StatxFlags, statx};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::process::{Process, ProcessId};
use super::{devices, digest, host, mounts};
use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::text::reason;

const MAX_EXTENTS: usize = 128;
/// How many directories up a volume is still known to lie within one that has been renamed.
const MAX_ANCESTORS: usize = 12;

/// What a path leads to.
pub enum Target {
    Device(Device),
    /// A device that the user may neither read nor write.
    Forbidden(Device),
    Volume(Volume),
    /// A device that everyone opens.
    ControlNode,
    /// Neither a device nor a directory.
    Other,
}

pub struct Credentials {
    pub user: UserId,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The process at the other end of a connection.
#[derive(Clone)]
pub struct Caller {
    pub process: Arc<Process>,
    pub id: ProcessId,
    pub parent: u32,
    pub credentials: Arc<Credentials>,
}

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error("cannot see your filesystem: {0}")]
    Hidden(#[from] io::Error),
    #[error("the caller has exited")]
    Exited,
    #[error("the filesystem of {0} does not answer; check its mount")]
    Hangs(String),
    #[error("{0} is not a full path; give one without .. or symbolic links")]
    NotFull(String),
    #[error("cannot reach {0}: {reason}; check the path", reason = reason(.1))]
    Unreachable(String, io::Error),
    #[error("cannot tell which mount {0} is on; run outside a chroot")]
    NoMount(String),
    #[error("{0} has more than {MAX_EXTENTS} mounts beneath it; name a directory further down")]
    TooManyMounts(String),
    #[error("{0} is no longer a directory")]
    NoLongerDirectory(String),
}

/// The filesystem as one process sees it.
pub struct View {
    root: OwnedFd,
    mounts: Vec<mounts::Mount>,
    /// Its mount namespace and the node's mounts, if it is not in the node's.
    apart: Option<(u64, Vec<mounts::Mount>)>,
}

impl View {
    /// Gives the calling thread the user's ids for good, so call it only in a task of [`Kind::Path`] for that user.
    fn assume(pid: u32, Credentials { user, gid, groups }: &Credentials) -> io::Result<Self> {
        let root = File::open(format!("/proc/{pid}/root"))?.into();
        let mounts = mounts::of(pid).map_err(io::Error::other)?;
        let theirs = host::namespace(&pid.to_string(), "mnt")?;
        let mut apart = None;
        if host::namespace(host::process(), "mnt").ok() != Some(theirs) {
            apart = Some((theirs, mounts::of(host::process()).map_err(io::Error::other)?));
        }
        if !user.is_root() {
            // Only the effective ids: with the real ones, the user could signal this thread.
            // `nix` would set those of every thread.
            set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            set_thread_res_gid(None, Gid::from_raw(*gid), None)?;
            set_thread_res_uid(None, Uid::from_raw(user.0), None)?;
        }
        Ok(Self { root, mounts, apart })
    }

    /// Can block.
    pub fn resolve(&self, path: &str) -> Result<Target, PathError> {
        let dir = Path::new(path);
        if !dir.is_absolute() || dir.components().any(|part| part == Component::ParentDir) {
            return Err(PathError::NotFull(path.into()));
        }
        let opened = self.stat(dir, ResolveFlag::RESOLVE_NO_SYMLINKS);
        let (file, stat) = opened.map_err(|error| PathError::Unreachable(path.into(), error))?;
        if let Some(node) = devices::node(&stat) {
            let device = devices::device(path.to_owned(), node);
            return Ok(match may(&file, AccessFlags::R_OK) || may(&file, AccessFlags::W_OK) {
                _ if devices::is_control(node) => Target::ControlNode,
                true => Target::Device(device),
                false => Target::Forbidden(device),
            });
        }
        if FileType::from_raw_mode(stat.stx_mode.into()) != FileType::Directory {
            return Ok(Target::Other);
        }
        let extents = mounts::extents(&self.mounts, stat.stx_mnt_id, dir)
            .ok_or_else(|| PathError::NoMount(path.into()))?;
        if extents.len() > MAX_EXTENTS {
            return Err(PathError::TooManyMounts(path.into()));
        }
        let on_node = self.apart.as_ref().map(|(_, table)| mounts::extents_at(table, dir));
        Ok(Target::Volume(Volume {
            namespace: self.apart.as_ref().map(|(namespace, _)| *namespace),
            private: on_node.is_some_and(|all| all.unwrap_or_default().first() != extents.first()),
            directories: self.directories(dir, stat.stx_mnt_id),
            ..Volume::new(path, extents)
        }))
    }

    /// A directory, and those above it in its mount. The time of birth tells it from a later one with its inode.
    fn directories(&self, path: &Path, mount: u64) -> Vec<DirectoryId> {
        let identify = |dir: &Path| {
            let (_, stat) = self.stat(dir, ResolveFlag::RESOLVE_NO_SYMLINKS).ok()?;
            let born = (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec);
            let id = digest((stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino, born));
            // Without that time, a new directory would pass for a held one that was removed.
            let has_birth = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
            (stat.stx_mnt_id == mount && has_birth).then_some(DirectoryId(id))
        };
        path.ancestors().take(1 + MAX_ANCESTORS).map_while(identify).collect()
    }

    /// Whether the user could open a member of a class, and if it is to be reset, write to it. Can block.
    pub fn reaches(&self, member: &Device, is_reset: bool) -> bool {
        // The agent's path can be a link that the caller lacks, or lead through the node's root.
        let plain = member.path.rfind("/dev/").map(|at| &member.path[at..]);
        let kernels = devices::reachable(&Device { path: String::new(), ..member.clone() });
        let paths = [Some(&*member.path), plain, kernels.as_ref().map(|device| &*device.path)];
        let open = |path: &str| self.stat(path.as_ref(), ResolveFlag::empty()).ok();
        paths.into_iter().flatten().filter_map(open).any(|(file, stat)| {
            devices::node(&stat).is_some_and(|node| member.nodes.contains(&node))
                && (may(&file, AccessFlags::W_OK) || (!is_reset && may(&file, AccessFlags::R_OK)))
        })
    }

    fn stat(&self, path: &Path, links: ResolveFlag) -> io::Result<(OwnedFd, Statx)> {
        let how = OpenHow::new().resolve(ResolveFlag::RESOLVE_IN_ROOT | links);
        let open =
            |flags| openat2(&self.root, path, how.flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC));
        // Asking for a directory triggers an automount, whose filesystem is the one that is meant.
        let file = open(OFlag::O_DIRECTORY).or_else(|_| open(OFlag::empty()))?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let wanted = StatxFlags::TYPE | StatxFlags::MNT_ID | StatxFlags::INO | StatxFlags::BTIME;
        Ok(statx(&file, "", flags, wanted).map(|stat| (file, stat))?)
    }
}

fn may(file: &OwnedFd, mode: AccessFlags) -> bool {
    let flags = nix::fcntl::AtFlags::AT_EMPTY_PATH | nix::fcntl::AtFlags::AT_EACCESS;
    faccessat(file, "", mode, flags).is_ok()
}

/// Runs `read` with the rights and the mounts of a process. `paths` names what it reads.
pub async fn as_process<T: Send + 'static>(
    process: Arc<Process>,
    credentials: Arc<Credentials>,
    paths: &str,
    read: impl FnOnce(View) -> Result<T, PathError> + Send + 'static,
) -> Result<T, PathError> {
    let kind = Kind::Path(credentials.user);
    let assume = move || {
        let view = View::assume(process.pid(), &credentials)?;
        if process.has_exited() { Err(PathError::Exited) } else { read(view) }
    };
    run_with_deadline(kind, paths, assume).await.map_err(|_| PathError::Hangs(paths.into()))?
}
