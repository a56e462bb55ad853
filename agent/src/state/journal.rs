//! Holds, kept across the agent's restarts in a journal of JSON lines.
//!
//! Holds need to outlive the agent, not the machine, so nothing is synced to disk.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use resource_manager::HoldId;
use serde::{Deserialize, Serialize};
use tracing::{error, info, warn};

use super::files::{line, make_dir, private_file, read_own};
use super::record::{FORMAT, Owner, Record};
use crate::linux::cgroups::RootName;
use crate::linux::{self, During};
use crate::util::failure::{Result, refuse};
use crate::util::text::reason;

const JOURNAL: &str = "holds.jsonl";
const LOCK: &str = "lock";
/// The journal is rewritten when it has this many dead lines, and more dead than live ones.
const SLACK: usize = 1024;
/// How many bad journals are kept for inspection.
const MAX_SET_ASIDE: usize = 4;
const SET_ASIDE: &str = "holds.bad-";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    boot: String,
    cgroup_root: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Put(Box<Record>),
    Drop(HoldId),
}

/// A record, and the text that it was read from.
type Stored<'a> = (Box<Record>, &'a [u8]);

pub struct Journal {
    path: PathBuf,
    header: Header,
    /// The journal, or why it could not be written. The next change then rewrites it whole.
    file: io::Result<File>,
    live: BTreeMap<HoldId, Vec<u8>>,
    lines: usize,
    lock: Option<File>,
}

impl Journal {
    /// Locks `dir`, and reads what was stored in it during this boot.
    pub fn open(dir: &Path, boot: String, cgroup_root: String) -> Result<(Self, Vec<Record>)> {
        let lock = lock(dir)?;
        let (path, header) = (dir.join(JOURNAL), Header { format: FORMAT, boot, cgroup_root });
        let bytes = read_own(&path);
        let (stored, is_whole) =
            bytes.as_ref().map_or((Vec::new(), true), |bytes| replay(bytes, &header.boot));
        let live =
            stored.iter().map(|(record, line)| (record.hold.id, [line, &b"\n"[..]].concat()));
        let (live, records) = (live.collect(), records(stored));
        if let Ok(bytes) = &bytes
            && let Some(Header { cgroup_root: root, .. }) = header_of(bytes)
            && root != header.cgroup_root
            && records.iter().any(|record| matches!(record.owner, Owner::Job(_)))
            && root.parse().is_ok_and(|root: RootName| root.has_jobs())
        {
            let dir = dir.display();
            refuse!(
                "the jobs in {dir} are under the cgroup root {root}; keep --cgroup-root {root} until they have finished"
            );
        }
        if let Some(error) = bytes.err().filter(|error| error.kind() != ErrorKind::NotFound) {
            let fault = format!("cannot be read ({})", reason(&error));
            set_aside(&path, &fault, |from, to| fs::rename(from, to));
        } else if !is_whole {
            // It stays until its successor is whole, which on a full disk can take long.
            set_aside(&path, "is damaged or of a newer format", |from, to| fs::hard_link(from, to));
        }
        let file = Err(ErrorKind::NotFound.into());
        let mut journal = Self { path, header, file, live, lines: 0, lock };
        journal.file = journal.rewrite();
        Ok((journal, records))
    }

    pub fn put(&mut self, record: Record) {
        let (id, line) = (record.hold.id, line(&Line::Put(record.into())));
        if self.live.get(&id) != Some(&line) {
            self.live.insert(id, line.clone());
            self.append(&line);
        }
    }

    pub fn remove(&mut self, id: HoldId) {
        if self.live.remove(&id).is_some() {
            self.append(&line(&Line::Drop(id)));
        }
    }

