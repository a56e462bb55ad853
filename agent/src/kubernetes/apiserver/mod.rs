//! The API server: a watch on this node's pods, and what the agent writes back.
//!
//! Nothing waits for it. While it is unreachable, the gate goes on with what it knows.

mod claims;
mod client;
mod events;
mod node;
mod spec;
mod watch;

use std::sync::Arc;

use kube::Client;
use resource_manager::pods::{ApiRequest, Mode};
use resource_manager::{Hold, Ledger};
use tokio::sync::{Notify, mpsc, oneshot, watch as latest};

pub use self::client::Error;
use self::events::Notice;
pub use self::node::{clear, clear_all};
use super::Health;
use crate::config::Kubernetes;
use crate::engine::Handle;
use crate::explain;
use crate::util::text::printable;

/// The most Events that wait to be sent. Without the annotation, the kubelet still retries by itself.
const BACKLOG: usize = 1024;
/// The most stuck pods that the node's condition names.
const MAX_STUCK_NAMED: usize = 8;

/// The engine's end. Nothing here blocks.
pub struct Outbox {
    pub node_name: String,
    notices: mpsc::Sender<Notice>,
    relist: Notify,
    claims: claims::Queue,
    stuck: latest::Sender<String>,
}

impl Outbox {
    pub fn send(&self, ledger: &Ledger, request: ApiRequest) {
        let notice = match request {
            ApiRequest::Relist => return self.relist.notify_one(),
            ApiRequest::ReadClaims(names) => return self.claims.add(names),
            ApiRequest::Refused(id, pod, refusal) => Notice::refused(ledger, id, pod, &refusal),
            ApiRequest::Warn(id, pod, warning) => Notice::warned(ledger, id, pod, &warning),
            ApiRequest::Retry(pod) => Notice::Cleared(pod),
        };
        let _ = self.notices.try_send(notice);
    }

    pub fn set_stuck<'a>(&self, pods: impl Iterator<Item = &'a Hold>) {
        let describe = |hold: &Hold| {
            Some(format!("{} still holds {}", hold.request.name, explain::grant(hold.grant()?)))
        };
        let named: Vec<_> = pods.filter_map(describe).take(MAX_STUCK_NAMED).collect();
        let text = printable(named.join("; "));
        self.stuck.send_if_modified(|old| std::mem::replace(old, text) != *old);
    }
}

pub struct ApiServer {
    pub outbox: Arc<Outbox>,
    client: Client,
    notices: mpsc::Receiver<Notice>,
}

impl ApiServer {
    /// Reads how to reach the API server, and does not reach it yet.
    pub async fn new(node_name: String) -> Result<Self, Error> {
        let ((sender, notices), (relist, claims, stuck)) =
            (mpsc::channel(BACKLOG), Default::default());
        let outbox = Arc::new(Outbox { node_name, notices: sender, relist, claims, stuck });
        Ok(Self { outbox, client: client::connect().await?, notices })
    }

    /// Never returns. `tried` is dropped when the first list has come, or has failed.
    pub async fn serve(
        self,
        mode: Mode,
        config: &Kubernetes,
        engine: &Handle,
        health: &Health,
        tried: oneshot::Sender<()>,
    ) {
        let Self { outbox, client, notices } = self;
        let Outbox { node_name, relist, claims, stuck, .. } = &*outbox;
        let writes = async {
            if mode != Mode::Observe {
                tokio::join!(
                    events::serve(&client, node_name, config.retry_annotation, notices, health),
                    node::serve(&client, node_name, config.taint, stuck.subscribe(), health),
                );
            }
        };
        let apply = async |event| engine.send(event).await.unwrap_or_default();
        tokio::join!(
            watch::serve(&client, node_name, apply, health, relist, tried),
            claims::serve(&client, claims, engine, health),
            writes
        );
    }
}
