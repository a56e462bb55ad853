//! The connection to the agent's Unix socket.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use crate::Error;
use crate::v1::why_request::Subject;
use crate::v1::{
    Job, JobsRequest, StatusRequest, StatusResponse, WaitRequest, WaitResponse, WhyRequest,
    WhyResponse,
};

/// Where the agent listens by default.
pub const DEFAULT_SOCKET: &str = "/run/holdover/holdover.sock";
/// The delays between attempts to reach the agent.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(500))
    .without_max_times();
/// Longer than any of the agent's own deadlines.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 20;

/// One connection, with a method for each call. It does not reconnect.
pub type Api = crate::v1::holdover_client::HoldoverClient<Channel>;

/// Makes calls to an agent, each on a new connection. It needs a tokio runtime.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    /// A client of the agent on `socket`. It does not connect yet.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into() }
    }

    /// Connects, or fails at once if the agent is not running.
    pub async fn connect(&self) -> Result<Api, Error> {
        // tonic gets one stream only, so that the caller sees a lost connection.
        let mut stream = Some(TokioIo::new(self.open_socket().await?));
        let connector = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or(io::Error::from(ErrorKind::NotConnected)))
        });
        let endpoint = Endpoint::from_static("http://localhost");
        let channel = endpoint.connect_with_connector(connector).await;
        let api = Api::new(channel.map_err(|_| self.disconnected())?);
        Ok(api.max_decoding_message_size(MAX_REPLY_BYTES))
    }

    /// Connects, waiting up to `limit` for the agent to start. Calls `on_retry` before each delay.
    pub async fn connect_within(&self, limit: Duration, on_retry: impl Fn()) -> Result<Api, Error> {
        let began = Instant::now();
        let may_start =
            |error: &_| matches!(error, Error::NotRunning(_)) && began.elapsed() < limit;
        (|| self.connect()).retry(BACKOFF).when(may_start).notify(|_, _| on_retry()).await
    }

    /// Connects and makes one call, which the agent must answer within 30 seconds.
    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut Api) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let reply =
            async { call(&mut self.connect().await?).await.map_err(|status| self.error(&status)) };
        let reply = timeout(CALL_TIMEOUT, reply).await;
        Ok(reply.map_err(|_| Error::TimedOut(self.socket.clone()))??.into_inner())
    }

    /// Describes the node and every unfinished hold.
    pub async fn status(&self) -> Result<StatusResponse, Error> {
        self.call(async |api| api.status(StatusRequest::default()).await).await
    }

    /// The job with this id, or the caller's latest of this name, finished or not.
    pub async fn job(&self, job: &str) -> Result<Job, Error> {
        let request = JobsRequest { job: Some(job.to_owned()), uid: None };
        let mut found = self.call(async |api| api.jobs(request).await).await?;
        found.jobs.pop().ok_or_else(|| Error::NotFound(format!("there is no job {job}")))
    }

    /// Explains a hold or a resource. With `quick`, the agent does not scan every process.
    pub async fn why(&self, subject: Subject, quick: bool) -> Result<WhyResponse, Error> {
        self.call(async |api| api.why(WhyRequest { subject: Some(subject), quick }).await).await
    }

    /// Returns when a hold has finished, retrying after any error. The first attempt uses `api`.
    pub async fn wait_finished(&self, mut api: Option<Api>, id: &str) -> WaitResponse {
        let mut delays = BACKOFF.build();
        loop {
            if let Some(mut api) = api
                && let Ok(reply) = api.wait(WaitRequest { id: id.to_owned() }).await
            {
                return reply.into_inner();
            }
            sleep(delays.next().unwrap_or_default()).await;
            api = self.connect().await.ok();
        }
    }

    /// Converts the status of a failed call, or of a stream that broke.
    pub fn error(&self, status: &Status) -> Error {
        let message = status.message().to_owned();
        match status.code() {
            Code::InvalidArgument | Code::PermissionDenied | Code::FailedPrecondition => {
                Error::Refused(message)
            }
            Code::NotFound => Error::NotFound(message),
            Code::ResourceExhausted => Error::LimitReached(message),
            Code::OutOfRange => Error::TooLarge(message),
            Code::Unimplemented => Error::Unimplemented,
            _ => self.disconnected(),
        }
    }

    pub fn disconnected(&self) -> Error {
        Error::Disconnected(self.socket.clone())
    }

    async fn open_socket(&self) -> Result<UnixStream, Error> {
        loop {
            let error = match connect_blocking(&self.socket) {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            let socket = self.socket.clone();
            match error.kind() {
                // The agent's listen backlog is full.
                ErrorKind::WouldBlock | ErrorKind::Interrupted => tokio::task::yield_now().await,
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    return Err(Error::NotRunning(socket));
                }
                ErrorKind::PermissionDenied => return Err(Error::Forbidden(socket)),
                _ => return Err(Error::Connect(socket, error)),
            }
        }
    }
}

/// Blocks for up to 100 ms if the listen backlog is full. tokio's `connect` fails at once, so
/// retrying it would lose to a flood of other connections.
fn connect_blocking(path: &Path) -> io::Result<UnixStream> {
    let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = std::os::unix::net::UnixStream::from(fd);
    stream.set_write_timeout(Some(Duration::from_millis(100)))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
