//! Processes that reach a volume or a disk from outside its job. They are shown, and block nothing.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use resource_manager::{Extent, Volume};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::mounts::{self, Mount};
use super::openers::numbered;

/// The most that are reported.
const MAX_FOUND: usize = 16;

pub struct Bystander {
    pub pid: u32,
    pub volume: String,
    pub has: Has,
}

pub enum Has {
    Open(PathBuf),
    Mounted(PathBuf),
}

/// Looks at each process that `is_outside` accepts. Can block.
pub fn find(volumes: &[Volume], is_outside: impl Fn(u32) -> bool) -> Vec<Bystander> {
    // Processes with one root directory in one mount see the same mounts.
    let namespace = |pid: u32| {
        let (root, wanted) = (format!("/proc/{pid}/root"), StatxFlags::MNT_ID | StatxFlags::INO);
        statx(CWD, root, AtFlags::STATX_DONT_SYNC, wanted)
            .ok()
            .map(|it| (it.stx_mnt_id, it.stx_ino))
    };
    let host = mounts::of(super::host::process()).unwrap_or_default();
    let mut tables = HashMap::<_, Vec<Mount>>::new();
    let mut found = Vec::new();
    for pid in numbered("/proc").unwrap_or_default().into_iter().filter(|pid| is_outside(*pid)) {
        let Some(namespace) = namespace(pid) else { continue };
        let first_of_namespace = !tables.contains_key(&namespace);
        let table = tables.entry(namespace).or_insert_with(|| mounts::of(pid).unwrap_or_default());
        let within = |mount: &Mount, path: &Path| {
            let place = Extent {
                filesystem: mount.filesystem,
                root: mount.root.join(path.strip_prefix(&mount.point).ok()?),
            };
            volumes
                .iter()
                .find(|volume| volume.extents.iter().any(|extent| extent.contains(&place)))
        };
        // Every namespace starts with copies of the host's mounts, and those say nothing.
        let own = |it: &&Mount| {
            !host.iter().any(|ours| {
                (ours.filesystem, &ours.root, &ours.point) == (it.filesystem, &it.root, &it.point)
            })
        };
        let mounted = table.iter().filter(|_| first_of_namespace).filter(own).find_map(|mount| {
            Some((within(mount, &mount.point)?, Has::Mounted(mount.point.clone())))
        });
        let open =
            numbered(&format!("/proc/{pid}/fd")).unwrap_or_default().into_iter().find_map(|fd| {
                let path = fs::read_link(format!("/proc/{pid}/fd/{fd}"))
                    .ok()
                    .filter(|it| it.is_absolute())?;
                let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).ok()?;
                let id: u64 = info
                    .lines()
                    .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())?;
                within(table.iter().find(|mount| mount.id == id)?, &path)
                    .map(|volume| (volume, Has::Open(path.clone())))
            });
        let bystander =
            |(volume, has): (&Volume, _)| Bystander { pid, volume: volume.path.clone(), has };
        found.extend(mounted.into_iter().chain(open).map(bystander));
        if found.len() >= MAX_FOUND {
            break;
        }
    }
    found
}
