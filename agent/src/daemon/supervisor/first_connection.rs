//! When a supervisor first connects to the runtime.
//!
//! Before a runtime takes a new plugin on, it waits for the containers that it is stopping, and
//! creates none meanwhile. So where no pod counts on the gate yet, the supervisor waits instead.

use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::config::DEFAULT_GRACE;
use crate::kubernetes::apiserver::client;
use crate::kubernetes::nri::relay::Relay;
use crate::state::{Owner, journal};

const PERIOD: Duration = Duration::from_secs(3);
/// A busy node is always stopping something. After this long, the usual grace period is put up with.
const PATIENCE: Duration = Duration::from_secs(60);
/// A pod that is past its grace period may never go, and may have no container left.
const PATIENCE_WHEN_OVERDUE: Duration = Duration::from_secs(300);

/// Whether the node's pods count on the gate already. A journal that cannot be read counts as yes.
pub fn has_guarded(state_dir: &Path) -> bool {
    let (records, is_whole) = journal::peek(state_dir);
    let has_pods = records.iter().any(|record| matches!(record.owner, Owner::Pod(_)));
    has_pods || (!is_whole && journal::exists(state_dir))
}

/// Returns once no pod is stopping, or the API server does not tell.
pub async fn until_harmless(relay: &Relay, node: &str) {
    let Ok(pods) = client::connect().await.map(Api::all) else { return };
    let (began, mut last) = (Instant::now(), String::new());
    while let Some(pod) = stopping(&pods, node, began.elapsed()).await {
        let why = format!(
            "it connects when {pod} has stopped; until then the runtime would start no container"
        );
        if pod != last {
            info!("the gate is down: {why}");
        }
        relay.postpone(why);
        last = pod;
        sleep(PERIOD).await;
    }
}

/// Whether to wait for a pod that has this much of its grace period left.
fn is_worth_waiting_for(left: SignedDuration, waited: Duration) -> bool {
    match Duration::try_from(left) {
        Ok(left) => waited < PATIENCE || left > DEFAULT_GRACE,
        Err(_) => waited < PATIENCE_WHEN_OVERDUE,
    }
}

async fn stopping(pods: &Api<Pod>, node: &str, waited: Duration) -> Option<String> {
    let running = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
    let params = ListParams::default().fields(&running).match_any();
    let list = timeout(PERIOD, pods.list_metadata(&params)).await.ok()?.ok()?;
    let pod = list.into_iter().find(|pod| {
        let mut end = pod.metadata.deletion_timestamp.iter();
        end.any(|end| is_worth_waiting_for(end.0.duration_since(Timestamp::now()), waited))
    })?;
    Some(format!("{}/{}", pod.namespace()?, pod.name_any()))
}

#[test]
fn only_a_long_grace_period_is_waited_for_without_end() {
    for (left, waited, waits) in
        [(20, 0, true), (20, 61, false), (31, 9999, true), (-5, 299, true), (-9999, 301, false)]
    {
        let spans = (SignedDuration::from_secs(left), Duration::from_secs(waited));
        assert_eq!(is_worth_waiting_for(spans.0, spans.1), waits, "{spans:?}");
    }
}

#[test]
fn pods_count_on_the_gate_only_if_this_boots_journal_has_one_or_is_damaged() {
    let of_another_boot =
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-1-pods.jsonl"));
    let with_pods = of_another_boot.replacen("fixture", &crate::linux::boot_id().unwrap(), 1);
    let header = with_pods.split_inclusive('\n').next().unwrap();
    let dir = tempfile::tempdir().unwrap();
    assert!(!has_guarded(dir.path()));
    for (journal, counts) in [
        (of_another_boot, false),
        (header, false),
        (&with_pods, true),
        (&format!("{header}{{\"put\n"), true),
    ] {
        std::fs::write(dir.path().join("holds.jsonl"), journal).unwrap();
        assert_eq!(has_guarded(dir.path()), counts, "{journal}");
    }
}
