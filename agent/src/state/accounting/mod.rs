//! What became of each job, and what each user's jobs had: in memory, and in a file of JSON lines.
//!
//! A thread of its own reads and writes the file, so that a slow disk holds up no decision. Whatever it cannot
//! append, it makes up for by writing the file anew.

mod book;
mod job;
mod weeks;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::iter;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tracing::warn;

pub use self::book::Book;
use self::book::{KEPT, Line};
pub use self::job::{JobEntry, JobState};
pub use self::weeks::{ResourceSeconds, Week};
use super::files;
use crate::linux::malloc::trim;
use crate::util::lock;
use crate::util::text::reason;

/// The format is in the name, so that a release with another leaves it alone.
const FILE: &str = "accounting-v1.jsonl";
/// The file is written anew when so much has been appended.
const APPENDED_BYTES: usize = 4 << 20;
const RETRY: Duration = Duration::from_secs(10);
const LOAD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Shared {
    book: Book,
    /// `None` if the file is to be written anew.
    unwritten: Option<Vec<Arc<JobEntry>>>,
    /// The writer drops it once all that was put before it is written.
    closing: Option<SyncSender<()>>,
}

#[derive(Clone)]
pub struct Accounting {
    shared: Arc<Mutex<Shared>>,
    wake: SyncSender<()>,
    is_loaded: watch::Receiver<bool>,
}

impl Accounting {
    /// The writer reads the file at the first [`Self::flush`], and gives `on_load` what was in it.
    pub fn open(dir: &Path, on_load: impl FnOnce(&Book) + Send + 'static) -> io::Result<Self> {
        let ((wake, woken), (loaded, is_loaded)) = (sync_channel(1), watch::channel(false));
        let shared = Arc::<Mutex<Shared>>::default();
        let writer = Writer { path: dir.join(FILE), shared: shared.clone(), appended: 0 };
        std::thread::Builder::new()
            .name("accounting".into())
            .spawn(move || writer.run(&woken, &loaded, on_load))?;
        Ok(Self { shared, wake, is_loaded })
    }

    /// A job that still waits is stored only once.
    pub fn put(&self, job: JobEntry) {
        let Shared { book, unwritten, .. } = &mut *lock(&self.shared);
        if job.state == JobState::Unfinished
            && job.started_us.is_none()
            && book.unfinished(job.id).is_some()
        {
            return;
        }
        let job = Arc::new(job);
        book.add(job.clone());
        unwritten.take_if(|all| all.len() >= KEPT);
        unwritten.iter_mut().for_each(|all| all.push(job.clone()));
    }

    /// Has what was put written. Every unfinished job must have been put before the first call.
    pub fn flush(&self) {
        let _ = self.wake.try_send(());
    }

    /// Waits for what is yet to be written, but no longer than `patience`.
    pub fn close(&self, patience: Duration) {
        let (done, written) = sync_channel(1);
        lock(&self.shared).closing = Some(done);
        self.flush();
        let _ = written.recv_timeout(patience);
    }

    /// Waits for the file to have been read. Returns whether it has.
    pub async fn loaded(&self) -> bool {
        let mut is_loaded = self.is_loaded.clone();
        matches!(
            tokio::time::timeout(LOAD_TIMEOUT, is_loaded.wait_for(|loaded| *loaded)).await,
            Ok(Ok(_))
        )
    }

    /// The engine waits for `read`, so it must be quick.
    pub fn read<T>(&self, read: impl FnOnce(&Book) -> T) -> T {
        read(&lock(&self.shared).book)
    }

    /// Removes the file, and its directory unless that has others.
    pub fn destroy(dir: &Path) {
        files::remove(&dir.join(FILE));
        let _ = fs::remove_dir(dir);
    }
}

struct Writer {
    path: PathBuf,
    shared: Arc<Mutex<Shared>>,
    appended: usize,
}

impl Writer {
    fn run(
        mut self,
        woken: &Receiver<()>,
        loaded: &watch::Sender<bool>,
        on_load: impl FnOnce(&Book),
    ) {
        let Ok(()) = woken.recv() else { return };
        // A file that cannot be read must not be replaced.
        let mut stored = self.insist("read", Self::load);
        stored.lose_all_but(&lock(&self.shared).book);
        on_load(&stored);
        {
            let mut shared = lock(&self.shared);
            stored.merge(&shared.book);
            (shared.book, shared.unwritten) = (stored, None);
        }
        loaded.send_replace(true);
        for () in iter::once(()).chain(woken) {
            let closing = lock(&self.shared).closing.take();
            self.insist("write", Self::write);
            drop(closing);
        }
    }

    fn insist<T>(&mut self, operation: &str, attempt: impl Fn(&mut Self) -> io::Result<T>) -> T {
        let mut has_warned = false;
        loop {
            match attempt(self) {
                Ok(value) => return value,
                Err(_) if has_warned => {}
                Err(error) => warn!(
                    "cannot {operation} {}, and will try again: {}",
                    self.path.display(),
                    reason(&error)
                ),
            }
            has_warned = true;
            std::thread::sleep(RETRY);
        }
    }

    fn load(&mut self) -> io::Result<Book> {
        match files::read_own(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Book::default()),
            read => Ok(Book::parse(&read?)),
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let unwritten = lock(&self.shared).unwritten.replace(Vec::new());
        if self.appended < APPENDED_BYTES && unwritten.is_some_and(|jobs| self.append(jobs).is_ok())
        {
            return Ok(());
        }
        let book = {
            let mut shared = lock(&self.shared);
            shared.unwritten = Some(Vec::new());
            shared.book.clone()
        };
        let bytes = Vec::from_iter(book.lines().flat_map(|line| files::line(&line)));
        let written = if bytes.is_empty() { Ok(()) } else { files::replace(&self.path, &bytes) };
        // This also gives back what reading the file took.
        drop((book, bytes));
        trim();
        self.appended = if written.is_ok() { 0 } else { APPENDED_BYTES };
        written
    }

    /// Fails if the file has been removed.
    fn append(&mut self, jobs: Vec<Arc<JobEntry>>) -> io::Result<()> {
        let bytes = Vec::from_iter(jobs.into_iter().flat_map(|job| files::line(&Line::Job(job))));
        self.appended += bytes.len();
        File::options()
            .append(true)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&self.path)?
            .write_all(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use resource_manager::{HoldId, UserId};

    use super::book::tests::FORMAT_1;
    use super::*;

    #[test]
    fn closing_waits_for_a_writer_that_is_behind() {
        let job = Book::parse(FORMAT_1).find(UserId(1000), "train").unwrap().clone();
        let dir = tempfile::tempdir().unwrap();
        let accounting = Accounting::open(dir.path(), |_| ()).unwrap();
        for id in 0..1000 {
            accounting.put(JobEntry { id: HoldId(id), ..(*job).clone() });
            accounting.flush();
        }
        accounting.close(Duration::MAX);
        let stored = Book::parse(&fs::read(dir.path().join(FILE)).unwrap());
        assert_eq!(stored.finished().count(), 1000);
    }
}
