//! The supervisor's end of the link to one run of the agent.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Presence, Relay};
use crate::kubernetes::nri::Link;
use crate::kubernetes::nri::api::{self, request::Kind as Request};
use crate::kubernetes::nri::reply::Answer;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const PING_PERIOD: Duration = Duration::from_secs(5);
/// An agent, or its engine, that does nothing for this long hangs.
const HANG_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq, Eq)]
pub enum Lost {
    Exited,
    Hangs,
}

impl From<io::Error> for Lost {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::TimedOut { Self::Hangs } else { Self::Exited }
    }
}

/// A call of the runtime's, on its way to the agent.
pub(super) struct Question {
    pub event: api::Event,
    pub subject: api::Subject,
    /// The runtime's.
    pub deadline: Instant,
    pub answer: oneshot::Sender<Answer>,
}

/// Marks the agent as away however its link ends.
struct Linked<'a>(&'a Relay);

impl Drop for Linked<'_> {
    fn drop(&mut self) {
        self.0.mark_away();
    }
}

impl Relay {
    /// Keeps an agent informed, and has it decide, for as long as it lives.
    pub async fn link(&self, link: &mut Link) -> Lost {
        let _linked = Linked(self);
        let Err(error) = self.talk(link).await;
        error.into()
    }

    async fn talk(&self, link: &mut Link) -> io::Result<Infallible> {
        timeout(START_TIMEOUT, link.receive::<api::Reply>()).await??;
        let mut questions = self.unanswered.lock().await;
        let (mut next_ping, mut last_run) = (Instant::now() + PING_PERIOD, Instant::now());
        self.is_stale.set(true);
        loop {
            while self.is_stale.take() {
                // Calls wait for this, or on a busy node each would make it start over.
                self.presence.send_replace(Presence::Away { since: Instant::now() });
                let news = match &*self.view.borrow() {
                    Ok(view) => Request::Connected(view.encode()),
                    Err(news) => Request::Disconnected(news.clone()),
                };
                ask(link, news).await?.map_err(|status| io::Error::other(status.message))?;
            }
            crate::util::publish(&self.presence, Presence::Up);
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                () = link.closed() => return Err(io::ErrorKind::UnexpectedEof.into()),
                () = sleep_until(next_ping) => {
                    next_ping = Instant::now() + PING_PERIOD;
                    if ask(link, Request::Ping(api::Empty {})).await?.is_ok() {
                        last_run = Instant::now();
                        self.mark_working();
                    } else if last_run.elapsed() > HANG_TIMEOUT {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                }
                Some(Question { event, subject, deadline, answer }) = questions.recv() => {
                    if !answer.is_closed() {
                        let nanos = (deadline - Instant::now()).as_nanos() as u64;
                        let relayed = api::Relayed { event: event.into(), subject: Some(subject), nanos };
                        let _ = answer.send(ask(link, Request::Relayed(relayed)).await?);
                    }
                }
            }
        }
    }
}

async fn ask(link: &mut Link, request: Request) -> io::Result<Answer> {
    let exchange = async {
        link.send(&api::Request { kind: Some(request) }).await?;
        link.receive::<api::Reply>().await
    };
    Ok(timeout(HANG_TIMEOUT, exchange).await??.into())
}
