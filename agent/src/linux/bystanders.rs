//! Processes that reach a volume or a disk from outside its job. They are shown, and block nothing.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use resource_manager::{Extent, Volume};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::mounts::{self, Mount};
use super::numbered;
use super::{field, host};

const MAX_REPORTED: usize = 16;

pub struct Bystander {
    pub pid: u32,
    pub volume: String,
    pub has: Has,
}

pub enum Has {
    Open(PathBuf),
    Mounted(PathBuf),
}

/// Checks each process that `is_outside` accepts. Can block.
pub fn find(volumes: &[Volume], is_outside: impl Fn(u32) -> bool) -> Vec<Bystander> {
    let volume_at = |mount: &Mount, path: &Path| {
        let root = mount.root.join(path.strip_prefix(&mount.point).ok()?);
        let place = Extent { filesystem: mount.filesystem, root };
        volumes.iter().find(|volume| volume.extents.iter().any(|extent| extent.contains(&place)))
    };
    // Every namespace starts with copies of the host's mounts, and those say nothing.
    let host = mounts::of(host::process()).unwrap_or_default();
    let same = |a: &Mount, b: &Mount| {
        (a.filesystem, &a.root, &a.point) == (b.filesystem, &b.root, &b.point)
    };
    let (mut tables, mut found) = (HashMap::new(), Vec::new());
    for pid in numbered("/proc").unwrap_or_default().into_iter().filter(|pid| is_outside(*pid)) {
        let (root, wanted) = (format!("/proc/{pid}/root"), StatxFlags::MNT_ID | StatxFlags::INO);
        let Ok(root) = statx(CWD, root, AtFlags::STATX_DONT_SYNC, wanted) else { continue };
        let mut report = |(volume, has): (&Volume, _)| {
            found.push(Bystander { pid, volume: volume.path.clone(), has })
        };
        // Processes with one root directory in one mount see the same mounts, so only the first is reported.
        let table = tables.entry((root.stx_mnt_id, root.stx_ino)).or_insert_with(|| {
            let table = mounts::of(pid).unwrap_or_default();
            let mut own = table.iter().filter(|mount| !host.iter().any(|ours| same(ours, mount)));
            let mounted = own.find_map(|mount| {
                Some((volume_at(mount, &mount.point)?, Has::Mounted(mount.point.clone())))
            });
            mounted.into_iter().for_each(&mut report);
            table
        });
        let open = |fd| {
            let link = fs::read_link(format!("/proc/{pid}/fd/{fd}"));
            let path = link.ok().filter(|path| path.is_absolute())?;
            let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).ok()?;
            let id: u64 = field(&info, "mnt_id:")?.parse().ok()?;
            Some((volume_at(table.iter().find(|mount| mount.id == id)?, &path)?, Has::Open(path)))
        };
        let fds = numbered(&format!("/proc/{pid}/fd")).unwrap_or_default();
        fds.into_iter().find_map(open).into_iter().for_each(report);
        if found.len() >= MAX_REPORTED {
            break;
        }
    }
    found
}
