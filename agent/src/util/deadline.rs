//! Runs what can block on a dead mount or a stuck task, and stops waiting for it.
//!
//! A thread that overruns cannot be cancelled. Until it returns, the same task fails at once, so
//! that threads do not pile up behind one dead mount.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use resource_manager::UserId;
use tokio::sync::oneshot;

use super::lock;

/// The most hung threads of one kind. Kinds are counted separately so that one user's paths starve nobody else.
const MAX_HUNG: usize = 64;
/// The time is waited in parts, so that a stop of the whole agent uses up only one.
const PARTS: u32 = 4;
/// A new thread costs more than most tasks do, so this many stay for the next.
const MAX_IDLE: usize = 3;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Path(UserId),
    /// Reads about a user's process that has called.
    Caller(UserId),
    /// Reads about one process, for a decision.
    Process,
    /// The same, to show it.
    ProcessInfo,
    /// Part of a scan of devices and conditions.
    Scan,
    Gate,
    /// Reads or writes static pods' manifests.
    Manifests,
    /// Reads or writes what is out of service.
    Cordons,
    ProcScan,
}

impl Kind {
    fn limit(self) -> Duration {
        Duration::from_secs(match self {
            Self::Caller(_) | Self::Process | Self::ProcessInfo | Self::Scan | Self::Gate => 2,
            Self::Path(_) | Self::Manifests | Self::Cordons => 10,
            Self::ProcScan => 60,
        })
    }
}

/// The task did not finish in time, or could not be started.
#[derive(Debug, PartialEq, Eq)]
pub struct Overdue;

static HUNG: Mutex<Vec<(Kind, String, Weak<()>)>> = Mutex::new(Vec::new());
static IDLE: Mutex<Vec<SyncSender<Task>>> = Mutex::new(Vec::new());

/// Runs `work` on a thread that does nothing else meanwhile. `subject` names what it could hang on.
pub async fn run_with_deadline<T: Send + 'static>(
    kind: Kind,
    subject: impl ToString,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Overdue> {
    let subject = subject.to_string();
    {
        let mut hung = lock(&HUNG);
        hung.retain(|(.., thread)| thread.strong_count() > 0);
        let of_kind = || hung.iter().filter(|(other, ..)| *other == kind);
        if of_kind().count() >= MAX_HUNG || of_kind().any(|(_, other, _)| *other == subject) {
            return Err(Overdue);
        }
    }
    let (done, mut result) = oneshot::channel();
    let alive = Arc::new(());
    let thread = Arc::downgrade(&alive);
    let task = move || {
        let _alive = alive;
        let _ = done.send(work());
    };
    start(kind, Box::new(task))?;
    // A task of its own, so that a hang is recorded even if the caller has stopped waiting.
    let outcome = tokio::spawn(async move {
        for _ in 0..PARTS {
            if let Ok(outcome) = tokio::time::timeout(kind.limit() / PARTS, &mut result).await {
                return outcome.ok();
            }
        }
        lock(&HUNG).push((kind, subject, thread));
        None
    });
    outcome.await.ok().flatten().ok_or(Overdue)
}

fn start(kind: Kind, task: Task) -> Result<(), Overdue> {
    // Another user's path is read with that user's credentials, which the thread then keeps.
    let is_reusable = !matches!(kind, Kind::Path(user) if !user.is_root());
    if is_reusable && let Some(thread) = lock(&IDLE).pop() {
        return thread.send(task).map_err(|_| Overdue);
    }
    let run = move || {
        task();
        while is_reusable && let Some(task) = next_task() {
            task();
        }
    };
    std::thread::Builder::new().name("deadline".into()).spawn(run).map(drop).map_err(|_| Overdue)
}

/// Waits among the idle threads, unless there are enough.
fn next_task() -> Option<Task> {
    let (sender, tasks) = sync_channel(1);
    Some(lock(&IDLE)).filter(|idle| idle.len() < MAX_IDLE)?.push(sender);
    tasks.recv().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_hung_task_blocks_only_its_own_kind_and_subject_until_it_returns() {
        let (release, hang) = std::sync::mpsc::channel::<()>();
        assert!(run_with_deadline(Kind::Process, "dead", move || hang.recv()).await.is_err());
        assert_eq!(run_with_deadline(Kind::Process, "dead", || 1).await, Err(Overdue));
        assert_eq!(run_with_deadline(Kind::Process, "well", || 1).await, Ok(1));
        assert_eq!(run_with_deadline(Kind::Caller(UserId(1)), "dead", || 1).await, Ok(1));
        drop(release);
        while run_with_deadline(Kind::Process, "dead", || 1).await.is_err() {
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test]
    async fn a_thread_that_has_read_a_users_path_runs_nothing_else() {
        let run = |kind| run_with_deadline(kind, "", || std::thread::current().id());
        let mut used = Vec::new();
        for kind in [Kind::Scan, Kind::Path(UserId(1)), Kind::Path(UserId(0))].repeat(20) {
            let thread = run(kind).await.unwrap();
            assert!(!used.contains(&thread));
            used.extend((kind == Kind::Path(UserId(1))).then_some(thread));
        }
    }
}
