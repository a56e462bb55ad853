//! The HTTP port: `/metrics`, `/healthz` and `/readyz`. It shows no name of a user, job or pod.

mod page;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tracing::warn;

use crate::kubernetes::IsReady;
use crate::server::grpc::Service;
use crate::util::failure::Failure;
use crate::util::text::reason;

/// Each connection has one request and this long, so a stalled client keeps nothing.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 8192;
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Monitor(std::net::TcpListener);

/// What the pages speak for.
pub enum Backend {
    Agent(Box<Service>),
    /// A supervisor whose agent is down.
    Absent,
    /// `cleanup --stay`.
    Idle,
}

impl From<OwnedFd> for Monitor {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Monitor {
    pub fn bind(address: SocketAddr) -> Result<Self, Failure> {
        std::net::TcpListener::bind(address).map(Self).map_err(|error| {
            let cause = format!("{}; choose another --metrics-address", reason(&error));
            Failure::cannot(format!("listen on {address}"), cause)
        })
    }

    pub fn try_clone(&self) -> Result<Self, Failure> {
        self.0.try_clone().map(Self).map_err(|error| Failure::cannot("listen", reason(&error)))
    }

    /// Returns only on an error.
    pub async fn serve(self, backend: Backend) -> Result<(), Failure> {
        let socket = self.0.set_nonblocking(true).and_then(|()| TcpListener::from_std(self.0));
        let socket = socket.map_err(|error| Failure::cannot("listen", reason(&error)))?;
        let (backend, mut open) = (Arc::new(backend), VecDeque::<JoinHandle<()>>::new());
        loop {
            match socket.accept().await {
                Ok((socket, _)) => {
                    open.retain(|task| !task.is_finished());
                    // The oldest makes way, so that idle connections cannot starve the kubelet's probe.
                    if open.len() == MAX_CONNECTIONS {
                        open.pop_front().iter().for_each(JoinHandle::abort);
                    }
                    open.push_back(tokio::spawn(respond(socket, backend.clone())));
                }
                Err(error) => {
                    warn!("cannot accept a connection: {}", reason(&error));
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

async fn respond(socket: TcpStream, backend: Arc<Backend>) {
    let backend = &*backend;
    let service = service_fn(|request: Request<_>| async move {
        let (status, kind, text) = page(request.uri().path(), backend).await;
        let mut response = Response::new(text);
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let connection = http.serve_connection(TokioIo::new(socket), service);
    let _ = tokio::time::timeout(TIMEOUT, connection).await;
}

async fn page(path: &str, backend: &Backend) -> (StatusCode, &'static str, String) {
    let plain = |status, text: &str| (status, "text/plain; charset=utf-8", format!("{text}\n"));
    let unavailable = |why| plain(StatusCode::SERVICE_UNAVAILABLE, why);
    match (path, backend) {
        ("/healthz", Backend::Absent) | ("/healthz" | "/readyz", Backend::Idle) => {
            plain(StatusCode::OK, "ok")
        }
        ("/readyz" | "/metrics", Backend::Absent) => unavailable("the agent is down; see its log"),
        ("/healthz" | "/readyz", Backend::Agent(agent)) => match agent.engine.send(IsReady).await {
            None => unavailable("the agent is stopping"),
            Some(false) if path == "/readyz" => {
                unavailable("the gate is not synchronised with the runtime")
            }
            Some(_) => plain(StatusCode::OK, "ok"),
        },
        ("/metrics", Backend::Agent(agent)) => match page::render(agent).await {
            Some(page) => (StatusCode::OK, OPENMETRICS, page),
            None => unavailable("the agent is stopping"),
        },
        _ => plain(StatusCode::NOT_FOUND, "there is only /metrics, /healthz and /readyz"),
    }
}
