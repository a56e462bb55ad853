//! Which of a container's mounts are guarded, and what each is, going by the mount table alone.
//!
//! Nothing here touches a volume, so a dead file server cannot hold the gate up.

use std::path::{Path, PathBuf};

use resource_manager::{Extent, Volume};

use crate::linux::digest;
use crate::linux::mounts::{self, Mount};

/// The kubelet's volume plugins whose data is the pod's own.
const EPHEMERAL: [&str; 7] =
    ["configmap", "downward-api", "empty-dir", "git-repo", "image", "projected", "secret"];

/// Those whose volumes, by the time that they get here, can only be claims.
const ONLY_CLAIMS: [&str; 2] = ["csi", "local-volume"];

/// What a mount's source is to the kubelet.
enum Source {
    /// `pods/UID/volumes/PLUGIN/NAME`, or a directory that a provisioner named after its claim.
    Persistent(String),
    /// `pods/UID/volume-subpaths/NAME/CONTAINER/INDEX`, a bind mount of part of any kind of volume.
    SubPath(String),
    /// In one of the configured directories.
    Host,
}

pub struct Volumes<'a> {
    pub pod_uid: &'a str,
    pub host_paths: Vec<&'a Path>,
}

impl Volumes<'_> {
    /// Whether the mount table is needed to say more.
    pub fn may_guard(&self, source: &Path) -> bool {
        self.classify(source).is_some()
    }

    fn classify(&self, source: &Path) -> Option<Source> {
        let parts: Vec<_> = source.iter().map(|part| part.to_str().unwrap_or_default()).collect();
        let own = parts.windows(2).position(|pair| pair == ["pods", self.pod_uid]);
        match own.map(|at| &parts[at + 2..]) {
            Some(["volumes", plugin, name, ..]) => {
                let plugin = plugin.strip_prefix("kubernetes.io~").unwrap_or_default();
                (!EPHEMERAL.contains(&plugin)).then(|| Source::Persistent((*name).to_owned()))
            }
            Some(["volume-subpaths", name, ..]) => Some(Source::SubPath((*name).to_owned())),
            Some(_) => None,
            None if self.host_paths.iter().any(|dir| source.starts_with(dir)) => Some(Source::Host),
            None => parts.iter().find_map(|part| provisioned(part)).map(Source::Persistent),
        }
    }

    /// Where the volume is mounted that `source` is a subPath of.
    pub fn whole_of(&self, source: &Path, table: &[Mount]) -> Option<PathBuf> {
        let Source::SubPath(name) = self.classify(source)? else { return None };
        self.mounts_of(&name, table).next().map(Path::to_owned)
    }

    fn mounts_of<'t>(&self, name: &str, table: &'t [Mount]) -> impl Iterator<Item = &'t Path> {
        table.iter().map(|mount| &*mount.point).filter(
            move |point| matches!(self.classify(point), Some(Source::Persistent(own)) if own == name),
        )
    }

    /// The volume at `source`, if it is a guarded one.
    pub fn identify(&self, source: &Path, table: &[Mount]) -> Option<Volume> {
        let extents = mounts::extents_at(table, source)?;
        let path = match self.classify(source)? {
            Source::Host => source.to_string_lossy().into_owned(),
            Source::Persistent(name) => format!("pv/{name}"),
            Source::SubPath(name) => self.name_part(&name, extents.first()?, table)?,
        };
        let private = self.may_be_inline(&path, table);
        let namespace = private.then(|| digest(self.pod_uid));
        Some(Volume { namespace, private, ..Volume::new(path, extents) })
    }

    /// Whether the name in a volume's path may be the pod's own for it, and not a persistent volume's.
    fn may_be_inline(&self, path: &str, table: &[Mount]) -> bool {
        let Some(name) = path.strip_prefix("pv/").and_then(|rest| rest.split('/').next()) else {
            return false;
        };
        let is_claim = |plugin: &&str| {
            let dir = format!("pods/{}/volumes/kubernetes.io~{plugin}/{name}", self.pod_uid);
            table.iter().any(|mount| mount.point.ancestors().any(|point| point.ends_with(&dir)))
        };
        !ONLY_CLAIMS.iter().any(is_claim)
    }

    /// What to call a subPath, if it is part of something guarded.
    fn name_part(&self, name: &str, part: &Extent, table: &[Mount]) -> Option<String> {
        let persistent =
            self.mounts_of(name, table).map(|point| (PathBuf::from(format!("pv/{name}")), point));
        let mut wholes =
            persistent.chain(self.host_paths.iter().map(|dir| (dir.to_path_buf(), *dir)));
        let within = wholes.find_map(|(label, dir)| {
            let tree =
                mounts::extents_at(table, dir)?.into_iter().find(|tree| tree.contains(part))?;
            Some(label.join(part.root.strip_prefix(tree.root).ok()?).to_string_lossy().into_owned())
        });
        within.or_else(|| Some(format!("pv/{}", provisioned(name)?)))
    }
}

