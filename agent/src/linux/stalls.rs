//! Runs a scan of procfs, and runs it again without each process on which it hangs.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::util::deadline::{Kind, run_with_deadline};
use crate::util::lock;
use crate::util::text::list;

/// A scan that makes no step for this long hangs on the process that it has come to.
const STALL: Duration = Duration::from_secs(1);
const MAX_HUNG: usize = 32;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Stalled {
    #[error("procfs does not answer for pid {}", list(.0))]
    Hung(BTreeSet<u32>),
    #[error("the scan of procfs does not end")]
    Overdue,
}

/// How far a scan has come, so that a hang can be told from a long scan, and explained.
#[derive(Default)]
pub struct Position {
    pid: AtomicU32,
    steps: AtomicU32,
}

impl Position {
    /// The scan has come to this process or, with 0, reads none.
    pub fn enter(&self, pid: u32) {
        self.pid.store(pid, Ordering::Relaxed);
        self.step();
    }

    pub fn step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }
}

/// Where each hung scan of one kind stands, for as long as it hangs.
#[derive(Default)]
pub struct Stalls(Mutex<Vec<Weak<Position>>>);

impl Stalls {
    /// `scan` is given the processes that it must not read, and its position to keep up.
    pub async fn run<T: Send + 'static>(
        &self,
        kind: &str,
        scan: impl Fn(&BTreeSet<u32>, &Position) -> T + Clone + Send + 'static,
    ) -> Result<T, Stalled> {
        loop {
            lock(&self.0).retain(|scan| scan.strong_count() > 0);
            let hung: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
            let skip: BTreeSet<_> = hung.iter().map(|at| at.pid.load(Ordering::Relaxed)).collect();
            if hung.len() >= MAX_HUNG {
                return Err(Stalled::Hung(skip));
            }
            let (scan, position) = (scan.clone(), Arc::<Position>::default());
            let (watched, subject) = (Arc::downgrade(&position), format!("{kind} {skip:?}"));
            tokio::select! {
                outcome = run_with_deadline(Kind::ProcScan, subject, move || scan(&skip, &position)) => {
                    return outcome.map_err(|_| Stalled::Overdue);
                }
                () = stalls(&watched) => lock(&self.0).push(watched),
            }
        }
    }
}

/// Returns when a scan has made no step on one process for [`STALL`].
async fn stalls(scan: &Weak<Position>) {
    let read =
        |at: Arc<Position>| (at.pid.load(Ordering::Relaxed), at.steps.load(Ordering::Relaxed));
    loop {
        let before = scan.upgrade().map(read).filter(|(pid, _)| *pid != 0);
        tokio::time::sleep(STALL).await;
        if before.is_some() && scan.upgrade().map(read) == before {
            return;
        }
    }
}
