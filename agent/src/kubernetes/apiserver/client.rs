//! Requests to the API server: their time limit, their errors, and the pauses between tries.

use std::error::Error as StdError;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use kube::Client;

const TIMEOUT: Duration = Duration::from_secs(15);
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
    /// With the HTTP status.
    #[error("{1}")]
    Refused(u16, String),
    #[error("{}", innermost(&**.0))]
    Transport(Box<kube::Error>),
    #[error("it does not answer")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("{0} has another boot id than this machine; check --node-name")]
    OtherMachine(String),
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
    let config = kube::Config::infer().await.map_err(|error| Error::Config(error.into()))?;
    Client::try_from(config).map_err(|error| Error::Config(error.into()))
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
