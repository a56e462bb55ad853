//! What the commands that wait share: their timeout, and their progress messages.

use std::convert::Infallible;
use std::sync::Once;
use std::time::Duration;

use holdover_api::v1::why_request::Subject;
use holdover_api::{Api, Client, Error, render};
use tokio::time::{Instant, sleep, timeout};

use super::{Exit, Failure, Result};
use crate::util::text::say;
use crate::util::units::brief;

/// The agent decides when a wait has timed out. The client allows it this much longer to say so.
const TIMEOUT_SLACK: Duration = Duration::from_secs(3);
/// How long the agent has to answer with `--no-wait`.
const NO_WAIT_TIMEOUT: Duration = Duration::from_secs(30);
pub const FIRST_REMINDER: Duration = Duration::from_secs(1);

/// The delays between progress messages grow, so that a day's wait does not fill a log.
pub fn next_reminder(previous: Duration) -> Duration {
    (previous * 2).clamp(Duration::from_secs(10), Duration::from_secs(600))
}

/// When a wait began, and how long it may last. With no `timeout`, it lasts for ever.
#[derive(Clone, Copy)]
pub struct WaitTimer {
    pub began: Instant,
    pub timeout: Option<Duration>,
}

impl WaitTimer {
    pub fn start(timeout: Option<Duration>) -> Self {
        Self { began: Instant::now(), timeout }
    }

    pub fn left(self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.began.elapsed()))
    }

    pub fn has_expired(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    pub fn waited(self) -> String {
        brief(self.began.elapsed())
    }

    pub fn gave_up(self, why: &str) -> Failure {
        Failure::new(Exit::GaveUp, format!("gave up after {}: {why}", self.waited()))
    }

    /// Ends `wait` soon after the timeout, even if the agent hangs.
    pub async fn limit<T>(self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = match self.timeout {
            None => Duration::MAX,
            Some(Duration::ZERO) => NO_WAIT_TIMEOUT,
            Some(timeout) => timeout.saturating_add(TIMEOUT_SLACK),
        };
        timeout(limit, wait).await.map_err(|_| self.gave_up("the agent does not answer"))?
    }
}

/// Connects. Only with a `limit` does it wait for an agent that is not running.
pub async fn connect(client: &Client, limit: Option<Duration>) -> Result<Api, Error> {
    let once = Once::new();
    let report = || once.call_once(|| say("waiting: the agent is not running"));
    client.connect_within(limit.unwrap_or_default(), report).await
}

/// Says now and then why a hold is not released yet.
pub async fn report_drain(client: &Client, id: &str) -> Infallible {
    let timer = WaitTimer::start(None);
    let mut delay = FIRST_REMINDER;
    loop {
        sleep(delay).await;
        delay = next_reminder(delay);
        let waited = timer.waited();
        match client.why(Subject::Word(id.to_owned()), true).await {
            Ok(answer) => {
                let Some(hold) = answer.holds.first() else { continue };
                say(format!("not released after {waited}: {}", render::release_delay(hold)));
            }
            Err(error) => say(format!("release not confirmed after {waited}: {error}")),
        }
    }
}
