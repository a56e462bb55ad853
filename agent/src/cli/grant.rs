//! Waits for a grant across restarts of the agent, and says on stderr what it is waiting for.

use std::time::Duration;

use backon::BackoffBuilder;
use holdover_api::v1::enter_response::Step;
use holdover_api::v1::{Cause, EnterResponse, Over, Start};
use holdover_api::{Api, BACKOFF, Client, Error};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Response, Status, Streaming};

use super::waiting::{WaitTimer, next_reminder};
use super::{Exit, Failure, Result};
use crate::util::text::say;

const MIN_MESSAGE_GAP: Duration = Duration::from_secs(1);
/// The client gives up this much later than the agent would, so that the agent counts the timeout.
const GIVE_UP_DELAY: Duration = Duration::from_secs(1);
const NOT_RUNNING: &str = "the agent is not running";

type Steps = Streaming<EnterResponse>;

/// One wait, over as many connections as it takes.
pub struct GrantWait<'a> {
    client: &'a Client,
    timer: WaitTimer,
    /// The agent may be applying an earlier caller's timeout to the hold, so the client applies its own.
    pub hold_is_shared: bool,
    /// Nobody is watching, so nothing is said until the wait has failed.
    pub is_quiet: bool,
    /// A connection for the first attempt.
    pub connection: Option<Api>,
    reason: String,
    /// The reason that was last printed, and when.
    reported: Option<(String, Instant)>,
    reminder_delay: Duration,
}

impl<'a> GrantWait<'a> {
    pub fn new(client: &'a Client, timer: WaitTimer) -> Self {
        Self {
            client,
            timer,
            hold_is_shared: false,
            is_quiet: false,
            connection: None,
            reason: String::new(),
            reported: None,
            reminder_delay: Duration::ZERO,
        }
    }

    /// `call` is `Enter` or `Acquire`. It is made again on each new connection.
    pub async fn run(
        &mut self,
        call: impl AsyncFn(&mut Api) -> Result<Response<Steps>, Status>,
        is_orphaned: impl Fn() -> bool,
    ) -> Result<Start> {
        let mut delays = BACKOFF.build();
        loop {
            let attempt = async {
                let mut api = match self.connection.take() {
                    Some(api) => api,
                    None => self.client.connect().await?,
                };
                call(&mut api).await.map_err(|status| self.client.error(&status))
            };
            let cause = match attempt.await {
                Ok(steps) => {
                    delays = BACKOFF.build();
                    match self.receive(steps.into_inner()).await {
                        Err(failure) if failure.exit == Exit::Unreachable => NOT_RUNNING.to_owned(),
                        decided => return decided,
                    }
                }
                Err(Error::LimitReached(limit)) => limit,
                Err(error) if error.is_unreachable() => NOT_RUNNING.to_owned(),
                Err(error) => return Err(error.into()),
            };
            if self.timer.has_expired() {
                return Err(self.timer.gave_up(&cause));
            }
            if is_orphaned() {
                return Err(
                    self.not_started(&Over { cause: Cause::Orphaned.into(), ..Over::default() })
                );
            }
            self.reason = format!("{cause}; the job keeps its place");
            if self.next_report().is_some_and(|due| due <= Instant::now()) {
                self.report();
            }
            sleep(delays.next().unwrap_or_default()).await;
        }
    }

    async fn receive(&mut self, mut steps: Steps) -> Result<Start> {
        loop {
            let give_up_in = match self.timer.left() {
                Some(left) if self.hold_is_shared && !self.reason.is_empty() => left,
                _ => Duration::MAX,
            };
            let due = self.next_report();
            let reply = tokio::select! {
                biased;
                reply = steps.message() => reply.map_err(|status| self.client.error(&status))?,
                () = sleep(give_up_in.saturating_add(GIVE_UP_DELAY)) => return Err(self.timer.gave_up(&self.reason)),
                () = sleep_until(due.unwrap_or(self.timer.began)), if due.is_some() => {
                    self.report();
                    continue;
                }
            };
            match reply.ok_or_else(|| self.client.disconnected())?.step {
                Some(Step::Waiting(waiting)) => {
                    let reasons = waiting.obstacles.into_iter().map(|obstacle| obstacle.reason);
                    self.reason = Vec::from_iter(reasons).join("; ");
                }
                Some(Step::Start(start)) => {
                    if self.reported.is_some() {
                        say(format!("starting after {}", self.timer.waited()));
                    }
                    return Ok(start);
                }
                Some(Step::Over(over)) => return Err(self.not_started(&over)),
                // A step that only a newer agent knows.
                None => {}
            }
        }
    }

    fn not_started(&self, over: &Over) -> Failure {
        let why = if over.detail.is_empty() { over.cause().phrase() } else { &over.detail };
        match over.cause() {
            Cause::GaveUp => self.timer.gave_up(why),
            _ => Failure::refused(format!("the job did not start: {why}")),
        }
    }

    /// When the next progress message is due, if there is one.
    fn next_report(&self) -> Option<Instant> {
        match &self.reported {
            _ if self.is_quiet
                || self.reason.is_empty()
                || self.timer.timeout == Some(Duration::ZERO) =>
            {
                None
            }
            None => Some(self.timer.began),
            Some((reason, at)) if *reason != self.reason => Some(*at + MIN_MESSAGE_GAP),
            Some((_, at)) => Some(*at + self.reminder_delay),
        }
    }

    fn report(&mut self) {
        match self.reported {
            None => say(format!("waiting: {}", self.reason)),
            Some(_) => say(format!("waiting for {} now: {}", self.timer.waited(), self.reason)),
        }
        self.reported = Some((self.reason.clone(), Instant::now()));
        self.reminder_delay = next_reminder(self.reminder_delay);
    }
}
