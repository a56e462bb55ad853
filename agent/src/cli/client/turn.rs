//! A wait for a grant, which says why it waits and goes on through the agent's restarts.

use std::time::Duration;

use holdover_api::v1::enter_response::Step;
use holdover_api::v1::{Cause, EnterResponse, Over, Start};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Response, Status, Streaming};

use super::{Api, Backoff, Client, Reminders};
use crate::util::failure::{Exit, Failure};
use crate::util::text::say;
use crate::util::units::brief;

/// The agent decides when a wait is over. This is how late it may be, if it is there but silent.
const SILENCE: Duration = Duration::from_secs(3);
/// The same for a caller who will not wait at all, and so has set no time for the answer.
const SILENCE_AT_ONCE: Duration = Duration::from_secs(30);
/// The least time between two messages about a wait.
const QUIET: Duration = Duration::from_secs(1);

type Steps = Result<Response<Streaming<EnterResponse>>, Status>;

/// The end of a wait, even if the agent hangs.
pub struct Limit {
    wait_timeout: Option<Duration>,
    began: Instant,
}

impl Limit {
    pub fn new(wait_timeout: Option<Duration>) -> Self {
        Self { wait_timeout, began: Instant::now() }
    }

    pub async fn on<T>(self, wait: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let limit = match self.wait_timeout {
            None => Duration::MAX,
            Some(Duration::ZERO) => SILENCE_AT_ONCE,
            Some(wait_timeout) => wait_timeout.saturating_add(SILENCE),
        };
        let waited = tokio::time::timeout(limit, wait).await;
        waited.unwrap_or_else(|_| Err(gave_up(self.began, "the agent does not answer")))
    }
}

pub fn gave_up(began: Instant, why: &str) -> Failure {
    Failure::new(Exit::GaveUp, format!("gave up after {}: {why}", brief(began.elapsed())))
}

/// One wait, over as many connections as it takes.
pub struct Turn<'a> {
    client: &'a Client,
    early: Option<Api>,
    wait_timeout: Option<Duration>,
    began: Instant,
    /// The hold may be an earlier caller's, and then the agent keeps to that one's patience.
    shared: bool,
    /// Why it waits now, and what was last said of that.
    reason: String,
    said: Option<(String, Instant)>,
    /// The limit that kept its last call out.
    crowded_out: Option<String>,
    reminders: Reminders,
    remind_at: Option<Instant>,
}

impl<'a> Turn<'a> {
    pub fn new(client: &'a Client, wait_timeout: Option<Duration>) -> Self {
        let reminders = Reminders::after(Duration::from_secs(10));
        Self {
            client,
            early: None,
            wait_timeout,
            began: Instant::now(),
            shared: false,
            reason: String::new(),
            said: None,
            crowded_out: None,
            reminders,
            remind_at: None,
        }
    }

    pub fn shared(self) -> Self {
        Self { shared: true, ..self }
    }

    pub fn limit(&self) -> Limit {
        Limit { wait_timeout: self.wait_timeout, began: self.began }
    }

    /// Makes the first connection before it is needed. If that fails, the wait tries again and says why.
    pub async fn connect_early(&mut self) {
        self.early = self.client.connect().await.ok();
    }

    /// `ask` makes the call on each new connection, and is told how much patience is left.
    pub async fn wait(
        &mut self,
        ask: impl AsyncFn(&mut Api, Option<Duration>) -> Steps,
        is_orphaned: impl Fn() -> bool,
    ) -> Result<Start, Failure> {
        let mut backoff = Backoff::default();
        loop {
            match self.listen(&ask, &mut backoff).await {
                Err(lost) if lost.exit == Exit::Unreachable => {}
                decided => return decided,
            }
            let cause = self.crowded_out.take().unwrap_or("the agent is not running".to_owned());
            if self.wait_timeout.is_some_and(|wait_timeout| self.began.elapsed() >= wait_timeout) {
                return Err(gave_up(self.began, &cause));
            }
            if is_orphaned() {
                return Err(Failure::refused(format!(
                    "the job did not start: {}",
                    Cause::Orphaned.phrase()
                )));
            }
            self.reason = format!("{cause}; the job keeps its place");
            if self.due().is_some_and(|due| due <= Instant::now()) {
                self.speak();
            }
            backoff.pause().await;
        }
    }

    async fn listen(
        &mut self,
        ask: impl AsyncFn(&mut Api, Option<Duration>) -> Steps,
        backoff: &mut Backoff,
    ) -> Result<Start, Failure> {
        let mut api = match self.early.take() {
            Some(api) => api,
            None => self.client.connect().await?,
        };
        let entered = ask(&mut api, self.left()).await;
        if let Some(limit) =
            entered.as_ref().err().filter(|it| it.code() == Code::ResourceExhausted)
        {
            self.crowded_out = Some(limit.message().to_owned());
            return Err(self.client.lost());
        }
        let mut steps = entered.map_err(|status| self.client.failure(&status))?.into_inner();
        *backoff = Backoff::default();
        loop {
            let due = self.due();
            // Later than the agent would decide, so that it is the one to count a wait that runs out.
            let overdue = self.left().filter(|_| self.shared && !self.reason.is_empty());
            let overdue = overdue.map(|left| left.saturating_add(QUIET));
            let reply = tokio::select! {
                biased;
                reply = steps.message() => reply.map_err(|status| self.client.failure(&status))?,
                () = sleep(overdue.unwrap_or(Duration::MAX)) => return Err(gave_up(self.began, &self.reason)),
                () = async { match due { Some(due) => sleep_until(due).await, None => sleep(Duration::MAX).await } } => {
                    self.speak();
                    continue;
                }
            };
            match reply.ok_or_else(|| self.client.lost())?.step {
                Some(Step::Waiting(waiting)) => {
                    let reasons: Vec<_> =
                        waiting.obstacles.into_iter().map(|it| it.reason).collect();
                    self.reason = reasons.join("; ");
                }
                Some(Step::Start(start)) => {
                    if self.said.is_some() {
                        say(format!("starting after {}", brief(self.began.elapsed())));
                    }
                    return Ok(start);
                }
                Some(Step::Over(over)) => return Err(self.turned_away(&over)),
                // From a newer agent.
                None => {}
            }
        }
    }

    fn left(&self) -> Option<Duration> {
        self.wait_timeout.map(|wait_timeout| wait_timeout.saturating_sub(self.began.elapsed()))
    }

    fn turned_away(&self, over: &Over) -> Failure {
        let why = if over.detail.is_empty() { over.cause().phrase() } else { &over.detail };
        match over.cause() {
            Cause::GaveUp => gave_up(self.began, why),
            _ => Failure::refused(format!("the job did not start: {why}")),
        }
    }

    /// When there is next something to say.
    fn due(&self) -> Option<Instant> {
        match &self.said {
            _ if self.reason.is_empty() || self.wait_timeout == Some(Duration::ZERO) => None,
            None => Some(self.began),
            Some((said, at)) if *said != self.reason => Some(*at + QUIET),
            Some(_) => self.remind_at,
        }
    }

    fn speak(&mut self) {
        let now = Instant::now();
        match self.said {
            None => say(format!("waiting: {}", self.reason)),
            Some(_) => {
                say(format!("waiting for {} now: {}", brief(self.began.elapsed()), self.reason))
            }
        }
        self.said = Some((self.reason.clone(), now));
        self.remind_at = Some(now + self.reminders.next());
    }
}
