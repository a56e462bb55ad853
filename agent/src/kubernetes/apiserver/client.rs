//! Requests to the API server: their time limit, their errors, and the pauses between tries.

use std::error::Error as StdError;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::stream::{self, Stream, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{WatchEvent, WatchParams};
use kube::{Api, Client};

use crate::kubernetes::Health;

const TIMEOUT: Duration = Duration::from_secs(15);
/// A write that seemed to fail has taken effect by now, if it ever does.
pub const AFTER_FAILURE: Duration = Duration::from_secs(90);
/// The API server ends each watch after this long.
pub const WATCH_SECONDS: u32 = 60;
/// A watch that is silent for longer than that has lost its connection.
pub const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 15);
/// The jitter, which can double a pause, keeps the nodes from all returning at once.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the cluster: {}; run in a pod, or set KUBECONFIG", innermost(&**.0))]
    Config(Box<dyn StdError + Send + Sync>),
    #[error("cannot use the cluster's credentials: {0}")]
    Credentials(Box<kube::Error>),
    /// With the HTTP status.
    #[error("{1}")]
    Refused(u16, String),
    #[error("{}", innermost(&**.0))]
    Transport(Box<kube::Error>),
    #[error("it does not answer")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("{0} has another boot id than this machine; check --node-name")]
    OtherMachine(String),
    #[error("the agent has yet to read its Node")]
    NodeUnknown,
    #[error("the Lease {0} is damaged ({1}); delete it if its pod is gone")]
    Unreadable(String, serde_json::Error),
    #[error("the node's files do not answer")]
    DiskHangs,
    #[error(transparent)]
    Linux(#[from] crate::linux::Error),
}

impl Error {
    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Refused(403, _))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(404, _))
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused(409, _))
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status.code, status.message),
            other => Self::Transport(other.into()),
        }
    }
}

fn innermost(error: &dyn StdError) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

pub async fn connect() -> Result<Client, Error> {
    client_for(kube::Config::infer().await.map_err(|error| Error::Config(error.into()))?)
}

pub fn client_for(config: kube::Config) -> Result<Client, Error> {
    Client::try_from(config).map_err(|error| Error::Credentials(error.into()))
}

pub async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(TIMEOUT, call).await??)
}

pub fn backoff() -> ExponentialBackoff {
    BACKOFF.build()
}

pub async fn pause(backoff: &mut ExponentialBackoff) {
    tokio::time::sleep(backoff.next().unwrap_or_default()).await;
}

/// Tries until it succeeds. Meanwhile `problem` is among the caveats.
pub async fn retry<T>(
    health: &Health,
    problem: &str,
    mut act: impl AsyncFnMut() -> Result<T, Error>,
) -> T {
    let mut pauses = backoff();
    loop {
        let outcome = act().await;
        health.record(problem, &outcome);
        match outcome {
            Ok(done) => return done,
            Err(_) => pause(&mut pauses).await,
        }
    }
}

/// Yields whenever one of these Leases may have changed, as at the start of each watch. It never ends.
pub fn follow(api: &Api<Lease>, params: WatchParams) -> impl Stream<Item = ()> {
    let params = params.timeout(WATCH_SECONDS).disable_bookmarks();
    let watches = stream::unfold((params, None), async |(params, last)| {
        if let Some(at) = last {
            tokio::time::sleep_until(at + TIMEOUT).await;
        }
        let began = tokio::time::Instant::now();
        Some((request(api.watch(&params, "0")).await.ok(), (params, Some(began))))
    });
    watches.filter_map(std::future::ready).flat_map(|events| {
        let changes = events.take_while(|event| {
            std::future::ready(!matches!(event, Err(_) | Ok(WatchEvent::Error(_))))
        });
        stream::iter([()]).chain(changes.map(drop).take_until(tokio::time::sleep(SILENCE)))
    })
}
