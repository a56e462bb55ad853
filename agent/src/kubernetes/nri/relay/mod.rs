//! The supervisor's part of the gate. It keeps the connection to the runtime, whatever becomes of the agent.
//!
//! The runtime waits for each reply under a node-wide lock. Past its deadline, or with no connection, it lets the
//! container through. So each call is answered in time: by the agent if it can be, and else by the [`Fallback`].

mod agent;
mod call;
mod connection;
mod fallback;
pub mod handover;
mod list;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::{Fuse, FusedFuture, FutureExt, OptionFuture};
use tokio::sync::{Mutex, Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

pub use self::agent::Lost;
use self::agent::Question;
use self::call::Call;
pub use self::connection::Connection;
use self::connection::{Disconnected, View, next_call};
use self::fallback::Absence;
pub use self::fallback::Fallback;
use super::api::{self, Event};
use super::reply::{Answer, LATE};

/// For how long containers are refused while the agent decides on none.
pub const MAX_ABSENCE: Duration = Duration::from_secs(120);
/// For this long after the agent has gone, each call waits a little for the next one.
const RESTART_TIME: Duration = Duration::from_secs(5);

pub const NOT_CONNECTED: &str = "it has yet to connect";
/// If a runtime takes longer to list its containers, the agent asks it through CRI.
const USUAL_LIST_TIME: Duration = Duration::from_millis(200);
/// One that takes longer than this is waiting for something.
const LIST_TIME: Duration = Duration::from_secs(10);
const NOT_LISTED: &str =
    "the runtime waits for a container that it is stopping, and starts none until that has exited";

/// Containers pass ungated between tries, and a try costs one system call, so the pauses are short.
const RECONNECT: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(250))
    .without_max_times();
/// After a runtime has turned the plugin down. Each registration holds up its containers.
const AFTER_REFUSAL: ExponentialBuilder = RECONNECT.with_max_delay(Duration::from_secs(10));

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    /// The agent knows all that the supervisor does, and takes calls.
    Up,
    Away {
        since: Instant,
    },
}

pub struct Relay {
    pub fallback: Fallback,
    /// Or why there is no connection.
    view: RefCell<Result<View, api::Disconnected>>,
    /// The view has changed in a way of which the agent has not heard.
    is_stale: Cell<bool>,
    changed: Notify,
    is_postponed: watch::Sender<bool>,
    presence: watch::Sender<Presence>,
    /// When an agent last did its work, if none has since.
    down_since: Cell<Option<Instant>>,
    has_worked: Cell<bool>,
    questions: mpsc::UnboundedSender<Question>,
    unanswered: Mutex<mpsc::UnboundedReceiver<Question>>,
}

impl Relay {
    pub fn new(fallback: Fallback) -> Self {
        let (questions, unanswered) = mpsc::unbounded_channel();
        Self {
            fallback,
            view: RefCell::new(Err(down(NOT_CONNECTED))),
            is_stale: Cell::new(false),
            changed: Notify::new(),
            is_postponed: watch::Sender::new(false),
            presence: watch::Sender::new(Presence::Away { since: Instant::now() }),
            down_since: Cell::new(None),
            has_worked: Cell::new(false),
            questions,
            unanswered: Mutex::new(unanswered),
        }
    }

    /// Answers the runtime for as long as `work` runs. It stops between two calls, and gives the connection back.
    pub async fn serve<T>(
        &self,
        inherited: Option<Connection>,
        work: impl Future<Output = T>,
    ) -> (T, Option<Connection>) {
        self.down_since.set(Some(Instant::now()));
        let done = Notify::new();
        let work = work.inspect(|_| done.notify_one());
        tokio::join!(work, self.answer_until(inherited, &done))
    }

    /// It does not connect until [`Self::resume`].
    pub fn postpone(&self, why: String) {
        self.is_postponed.send_replace(true);
        self.explain(down(why));
    }

    pub fn resume(&self) {
        self.is_postponed.send_replace(false);
    }

    pub fn is_connected(&self) -> bool {
        self.view.borrow().is_ok()
    }

    /// For how long no agent has done its work. `None` if none ever has.
    pub fn absence(&self) -> Option<Duration> {
        self.has_worked
            .get()
            .then(|| self.down_since.get().map_or(Duration::ZERO, |since| since.elapsed()))
    }

    /// Returns when the agent takes calls or, with `false`, when it does not.
    pub async fn agent_is_up(&self, is_up: bool) {
        let _ = self.presence.subscribe().wait_for(|now| (*now == Presence::Up) == is_up).await;
    }

    /// Whether no agent has done its work for [`MAX_ABSENCE`].
    pub fn is_overdue(&self) -> bool {
        self.down_since.get().is_some_and(|since| since.elapsed() > MAX_ABSENCE)
    }

