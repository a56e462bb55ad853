//! Durations, as people write and read them.

use std::time::Duration;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration; write one such as 500ms, 30s, 2m or 1h")]
pub struct BadDuration(String);

/// Reads `500ms`, `30s`, `2m`, `1h 30m` or bare seconds, in any letter case.
pub fn parse_duration(text: &str) -> Result<Duration, BadDuration> {
    let lower = text.trim().to_lowercase();
    let seconds = lower.parse().ok().and_then(|secs| Duration::try_from_secs_f64(secs).ok());
    let span = seconds.or_else(|| humantime::parse_duration(&lower).ok());
    span.ok_or_else(|| BadDuration(text.to_owned()))
}

/// A duration in its two largest units.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        1..10 => format!("{:.1}s", span.as_secs_f64()),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86400, s / 3600 % 24),
    }
}

/// [`brief`] for the API's milliseconds.
pub fn brief_ms(millis: u64) -> String {
    brief(Duration::from_millis(millis))
}

/// Milliseconds for the API, rounded up so that a short time does not become none.
pub fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_forms() {
        for (text, ms) in [("500ms", 500), (" 30 S", 30_000), ("2M", 120_000), ("1.5", 1500)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in ["", "-1", "soon", "1e99", "nan", "inf", "5 parsecs"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn prints_two_units() {
        let shown = [20, 1500, 42_000, 61_000, 3_660_000, 90_000_000].map(brief_ms);
        assert_eq!(shown, ["20ms", "1.5s", "42s", "1m01s", "1h01m", "1d01h"]);
    }
}
