//! The files that a process has open for writing, or mapped shared and writable, through procfs.
//!
//! It goes by names and mount tables, and touches no file, so a dead file server cannot hold it up.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use resource_manager::{Extent, Volume};

use super::mounts::{self, Mount};
use super::numbered;
use super::stalls::Position;
use super::{field, host, read};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    pub inode: u64,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    At(Extent),
    Unlinked,
    /// Its mount is in no table, as when it came from a container that has gone.
    Unknown,
}

impl Written {
    pub fn is_in(&self, volume: &Volume) -> bool {
        matches!(&self.place, Place::At(file) if volume.extents.iter().any(|tree| tree.contains(file)))
    }
}

/// A file as procfs names it.
struct Named {
    inode: u64,
    path: PathBuf,
    mount: Option<u64>,
}

/// Nothing for a process that has gone. Reading its mappings can block.
pub fn files_of(pid: u32, with_mappings: bool, position: &Position) -> Vec<Written> {
    // The first thread can have exited before the others.
    let threads = numbered(&format!("/proc/{pid}/task")).unwrap_or_default();
    let is_alive = |tid: &u32| fs::read_link(format!("/proc/{tid}/root")).is_ok();
    let Some(tid) = threads.into_iter().find(is_alive) else { return Vec::new() };
    let fds = numbered(&format!("/proc/{tid}/fd")).unwrap_or_default().into_iter();
    let mut named: Vec<_> =
        fds.inspect(|_| position.step()).filter_map(|fd| descriptor(tid, fd)).collect();
    if with_mappings {
        let maps = fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
        named.extend(maps.split(|byte| *byte == b'\n').filter_map(mapping));
    }
    if named.is_empty() {
        return Vec::new();
    }
    // A process in a chroot shows only part of its namespace's mounts.
    let tables = [mounts::of(tid), mounts::of(host::process())].map(Result::unwrap_or_default);
    named.iter().map(|file| Written { inode: file.inode, place: place(file, &tables) }).collect()
}

fn descriptor(tid: u32, fd: u32) -> Option<Named> {
    let link = format!("/proc/{tid}/fd/{fd}");
    // The link's own mode says how its file was opened.
    fs::symlink_metadata(&link).ok().filter(|link| link.mode() & libc::S_IWUSR != 0)?;
    let is_device = |path: &PathBuf| path.starts_with("/dev") && !path.starts_with("/dev/shm");
    let path = fs::read_link(&link).ok().filter(|path| path.is_absolute() && !is_device(path))?;
    let info = read(format!("/proc/{tid}/fdinfo/{fd}")).ok()?;
    let number = |key| field(&info, key)?.parse().ok();
    Some(Named { inode: number("ino:")?, path, mount: number("mnt_id:") })
}

fn mapping(line: &[u8]) -> Option<Named> {
    let fields: Vec<_> = line.splitn(6, |byte| *byte == b' ').collect();
    let [_, [_, b'w', _, b's'], _, _, inode, path] = fields[..] else { return None };
    let (inode, path) =
        (str::from_utf8(inode).ok()?.parse().ok()?, OsStr::from_bytes(path.trim_ascii_start()));
    Some(Named { inode, path: path.into(), mount: None }).filter(|file| file.path.is_absolute())
}

fn place(Named { path, mount, .. }: &Named, tables: &[Vec<Mount>]) -> Place {
    if path.as_os_str().as_bytes().ends_with(b" (deleted)") {
        return Place::Unlinked;
    }
    let find = |table: &[Mount], path: &Path| match mount {
        Some(id) => mounts::extents(table, *id, path),
        None => mounts::extents_at(table, path),
    };
    let found = tables.iter().find_map(|table| find(table, path)?.into_iter().next());
    found.map_or(Place::Unknown, Place::At)
}