/// The name of a provisioned volume, `pvc-UUID`, if `text` starts with one.
fn provisioned(text: &str) -> Option<String> {
    let name = text.get(..40)?;
    let is_uuid = name.strip_prefix("pvc-")?.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_uuid.then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PVC: &str = "pvc-0a1b2c3d-0000-4000-8000-0123456789ab";
    const TABLE: &[u8] = b"1 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
        2 1 8:16 / /k/pods/u/volumes/kubernetes.io~csi/data/mount rw - xfs /dev/sdb rw\n\
        3 1 8:16 /db /k/pods/u/volume-subpaths/data/main/0 rw - xfs /dev/sdb rw\n\
        4 1 8:1 /srv/x /k/pods/u/volume-subpaths/scratch/main/1 rw - ext4 /dev/sda1 rw\n\
        5 1 8:1 /var/log/x /k/pods/u/volume-subpaths/logs/main/2 rw - ext4 /dev/sda1 rw\n";

    #[test]
    fn one_claim_is_one_volume_however_it_is_mounted_and_a_name_in_a_spec_is_not() {
        let disguised = format!("nfs/{PVC}");
        for (plugin, same) in [("csi/data/mount", true), ("nfs/data", false), (&disguised, false)] {
            let [first, second] = [("a", 70), ("b", 71)].map(|(pod_uid, minor)| {
                let point = format!("/k/pods/{pod_uid}/volumes/kubernetes.io~{plugin}");
                let table = mounts::parse(format!("1 1 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:{minor} / {point} rw - fuse.s3fs s3fs rw").as_bytes());
                Volumes { pod_uid, host_paths: Vec::new() }.identify(Path::new(&point), &table).unwrap()
            });
            assert_eq!(first.conflicts_with(&second), same, "{plugin}");
        }
    }

    #[test]
    fn claims_and_configured_directories_are_guarded_and_nothing_else() {
        let volumes = Volumes { pod_uid: "u", host_paths: vec![Path::new("/srv")] };
        let table = mounts::parse(TABLE);
        let found = |source: &str| {
            let Volume { path, extents, .. } = volumes.identify(Path::new(source), &table)?;
            Some(format!("{path} {:?} {}", extents[0].filesystem, extents[0].root.display()))
        };
        for (source, expected) in [
            ("/k/pods/u/volumes/kubernetes.io~csi/data/mount", "pv/data (8, 16) /"),
            ("/k/pods/u/volume-subpaths/data/main/0", "pv/data/db (8, 16) /db"),
            ("/k/pods/u/volume-subpaths/scratch/main/1", "/srv/x (8, 1) /srv/x"),
            ("/srv/y", "/srv/y (8, 1) /srv/y"),
            (&format!("/opt/{PVC}_ns_name"), &format!("pv/{PVC} (8, 1) /opt/{PVC}_ns_name")),
        ] {
            assert_eq!(found(source).as_deref(), Some(expected));
        }
        let whole = volumes.whole_of(Path::new("/k/pods/u/volume-subpaths/data/main/0"), &table);
        assert_eq!(whole, Some("/k/pods/u/volumes/kubernetes.io~csi/data/mount".into()));
        let own =
            ["volumes/kubernetes.io~empty-dir/tmp", "volume-subpaths/logs/main/2", "etc-hosts"];
        for source in own
            .map(|path| format!("/k/pods/u/{path}"))
            .iter()
            .map(|path| &**path)
            .chain(["/", "/srv2"])
        {
            assert_eq!(found(source), None, "{source}");
        }
    }
}
