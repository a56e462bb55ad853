//! The walk's volumes: who has a waiter's, found without comparing it with every other.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use super::{Attempt, Claim, MAX_OBSTACLES, Pass};
use crate::{DirectoryId, Obstacle, Resource, Volume};

/// A claim, and one of its volumes, by their places in their lists.
type Spot = (usize, usize);

/// What a path is relative to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Top {
    Filesystem((u32, u32)),
    Namespace(u64),
    Node,
}

fn paths(volume: &Volume) -> impl Iterator<Item = (Top, &Path)> {
    let extents = volume.extents.iter();
    let extents = extents.map(|extent| (Top::Filesystem(extent.filesystem), &*extent.root));
    let tops = volume
        .namespace
        .map(Top::Namespace)
        .into_iter()
        .chain((!volume.private).then_some(Top::Node));
    extents.chain(tops.map(|top| (top, Path::new(&volume.path))))
}

/// The claimed volumes, as a tree of directories for each top. It agrees with [`Volume::conflicts_with`].
#[derive(Default)]
pub(super) struct Index {
    /// How many of the claims it has.
    claims: usize,
    tops: BTreeMap<Top, usize>,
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
    first: Vec<Spot>,
    any_indefinite: bool,
}

impl Claimants {
    fn add(&mut self, spot: Spot, indefinite: bool) {
        self.any_indefinite |= indefinite;
        if self.first.len() < MAX_OBSTACLES && self.first.last() != Some(&spot) {
            self.first.push(spot);
        }
    }
}

impl Index {
    fn catch_up(&mut self, claims: &[Claim]) {
        for (at, claim) in claims.iter().enumerate().skip(self.claims) {
            for (which, volume) in claim.grant.volumes.iter().enumerate() {
                let (spot, indefinite) = ((at, which), claim.is_indefinite());
                for (top, path) in paths(volume) {
                    self.add(top, path, spot, indefinite);
                }
                for (height, id) in volume.directories.iter().enumerate() {
                    let Directory { here, beneath, .. } = self.by_id.entry(*id).or_default();
                    if height == 0 { here } else { beneath }.add(spot, indefinite);
                }
            }
        }
        self.claims = claims.len();
    }

    fn add(&mut self, top: Top, path: &Path, spot: Spot, indefinite: bool) {
        let all = &mut self.directories;
        let new = |all: &mut Vec<_>| {
            all.push(Directory::default());
            all.len() - 1
        };
        let mut at = *self.tops.entry(top).or_insert_with(|| new(all));
        for name in path {
            all[at].beneath.add(spot, indefinite);
            at = all[at].children.get(name).copied().unwrap_or_else(|| {
                let child = new(all);
                all[at].children.insert(name.to_owned(), child);
                child
            });
        }
        all[at].here.add(spot, indefinite);
    }

    fn resource_holders(&self, volume: &Volume) -> Vec<&Claimants> {
        let mut found: Vec<_> =
            paths(volume).flat_map(|(top, path)| self.along(top, path)).collect();
        for (height, id) in volume.directories.iter().enumerate() {
            if let Some(directory) = self.by_id.get(id) {
                found.push(&directory.here);
                found.extend((height == 0).then_some(&directory.beneath));
            }
        }
        found
    }

    /// Those who have a tree, or one around it or inside it.
    fn along(&self, top: Top, path: &Path) -> Vec<&Claimants> {
        let (mut found, mut names) = (Vec::new(), path.iter());
        let mut next = self.tops.get(&top);
        while let Some(directory) = next.map(|at| &self.directories[*at]) {
            found.push(&directory.here);
            let name = names.next();
            found.extend(name.is_none().then_some(&directory.beneath));
            next = name.and_then(|name| directory.children.get(name));
        }
        found
    }
}

impl Pass<'_> {
    pub(super) fn try_volumes(&mut self, volumes: &[Volume], attempt: &mut Attempt) {
        for volume in volumes {
            self.volumes.catch_up(&self.claims);
            let all = self.volumes.resource_holders(volume);
            attempt.indefinite |= all.iter().any(|it| it.any_indefinite);
            let (spots, mut known): (BTreeSet<_>, _) =
                (all.iter().flat_map(|it| &it.first).collect(), false);
            for (at, which) in spots {
                let Claim { by, state, grant, .. } = &self.claims[*at];
                let theirs = &grant.volumes[*which];
                known |= theirs == volume;
                if attempt.obstacles.len() < MAX_OBSTACLES {
                    let resource = Resource::Volume(theirs.path.clone());
                    attempt.note(Obstacle::Hold { resource, by: *by, state: *state });
                }
            }
            // One that is claimed already cannot be granted, and needs no second earmark.
            attempt.wants.volumes.extend((!known).then(|| volume.clone()));
        }
    }
}
