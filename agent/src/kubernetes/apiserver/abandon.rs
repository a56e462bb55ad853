//! Carries out `kubectl holdover abandon`, which leaves an annotation on the node's status.

use std::pin::pin;

use futures_util::StreamExt;
use kube::ResourceExt;
use kube::api::WatchParams;
use resource_manager::HoldId;
use tokio::sync::watch;

use super::client::{Error, follow, request, retry};
use super::objects::{Kind, Objects, Override, annotate};
use crate::engine::{Abandon, Engine, Handle};
use crate::kubernetes::{Health, Pods};
use crate::util::text::clip;

/// The annotation is this and the hold's id, or its pod's UID. Its value is an [`Override`].
pub const PREFIX: &str = "abandon.holdover/";
const PROBLEM: &str = "cannot read requests to abandon";
const MAX_USER_CHARS: usize = 256;

/// Watches the status only while the node has holdovers. Never returns.
pub async fn serve(
    objects: &Objects,
    engine: &Handle,
    mut has_holdovers: watch::Receiver<bool>,
    health: &Health,
) {
    let name = Kind::Status.of(&objects.node);
    let watch = async || {
        let params = WatchParams::default().fields(&format!("metadata.name={name}"));
        let mut changes = pin!(follow(&objects.leases, params));
        while changes.next().await.is_some() {
            retry(health, PROBLEM, async || carry_out(objects, &name, engine).await).await;
        }
    };
    loop {
        let has_any = *has_holdovers.borrow_and_update();
        tokio::select! {
            () = watch(), if has_any => {}
            _ = has_holdovers.changed() => health.clear(PROBLEM),
        }
    }
}

async fn carry_out(objects: &Objects, name: &str, engine: &Handle) -> Result<(), Error> {
    let Some(status) = request(objects.leases.get_opt(name)).await? else { return Ok(()) };
    for (key, value) in status.annotations() {
        let Some(id) = key.strip_prefix(PREFIX) else { continue };
        if let Ok(Override { by, reason }) = serde_json::from_str(value) {
            let by = format!("{} through kubectl", clip(&by, MAX_USER_CHARS));
            let (reason, word) = (clip(&reason, Abandon::MAX_REASON_CHARS), id.to_owned());
            for id in
                engine.query(move |engine| holds_named(engine, &word)).await.unwrap_or_default()
            {
                // One that is not draining is refused.
                engine.send(Abandon { id, by: by.clone(), reason: reason.clone() }).await;
            }
        }
        annotate(&objects.leases, name, key, None).await?;
    }
    Ok(())
}

fn holds_named(engine: &Engine, word: &str) -> Vec<HoldId> {
    let all = engine.get::<Pods>().into_iter().flat_map(|pods| pods.manager.records());
    let named = all.filter(|(id, record)| word.parse() == Ok(*id) || record.sandbox.uid == word);
    named.map(|(id, _)| id).collect()
}
