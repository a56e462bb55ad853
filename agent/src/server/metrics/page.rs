//! The metrics. They are made from `status` at each scrape, so the two never disagree.

use std::sync::atomic::AtomicU64;

use holdover_api::Named;
use holdover_api::v1::{Hold, Kubernetes, Phase, Source, Stage};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use crate::explain::Viewer;
use crate::server::grpc::Service;

type Labels = Vec<(&'static str, String)>;

const PHASES: [Phase; 5] =
    [Phase::Waiting, Phase::Reserved, Phase::Running, Phase::Draining, Phase::Resetting];

/// `None` if the agent is stopping.
pub async fn render(agent: &Service) -> Option<String> {
    // Anybody who can reach the port can ask, and a page costs as much as there are holds.
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);
    let _turn = ONE_AT_A_TIME.acquire().await;
    let (status, sketches) = agent.snapshot(Viewer::ROOT).await.ok()?;
    let (oldest_wait, waits, given_up) = agent
        .engine
        .query(|engine| {
            (engine.waits().oldest(), engine.waits().ended.clone(), engine.waits().given_up)
        })
        .await?;
    let holds: Vec<Hold> = sketches.into_iter().map(|sketch| sketch.hold).collect();
    let (evidence, mut all) =
        (status.evidence.unwrap_or_default(), Registry::with_prefix("holdover"));

    let in_phase = |phase| {
        (vec![("phase", Named::word(phase))], holds.iter().filter(|it| it.phase() == phase).count())
    };
    gauges(&mut all, "holds", "Unfinished jobs and pods", PHASES.map(in_phase));
    let stuck = holds.iter().filter(|it| matches!(it.stage(), Stage::Stuck | Stage::Leaked));
    gauge(&mut all, "stuck_holds", "Holds that have drained for too long", stuck.count() as f64);
    let drains = holds
        .iter()
        .filter(|it| !matches!(it.stage(), Stage::Unspecified | Stage::Abandoned))
        .map(|it| it.phase_age_ms);
    gauge(
        &mut all,
        "oldest_drain_seconds",
        "Age of the oldest drain",
        seconds(drains.max().unwrap_or(0)),
    );
    gauge(&mut all, "oldest_wait_seconds", "Age of the oldest wait", oldest_wait.as_secs_f64());
    all.register("wait_seconds", "Waits that ended in a grant", waits);
    all.register("waits_given_up", "Waits that ran out", ConstCounter::new(given_up));

    let sources = [
        ("tasks", evidence.tasks(), Source::Cgroupfs),
        ("files", evidence.files(), Source::Procfs),
    ];
    let levels = sources.into_iter().flat_map(|(kind, used, fallback)| {
        [Source::Ebpf, fallback].map(|it| {
            (vec![("kind", kind.to_owned()), ("source", it.word())], usize::from(it == used))
        })
    });
    gauges(&mut all, "evidence", "1 for the source of each kind of evidence", levels);
    all.register(
        "lost_events",
        "Kernel events that were dropped",
        ConstCounter::new(evidence.lost_events),
    );
    gauge(
        &mut all,
        "caveats",
        "Ways in which the guarantee is weaker than the full one",
        status.caveats.len() as f64,
    );
    let mode = status.kubernetes.as_ref().map(|it| it.mode.clone()).unwrap_or_default();
    gauges(
        &mut all,
        "agent_info",
        "Always 1",
        [(vec![("version", status.version), ("kubernetes", mode)], 1)],
    );
    status.kubernetes.into_iter().for_each(|it| kubernetes(&mut all, it));

    let mut page = String::new();
    prometheus_client::encoding::text::encode(&mut page, &all).ok().map(|()| page)
}

fn kubernetes(all: &mut Registry, status: Kubernetes) {
    for (name, help, value) in [
        (
            "gate_connected",
            "1 while the runtime asks before it creates a container",
            status.gate_connected,
        ),
        (
            "gate_fails_closed",
            "1 if the runtime refuses containers while the agent is away",
            status.fails_closed,
        ),
        ("api_connected", "1 while the watch on the node's pods is on", status.api_connected),
    ] {
        gauge(all, name, help, u8::from(value).into());
    }
    all.register(
        "overlaps_stopped",
        "Waits of a pod for what was in use",
        ConstCounter::new(status.overlaps_stopped),
    );
    all.register(
        "overlaps_seen",
        "Pods that went ahead on what another still had",
        ConstCounter::new(status.overlaps_seen),
    );
    all.register(
        "overlap_seconds",
        "How long those overlaps have lasted",
        ConstCounter::new(seconds(status.overlap_ms)),
    );
    let unguarded = Family::<Labels, Counter<u64, AtomicU64>>::default();
    for (reason, count) in status.unguarded {
        unguarded.get_or_create(&vec![("reason", reason)]).inc_by(count);
    }
    all.register(
        "unguarded_containers",
        "Containers with something that could not be guarded",
        unguarded,
    );
}

fn gauge(all: &mut Registry, name: &str, help: &str, value: f64) {
    all.register(name, help, ConstGauge::new(value));
}

fn gauges(
    all: &mut Registry,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels, usize)>,
) {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in series {
        family.get_or_create(&labels).set(value as i64);
    }
    all.register(name, help, family);
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}
