//! A static pod's manifest, and how the kubelet is made to read it anew. Every function can block.
//!
//! The kubelet drops a pod when its file is renamed, and does not look whether the name is still there. So the file
//! is exchanged with a copy and back. At each instant, and after any crash, its name has the same content.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Deserialize;

use crate::linux::{self, During, host};

/// The kubelet ignores a name that starts with a dot.
const COPY: &str = ".holdover-retry";
/// The kubelet's own limit.
const MAX_BYTES: u64 = 10 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    /// As the agent reaches it.
    pub path: PathBuf,
    pub modified: SystemTime,
    pub namespace: String,
    /// Without the node's name, which the kubelet adds.
    pub name: String,
    /// Its containers are not always restarted.
    pub can_finish: bool,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    restart_policy: Option<String>,
}

/// The pods in one of the node's directories. It clears away a copy that a crash has left there.
pub fn list(dir: &Path) -> Vec<Manifest> {
    let Some(dir) = host::real_path(dir) else { return Vec::new() };
    let names = fs::read_dir(host::path(&dir))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    let names = names.filter(|name| !name.as_bytes().starts_with(b"."));
    let manifests = Vec::from_iter(names.filter_map(|name| read(&dir.join(name))));
    let copy = host::path(&dir).join(COPY);
    if let Ok(left) = content(&copy) {
        if manifests.iter().any(|manifest| content(&manifest.path).is_ok_and(|own| own == left)) {
            let _ = fs::remove_file(copy);
        } else {
            // It may be all that is left of somebody's edit.
            let _ = fs::rename(&copy, copy.with_extension(linux::new_id().to_string()));
        }
    }
    manifests
}

/// That of a link is its target.
fn content(path: &Path) -> io::Result<Vec<u8>> {
    fs::read_link(path)
        .map(|target| target.into_os_string().into_encoded_bytes())
        .or_else(|_| fs::read(path))
}

/// `None` for what is no pod. The kubelet reports that itself.
fn read(on_node: &Path) -> Option<Manifest> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(host::path(host::real_path(on_node)?))
        .ok()?;
    let (about, mut text) = (file.metadata().ok().filter(fs::Metadata::is_file)?, String::new());
    file.take(MAX_BYTES).read_to_string(&mut text).ok()?;
    // JSON is YAML too.
    let Pod { metadata, spec } =
        serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    Some(Manifest {
        path: host::path(on_node),
        modified: about.modified().ok()?,
        namespace: metadata
            .namespace
            .filter(|name| !name.is_empty())
            .unwrap_or("default".to_owned()),
        name: metadata.name,
        can_finish: matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure")),
    })
}

/// Has the kubelet drop the pod, until [`offer`] or its own next listing of the directory. Returns whether it did.
pub fn withdraw(path: &Path, is_still_wanted: impl FnOnce() -> bool) -> linux::Result<bool> {
    let copy = path.with_file_name(COPY);
    let exchange =
        |from: &Path, to: &Path| renameat_with(CWD, from, CWD, to, RenameFlags::EXCHANGE);
    let version = |about: fs::Metadata| (about.ino(), about.mtime(), about.mtime_nsec());
    let at = |path: &Path| fs::symlink_metadata(path).map(version);
    let exchanged = at(path).and_then(|original| {
        let ours = make_copy(path, &copy)?;
        let copied = version(ours.metadata()?);
        // An edit has the kubelet try the pod again anyway.
        if !is_still_wanted() || at(path)? != original {
            return Ok(false);
        }
        // The last event of an exchange says that its second name has gone.
        exchange(&copy, path)?;
        exchange(&copy, path)?;
        // Somebody has edited the manifest between the two, and theirs is the one to keep.
        if at(&copy)? != copied {
            exchange(path, &copy)?;
        }
        Ok(true)
    });
    let _ = fs::remove_file(&copy);
    exchanged.during("have the kubelet drop", path)
}

/// Has the kubelet read the manifest. It is given the owner that it has, which changes nothing but raises an event.
pub fn offer(path: &Path) -> linux::Result<()> {
    let touch = |about: fs::Metadata| lchown(path, Some(about.uid()), None);
    fs::symlink_metadata(path).and_then(touch).during("have the kubelet read", path)
}

/// It is on the disk when this returns. The file that is returned keeps its inode's number from being reused.
fn make_copy(path: &Path, copy: &Path) -> io::Result<File> {
    let about = fs::symlink_metadata(path)?;
    if about.is_symlink() {
        symlink(fs::read_link(path)?, copy)?;
        lchown(copy, Some(about.uid()), Some(about.gid()))?;
        File::open(copy.parent().unwrap_or(copy))?.sync_all()?;
        return File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(copy);
    }
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(copy)?;
    file.write_all(&fs::read(path)?)?;
    fchown(&file, Some(about.uid()), Some(about.gid()))?;
    file.set_permissions(about.permissions())?;
    file.set_modified(about.modified()?)?;
    file.sync_all().map(|()| file)
}

#[cfg(test)]
mod tests {
    use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};

    use super::*;

    const POD: &str =
        "\u{feff}kind: Pod\r\nmetadata:\r\n  name: a\r\nspec:\r\n  restartPolicy: Never\r\n";

    #[test]
    fn pods_are_listed_as_the_kubelet_lists_them() {
        let dir = tempfile::tempdir().unwrap();
        let json = r#"{"metadata": {"name": "b", "namespace": "n"}, "spec": {}}"#;
        for (name, text) in
            [("a.yaml", POD), ("b", json), (".hidden", POD), (COPY, POD), ("notes", "[")]
        {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let mut found = Vec::from_iter(
            list(dir.path()).into_iter().map(|pod| (pod.namespace, pod.name, pod.can_finish)),
        );
        found.sort();
        assert_eq!(found, [("default".into(), "a".into(), true), ("n".into(), "b".into(), false)]);
        assert!(!dir.path().join(COPY).exists());
    }

    #[test]
    fn a_manifest_seems_to_go_and_come_back_and_is_the_same_file_throughout() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file"), POD).unwrap();
        symlink("file", dir.path().join("link")).unwrap();
        let watch = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        watch.add_watch(dir.path(), Flags::IN_MOVE | Flags::IN_ATTRIB | Flags::IN_DELETE).unwrap();
        for name in ["file", "link"] {
            let path = dir.path().join(name);
            let last_event = || {
                let mut events = watch.read_events().unwrap().into_iter();
                events.rfind(|event| event.name.as_deref() == Some(name.as_ref())).unwrap().mask
            };
            let identity = || {
                fs::symlink_metadata(&path)
                    .map(|about| (about.ino(), about.mode(), about.modified().unwrap()))
                    .unwrap()
            };
            let before = identity();
            assert!(!withdraw(&path, || false).unwrap());
            let mut events = watch.read_events().unwrap().into_iter();
            assert!(events.all(|event| event.name.as_deref() != Some(name.as_ref())));
            assert!(withdraw(&path, || true).unwrap());
            assert_eq!((last_event(), identity()), (Flags::IN_MOVED_FROM, before));
            offer(&path).unwrap();
            assert_eq!((last_event(), identity()), (Flags::IN_ATTRIB, before));
        }
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
