//! The agent's log, on stderr.

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::format::debug_fn;

use crate::text::printable;

/// Lines that can wait for a stalled stderr. Beyond that they are dropped: a log must not stop a handover.
const BACKLOG: usize = 4096;

/// The guard writes what is left when it is dropped.
pub fn start() -> WorkerGuard {
    let (log, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(std::io::stderr());
    // Whatever a message quotes, it is one line of text.
    let text = debug_fn(|line, _, value| line.write_str(&printable(format_args!("{value:?}"))));
    tracing_subscriber::fmt().with_target(false).fmt_fields(text).with_writer(log).init();
    guard
}
