//! Every question that the agent asks the kernel, and every limit that it has the kernel enforce.
//!
//! A function whose comment says that it can block belongs in an [`errand`].

pub mod accounts;
pub mod bystanders;
pub mod cgroups;
pub mod devices;
pub mod discovery;
pub mod hierarchy;
pub mod host;
pub mod hotplug;
pub mod malloc;
pub mod memory;
pub mod mounts;
pub mod openers;
pub mod partition;
pub mod paths;
pub mod process;
pub mod readiness;
pub mod removals;
pub mod task_watch;
pub mod topology;
pub mod wakeups;

use std::io;
use std::path::{Path, PathBuf};

use resource_manager::{HoldId, Moment};
use rustix::time::{ClockId, clock_gettime};

use crate::util::text::reason;

/// An operation on one of the kernel's files failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {operation} {}: {}", path.display(), reason(source))]
pub struct Error {
    operation: String,
    path: PathBuf,
    pub source: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Adds the operation and the path to an error.
pub trait During<T> {
    fn during(self, operation: impl ToString, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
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
    let bytes = std::fs::read(&path).during("read", &path)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

/// Writes to a file that exists.
pub fn write(path: impl AsRef<Path>, value: &str) -> Result<()> {
    let file = std::fs::File::options().write(true).open(&path);
    file.and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()))
        .during(format_args!("write {value:?} to"), &path)
}

/// Whether an error only says that its process or cgroup has gone.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::ENODEV))
}

/// What has gone needs nothing done to it.
pub fn unless_gone(done: Result<()>) -> Result<()> {
    done.or_else(|error| if is_gone(&error.source) { Ok(()) } else { Err(error) })
}

/// An id that no hold has had.
pub fn new_id() -> HoldId {
    // The standard library seeds this from the kernel, and never gives the same keys twice.
    HoldId(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now().0))
}

/// A digest that is the same in every release, and so can be stored.
pub fn digest(value: impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&fnv::FnvBuildHasher::default(), value)
}

pub fn boot_id() -> Result<String> {
    read("/proc/sys/kernel/random/boot_id")
}

pub fn host_name() -> Result<String> {
    read("/proc/sys/kernel/hostname")
}

/// Microseconds since 1970, or none on a node whose clock is before that.
pub fn wall_micros() -> u64 {
    let since = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since.as_micros()).unwrap_or(u64::MAX)
}

/// The running kernel's major and minor version.
pub fn version() -> (u32, u32) {
    let release = read("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// The time on `CLOCK_MONOTONIC`, which goes on across the agent's restarts.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::Monotonic);
    Moment::default() + time.try_into().unwrap_or_default()
}

/// [`wall_micros`] in RFC 3339, in UTC.
pub fn timestamp(micros: u64) -> String {
    // The formatter panics after the year 9999, and a node's clock can be anything.
    let since = std::time::Duration::from_micros(micros.min(253_402_300_799_000_000));
    humantime::format_rfc3339_micros(std::time::SystemTime::UNIX_EPOCH + since).to_string()
}
