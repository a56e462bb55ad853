//! `/proc/PID/mountinfo`, read as bytes: anybody's mount can have a name that is not UTF-8.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use resource_manager::Extent;

use super::{Result, read_bytes};

#[derive(Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub filesystem: (u32, u32),
    /// What is mounted, as a path within its filesystem.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub options: String,
}

/// The mounts that a process sees. `process` is a pid or `self`.
pub fn of(process: impl std::fmt::Display) -> Result<Vec<Mount>> {
    let path = format!("/proc/{process}/mountinfo");
    Ok(parse(&read_bytes(path)?))
}

pub fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (id, parent) = (text()?.parse().ok()?, text()?.parse().ok()?);
        let (major, minor) = text()?.split_once(':')?;
        let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
        let rest = fields.skip_while(|field| *field != b"-");
        let mut rest = rest.map(|field| String::from_utf8_lossy(field).into_owned());
        let (kind, source, options) = (rest.nth(1)?, rest.next()?, rest.next()?);
        // Mounts of different directories on one server share a device number, and only the source tells them apart.
        let remote = source.find(":/").map(|at| unescape(&source.as_bytes()[at + 1..]));
        let root = match (&*kind, remote) {
            ("nfs" | "nfs4", Some(exported)) => exported,
            ("lustre", Some(fileset)) => fileset.iter().chain(root.iter().skip(1)).collect(),
            _ => root,
        };
        let filesystem = (major.parse().ok()?, minor.parse().ok()?);
        Some(Mount { id, parent, filesystem, root, point, kind, options })
    };
    table.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, tab, newline or backslash as `\ooo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = || u8::from_str_radix(str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        let escaped = if first == b'\\' { octal() } else { None };
        bytes.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

/// The trees that make up the directory `path`, which lies in the mount `id`.
pub fn extents(mounts: &[Mount], id: u64, path: &Path) -> Option<Vec<Extent>> {
    // Roots are stored as text. Two that differ only in invalid bytes conflict, which is safe.
    let extent = |mount: &Mount, root: &Path| Extent {
        filesystem: mount.filesystem,
        root: Path::new(&*root.to_string_lossy()).components().collect(),
    };
    let home = mounts.iter().find(|mount| mount.id == id)?;
    let mut extents = vec![extent(home, &home.root.join(path.strip_prefix(&home.point).ok()?))];
    // The table is no snapshot, and ids are reused while it is read, so it can have a cycle.
    let (mut parents, mut seen) = (vec![id], HashSet::from([id]));
    while let Some(parent) = parents.pop() {
        let children = mounts.iter().filter(|mount| mount.parent == parent && mount.id != id);
        for mount in children.filter(|mount| mount.point.starts_with(path)) {
            parents.extend(seen.insert(mount.id).then_some(mount.id));
            let tree = extent(mount, &mount.root);
            if !is_kernel_view(mount) && !extents.iter().any(|known| known.contains(&tree)) {
                extents.push(tree);
            }
        }
    }
    Some(extents)
}

/// [`extents`] for a path with no symbolic link in it, found without touching any filesystem.
pub fn extents_at(mounts: &[Mount], path: &Path) -> Option<Vec<Extent>> {
    let above: Vec<_> = mounts.iter().filter(|mount| path.starts_with(&mount.point)).collect();
    let is_child = |child: &Mount, of: &Mount| child.parent == of.id && child.id != of.id;
    let depth = |mount: &&&Mount| mount.point.as_os_str().len();
    let tops = above.iter().filter(|mount| !above.iter().any(|other| is_child(mount, other)));
    let mut home = tops.min_by_key(depth)?;
    // A walk crosses the first mount point that it meets, which hides any further down.
    for _ in &above {
        home = above.iter().filter(|mount| is_child(mount, home)).min_by_key(depth).unwrap_or(home);
    }
    extents(mounts, home.id, path)
}

/// Every chroot has these mounted, and they hold nobody's data.
fn is_kernel_view(mount: &Mount) -> bool {
    let views = ["proc", "sysfs", "devtmpfs", "devpts", "cgroup", "cgroup2", "nsfs", "mqueue"];
    views.contains(&mount.kind.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"1 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
        2 1 8:1 /srv/a\\040b /mnt/bind rw - ext4 /dev/sda1 rw\n\
        3 2 0:40 / /mnt/bind/in/\xff rw shared:2 master:3 - tmpfs  rw,size=1k\n\
        4 2 0:5 / /mnt/bind/in/proc rw - proc proc rw\n\
        5 2 0:41 / /mnt/bind/inner rw - tmpfs none rw\n";

    #[test]
    fn a_directory_is_its_place_in_the_filesystem_and_the_mounts_beneath() {
        let found = extents(&parse(TABLE), 2, Path::new("/mnt/bind/in")).unwrap();
        let found: Vec<_> =
            found.iter().map(|tree| (tree.filesystem, tree.root.to_str())).collect();
        assert_eq!(found, [((8, 1), Some("/srv/a b/in")), ((0, 40), Some("/"))]);
    }

    #[test]
    fn a_path_is_in_the_mount_that_hides_the_others() {
        let covered = [TABLE, b"6 2 0:42 / /mnt/bind rw - tmpfs none rw\n"].concat();
        let home =
            |table| extents_at(&parse(table), Path::new("/mnt/bind/inner/x")).unwrap().remove(0);
        assert_eq!(home(TABLE), Extent { filesystem: (0, 41), root: "/x".into() });
        assert_eq!(home(&covered), Extent { filesystem: (0, 42), root: "/inner/x".into() });
    }

    #[test]
    fn directories_of_one_nfs_export_are_told_apart() {
        let table = parse(b"7 1 0:60 / /a rw - nfs4 [fd00::1]:/export/a rw\n8 1 0:60 / /b rw - nfs server:/export/b rw\n");
        let roots: Vec<_> = table.iter().map(|mount| mount.root.to_str()).collect();
        assert_eq!(roots, [Some("/export/a"), Some("/export/b")]);
    }

    #[test]
    fn filesets_of_one_lustre_filesystem_are_told_apart() {
        let table = parse(b"7 1 9:60 / /a rw - lustre m1@tcp:m2@tcp:/fs/a rw\n8 1 9:60 /b /b rw - lustre m1@tcp:/fs rw\n");
        let roots: Vec<_> = table.iter().map(|mount| mount.root.to_str()).collect();
        assert_eq!(roots, [Some("/fs/a"), Some("/fs/b")]);
    }

    #[test]
    fn a_mount_that_is_its_own_parent_ends_the_walk() {
        assert_eq!(extents(&parse(TABLE), 1, Path::new("/")).unwrap().len(), 3);
    }
}
