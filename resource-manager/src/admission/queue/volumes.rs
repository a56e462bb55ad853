//! Who has a waiter's volumes, found without comparing each with every other.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use super::{Attempt, MAX_OBSTACLES, Pass, Reservation};
use crate::{DirectoryId, Resource, Volume};

/// A reservation, and one of its volumes, by their places in their lists.
type Position = (usize, usize);

/// What a path is relative to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Root {
    Filesystem((u32, u32)),
    Namespace(u64),
    Node,
}

fn paths(volume: &Volume) -> impl Iterator<Item = (Root, &Path)> {
    let extents = volume.extents.iter();
    let extents = extents.map(|extent| (Root::Filesystem(extent.filesystem), &*extent.root));
    let roots = [volume.namespace.map(Root::Namespace), (!volume.private).then_some(Root::Node)];
    extents.chain(roots.into_iter().flatten().map(|root| (root, Path::new(&volume.path))))
}

/// The reserved volumes, as a tree of directories for each root. It agrees with [`Volume::conflicts_with`].
#[derive(Default)]
pub(super) struct Index {
    /// How many of the reservations it has.
    reservations: usize,
    roots: BTreeMap<Root, usize>,
    directories: Vec<Directory>,
    by_id: BTreeMap<DirectoryId, Directory>,
}

#[derive(Default)]
struct Directory {
    children: BTreeMap<OsString, usize>,
    here: Claimants,
    beneath: Claimants,
}

/// As many as a waiter can be told of.
#[derive(Default)]
struct Claimants {
    first: Vec<Position>,
    any_indefinite: bool,
}

impl Claimants {
    fn add(&mut self, position: Position, indefinite: bool) {
        self.any_indefinite |= indefinite;
        if self.first.len() < MAX_OBSTACLES && self.first.last() != Some(&position) {
            self.first.push(position);
        }
    }
}

impl Index {
    fn catch_up(&mut self, reservations: &[Reservation]) {
        for (at, taken) in reservations.iter().enumerate().skip(self.reservations) {
            for (which, volume) in taken.grant.volumes.iter().enumerate() {
                let (position, indefinite) = ((at, which), taken.is_indefinite());
                for (root, path) in paths(volume) {
                    self.add(root, path, position, indefinite);
                }
                for (height, id) in volume.directories.iter().enumerate() {
                    let Directory { here, beneath, .. } = self.by_id.entry(*id).or_default();
                    if height == 0 { here } else { beneath }.add(position, indefinite);
                }
            }
        }
        self.reservations = reservations.len();
    }

    fn add(&mut self, root: Root, path: &Path, position: Position, indefinite: bool) {
        let all = &mut self.directories;
        let new = |all: &mut Vec<_>| {
            all.push(Directory::default());
            all.len() - 1
        };
        let mut at = *self.roots.entry(root).or_insert_with(|| new(all));
        for name in path {
            all[at].beneath.add(position, indefinite);
            at = all[at].children.get(name).copied().unwrap_or_else(|| {
                let child = new(all);
                all[at].children.insert(name.to_owned(), child);
                child
            });
        }
        all[at].here.add(position, indefinite);
    }

    fn claimants(&self, volume: &Volume) -> Vec<&Claimants> {
        let mut found: Vec<_> =
            paths(volume).flat_map(|(root, path)| self.along(root, path)).collect();
        for (height, id) in volume.directories.iter().enumerate() {
            if let Some(directory) = self.by_id.get(id) {
                found.push(&directory.here);
                if height == 0 {
                    found.push(&directory.beneath);
                }
            }
        }
        found
    }

    /// Those who have a tree, or one around it or inside it.
    fn along(&self, root: Root, path: &Path) -> Vec<&Claimants> {
        let (mut found, mut names) = (Vec::new(), path.iter());
        let mut next = self.roots.get(&root);
        while let Some(directory) = next.map(|at| &self.directories[*at]) {
            found.push(&directory.here);
            let Some(name) = names.next() else {
                found.push(&directory.beneath);
                break;
            };
            next = directory.children.get(name);
        }
        found
    }
}

impl Pass<'_> {
    pub(super) fn try_volumes(&mut self, volumes: &[Volume], attempt: &mut Attempt) {
        for volume in volumes {
            self.volumes.catch_up(&self.reservations);
            let all = self.volumes.claimants(volume);
            attempt.indefinite |= all.iter().any(|found| found.any_indefinite);
            let mut known = false;
            for (at, which) in BTreeSet::from_iter(all.iter().flat_map(|found| &found.first)) {
                let taken = &self.reservations[*at];
                let theirs = &taken.grant.volumes[*which];
                known |= theirs == volume;
                if attempt.obstacles.len() < MAX_OBSTACLES {
                    attempt.add(taken.obstacle(Resource::Volume(theirs.path.clone())));
                }
            }
            // One that is reserved already cannot be granted, and needs no second earmark.
            if !known {
                attempt.wants.volumes.push(volume.clone());
            }
        }
    }
}
