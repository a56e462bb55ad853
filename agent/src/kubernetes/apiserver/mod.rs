//! The API server: a watch on this node's pods, and what the agent writes back.
//!
//! Nothing waits for it. While it is away the gate goes on with what it knows.

mod claims;
mod node;
mod notices;
mod spec;
mod watch;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::Client;
use tokio::sync::{Notify, mpsc, oneshot, watch as latest};

pub use self::node::{clear, clear_all};
use crate::config::{Kubernetes, Mode};
use crate::engine::Handle;
use crate::linux;
use crate::pods::{ClaimName, Sandbox};
use crate::util::lock;

/// The most notices that wait to be sent. Without one, the kubelet still retries by itself.
const BACKLOG: usize = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub enum Notice {
    Warn(Sandbox, Reason, String),
    MayStart(Sandbox),
}

/// After `Holdover`, an Event's reason.
#[derive(Clone, Copy, Debug)]
pub enum Reason {
    Waiting,
    CannotFit,
    BadAnnotation,
    ResizeWaiting,
    /// It runs with less than its policy says.
    Weakened,
}

/// Each kind of write whose last try failed, and why.
#[derive(Clone, Default)]
struct Failures(Arc<Mutex<BTreeMap<&'static str, String>>>);

impl Failures {
    /// `doing` completes "cannot".
    fn note<T>(&self, doing: &'static str, outcome: &Result<T, String>) {
        let mut failures = lock(&self.0);
        match outcome {
            Ok(_) => drop(failures.remove(doing)),
            Err(cause) if failures.insert(doing, cause.clone()).is_none() => {
                tracing::warn!("cannot {doing}: {cause}")
            }
            Err(_) => {}
        }
    }
}

/// The engine's end. Nothing here blocks.
pub struct Outbox {
    notices: mpsc::Sender<Notice>,
    list_again: Arc<Notify>,
    claims: Arc<claims::Wanted>,
    stuck: latest::Sender<String>,
    allocatable: Arc<AtomicUsize>,
    failures: Failures,
}

impl Outbox {
    pub fn send(&self, notice: Notice) {
        let _ = self.notices.try_send(notice);
    }

    pub fn list_again(&self) {
        self.list_again.notify_one();
    }

    /// Each comes back as [`News::Claim`](crate::pods::News::Claim).
    pub fn read_claims(&self, names: &[ClaimName]) {
        self.claims.add(names);
    }

    /// Says which pods are stuck; with no text, that none is.
    pub fn set_stuck(&self, text: String) {
        let text = crate::util::text::printable(text);
        self.stuck.send_if_modified(|old| std::mem::replace(old, text) != *old);
    }

    /// The whole CPUs that the node offers to the scheduler, in `manage` mode and once that is known.
    pub fn allocatable_cpus(&self) -> usize {
        self.allocatable.load(Ordering::Relaxed)
    }

    pub fn failures(&self) -> Vec<String> {
        lock(&self.failures.0)
            .iter()
            .map(|(doing, cause)| format!("cannot {doing}: {cause}"))
            .collect()
    }
}

pub struct Cluster {
    client: Client,
    node_name: String,
    notices: mpsc::Receiver<Notice>,
    list_again: Arc<Notify>,
    claims: Arc<claims::Wanted>,
    stuck: latest::Receiver<String>,
    allocatable: Arc<AtomicUsize>,
    failures: Failures,
}

impl Cluster {
    /// Reads how to reach the API server, and does not reach it yet.
    pub async fn new(node_name: String) -> Result<(Self, Outbox), String> {
        let ((send, notices), (set, stuck)) =
            (mpsc::channel(BACKLOG), latest::channel(String::new()));
        let (list_again, failures) = (Arc::new(Notify::new()), Failures::default());
        let (allocatable, claims) =
            (Arc::<AtomicUsize>::default(), Arc::<claims::Wanted>::default());
        let outbox = Outbox {
            notices: send,
            list_again: list_again.clone(),
            claims: claims.clone(),
            stuck: set,
            allocatable: allocatable.clone(),
            failures: failures.clone(),
        };
        Ok((
            Self {
                client: client().await?,
                node_name,
                notices,
                list_again,
                claims,
                stuck,
                allocatable,
                failures,
            },
            outbox,
        ))
    }

    /// Never returns. `tried` is dropped when the first list has come, or has failed.
    pub async fn serve(
        self,
        mode: Mode,
        config: &Kubernetes,
        engine: Handle,
        tried: oneshot::Sender<()>,
    ) {
        let Self { client, node_name, notices, list_again, claims, stuck, allocatable, failures } =
            self;
        let writes = async {
            if mode != Mode::Observe {
                tokio::join!(
                    notices::serve(
                        &client,
                        &node_name,
                        config.retry_annotation,
                        notices,
                        &failures
                    ),
                    node::serve(
                        &client,
                        &node_name,
                        config.taint,
                        stuck,
                        (mode == Mode::Manage).then_some(&*allocatable),
                        &failures
                    ),
                );
            }
        };
        tokio::join!(
            watch::serve(&client, &node_name, &engine, &list_again, tried),
            claims::serve(&client, &claims, &engine, &failures),
            writes
        );
    }
}

async fn client() -> Result<Client, String> {
    let unusable = |error: &dyn std::error::Error| {
        format!("cannot find the cluster: {}; run in a pod, or set KUBECONFIG", innermost(error))
    };
    let config = kube::Config::infer().await.map_err(|error| unusable(&error))?;
    Client::try_from(config).map_err(|error| unusable(&error))
}

/// One request, with a time limit, and its failure in words.
async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    let answer = tokio::time::timeout(REQUEST_TIMEOUT, call).await;
    answer.map_err(|_| "it does not answer".to_owned())?.map_err(|error| describe(&error))
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        _ => innermost(error),
    }
}

fn innermost(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

/// Pauses that grow, and that differ from node to node so that they do not all return at once.
#[derive(Default)]
struct Backoff(Duration);

impl Backoff {
    async fn pause(&mut self) {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(500), LONGEST_PAUSE);
        let share = 50 + (linux::new_id().0 % 50) as u32;
        tokio::time::sleep(self.0 * share / 100).await;
    }
}
