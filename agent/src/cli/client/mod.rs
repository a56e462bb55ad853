//! The commands that ask the agent, and the connection they share with the launcher.

mod acquire;
mod commands;
mod cpu_map;
mod render;
mod screen;
mod status;
mod subject;
mod turn;
mod wait;
mod wants;
mod why;

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdover_api::v1::holdover_client::HoldoverClient;
use holdover_api::v1::why_request::Subject;
use holdover_api::v1::{StatusRequest, StatusResponse, WaitRequest, WaitResponse, WhyRequest};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tokio::net::UnixStream;
use tokio::time::Instant;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

pub use self::acquire::{acquire, release};
pub use self::commands::{abandon, delete, events, print, write_out};
pub use self::status::status;
pub use self::turn::Turn;
pub use self::wait::wait;
pub use self::why::why;
use crate::util::failure::{Exit, Failure};
use crate::util::text::{reason, say};
use crate::util::units::brief;

pub type Api = HoldoverClient<Channel>;

/// Longer than any of the agent's own deadlines.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 20;

pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    pub async fn connect(&self) -> Result<Api, Failure> {
        self.greet(self.dial().await?).await
    }

    async fn greet(&self, stream: UnixStream) -> Result<Api, Failure> {
        let mut stream = Some(stream);
        // One stream and no more: after a loss the caller decides whether to come back.
        let connector = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)),
            )
        });
        let channel =
            Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        Ok(Api::new(channel.map_err(|_| self.lost())?).max_decoding_message_size(MAX_REPLY_BYTES))
    }

    /// Waits this long for an agent that is not there, as during its restart.
    pub async fn connect_within(&self, wait_timeout: Duration) -> Result<Api, Failure> {
        let (began, mut backoff, mut said) = (Instant::now(), Backoff::default(), false);
        while began.elapsed() < wait_timeout {
            match knock(&self.socket) {
                Ok(stream) => return self.greet(stream).await,
                Err(error) if is_absence(&error) => {}
                Err(_) => break,
            }
            if !std::mem::replace(&mut said, true) {
                say("waiting: the agent is not running");
            }
            backoff.pause().await;
        }
        self.connect().await
    }

    async fn dial(&self) -> Result<UnixStream, Failure> {
        let socket = self.socket.display();
        let message = loop {
            let error = match knock(&self.socket) {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            match error.kind() {
                // Its backlog is full.
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => {
                    tokio::task::yield_now().await
                }
                _ if is_absence(&error) => {
                    break format!(
                        "no agent is listening on {socket}; start one with 'sudo holdover agent', or check --socket"
                    );
                }
                io::ErrorKind::PermissionDenied => {
                    break format!(
                        "you may not use the agent on {socket}; run as root, or join the group in its config"
                    );
                }
                _ => {
                    break format!(
                        "cannot reach the agent on {socket}: {}; check --socket",
                        reason(&error)
                    );
                }
            }
        };
        Err(Failure::new(Exit::Unreachable, message))
    }

    pub fn lost(&self) -> Failure {
        let socket = self.socket.display();
        Failure::new(
            Exit::Unreachable,
            format!("lost the agent on {socket}; check that it is running"),
        )
    }

    /// The agent's refusal, or the loss of the agent.
    pub fn failure(&self, status: &Status) -> Failure {
        match status.code() {
            Code::InvalidArgument
            | Code::NotFound
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::ResourceExhausted => Failure::refused(status.message()),
            Code::OutOfRange => Failure::refused(format!(
                "that is more than one message to or from the agent can have; ask for less ({})",
                status.message()
            )),
            Code::Unimplemented => {
                Failure::refused("the agent is older than this command; upgrade and restart it")
            }
            _ => self.lost(),
        }
    }

    /// One call that should be answered promptly.
    pub async fn ask<T>(
        &self,
        call: impl AsyncFnOnce(&mut Api) -> Result<tonic::Response<T>, Status>,
    ) -> Result<T, Failure> {
        let ask = async { call(&mut self.connect().await?).await.map_err(|it| self.failure(&it)) };
        let silent = |_| {
            let socket = self.socket.display();
            Failure::new(
                Exit::Unreachable,
                format!("the agent on {socket} does not answer; check that it is not stopped"),
            )
        };
        Ok(tokio::time::timeout(ANSWER_WITHIN, ask).await.map_err(silent)??.into_inner())
    }

    pub async fn status(&self) -> Result<StatusResponse, Failure> {
        self.ask(async |api| api.status(StatusRequest { openers: false }).await).await
    }

    /// Returns when a hold has finished, through any restarts of the agent.
    pub async fn finished(&self, mut api: Option<Api>, id: &str) -> WaitResponse {
        let mut backoff = Backoff::default();
        loop {
            if let Some(mut api) = api.take()
                && let Ok(reply) = api.wait(WaitRequest { id: id.to_owned() }).await
            {
                return reply.into_inner();
            }
            backoff.pause().await;
            api = self.connect().await.ok();
        }
    }

    /// Says now and then why a hold is not released yet. Never returns.
    pub async fn narrate_drain<T>(&self, id: &str) -> T {
        let (began, mut reminders) = (Instant::now(), Reminders::after(Duration::from_secs(1)));
        loop {
            tokio::time::sleep(reminders.next()).await;
            let subject = Some(Subject::Word(id.to_owned()));
            let waited = brief(began.elapsed());
            let news = match self
                .ask(async |api| api.why(WhyRequest { subject, quick: true }).await)
                .await
            {
                Ok(answer) => (answer.holds.first().map(render::delay))
                    .map(|why| format!("not released after {waited}: {why}")),
                Err(failure) => {
                    Some(format!("no word of the release after {waited}: {}", failure.message))
                }
            };
            news.into_iter().for_each(say);
        }
    }
}

/// If the agent's backlog is full, waits a moment in the kernel's queue. Only trying again would lose to a flood.
fn knock(path: &Path) -> io::Result<UnixStream> {
    let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = std::os::unix::net::UnixStream::from(fd);
    stream.set_write_timeout(Some(Duration::from_millis(100)))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// Pauses between attempts to reach the agent.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(10))
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = (self.0 * 2).min(Duration::from_millis(500));
    }
}

/// The gaps between reminders. They grow, so that a day's wait does not fill a log.
pub struct Reminders(Duration);

impl Reminders {
    pub fn after(first: Duration) -> Self {
        Self(first)
    }

    pub fn next(&mut self) -> Duration {
        let later = (self.0 * 2).clamp(Duration::from_secs(10), Duration::from_secs(600));
        std::mem::replace(&mut self.0, later)
    }
}

/// A path as the agent takes it: full, with no symbolic links, in UTF-8.
pub fn full_path(path: &Path) -> Result<String, Failure> {
    let shown = path.display();
    let full = std::fs::canonicalize(path)
        .map_err(|it| format!("cannot reach {shown}: {}; check the path", reason(&it)));
    let text = full.and_then(|it| {
        it.into_os_string()
            .into_string()
            .map_err(|_| format!("the path {shown} is not UTF-8; rename it"))
    });
    text.map_err(Failure::refused)
}
