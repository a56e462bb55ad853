//! When a supervisor first connects to the runtime.
//!
//! Before a runtime takes a new plugin on, it waits for the containers that it is stopping, and
//! creates none meanwhile. So where the wait costs no protection, the supervisor waits instead.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

use crate::kubernetes::apiserver::client;
use crate::kubernetes::nri::relay::Relay;

const PERIOD: Duration = Duration::from_secs(3);
/// A busy node is always stopping something. After this long, the usual grace period is put up with.
const PATIENCE: Duration = Duration::from_secs(60);
const USUAL_GRACE: Duration = Duration::from_secs(30);

/// Lets a postponed relay connect once no pod is stopping, or the API server does not tell.
pub async fn resume_when_harmless(relay: &Relay, node: &str) {
    if let Ok(pods) = client::connect().await.map(Api::all) {
        let began = Instant::now();
        loop {
            let bearable = if began.elapsed() < PATIENCE { Duration::ZERO } else { USUAL_GRACE };
            let Some(pod) = stopping(&pods, node, bearable).await else { break };
            relay.postpone(format!(
                "it connects when {pod} has stopped; until then the runtime would start no container"
            ));
            sleep(PERIOD).await;
        }
    }
    relay.resume();
}

/// A deleted pod that still runs, further than `bearable` from the end of its grace period. One that is long past it is stuck.
async fn stopping(pods: &Api<Pod>, node: &str, bearable: Duration) -> Option<String> {
    let running = format!("spec.nodeName={node},status.phase=Running");
    let params = ListParams::default().fields(&running).match_any();
    let list = timeout(PERIOD, pods.list_metadata(&params)).await.ok()?.ok()?;
    let pod = list.into_iter().find(|pod| {
        let mut end = pod.metadata.deletion_timestamp.iter();
        end.any(|end| end.0.duration_since(Timestamp::now()).unsigned_abs() > bearable)
    })?;
    Some(format!("{}/{}", pod.namespace()?, pod.name_any()))
}
