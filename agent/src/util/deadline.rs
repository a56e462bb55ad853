//! Runs what can block on a dead mount or a stuck task, and stops waiting for it.
//!
//! A thread that overruns cannot be cancelled. Until it returns, the same errand fails at once, so
//! that threads do not pile up behind one dead mount.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use resource_manager::UserId;
use tokio::sync::oneshot;

/// The most hung threads of one kind. Kinds are apart so that one user's paths starve nobody else.
const MAX_HUNG: usize = 64;
/// The time is waited in parts, so that a stop of the whole agent uses up only one.
const PARTS: u32 = 4;
/// How long a thread that has read about a caller waits for another.
const LINGER: Duration = Duration::from_millis(100);

type Errand = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Resolves a user's paths.
    Path(UserId),
    /// Reads about a user's process that has called.
    Caller(UserId),
    /// Reads about one process, for a decision.
    Process,
    /// The same, to show it.
    ProcessInfo,
    /// Part of a survey.
    Scan,
    /// Reads the node for the gate.
    Gate,
    /// Scans every process.
    ProcScan,
}

impl Kind {
    fn limit(self) -> Duration {
        Duration::from_secs(match self {
            Self::Caller(_) | Self::Process | Self::ProcessInfo | Self::Scan | Self::Gate => 2,
            Self::Path(_) => 10,
            Self::ProcScan => 60,
        })
    }
}

/// The errand did not finish in time, or could not be started.
#[derive(Debug, PartialEq, Eq)]
pub struct Overdue;

static HUNG: Mutex<Vec<(Kind, String, Weak<()>)>> = Mutex::new(Vec::new());

/// Runs `work` on a thread of its own. `subject` names what it could hang on.
pub async fn run_with_deadline<T: Send + 'static>(
    kind: Kind,
    subject: impl ToString,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::result::Result<T, Overdue> {
    let subject = subject.to_string();
    let hung = || super::lock(&HUNG);
    {
        let mut hung = hung();
        hung.retain(|(.., thread)| thread.strong_count() > 0);
        let alike = || hung.iter().filter(|(theirs, ..)| *theirs == kind);
        if alike().count() >= MAX_HUNG || alike().any(|(_, theirs, _)| *theirs == subject) {
            return Err(Overdue);
        }
    }
    let (done, mut result) = oneshot::channel();
    let alive = Arc::new(());
    let thread = Arc::downgrade(&alive);
    let errand = move || {
        let _alive = alive;
        let _ = done.send(work());
    };
    start(kind, Box::new(errand))?;
    // A task of its own, so that a hang is recorded even if the caller has stopped waiting.
    let outcome = tokio::spawn(async move {
        for _ in 0..PARTS {
            if let Ok(outcome) = tokio::time::timeout(kind.limit() / PARTS, &mut result).await {
                return outcome.ok();
            }
        }
        hung().push((kind, subject, thread));
        None
    });
    outcome.await.ok().flatten().ok_or(Overdue)
}

/// Every job has two callers, and a new thread costs more than reading about one. No other kind shares
/// a thread, since some change its credentials.
fn start(kind: Kind, errand: Errand) -> Result<(), Overdue> {
    static SPARE: LazyLock<(SyncSender<Errand>, Mutex<Receiver<Errand>>)> = LazyLock::new(|| {
        // With no buffer, a send succeeds only while a thread waits.
        let (offer, offered) = sync_channel(0);
        (offer, Mutex::new(offered))
    });
    let shares = matches!(kind, Kind::Caller(_));
    let errand = match shares {
        true => match SPARE.0.try_send(errand) {
            Ok(()) => return Ok(()),
            Err(TrySendError::Full(errand) | TrySendError::Disconnected(errand)) => errand,
        },
        false => errand,
    };
    let next = move || SPARE.1.try_lock().ok().filter(|_| shares)?.recv_timeout(LINGER).ok();
    let run = move || [errand].into_iter().chain(std::iter::from_fn(next)).for_each(|it| it());
    std::thread::Builder::new().name("errand".into()).spawn(run).map(drop).map_err(|_| Overdue)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_hung_errand_blocks_only_its_own_kind_and_subject_until_it_returns() {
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
}
