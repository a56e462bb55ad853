//! What every layer uses: text, units, threads and deadlines.

mod current;
pub mod deadline;
pub mod failure;
mod output;
pub mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use holdover_api::{text, units};

pub use self::current::Current;
pub use self::output::Output;

/// A lock whose holder panicked is as good as any: in a release build, the agent has ended by then.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sets a watched value, and wakes its readers only if that is a change.
pub fn publish<T: PartialEq>(to: &tokio::sync::watch::Sender<T>, value: T) {
    to.send_if_modified(|old| std::mem::replace(old, value) != *old);
}
