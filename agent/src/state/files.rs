//! Files of JSON lines that only the agent may read or write.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::Serialize;

pub fn line(value: &impl Serialize) -> Vec<u8> {
    // These types have only string keys and UTF-8 paths, so this cannot fail.
    let mut bytes = serde_json::to_vec(value).unwrap_or_default();
    bytes.push(b'\n');
    bytes
}

pub fn make_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(dir)
}

pub fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.create(true).append(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

/// Gives a file new content. A crash of the machine leaves it whole, with the old or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (dir, new) = (path.parent().unwrap_or(path), path.with_extension("new"));
    make_dir(dir)?;
    let mut file = private_file().open(&new)?;
    file.set_len(0)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&new, path)?;
    File::open(dir)?.sync_all()
}

/// Removes a file that [`replace`] writes.
pub fn remove(path: &Path) {
    let _ = [path, &path.with_extension("new")].map(fs::remove_file);
}

/// A journal names processes that the agent will signal, so only its own will do.
pub fn read_own(path: &Path) -> io::Result<Vec<u8>> {
    let mut file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    let (about, mut bytes) = (file.metadata()?, Vec::new());
    if !about.is_file() || about.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it is not a file of the agent's"));
    }
    file.read_to_end(&mut bytes).map(|_| bytes)
}
