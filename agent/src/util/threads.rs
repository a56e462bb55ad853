//! Threads, each with a runtime of its own, so that a load on one cannot hold up another.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::util::failure::{Failure, Result};
use crate::util::text::reason;

const MAX_WORKERS: usize = 8;

/// Runs `work` on this thread alone, and does not wait for what it left blocked in other threads.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_WORKERS)
        .thread_keep_alive(Duration::MAX)
        .build()
        .map_err(|error| Failure::cannot("start", reason(&error)))?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// Starts a worker, which then stays. When a fork storm has taken every pid, it is what ends the storm.
pub fn keep_a_worker() {
    tokio::task::spawn_blocking(|| ());
}

/// Runs `work` on a new thread. The future that is returned tells how it ended, and need not be awaited.
pub fn aside(
    name: &'static str,
    work: impl Future<Output = Result> + Send + 'static,
) -> Result<impl Future<Output = Result>> {
    let (ended, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name(name.into());
    let spawned = thread.spawn(move || drop(ended.send(block_on(work))));
    spawned.map_err(|error| Failure::cannot("start a thread", reason(&error)))?;
    let died = move |_| Failure::refused(format!("the {name} thread died"));
    Ok(async move { outcome.await.map_err(died)? })
}