    /// Removes its files, and its directory unless that has others.
    pub fn destroy(self) -> linux::Result<()> {
        let dir = self.path.parent().unwrap_or(&self.path);
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if matches!(&*name, JOURNAL | LOCK | "holds.new") || name.starts_with(SET_ASIDE) {
                fs::remove_file(entry.path()).during("remove", entry.path())?;
            }
        }
        let _ = fs::remove_dir(dir);
        Ok(())
    }

    /// What is lost if the agent stops now, if anything.
    pub fn caveat(&self) -> Option<String> {
        let (cause, path) = (reason(self.file.as_ref().err()?), self.path.display());
        Some(format!(
            "cannot write {path} ({cause}): waiting jobs would not survive a restart of the agent"
        ))
    }

    fn append(&mut self, line: &[u8]) {
        self.lines += 1;
        let bloated = self.lines > SLACK + 2 * self.live.len();
        if !bloated && self.file.as_mut().is_ok_and(|file| file.write_all(line).is_ok()) {
            return;
        }
        self.rewrite_and_log();
    }

    /// Writes the journal if the last try failed.
    pub fn retry(&mut self) {
        if self.file.is_err() {
            self.rewrite_and_log();
        }
    }

    /// Writes the journal and takes the lock again, if either has been removed. Returns whether it did.
    pub fn restore(&mut self) -> bool {
        let lock = self.path.with_file_name(LOCK);
        if self.file.is_err() || (self.path.exists() && (lock.exists() || self.lock.is_none())) {
            return false;
        }
        warn!("{} or its lock was removed, and is made again", self.path.display());
        self.rewrite_and_log();
        self.lock = None;
        self.lock = private_file().open(lock).ok().filter(|file| file.try_lock().is_ok());
        self.file.is_ok()
    }

    fn rewrite_and_log(&mut self) {
        let was_writable = self.file.is_ok();
        self.file = self.rewrite();
        match self.caveat() {
            Some(caveat) if was_writable => error!("{caveat}"),
            None if !was_writable => info!("{} can be written again", self.path.display()),
            _ => {}
        }
    }

    fn rewrite(&mut self) -> io::Result<File> {
        let next = self.path.with_extension("new");
        let mut bytes = line(&self.header);
        self.live.values().for_each(|line| bytes.extend_from_slice(line));
        self.path.parent().map_or(Ok(()), make_dir)?;
        let _ = fs::remove_file(&next);
        let mut file = private_file().create_new(true).open(&next)?;
        // What did fit is of no use, and takes the last of a full disk.
        let written = file.write_all(&bytes).and_then(|()| fs::rename(&next, &self.path));
        written.inspect_err(|_| drop(fs::remove_file(&next)))?;
        self.lines = self.live.len();
        Ok(file)
    }
}

/// What the journal in `dir` has of this boot, and whether that is all. It takes no lock, and changes nothing.
pub fn peek(dir: &Path) -> (Vec<Record>, bool) {
    let (Ok(bytes), Ok(boot)) = (read_own(&dir.join(JOURNAL)), linux::boot_id()) else {
        return (Vec::new(), false);
    };
    let (stored, is_whole) = replay(&bytes, &boot);
    (records(stored), is_whole)
}

pub fn exists(dir: &Path) -> bool {
    dir.join(JOURNAL).exists()
}

/// With a full disk there is no lock, and that on the cgroup root has to do.
fn lock(dir: &Path) -> Result<Option<File>> {
    let (opened, dir) =
        (make_dir(dir).and_then(|()| private_file().open(dir.join(LOCK))), dir.display());
    let error = match opened.map(|file| file.try_lock().map(|()| file)) {
        Ok(Ok(file)) => return Ok(Some(file)),
        Ok(Err(TryLockError::WouldBlock)) => refuse!(
            "another agent is running on the state in {dir}; stop it, or give this one its own --state-dir, --socket and --cgroup-root"
        ),
        Ok(Err(TryLockError::Error(error))) | Err(error) => error,
    };
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Ok(None),
        _ => refuse!("cannot keep state in {dir}: {}; choose another --state-dir", reason(&error)),
    }
}

/// The records that a journal ends with, as far as it can be read, and whether that is to its end.
fn replay<'a>(journal: &'a [u8], boot: &str) -> (Vec<Stored<'a>>, bool) {
    let lines = journal.split_inclusive(|byte| *byte == b'\n').skip(1);
    match header_of(journal) {
        Some(header) if header.boot == boot && header.format == FORMAT => {}
        // No process outlives a boot.
        header => return (Vec::new(), header.is_some_and(|header| header.boot != boot)),
    }
    let (mut records, mut damaged) = (BTreeMap::new(), false);
    for line in lines {
        match serde_json::from_slice(line) {
            Ok(Line::Put(record)) => {
                drop(records.insert(record.hold.id, (record, line.trim_ascii_end())))
            }
            Ok(Line::Drop(id)) => drop(records.remove(&id)),
            Err(_) => damaged = true,
        }
    }
    (records.into_values().collect(), !damaged)
}

fn records(stored: Vec<Stored>) -> Vec<Record> {
    stored.into_iter().map(|(record, _)| *record).collect()
}

/// What an agent of a journal's own boot would take from it.
#[cfg(any(test, feature = "fuzz"))]
pub fn records_in(journal: &[u8]) -> Vec<Record> {
    header_of(journal).map(|header| records(replay(journal, &header.boot).0)).unwrap_or_default()
}

fn header_of(journal: &[u8]) -> Option<Header> {
    serde_json::from_slice(journal.split(|byte| *byte == b'\n').next()?).ok()
}

