//! Turns a user's paths into identities, as that user and in that user's mount namespace.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use nix::unistd::{AccessFlags, faccessat};
use resource_manager::{Device, UserId, Volume};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, openat2, statx,
};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::{devices, mounts};
use crate::text::reason;

/// The most mounts beneath one volume.
const MAX_EXTENTS: usize = 128;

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

/// The filesystem as one process sees it.
pub struct View {
    root: OwnedFd,
    mounts: Vec<mounts::Mount>,
}

impl View {
    /// Gives the calling thread the user's ids for good, so call it only in an errand.
    pub fn assume(
        pid: u32,
        Credentials { user, gid, groups }: &Credentials,
    ) -> Result<Self, String> {
        let failed = |error: &dyn std::fmt::Display| format!("cannot see your filesystem: {error}");
        let root = File::open(format!("/proc/{pid}/root")).map_err(|it| failed(&it))?.into();
        let mounts = mounts::of(pid).map_err(|it| failed(&it))?;
        if !user.is_root() {
            // Only the effective ids: with the real ones, the user could signal this thread.
            set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())
                .and_then(|()| set_thread_res_gid(None, Gid::from_raw(*gid), None))
                .and_then(|()| set_thread_res_uid(None, Uid::from_raw(user.0), None))
                .map_err(|it| failed(&it))?;
        }
        Ok(Self { root, mounts })
    }

    /// Can block.
    pub fn resolve(&self, path: &str) -> Result<Target, String> {
        if !path.starts_with('/')
            || Path::new(path).components().any(|it| it == Component::ParentDir)
        {
            return Err(format!(
                "{path} is not a full path; give one without .. or symbolic links"
            ));
        }
        let (file, stat) = self.stat(path, ResolveFlags::NO_SYMLINKS).map_err(|error| {
            format!("cannot reach {path}: {}; check the path", reason(&error.into()))
        })?;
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
        let extents = mounts::extents(&self.mounts, stat.stx_mnt_id, Path::new(path));
        match extents
            .ok_or_else(|| format!("cannot tell which mount {path} is on; run outside a chroot"))?
        {
            extents if extents.len() > MAX_EXTENTS => Err(format!(
                "{path} has more than {MAX_EXTENTS} mounts beneath it; name a directory further down"
            )),
            extents => Ok(Target::Volume(Volume { path: path.to_owned(), extents })),
        }
    }

    /// Whether the user could open a member of a class, and if it is to be reset, write to it. Can block.
    pub fn reaches(&self, member: &Device, is_reset: bool) -> bool {
        // The agent's path can be a link that the caller lacks, or lead through the node's root.
        let plain = member.path.rfind("/dev/").map(|at| member.path[at..].to_owned());
        let kernels = devices::reachable(&Device { path: String::new(), ..member.clone() });
        let mut paths =
            [Some(member.path.clone()), plain, kernels.map(|it| it.path)].into_iter().flatten();
        paths.any(|path| {
            self.stat(&path, ResolveFlags::empty()).is_ok_and(|(file, stat)| {
                devices::node(&stat).is_some_and(|node| member.nodes.contains(&node))
                    && (may(&file, AccessFlags::W_OK)
                        || (!is_reset && may(&file, AccessFlags::R_OK)))
            })
        })
    }

    fn stat(&self, path: &str, links: ResolveFlags) -> rustix::io::Result<(OwnedFd, Statx)> {
        let within = ResolveFlags::IN_ROOT | links;
        let open = |flags| {
            openat2(&self.root, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), within)
        };
        // Asking for a directory triggers an automount, whose filesystem is the one that is meant.
        let file = open(OFlags::DIRECTORY).or_else(|_| open(OFlags::empty()))?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        statx(&file, "", flags, StatxFlags::TYPE | StatxFlags::MNT_ID).map(|stat| (file, stat))
    }
}

fn may(file: &OwnedFd, mode: AccessFlags) -> bool {
    let flags = nix::fcntl::AtFlags::AT_EMPTY_PATH | nix::fcntl::AtFlags::AT_EACCESS;
    faccessat(file, "", mode, flags).is_ok()
}
