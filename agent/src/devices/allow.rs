//! The processes that may keep a device open without blocking it.

use std::path::Path;

use glob::{MatchOptions, Pattern};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::config::{Allow, Glob};
use crate::linux::host;
use crate::linux::process::Membership;

/// Daemons that watch devices and compute nothing on them.
const MONITORS: [&str; 10] = [
    "nvidia-persistenced",
    "nvidia-powerd",
    "nvidia-smi",
    "nv-hostengine",
    "nv-fabricmanager",
    "dcgm-exporter",
    "nvidia-device-plugin",
    "rdcd",
    "xpumd",
    "smartd",
];
/// Only root can put a program here.
const SYSTEM_DIRECTORIES: [&str; 4] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];

pub struct AllowList {
    executables: Vec<Pattern>,
    cgroups: Vec<Pattern>,
    monitors: bool,
}

impl AllowList {
    pub fn new(allow: Allow) -> Self {
        let patterns = |globs: Vec<Glob>| globs.into_iter().map(|glob| glob.0).collect::<Vec<_>>();
        // The kernel shows an executable by its real path, and /bin is often a link.
        let real = |pattern: &Pattern| {
            let path = Path::new(pattern.as_str());
            let real = host::real_path(path)
                .or_else(|| Some(host::real_path(path.parent()?)?.join(path.file_name()?)));
            Pattern::new(real?.to_str()?).ok()
        };
        let mut executables = patterns(allow.executables);
        executables.extend(executables.iter().filter_map(real).collect::<Vec<_>>());
        let monitors = allow.monitors.unwrap_or(true);
        Self { executables, cgroups: patterns(allow.cgroups), monitors }
    }

    /// Can block.
    pub fn has(&self, pid: u32, membership: Option<&Membership>) -> bool {
        let link = format!("/proc/{pid}/exe");
        let target = std::fs::read_link(&link).unwrap_or_default();
        let target = target.to_string_lossy();
        let exe = target.trim_end_matches(" (deleted)");
        // In a container the path can be anybody's file. A daemon whose package was upgraded still counts.
        let is_hosts = || match (identity(&link), identity(host::path(exe))) {
            (Some(own), Some(hosts)) => own == hosts || (own.0 == hosts.0 && exe != target),
            _ => false,
        };
        let is_monitor = exe.rsplit_once('/').is_some_and(|(dir, name)| {
            SYSTEM_DIRECTORIES.contains(&dir) && MONITORS.contains(&name)
        });
        let is_listed = (is_monitor && self.monitors) || listed(&self.executables, Path::new(exe));
        let paths = membership.into_iter().flat_map(Membership::paths).map(Path::new);
        (is_listed && is_hosts())
            || paths.flat_map(Path::ancestors).any(|cgroup| listed(&self.cgroups, cgroup))
    }
}

pub(super) fn identity(path: impl AsRef<Path>) -> Option<((u32, u32), u64)> {
    let stat = statx(CWD, path.as_ref(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some(((stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino))
}

fn listed(patterns: &[Pattern], path: &Path) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    patterns.iter().any(|pattern| pattern.matches_path_with(path, options))
}
