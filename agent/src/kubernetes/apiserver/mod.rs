//! The API server: a watch on this node's pods, and what the agent writes back.
//!
//! The engine never waits for it. While it is unreachable, the gate goes on with what it knows.

pub mod abandon;
pub mod allocatable;
mod claims;
mod cleanup;
pub mod client;
mod dra;
mod events;
mod hand_back;
mod leases;
mod mounts;
mod node;
pub mod objects;
mod outbox;
pub mod report;
mod spec;
pub mod status;
mod taint_slot;
mod watch;
pub mod writers;

use std::sync::Arc;

use futures_util::future::OptionFuture;
use resource_manager::pods::{ApiEvent, Mode};
use tokio::sync::oneshot;

use self::claims::unless_forbidden;
pub use self::cleanup::{clear, clear_all, is_uninstalled};
pub use self::client::Error;
pub use self::events::Notice;
use self::leases::Leases;
pub use self::objects::Objects;
pub use self::outbox::Outbox;
use self::outbox::Queues;
use super::Health;
use crate::config::Kubernetes;
use crate::engine::Handle;

pub struct ApiServer {
    pub outbox: Arc<Outbox>,
    pub objects: Arc<Objects>,
    queues: Queues,
}

impl ApiServer {
    /// Reads how to reach the API server, and does not reach it yet.
    pub async fn new(node_name: String) -> Result<Self, Error> {
        let objects = Objects::new(client::connect().await?, node_name.clone()).into();
        let (outbox, queues) = Outbox::new(node_name);
        Ok(Self { outbox: outbox.into(), objects, queues })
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
        let (outbox, objects, queues) = (&*self.outbox, &*self.objects, self.queues);
        let Objects { client, node, .. } = objects;
        let apply = async |event| engine.send(event).await.unwrap_or_default();
        let read_claim = async |name| {
            let claim = claims::read(objects, config, &name, health).await?;
            apply(ApiEvent::Claim(name, claim)).await;
            Ok(())
        };
        let read_allocation = async |name| {
            let read = unless_forbidden(
                health,
                "cannot read ResourceClaims",
                dra::read(client, &name).await,
            )?;
            apply(ApiEvent::Allocation(name, read)).await;
            Ok(())
        };
        // An agent that only observes writes nothing but its own Leases.
        let guarding = Some(config).filter(|_| mode != Mode::Observe);
        let has_holdovers = tokio::sync::watch::Sender::new(false);
        let guard = guarding.map(async |config| {
            let hand_back =
                |limit| hand_back::serve(client, limit, engine, &outbox.notices, health);
            tokio::join!(
                events::serve(client, node, config.retry_annotation, queues.notices, health),
                dra::serve(objects, outbox.dra_devices.subscribe(), health),
                OptionFuture::from(config.hand_back_after().map(hand_back)),
            )
        });
        let leases = Leases::new(objects, engine, health);
        tokio::join!(
            watch::serve(client, node, apply, health, &outbox.relist, tried),
            outbox.claims.serve(read_claim),
            outbox.resource_claims.serve(read_allocation),
            node::serve(objects, guarding, outbox.marks.subscribe(), health),
            leases.serve(queues.leases, outbox.awaited_volumes.subscribe()),
            status::serve(objects, engine, &outbox.step, &has_holdovers, health),
            abandon::serve(objects, engine, has_holdovers.subscribe(), health),
            report::serve(objects, queues.incidents, health),
            OptionFuture::from(guard),
        );
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn assert_round_trip<T: serde::Serialize + serde::de::DeserializeOwned>(stored: &Value) {
        assert_eq!(json!(T::deserialize(stored).unwrap()), *stored);
    }

    #[test]
    fn leases_of_format_1_open_whole() {
        let all: Value =
            serde_json::from_str(include_str!("../../../fixtures/leases-1.json")).unwrap();
        assert_round_trip::<writers::Content>(&all["writer"]);
        assert_round_trip::<status::NodeStatus>(&all["status"]);
        assert_round_trip::<report::Report>(&all["report"]);
        assert_round_trip::<objects::Override>(&all["override"]);
    }
}
