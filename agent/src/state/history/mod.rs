//! The history on disk: events, and samples for the timeline, in two files of JSON lines.
//!
//! A thread of its own writes them, so that a slow disk holds up no decision. When the newer file is
//! full it replaces the older, and the next begins with a sample of each unfinished hold.

mod event;
mod sample;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use resource_manager::{HoldId, MAX_HOLDS};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::warn;

pub use self::event::{Entry, EventKind, Source};
pub use self::sample::{Lanes, Sample, State};
use super::files::{line, make_dir, private_file, read_own};
use crate::linux::wall_micros;
use crate::util::failure::Failure;
use crate::util::text::reason;

/// The format is in the names, so that a release with another leaves these alone. The older comes first.
const FILES: [&str; 2] = ["history-v1.old.jsonl", "history-v1.jsonl"];
const FILE_BYTES: u64 = 4 << 20;
/// Lines that can wait for the disk. A start has two for each hold.
const BACKLOG: usize = 4 * MAX_HOLDS;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Times are microseconds since 1970.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Event(Arc<Entry>),
    Sample(Arc<Sample>),
    Finished(u64, HoldId),
    Started(u64),
    Stopped(u64),
    /// Lines before this were lost. A sample of each unfinished hold follows.
    Gap(u64),
}

impl Line {
    /// A line that a crash or a full disk has cut short is left out.
    pub fn all_in(text: &[u8]) -> impl Iterator<Item = Self> {
        text.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
    }
}

/// The last sample of each unfinished hold.
type Latest = BTreeMap<HoldId, Arc<Sample>>;

enum Message {
    Write(Line),
    /// Lines were dropped, and this is where each hold stands now.
    CatchUp(Latest),
    Read(oneshot::Sender<Vec<u8>>),
    Stop(SyncSender<()>),
}

pub struct HistoryLog {
    messages: SyncSender<Message>,
    latest: Latest,
    /// The writer was too far behind to take a line.
    dropped: bool,
}

/// The history as it was when it was asked for.
pub struct Copy(oneshot::Receiver<Vec<u8>>);

impl Copy {
    pub async fn text(self) -> Option<Vec<u8>> {
        tokio::time::timeout(TIMEOUT, self.0).await.ok()?.ok()
    }
}

impl HistoryLog {
    pub fn open(dir: PathBuf) -> Result<Self, Failure> {
        let (messages, taken) = sync_channel(BACKLOG);
        let writer = Writer { dir, file: None, room: 0, latest: Latest::new(), has_gap: false };
        let thread = std::thread::Builder::new().name("history".into()).spawn(|| writer.run(taken));
        thread.map_err(|error| Failure::cannot("start a thread", reason(&error)))?;
        let mut log = Self { messages, latest: Latest::new(), dropped: false };
        log.write(Line::Started(wall_micros()));
        Ok(log)
    }

    pub fn event(&mut self, entry: Arc<Entry>) {
        self.write(Line::Event(entry));
    }

    /// Keeps it if it says something new.
    pub fn sample(&mut self, mut sample: Sample) {
        if let Some(before) = self.latest.get(&sample.id).filter(|last| last.is_like(&sample)) {
            if sample.detail.is_empty() || sample.detail == before.detail {
                return;
            }
            sample.since_us = before.since_us;
        }
        let sample = Arc::new(sample);
        self.write(Line::Sample(sample.clone()));
        self.latest.insert(sample.id, sample);
    }

    pub fn finished(&mut self, at_us: u64, id: HoldId) {
        if self.latest.contains_key(&id) {
            self.write(Line::Finished(at_us, id));
            self.latest.remove(&id);
        }
    }

    fn write(&mut self, line: Line) {
        let send = |message| self.messages.try_send(message).is_ok();
        self.dropped = !((!self.dropped || send(Message::CatchUp(self.latest.clone())))
            && send(Message::Write(line)));
    }

    pub fn copy(&self) -> Copy {
        let (reply, text) = oneshot::channel();
        let _ = self.messages.try_send(Message::Read(reply));
        Copy(text)
    }

    /// Waits a moment for what is yet to be written.
    pub fn close(&self) {
        let (done, stopped) = sync_channel(1);
        let _ = self.messages.try_send(Message::Write(Line::Stopped(wall_micros())));
        let _ = self.messages.try_send(Message::Stop(done));
        let _ = stopped.recv_timeout(Duration::from_secs(1));
    }

    /// Removes its files, and their directory unless that has others.
    pub fn destroy(dir: &Path) {
        FILES.into_iter().for_each(|name| drop(fs::remove_file(dir.join(name))));
        let _ = fs::remove_dir(dir);
    }
}