    async fn answer_until(&self, mut new: Option<Connection>, done: &Notify) -> Option<Connection> {
        let (mut wire, mut opening) = (None, pin!(Fuse::terminated()));
        let mut is_first = true;
        loop {
            if let Some(connection) = new.take() {
                wire = Some(connection.wire);
                // Time without a connection does not count against a first agent that waits its turn.
                if std::mem::take(&mut is_first) && !self.has_worked.get() {
                    self.down_since.set(Some(Instant::now()));
                }
                self.set_view(Ok(connection.view));
            }
            // One with other subscriptions serves until its replacement is synchronised.
            let is_current = |view: &View| view.is_current(self.fallback.config.fail_closed);
            if !self.view.borrow().as_ref().is_ok_and(is_current) && opening.is_terminated() {
                opening.set(self.open().fuse());
            }
            let failed = tokio::select! {
                biased;
                () = done.notified() => break,
                Some(next) = OptionFuture::from(wire.as_mut().map(next_call)) => match (next, &mut wire) {
                    (Ok((stream, call)), Some(wire)) => {
                        let reply = self.answer(&call).await.into();
                        wire.reply(stream, &reply).await.err().map(Disconnected::from)
                    }
                    (next, _) => next.err(),
                },
                connection = &mut opening => {
                    new = Some(connection);
                    None
                }
            };
            if let Some(cause) = failed {
                wire = None;
                self.set_view(Err(down(cause)));
            }
        }
        let view = self.view.replace(Err(down(NOT_CONNECTED)));
        Some(Connection { wire: wire?, view: view.ok()? })
    }

    /// Tries until it succeeds.
    async fn open(&self) -> Connection {
        let _ = self.is_postponed.subscribe().wait_for(|is_postponed| !is_postponed).await;
        let (mut pauses, mut long_pauses) = (RECONNECT.build(), AFTER_REFUSAL.build());
        loop {
            let cause = match self.open_once().await {
                Ok(connection) => return connection,
                Err(cause) => cause,
            };
            self.explain(down(&cause));
            let is_absent = matches!(cause, Disconnected::Connect(..));
            sleep(if is_absent { pauses.next() } else { long_pauses.next() }.unwrap_or_default())
                .await;
        }
    }

    async fn open_once(&self) -> Result<Connection, Disconnected> {
        let config = &self.fallback.config;
        let (socket, pid) = Connection::dial(&config.nri_socket.0).await?;
        let awaited = |cause| self.explain(api::Disconnected { runtime: Some(pid), ..down(cause) });
        let report = async {
            sleep(USUAL_LIST_TIME).await;
            awaited(NOT_CONNECTED);
            sleep(LIST_TIME).await;
            warn!("{NOT_LISTED}");
            awaited(NOT_LISTED);
            std::future::pending().await
        };
        tokio::select! {
            opened = Connection::register(socket, pid, config.fail_closed) => opened,
            never = report => never,
        }
    }

    /// Says why there is no connection, if there is none.
    fn explain(&self, news: api::Disconnected) {
        if self.view.borrow().as_ref().is_err_and(|last| *last != news) {
            self.set_view(Err(news));
        }
    }

    fn set_view(&self, view: Result<View, api::Disconnected>) {
        *self.view.borrow_mut() = view;
        self.mark_stale();
    }

    /// The agent takes no call until it has been told the view again.
    fn mark_stale(&self) {
        self.is_stale.set(true);
        self.changed.notify_one();
        if *self.presence.borrow() == Presence::Up {
            self.presence.send_replace(Presence::Away { since: Instant::now() });
        }
    }

    fn mark_working(&self) {
        self.down_since.set(None);
        self.has_worked.set(true);
    }

    fn mark_away(&self) {
        self.mark_stale();
        self.down_since.set(self.down_since.get().or(Some(Instant::now())));
    }

    async fn answer(&self, call: &api::Call) -> Answer {
        let call = match Call::of(call) {
            Ok(call) => call,
            Err(answer) => return answer,
        };
        let fall_back = |absence| {
            let is_overdue = self.is_overdue() && !self.fallback.config.fail_closed;
            self.fallback.answer(&call, if is_overdue { Absence::Overdue } else { absence })
        };
        let reply = match self.ask(&call).await {
            Some(Err(status)) if status.code == LATE => fall_back(Absence::Late),
            Some(answer) => {
                if call.event == Event::CreateContainer {
                    self.mark_working();
                }
                answer
            }
            None => {
                self.mark_away();
                fall_back(Absence::Down)
            }
        }?;
        if let Ok(view) = &mut *self.view.borrow_mut() {
            view.list.apply(call, &reply);
        }
        Ok(reply)
    }

    /// `None` if the agent is away, or does not answer in time. It takes three quarters of what is left.
    async fn ask(&self, call: &Call) -> Option<Answer> {
        let (arrived, presence) = (Instant::now(), *self.presence.borrow());
        if let Presence::Away { since } = presence {
            let wait = if since.elapsed() < RESTART_TIME { call.allowed / 4 } else { return None };
            timeout(wait, self.agent_is_up(true)).await.ok()?;
        }
        let (answer, answered) = oneshot::channel();
        let (subject, deadline) = (call.subject.clone(), arrived + call.allowed);
        self.questions.send(Question { event: call.event, subject, deadline, answer }).ok()?;
        timeout_at(deadline - call.allowed / 8, answered).await.ok()?.ok()
    }
}

fn down(cause: impl ToString) -> api::Disconnected {
    api::Disconnected { cause: cause.to_string(), runtime: None }
}
