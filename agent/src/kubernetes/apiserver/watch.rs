//! The watch on this node's pods.
//!
//! `kube`'s own watcher cannot say when a list was asked for, nor that a broken watch is back.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tracing::{info, warn};

use super::spec::Pod;
use super::{Backoff, describe, request};
use crate::engine::Handle;
use crate::linux::now;
use crate::pods::News;

/// The API server ends each watch after this long. One that outlasts it has lost its connection.
const WATCH_SECONDS: u32 = 60;
const GONE: u16 = 410;

struct Watch<'a> {
    api: Api<Pod>,
    selector: String,
    engine: &'a Handle,
    /// Where to go on from. Without one, a list comes first.
    version: Option<String>,
    /// Dropped with the first news.
    tried: Option<oneshot::Sender<()>>,
    failing: bool,
}

/// Never returns.
pub async fn serve(
    client: &Client,
    node: &str,
    engine: &Handle,
    list_again: &Notify,
    tried: oneshot::Sender<()>,
) {
    let (api, selector) = (Api::all(client.clone()), format!("spec.nodeName={node}"));
    let mut watch =
        Watch { api, selector, engine, version: None, tried: Some(tried), failing: false };
    let mut backoff = Backoff::default();
    loop {
        let began = now();
        let outcome = tokio::select! {
            outcome = watch.round() => outcome,
            () = list_again.notified() => {
                watch.version = None;
                continue;
            }
        };
        if let Err(cause) = outcome {
            if !std::mem::replace(&mut watch.failing, true) {
                warn!("the API server is away: {cause}");
            }
            watch.tell(News::Watching(Err(cause))).await;
        }
        // Whatever ends a watch at once must not be asked again at once.
        match now().since(began).as_secs() >= u64::from(WATCH_SECONDS / 2) && !watch.failing {
            true => backoff = Backoff::default(),
            false => backoff.pause().await,
        }
    }
}

impl Watch<'_> {
    async fn tell(&mut self, news: News) {
        self.engine.with_pods(|pods, ledger| pods.hear(ledger, news)).await;
        self.tried = None;
    }

    /// One watch, from its start to its end.
    async fn round(&mut self) -> Result<(), String> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        let params = WatchParams::default().fields(&self.selector).timeout(WATCH_SECONDS);
        let api = self.api.clone();
        let mut events = pin!(request(api.watch(&params, &version)).await?);
        let mut wait_timeout = Duration::from_secs(1);
        loop {
            // A refusal comes as the stream's first item, so only a moment's quiet shows that it is on.
            let event = match timeout(wait_timeout, events.try_next()).await {
                Ok(event) => Some(event.map_err(|error| describe(&error))?),
                Err(_) if wait_timeout.as_secs() > 1 => return Err("it has gone silent".to_owned()),
                Err(_) => None,
            };
            match event {
                None => {}
                Some(None) => return Ok(()),
                Some(Some(WatchEvent::Error(status))) if status.code == GONE => {
                    self.version = None;
                    return Ok(());
                }
                Some(Some(WatchEvent::Error(status))) => return Err(status.message),
                Some(Some(WatchEvent::Bookmark(mark))) => {
                    self.version = Some(mark.metadata.resource_version)
                }
                Some(Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => {
                    self.tell(News::Seen(pod.listing())).await;
                    self.version = pod.metadata.resource_version;
                }
                Some(Some(WatchEvent::Deleted(pod))) => {
                    self.tell(News::Deleted(pod.listing())).await;
                    self.version = pod.metadata.resource_version;
                }
            }
            if wait_timeout.as_secs() == 1 {
                wait_timeout = Duration::from_secs(u64::from(WATCH_SECONDS) + 15);
                self.is_on().await;
            }
        }
    }

    /// With no resource version, a list is never older than its request.
    async fn list(&mut self) -> Result<String, String> {
        let asked = now();
        let list = request(self.api.list(&ListParams::default().fields(&self.selector))).await?;
        self.tell(News::Listed(asked, list.iter().map(Pod::listing).collect())).await;
        if !self.failing {
            self.is_on().await;
        }
        Ok(self.version.insert(list.metadata.resource_version.unwrap_or_default()).clone())
    }

    async fn is_on(&mut self) {
        if std::mem::take(&mut self.failing) {
            info!("the API server is back");
        }
        self.tell(News::Watching(Ok(()))).await;
    }
}