fn set_aside(journal: &Path, fault: &str, keep: fn(&Path, &Path) -> io::Result<()>) {
    let entries = journal.parent().and_then(|dir| fs::read_dir(dir).ok()).into_iter().flatten();
    let mut earlier: Vec<_> = entries.flatten().collect();
    earlier.retain(|entry| entry.file_name().to_string_lossy().starts_with(SET_ASIDE));
    earlier.sort_by_cached_key(|entry| entry.metadata().and_then(|file| file.modified()).ok());
    for entry in earlier.iter().rev().skip(MAX_SET_ASIDE - 1) {
        let _ = fs::remove_file(entry.path());
    }
    let (aside, shown) =
        (journal.with_file_name(format!("{SET_ASIDE}{}", linux::now().0)), journal.display());
    match keep(journal, &aside) {
        Ok(()) => warn!("{shown} {fault}; it is kept as {}", aside.display()),
        Err(error) => warn!("{shown} {fault}, and cannot be kept: {}", reason(&error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release wrote it: three holds, after a fourth came and went.
    const FORMAT_1: &[u8] =
        include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-1.jsonl"));
    const BOOT: &str = "fixture";
    const ROOT: &str = "holdover";

    fn open(journal: &[u8], boot: &str) -> (tempfile::TempDir, Journal, Vec<Record>) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(JOURNAL), journal).unwrap();
        let (journal, records) =
            Journal::open(dir.path(), boot.to_owned(), ROOT.to_owned()).unwrap();
        (dir, journal, records)
    }

    fn names(records: &[Record]) -> Vec<&str> {
        let mut names: Vec<_> =
            records.iter().map(|found| found.hold.request.name.as_str()).collect();
        names.sort_unstable();
        names
    }

    fn kept_aside(dir: &Path) -> Option<Vec<u8>> {
        let mut files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        files
            .find(|path| path.to_str().unwrap().contains(".bad-"))
            .map(|found| fs::read(found).unwrap())
    }

    #[test]
    fn format_1_opens_whole() {
        let (dir, _store, records) = open(FORMAT_1, BOOT);
        assert_eq!(names(&records), ["draining", "running", "waiting"]);
        assert_eq!(kept_aside(dir.path()), None);
        let set_xattr = records[0].clone().into_xattr();
        assert_eq!(Record::from_xattr(&set_xattr).as_ref(), records.first());
    }

    #[test]
    fn an_xattr_of_format_1_opens_whole() {
        let xattr = include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/xattr-1.json"));
        assert_eq!(Record::from_xattr(xattr).unwrap().into_xattr(), xattr);
    }

    #[test]
    fn format_1_with_pods_opens_whole() {
        assert_opens_whole(
            include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-1-pods.jsonl")),
            6,
        );
        assert_opens_whole(
            include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-1-managed.jsonl")),
            5,
        );
    }

    #[test]
    fn acquired_and_abandoned_holds_open_whole() {
        assert_opens_whole(
            include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-1-acquired.jsonl")),
            6,
        );
    }

    fn assert_opens_whole(journal: &[u8], count: usize) {
        let (dir, mut store, records) = open(journal, BOOT);
        assert_eq!((records.len(), kept_aside(dir.path())), (count, None));
        // A record that had lost something on the way in would be a new line.
        records.into_iter().for_each(|record| store.put(record));
        let lines = |bytes: &[u8]| {
            bytes
                .split(|found| *found == b'\n')
                .map(<[u8]>::to_vec)
                .collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(lines(&fs::read(dir.path().join(JOURNAL)).unwrap()), lines(journal));
    }

    #[test]
    fn a_damaged_journal_is_set_aside_and_its_good_lines_count() {
        let damaged = [FORMAT_1, b"{\"put\":{\"ho"].concat();
        let (dir, _store, records) = open(&damaged, BOOT);
        assert_eq!(records.len(), 3);
        assert_eq!(kept_aside(dir.path()), Some(damaged));
    }

    #[test]
    fn a_last_line_that_lacks_its_end_is_kept_apart_from_the_next() {
        let (dir, journal, records) = open(FORMAT_1.trim_ascii_end(), BOOT);
        drop(journal);
        assert_eq!(Journal::open(dir.path(), BOOT.to_owned(), ROOT.to_owned()).unwrap().1, records);
        assert_eq!((records.len(), kept_aside(dir.path())), (3, None));
    }

    #[test]
    fn another_boots_holds_are_gone() {
        assert_eq!(open(FORMAT_1, "later").2, []);
    }

    #[test]
    fn churn_does_not_grow_the_journal() {
        let (dir, mut journal, records) = open(FORMAT_1, BOOT);
        for _ in 0..3 * SLACK {
            journal.remove(records[0].hold.id);
            journal.put(records[0].clone());
        }
        drop(journal);
        assert!(fs::read_to_string(dir.path().join(JOURNAL)).unwrap().lines().count() < 2 * SLACK);
        assert_eq!(Journal::open(dir.path(), BOOT.to_owned(), ROOT.to_owned()).unwrap().1, records);
    }
}
