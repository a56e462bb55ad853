//! The agent's log, on stderr: a line of text, or of JSON, for each message.

use std::fmt;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::linux::{timestamp, wall_micros};
use crate::util::Output;
use crate::util::text::{printable, printable_json};

/// Lines that can wait for a stalled stderr. Beyond that they are dropped: a log must not stop a handover.
const BACKLOG: usize = 4096;

/// The guard writes what is left when it is dropped.
pub fn start(format: Output) -> WorkerGuard {
    let (log, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(std::io::stderr());
    // Whatever a message quotes, it is one line of text. It says all that its fields do.
    let text = debug_fn(|line, field, value| match field.name() {
        "message" => line.write_str(&printable(format_args!("{value:?}"))),
        _ => Ok(()),
    });
    let log = tracing_subscriber::fmt().with_target(false).fmt_fields(text).with_writer(log);
    match format {
        Output::Text => log.init(),
        Output::Json => log.event_format(Json).init(),
    }
    guard
}

/// Unlike the subscriber's own, it escapes what would reorder a line.
struct Json;

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut line: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields(Map::new());
        fields.0.insert("time".into(), timestamp(wall_micros()).into());
        fields.0.insert("level".into(), event.metadata().level().as_str().to_lowercase().into());
        event.record(&mut fields);
        writeln!(line, "{}", printable_json(&Value::Object(fields.0).to_string()))
    }
}

struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }
}
