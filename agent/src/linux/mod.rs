//! Reads and writes the kernel's state: cgroups, processes, devices and mounts. It decides nothing.
//!
//! A function whose comment says that it can block belongs in `run_with_deadline`.

pub mod accounts;
pub mod bystanders;
pub mod cgroups;
pub mod devices;
pub mod discovery;
pub mod family;
pub mod hierarchy;
pub mod host;
pub mod hotplug;
pub mod last_seen;
pub mod listing;
pub mod malloc;
pub mod memory;
pub mod mounts;
pub mod openers;
pub mod partition;
pub mod paths;
pub mod process;
pub mod readiness;
pub mod removals;
pub mod stalls;
pub mod task_watch;
pub mod topology;
pub mod wakeups;
pub mod written;

use std::fs::File;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use nix::time::ClockId;
use resource_manager::{HoldId, Moment};

use crate::util::text::reason;

/// An operation on one of the kernel's files failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {operation} {}: {}", path.display(), reason(source))]
pub struct Error {
    operation: String,
    path: PathBuf,
    pub source: io::Error,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Adds the operation and the path to an error.
pub trait During<T> {
    fn during(self, operation: impl ToString, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, operation: impl ToString, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Error {
            operation: operation.to_string(),
            path: path.as_ref().to_owned(),
            source: error.into(),
        })
    }
}

/// A small text file, without its last newline.
pub fn read(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path)?).trim_end().to_owned())
}

fn read_bytes(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    // The kernel's files tell no size, and an empty buffer would be filled 32 bytes at first.
    let mut bytes = Vec::with_capacity(4096);
    let read = File::open(&path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    read.during("read", &path).map(|_| bytes)
}

/// Writes to a file that exists.
pub fn write(path: impl AsRef<Path>, value: &str) -> Result<()> {
    let file = File::options().write(true).open(&path);
    file.and_then(|mut file| file.write_all(value.as_bytes()))
        .during(format_args!("write {value:?} to"), &path)
}

/// Whether an error only says that its process or cgroup has gone.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::ENODEV))
}

/// Treats a process or cgroup that has gone as the default value: done, empty or zero.
pub fn unless_gone<T: Default>(result: Result<T>) -> Result<T> {
    result.or_else(|error| if is_gone(&error.source) { Ok(T::default()) } else { Err(error) })
}

pub fn create_dir(dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir).during("create", dir)
}

/// The entries of a directory that are numbers.
pub fn numbered(dir: &str) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(dir)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
    }
    Ok(numbers)
}

/// The rest of the first line of `text` that starts with `key`, trimmed.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}

/// An id that no hold has had.
pub fn new_id() -> HoldId {
    // The standard library seeds this from the kernel, and never gives the same keys twice.
    HoldId(RandomState::new().hash_one(now().0))
}

/// A digest that is the same in every release, and so can be stored.
pub fn digest(value: impl Hash) -> u64 {
    fnv::FnvBuildHasher::default().hash_one(value)
}

pub fn boot_id() -> Result<String> {
    read("/proc/sys/kernel/random/boot_id")
}

pub fn host_name() -> Result<String> {
    read("/proc/sys/kernel/hostname")
}

/// Microseconds since 1970, or 0 on a node whose clock is before that.
pub fn wall_micros() -> u64 {
    u64::try_from(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()).unwrap_or(u64::MAX)
}

/// What [`wall_micros`] was at a moment, by the clock as it is set now.
pub fn wall_micros_at(moment: Moment) -> u64 {
    wall_micros().saturating_sub(u64::try_from(now().since(moment).as_micros()).unwrap_or(u64::MAX))
}

/// The running kernel's major and minor version.
pub fn version() -> (u32, u32) {
    let release = read("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0);
    (next(), next())
}

/// The time on `CLOCK_MONOTONIC`, which goes on across the agent's restarts.
pub fn now() -> Moment {
    Moment::default() + ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}

/// [`wall_micros`] in RFC 3339, in UTC.
pub fn timestamp(micros: u64) -> String {
    // The formatter panics after the year 9999, and a node's clock can be anything.
    let since = Duration::from_micros(micros.min(253_402_300_799_000_000));
    humantime::format_rfc3339_micros(UNIX_EPOCH + since).to_string()
}
