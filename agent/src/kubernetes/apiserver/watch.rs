//! The watch on this node's pods.
//!
//! `kube`'s own watcher cannot say when a list was asked for, nor that a broken watch is back.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client};
use resource_manager::pods::{ApiEvent, Reflector, WatchFailure};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use tracing::info;

use super::client::{Error, SILENCE, WATCH_SECONDS, backoff, pause, request};
use super::spec::Pod;
use crate::kubernetes::health::{Health, WATCH};
use crate::linux::now;

/// A refusal comes as the stream's first item, so only a moment's quiet shows that a watch is on.
const QUIET: Duration = Duration::from_secs(1);
const GONE: u16 = 410;

struct Watch<'a, F> {
    api: Api<Pod>,
    selector: String,
    apply: F,
    health: &'a Health,
    reflector: Reflector,
    /// Dropped once the first list has been applied, or has failed.
    tried: Option<oneshot::Sender<()>>,
    is_failing: bool,
}

/// Passes each change to `apply`. Never returns.
pub async fn serve(
    client: &Client,
    node: &str,
    apply: impl AsyncFn(ApiEvent),
    health: &Health,
    relist: &Notify,
    tried: oneshot::Sender<()>,
) {
    let (api, selector) = (Api::all(client.clone()), format!("spec.nodeName={node}"));
    let (reflector, tried) = (Reflector::default(), Some(tried));
    let mut watch = Watch { api, selector, apply, health, reflector, tried, is_failing: false };
    let mut pauses = backoff();
    loop {
        let began = Instant::now();
        let outcome = tokio::select! {
            outcome = watch.run_once() => outcome,
            () = relist.notified() => {
                watch.reflector.reset();
                continue;
            }
        };
        if let Err(error) = outcome {
            watch.fail(&error);
        }
        // Whatever ends a watch at once must not be asked again at once.
        if watch.is_failing || began.elapsed() < SILENCE / 3 {
            pause(&mut pauses).await;
        } else {
            pauses = backoff();
        }
    }
}

impl<F: AsyncFn(ApiEvent)> Watch<'_, F> {
    /// One watch, from its start to its end.
    async fn run_once(&mut self) -> Result<(), Error> {
        if self.reflector.version().is_none() {
            self.list().await?;
        }
        let (api, version) =
            (self.api.clone(), self.reflector.version().unwrap_or_default().to_owned());
        let params = WatchParams::default().fields(&self.selector).timeout(WATCH_SECONDS);
        let mut events = pin!(request(api.watch(&params, &version)).await?);
        if let Ok(first) = timeout(QUIET, events.try_next()).await {
            let Some(event) = first? else { return Ok(()) };
            self.on_event(event).await?;
        }
        self.recover();
        while let Some(event) = timeout(SILENCE, events.try_next()).await?? {
            self.on_event(event).await?;
        }
        Ok(())
    }

    async fn on_event(&mut self, event: WatchEvent<Pod>) -> Result<(), Error> {
        let version = match event {
            WatchEvent::Error(status) => return Err(Error::Refused(status.code, status.message)),
            WatchEvent::Bookmark(bookmark) => Some(bookmark.metadata.resource_version),
            WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                (self.apply)(ApiEvent::Applied(pod.to_api_pod())).await;
                pod.metadata.resource_version
            }
            WatchEvent::Deleted(pod) => {
                (self.apply)(ApiEvent::Deleted(pod.to_api_pod())).await;
                pod.metadata.resource_version
            }
        };
        self.reflector.advance(version);
        Ok(())
    }

    /// With no resource version, a list is never older than its request.
    async fn list(&mut self) -> Result<(), Error> {
        let asked = now();
        let list = request(self.api.list(&ListParams::default().fields(&self.selector))).await?;
        (self.apply)(ApiEvent::Listed(asked, list.iter().map(Pod::to_api_pod).collect())).await;
        self.reflector.advance(list.metadata.resource_version);
        self.tried = None;
        if !self.is_failing {
            self.recover();
        }
        Ok(())
    }

    fn fail(&mut self, error: &Error) {
        let failure = match error {
            Error::Refused(code, _) => WatchFailure::Status(*code),
            _ => WatchFailure::Transport,
        };
        self.reflector.on_failure(failure);
        self.tried = None;
        // Versions expire as a matter of course.
        if failure != WatchFailure::Status(GONE) {
            self.is_failing = true;
            self.health.fail(WATCH, error);
        }
    }

    fn recover(&mut self) {
        if std::mem::take(&mut self.is_failing) {
            info!("the API server is back");
        }
        self.health.clear(WATCH);
    }
}

#[cfg(test)]
mod tests {
    use hyper::{Request, Response};
    use kube::client::Body;
    use serde_json::json;
    use tokio::sync::mpsc;

    use super::*;

    /// The first four requests to a server that refuses every watch with `code`, as the HTTP status or in the stream.
    async fn requests(code: u16, in_stream: bool) -> Vec<&'static str> {
        let (seen, mut requests) = mpsc::unbounded_channel();
        let server = tower::service_fn(move |request: Request<Body>| {
            let is_watch = request.uri().query().unwrap().contains("watch=true");
            seen.send(if is_watch { "watch" } else { "list" }).unwrap();
            let status =
                json!({"kind": "Status", "status": "Failure", "code": code, "message": "refused"});
            let (http, body) = match (is_watch, in_stream) {
                (false, _) => (200, json!({"metadata": {"resourceVersion": "7"}, "items": []})),
                (true, true) => (200, json!({"type": "ERROR", "object": status})),
                (true, false) => (code, status),
            };
            std::future::ready(
                Response::builder().status(http).body(Body::from(format!("{body}\n").into_bytes())),
            )
        });
        let (client, health, relist) =
            (Client::new(server, "default"), Health::new(0), Notify::new());
        let first = async {
            let mut first = Vec::new();
            while first.len() < 4 {
                first.extend(requests.recv().await);
            }
            first
        };
        tokio::select! {
            first = first => first,
            () = serve(&client, "node", async |_| {}, &health, &relist, oneshot::channel().0) => panic!("the watch ended"),
        }
    }

    #[tokio::test]
    async fn a_refused_version_is_not_tried_again_unless_the_server_is_only_busy() {
        let refused = [(GONE, true), (GONE, false), (504, true), (504, false)]
            .map(|(code, in_stream)| requests(code, in_stream));
        let (refused, busy) =
            tokio::join!(futures_util::future::join_all(refused), requests(429, false));
        assert_eq!(refused, [["list", "watch", "list", "watch"]; 4]);
        assert_eq!(busy, ["list", "watch", "watch", "watch"]);
    }
}