struct Writer {
    dir: PathBuf,
    file: Option<File>,
    /// How many more bytes it takes.
    room: u64,
    latest: Latest,
    /// Lines have been lost since the last that was written.
    has_gap: bool,
}

impl Writer {
    fn run(mut self, messages: Receiver<Message>) {
        // Lines come in bunches. A writer that was woken for each would take turns with the engine on one CPU.
        let bunch = |first| {
            std::thread::sleep(Duration::from_millis(1));
            std::iter::once(first).chain(messages.try_iter())
        };
        for message in messages.iter().flat_map(bunch) {
            match message {
                Message::Write(line) => self.keep(line),
                Message::CatchUp(latest) => {
                    self.latest = latest;
                    self.lose("its disk is too slow");
                }
                Message::Read(reply) => drop(reply.send(self.read())),
                Message::Stop(done) => return drop(done),
            }
        }
    }

    fn keep(&mut self, new: Line) {
        let written = self.append(&line(&new));
        match new {
            Line::Sample(sample) => drop(self.latest.insert(sample.id, sample)),
            Line::Finished(_, id) => drop(self.latest.remove(&id)),
            _ => {}
        }
        if let Err(error) = written {
            self.lose(&format!("cannot write in {}: {}", self.dir.display(), reason(&error)));
        }
    }

    fn lose(&mut self, cause: &str) {
        if !self.has_gap {
            warn!("the history will have a gap: {cause}");
        }
        (self.file, self.has_gap) = (None, true);
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let is_removed = |file: &File| file.metadata().is_ok_and(|file| file.nlink() == 0);
        if self.file.as_ref().is_some_and(is_removed) {
            self.lose("its file was removed");
        }
        if self.file.is_some() && self.room == 0 {
            self.file = None;
            fs::rename(self.dir.join(FILES[1]), self.dir.join(FILES[0]))?;
        }
        let file = match self.file.take() {
            Some(file) => file,
            None => self.begin()?,
        };
        self.room = self.room.saturating_sub(bytes.len() as u64);
        self.file.insert(file).write_all(bytes).map(|()| self.has_gap = false)
    }

    /// Opens the newer file, and says in it where each hold stands.
    fn begin(&mut self) -> io::Result<File> {
        make_dir(&self.dir)?;
        let mut file = private_file().open(self.dir.join(FILES[1]))?;
        self.room = FILE_BYTES.saturating_sub(file.metadata()?.len());
        file.write_all(&self.latest_samples()).map(|()| file)
    }

    /// It begins with a newline, which ends a line that was cut short.
    fn latest_samples(&self) -> Vec<u8> {
        let gap = self.has_gap.then(|| Line::Gap(wall_micros()));
        let lines = gap.into_iter().chain(self.latest.values().cloned().map(Line::Sample));
        [b'\n'].into_iter().chain(lines.flat_map(|next| line(&next))).collect()
    }

    /// Ends with where each hold stands, even if none of that could be written.
    fn read(&self) -> Vec<u8> {
        let [old, new] = FILES.map(|name| read_own(&self.dir.join(name)).unwrap_or_default());
        [old, new, self.latest_samples()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &[u8] =
        include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/history-1.jsonl"));

    #[test]
    fn a_history_of_format_1_opens_whole() {
        let again: Vec<_> = Line::all_in(FORMAT_1).flat_map(|next| line(&next)).collect();
        assert_eq!(String::from_utf8_lossy(&again), String::from_utf8_lossy(FORMAT_1));
    }

    #[tokio::test]
    async fn the_history_is_bounded_and_keeps_the_start_of_what_goes_on() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = HistoryLog::open(dir.path().to_owned()).unwrap();
        let mut lines = Line::all_in(FORMAT_1);
        let Some(Line::Event(event)) = lines.find(|line| matches!(line, Line::Event(_))) else {
            panic!()
        };
        let Some(Line::Sample(sample)) = lines.find(|line| matches!(line, Line::Sample(_))) else {
            panic!()
        };
        log.write(Line::Sample(sample.clone()));
        for _ in 0..4 * FILE_BYTES / line(&event).len() as u64 {
            log.messages.send(Message::Write(Line::Event(event.clone()))).unwrap();
        }
        let (done, stopped) = sync_channel(1);
        log.messages.send(Message::Stop(done)).unwrap();
        let _ = stopped.recv();

        let text = FILES.map(|name| fs::read(dir.path().join(name)).unwrap()).concat();
        assert!(
            (FILE_BYTES..2 * FILE_BYTES + 4096).contains(&(text.len() as u64)),
            "{}",
            text.len()
        );
        let is_it = |line| matches!(line, Line::Sample(kept) if kept == sample);
        assert!(Line::all_in(&fs::read(dir.path().join(FILES[1])).unwrap()).any(is_it));
    }
}
